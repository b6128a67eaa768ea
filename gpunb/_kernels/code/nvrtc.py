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
_SIGNS_OF_HOST_CODE = re.compile(
    r"host functions are not allowed|host variables are not allowed|explicitly annotated as a __host__"
    r'|source file "(?:[iof]+stream|vector|string|chrono|random|algorithm|(?:sys/)?time\.h|helper_\w+\.h)"'
    r'|identifier "cuda[A-Z]\w+" is undefined|kernel launch from'
)
#: Given only to a source that misses them, since others may define them their own way.
_NAMES_THAT_NVCC_KNOWS = re.compile(
    r'identifier "(uint|ushort|ulong|u?int\w+_t|INFINITY|NAN|M_\w+|[A-Z]+_M(AX|IN)|FLT_EPSILON)" is undefined'
)
_PRELUDE = "--pre-include=gpunb_prelude.h"
_HOST_CODE_ADVICE = (
    "This looks like host code. Leave out main(), functions and variables with no __global__, __device__ or"
    " __constant__, calls such as cudaMalloc, <<<...>>> launches and host headers such as <iostream>. The"
    " launch and its arrays come from Python."
)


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
    includes = _toolkit_includes() if "include" in source.text else []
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
            if _NAMES_THAT_NVCC_KNOWS.search(log) and _PRELUDE not in target:
                return _compile(source, (*target, _PRELUDE), output)
            raise KernelCompileError(_explain(log, source))
        symbol = nvrtc.nvrtcGetLoweredName(program, source.name.encode())[1].decode() if source.name else None
        return Compiled(fetch(output), symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _explain(log: str, source: Source) -> str:
    log = re.sub(rf"{SOURCE_NAME}\((\d+)\)", r"line \1", log)
    log = re.sub(r".*detected in (the|this) compilation.*|Compilation terminated\.", "", log).strip()
    if _SIGNS_OF_HOST_CODE.search(log):
        return f"{_HOST_CODE_ADVICE}\n\n{log}"
    if log.startswith("__nv_name_map"):
        return f"`{source.name}` does not name a __global__ function in this source.\n\n{log}"
    return f"The kernel did not compile.\n\n{log}"
