"""The forms in which a kernel's source can be given."""

import codecs
import os
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpunb._kernels.code.nvrtc import Source

MAX_SOURCE_BYTES = 1 << 22


def read_source(source: Any, name: str | None, options: Sequence[str]) -> Source:
    flags = shlex.split(options) if isinstance(options, str) else list(options)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        path = Path(os.fspath(source).strip()).expanduser()
        with path.open("rb") as file:
            text = _decode(file.read(MAX_SOURCE_BYTES + 1))
        flags.append(f"-I{path.resolve().parent}")
    elif isinstance(source, str | bytes):
        text = source if isinstance(source, str) else _decode(source)
    elif type(source).__name__ == "RawKernel":
        if not source.code:
            raise ValueError(
                "This kernel came from a RawModule and has no source. Pass the module's code, and name=."
            )
        text, name = source.code, name or source.name
        flags += [*source.options, *_cupy_options()]
    else:
        raise TypeError(
            f"source must be CUDA C++ text, a path or a cupy.RawKernel, not {type(source).__name__}."
        )
    if len(text.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise ValueError(f"The source is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB.")
    if "\0" in text:
        raise ValueError("The source is not text: it holds NUL bytes. Give CUDA C++, not a compiled file.")
    # Code copied from a web page often has no-break spaces.
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).replace("\xa0", " ")
    has_own_headers = "include" in text and (
        any(flag.startswith(("-I", "--inc")) for flag in flags) or bool(re.search(r'include\s*"', text))
    )
    return Source(
        text, tuple(flags), name.strip() if name else None, time.time_ns() if has_own_headers else 0
    )


def _is_path(text: str) -> bool:
    text = text.strip()
    return (
        "\n" not in text
        and "{" not in text
        and (text.lower().endswith((".cu", ".cuh")) or os.path.isfile(text))
    )


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")


def _cupy_options() -> list[str]:
    """What CuPy adds when it compiles a ``RawKernel``."""
    import cupy

    include = Path(cupy.__file__).parent / "_core" / "include"
    return ["-ftz=true", "--device-as-default-execution-space", f"-I{include}"]
