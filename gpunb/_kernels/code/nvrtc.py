"""Compiles CUDA C++ with NVRTC, which needs no driver."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpunb._kernels.code.headers import HEADERS
from gpunb._kernels.errors import INSTALL_ADVICE, KernelCompileError

SOURCE_NAME = "gpunb_kernel.cu"
#: The file that errors in ``Source.instances`` are put down to, a line for each.
NAME_MAP = "__nv_name_map"
#: The oldest architecture with every warp primitive.
CHECKED_ARCHITECTURE = "compute_80"

_SIGNS_OF_HOST_CODE = (
    r"host functions are not allowed|host variables are not allowed|explicitly annotated as a __host__"
    r'|identifier "cuda[A-Z][a-zA-Z]+" is undefined|kernel launch from'
)
#: Options that make NVRTC take what nvcc takes, each with the complaint that calls for it. They are not given
#: at once, since some are slow, and a source may define these names its own way.
_REMEDIES = {
    "--pre-include=gpunb_prelude.h": r'identifier "(uint|ushort|ulong|ssize_t|u?int\w+_t|U?INT\d+_C|INFINITY'
    r'|NAN|HUGE_VALF?|M_\w+|[A-Z\d]+_M(AX|IN)|(FLT|DBL)_\w+)" is undefined',
    "--pre-include=gpunb_std.h": r'namespace "std" has no member|name followed by "::".*\n.*\bstd::'
    r'|identifier "(numeric_limits|swap|pair|complex|array)" is undefined',
    "--pre-include=cuda_fp16.h": r'identifier "(__)?half2?" is undefined',
    "--pre-include=cuComplex.h": r'identifier "(make_)?cu(Float|Double)?Complex" is undefined',
    "--pre-include=cuda_bf16.h": r'identifier "(__)?nv_bfloat162?" is undefined',
    "--pre-include=gpunb_host_types.h": r'identifier "(cuda(Stream|Event|Array)_t|cufft\w+)" is undefined',
    "--pre-include=gpunb_torch.h": r'name (followed by "::"|must be a namespace).*\n.*\b(at|c10|torch)(::|;)',
    "--pre-include=gpunb_torch_functions.h": r'identifier "(gpuAtomicAdd(NoReturn)?|THCCeilDiv|C10_WARP_SIZE'
    r'|CUDA_KERNEL_(LOOP|ASSERT))" is undefined',
    # NVRTC 13.5.37 cannot compile its own `__dp4a` and `__dp2a` without optimising.
    "--pre-include=gpunb_dot_products.h": "unsupported operation",
    "--device-int128": r"--device-int128",
    "-Dregister=": r'"register" storage class',
}
#: For the check alone: no GPU keeps these shuffles' promise that a warp runs in step.
_OLD_NAMES = (
    r'"(__shfl(_up|_down|_xor)?|saturate|u?mul24|mulhi|float_as_u?int|u?int_as_float|cudaDeviceSynchronize)"'
    " is undefined"
)
_ADVICE = {
    f"{_OLD_NAMES}|without '.sync'": (
        "This uses functions that CUDA has dropped, so it can be checked but not launched. Use the current"
        " ones, such as __shfl_down_sync and __ballot_sync."
    ),
}
_ERROR = re.compile(r"^(.*?)\((\d+)\): (?:catastrophic )?error(?: #[\w-]+)?: (.*)((?:\n[ \t].*)*)", re.M)
_CONTEXT = re.compile(r"at line (\d+)(?: of (.+))?")
_MAX_SHOWN_ERRORS = 3
_MAX_LINE_CHARACTERS = 200


class Complaint(NamedTuple):
    """One error of the compiler's."""

    #: Where it is, and then where the templates around it were instantiated.
    places: list[tuple[str, int]]
    message: str
    code: str
    #: The signature of the outermost of those templates.
    outermost: str

    def __str__(self) -> str:
        file, line = self.places[0]
        where = "" if file == NAME_MAP else f"line {line}{f' of {Path(file).name}' * (file != SOURCE_NAME)}: "
        lines = [f"{where}error: {self.message}", *[f"    {self.code}"] * bool(where and self.code)]
        return "\n".join(each[:_MAX_LINE_CHARACTERS] for each in lines)


class CompilerError(KernelCompileError):
    """NVRTC refused the source. The message has the first few of its ``complaints``."""

    def __init__(self, message: str, complaints: Sequence[Complaint] = ()) -> None:
        super().__init__(message)
        self.complaints = complaints


@dataclass(frozen=True)
class Source:
    text: str
    options: tuple[str, ...] = ()
    #: The kernel to use, such as ``"reduce"`` or ``"reduce<float, 256>"``, where there are several.
    name: str | None = None
    #: Tells apart readings of a source whose own headers may have been edited in between.
    read_at: int = 0
    path: Path | None = None
    #: What is compiled in place of ``text``: that without its host code, and with its headers.
    code: str | None = None
    #: The kernels whose mangled names are wanted. Naming an instance of a template also creates it.
    instances: tuple[str, ...] = ()


@dataclass(frozen=True)
class Compiled:
    image: bytes
    #: The mangled forms of ``Source.instances``.
    symbols: tuple[str, ...]
    #: The checker's own options, with the remedies that the source turned out to need.
    target: tuple[str, ...] = ()


def compile_for_checking(source: Source) -> Compiled:
    """Unoptimised PTX: the optimiser merges and copies barriers, and moves or deletes accesses."""
    target, code = ("-G", f"-arch={CHECKED_ARCHITECTURE}"), source.code or source.text
    if "cooperative_groups" in code and not re.search(r"_async|cuda::|cuda/", code):
        # Without libcu++ and the half types, which it seldom needs, that header compiles far faster.
        with contextlib.suppress(CompilerError):
            return _compile(source, (*target, "-D_CG_LIMIT_INCLUDED_DEPENDENCIES"), "PTX")
    return _compile(source, target, "PTX")


def compile_for_gpu(source: Source, compute_capability: str) -> Compiled:
    return _compile(source, (f"-arch=sm_{compute_capability}",), "CUBIN")


def has_header(name: str) -> bool:
    """Whether there is a stand-in for it, or the toolkit has it."""
    return name in HEADERS or any(Path(folder, name).is_file() for folder in _toolkit_folders())


def predefined_macros() -> list[str]:
    """Those of NVRTC's own that sources test, and those that a whole file gets as well."""
    _, major, minor = _load().nvrtcVersion()
    architecture = CHECKED_ARCHITECTURE.removeprefix("compute_")
    return [
        *("__CUDACC__", "__CUDACC_RTC__", "__cplusplus=201703L", f"__CUDA_ARCH__={architecture}0"),
        *(f"__CUDACC_VER_MAJOR__={major}", f"__CUDACC_VER_MINOR__={minor}", *_macros_of_nvcc()),
    ]


def foreseen_options(used: set[str], declared: set[str]) -> list[str]:
    """For code that uses and declares these names. It saves compiling once to learn the same."""

    def has_any(names: set[str], sign: str) -> bool:
        return any(re.match(sign, f'identifier "{name}" is undefined') for name in names)

    # Variables are often called `half` or `pair`.
    return [
        o
        for o, sign in _REMEDIES.items()
        if has_any(used - {"half"}, sign) and not has_any(declared, sign) and "std" not in o
    ]


def summary(complaints: Sequence[Complaint]) -> str:
    """Seven lines at most."""
    more = len(complaints) - _MAX_SHOWN_ERRORS
    return "\n".join([*map(str, complaints[:_MAX_SHOWN_ERRORS]), *[f"And {more} more."] * (more > 0)])


def _macros_of_nvcc() -> list[str]:
    _, major, minor = _load().nvrtcVersion()
    return [
        "__linux__",
        *(f"{name}={major * 1000 + minor * 10}" for name in ("CUDA_VERSION", "CUDART_VERSION")),
    ]


def _load() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ImportError(INSTALL_ADVICE) from error
    return nvrtc


@functools.cache
def _toolkit_folders() -> list[str]:
    from cuda import pathfinder

    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    return [folder for folder in dict.fromkeys(folders) if folder]


@functools.lru_cache(maxsize=32)
def _compile(source: Source, target: tuple[str, ...], output: str) -> Compiled:
    nvrtc, code = _load(), source.text if source.code is None else source.code
    if any("<" in name for name in source.instances):
        # NVRTC 13.5 crashes the process if it is to name an instance whose parameters do not compile.
        target = _compile(replace(source, instances=()), target, output).target
    options = [*target, *(o for o in source.options if not re.match(r"-arch|--gpu-arch|-G$|-dopt|--dopt", o))]
    if source.code is not None:  # Host functions are gone, and `constexpr` ones serve both sides.
        options += ["--device-as-default-execution-space", *(f"-D{each}" for each in _macros_of_nvcc())]
    if "include" in "".join((code, *target)):  # The search can start a process, and most kernels need none.
        options += [f"-I{folder}" for folder in _toolkit_folders()]
    names, texts = [name.encode() for name in HEADERS], [text.encode() for text in HEADERS.values()]
    _, program = nvrtc.nvrtcCreateProgram(
        code.encode(errors="replace"), SOURCE_NAME.encode(), len(names), texts, names
    )

    def fetch(what: str) -> bytes:
        data = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    try:
        for instance in source.instances:
            nvrtc.nvrtcAddNameExpression(program, instance.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
            symbols = (nvrtc.nvrtcGetLoweredName(program, each.encode())[1] for each in source.instances)
            return Compiled(fetch(output), tuple(symbol.decode() for symbol in symbols), target)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    remedies = _REMEDIES | ({"--pre-include=gpunb_old_names.h": _OLD_NAMES} if output == "PTX" else {})
    more = [option for option, sign in remedies.items() if option not in options and re.search(sign, log)]
    if more and (source.code is not None or not re.search(_SIGNS_OF_HOST_CODE, log)):
        return _compile(source, (*target, *more), output)
    complaints = [_complaint(*match.groups()) for match in _ERROR.finditer(log)]
    advice = next(
        (text for sign, text in _ADVICE.items() if re.search(sign, log)), "The kernel did not compile."
    )
    told = summary(complaints) or "\n".join(
        line[:_MAX_LINE_CHARACTERS] for line in log.strip().splitlines()[:7]
    )
    raise CompilerError(f"{advice}\n{told}", complaints)


def _complaint(file: str, line: str, message: str, details: str) -> Complaint:
    places = [(file, int(line))]
    for number, other in _CONTEXT.findall(details.partition("detected during")[2]):
        places.append((other or file, int(number)))
    code = re.search(r"\n(.*)\n\s*\^", details)
    instantiated = ["", *re.findall(r'instantiation of [a-z ]*"(.*)"', details)]
    return Complaint(places, message, code[1].strip() if code else "", instantiated[-1])
