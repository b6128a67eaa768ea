"""Compiles CUDA C++ with NVRTC, which needs no driver."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from gpunb._kernels.code.headers import HEADERS
from gpunb._kernels.errors import KernelCompileError

SOURCE_NAME = "gpunb_kernel.cu"
#: The oldest architecture with every warp primitive.
CHECKED_ARCHITECTURE = "compute_80"

_INSTALL_ADVICE = 'Checking kernels needs NVRTC. Install it with: pip install "gpunb[kernels]"'
_SIGNS_OF_HOST_CODE = (
    r"host functions are not allowed|host variables are not allowed|explicitly annotated as a __host__"
    r'|identifier "cuda[A-Z]\w+" is undefined|kernel launch from'
)
#: Options that make NVRTC take what nvcc takes, each with the complaint that calls for it. They are not given
#: at once, since some are slow, and a source may define these names its own way.
_REMEDIES = {
    "--pre-include=gpunb_prelude.h": r'identifier "(uint|ushort|ulong|ssize_t|u?int\w+_t|U?INT\d+_C|INFINITY'
    r'|NAN|HUGE_VALF?|M_\w+|[A-Z\d]+_M(AX|IN)|(FLT|DBL)_\w+)" is undefined',
    "--pre-include=gpunb_std.h": r'namespace "std" has no member|name followed by "::".*\n.*\bstd::'
    r'|identifier "(numeric_limits|swap|pair|complex|array)" is undefined',
    "--device-int128": r"--device-int128",
    "-Dregister=": r'"register" storage class',
}
#: For the check alone: no GPU keeps these shuffles' promise that a warp runs in step.
_OLD_NAMES = r'"(__shfl(_up|_down|_xor)?|saturate|u?mul24|mulhi|float_as_u?int|u?int_as_float)" is undefined'
_ADVICE = {
    _SIGNS_OF_HOST_CODE: (
        "This looks like host code. Leave out main(), functions and variables with no __global__, __device__"
        " or __constant__, calls such as cudaMalloc, and <<<...>>> launches. The launch and its arrays come"
        " from Python."
    ),
    "cannot open source file": (
        "A header is missing. Leave it out if the kernel needs none of it, or give its folder with -I."
    ),
    f"{_OLD_NAMES}|without '.sync'": (
        "This uses functions that CUDA has dropped, so it can be checked but not launched. Use the current"
        " ones, such as __shfl_down_sync and __ballot_sync."
    ),
}


class UnknownKernel(KernelCompileError):
    """The source compiles, but ``Source.name`` is not a kernel's full name."""


@dataclass(frozen=True)
class Source:
    text: str
    options: tuple[str, ...] = ()
    #: The kernel to use, such as ``"reduce"`` or ``"reduce<float, 256>"``, where there are several.
    name: str | None = None
    #: Tells apart readings of a source whose own headers may have been edited in between.
    read_at: int = 0


@dataclass(frozen=True)
class Compiled:
    image: bytes
    #: The mangled form of ``Source.name``.
    symbol: str | None


def compile_for_checking(source: Source) -> Compiled:
    """Unoptimised PTX: the optimiser merges and copies barriers, and moves or deletes accesses."""
    return _compile(source, ("-G", f"-arch={CHECKED_ARCHITECTURE}"), "PTX")


def compile_for_gpu(source: Source, compute_capability: str) -> Compiled:
    return _compile(source, (f"-arch=sm_{compute_capability}",), "CUBIN")


def _load() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ImportError(_INSTALL_ADVICE) from error
    return nvrtc


@functools.cache
def _toolkit_includes() -> list[str]:
    from cuda import pathfinder

    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    return [f"-I{folder}" for folder in dict.fromkeys(folders) if folder]


@functools.lru_cache(maxsize=32)
def _compile(source: Source, target: tuple[str, ...], output: str) -> Compiled:
    nvrtc = _load()
    # The search can start a process, and most kernels include nothing.
    includes = _toolkit_includes() if "include" in "".join((source.text, *target)) else []
    own = [option for option in source.options if not re.match(r"-arch|--gpu-arch|-G$|-dopt|--dopt", option)]
    options = [option.encode() for option in (*target, *own, *includes)]
    names, texts = [name.encode() for name in HEADERS], [text.encode() for text in HEADERS.values()]
    _, program = nvrtc.nvrtcCreateProgram(
        source.text.encode(), SOURCE_NAME.encode(), len(names), texts, names
    )

    def fetch(what: str) -> bytes:
        data = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    try:
        if source.name:
            nvrtc.nvrtcAddNameExpression(program, source.name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            remedies = _REMEDIES | (
                {"--pre-include=gpunb_old_names.h": _OLD_NAMES} if output == "PTX" else {}
            )
            more = [
                option for option, sign in remedies.items() if option not in target and re.search(sign, log)
            ]
            if more and not re.search(_SIGNS_OF_HOST_CODE, log):
                return _compile(source, (*target, *more), output)
            if log.startswith("__nv_name_map"):
                raise UnknownKernel(log)
            raise KernelCompileError(_explain(log))
        symbol = nvrtc.nvrtcGetLoweredName(program, source.name.encode())[1].decode() if source.name else None
        return Compiled(fetch(output), symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _explain(log: str) -> str:
    log = re.sub(rf"{SOURCE_NAME}\((\d+)\)", r"line \1", log)
    log = re.sub(
        r".*detected in (the|this) compilation.*|Compilation terminated\.|Remark: The warn.*", "", log
    ).strip()
    advice = next(
        (text for sign, text in _ADVICE.items() if re.search(sign, log)), "The kernel did not compile."
    )
    return f"{advice}\n\n{log}"
