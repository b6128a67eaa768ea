"""Compiles the kernels of a source, whether it is device code or a whole file."""

import functools
import re
from dataclasses import replace

from gpunb._kernels.code.nvrtc import (
    CompilerError,
    Source,
)
from gpunb._kernels.code.program import Program
from gpunb._kernels.errors import KernelCompileError
from gpunb._kernels.host.templates import Instance
from gpunb._kernels.loaded import LoadedFile, LoadedKernel, base_name, compile_programs
from gpunb._kernels.sources import includer_of
from gpunb._kernels.whole_file import WholeFile


@functools.lru_cache(maxsize=16)
def load(source: Source, for_search: bool = False) -> LoadedFile:
    """The kernel that the source names, or else all that it has.

    Only ``for_search`` are a template's arguments guessed, and parts replaced that the output depends on.
    """
    programs: list[Program] = []
    refusal = None
    is_program = bool(re.search(r"\bmain\s*\(", source.text))
    is_part = for_search and not is_program and bool(re.search("__global__|__device__", source.text))
    includer = includer_of(source.path) if is_part and source.path else None
    if not (includer or is_program or re.search(r"<<\s*<", source.text)):
        try:
            programs = compile_programs(replace(source, instances=(source.name,) if source.name else ()))
        except CompilerError as error:
            refusal = error
    kernels = [
        LoadedKernel(each, Instance(each.name)) for each in programs if source.name in (None, each.name)
    ]
    if kernels and (source.name or not (source.read_at or "template" in source.text)):
        return LoadedFile(tuple(kernels), ())
    file = WholeFile(source, includer, for_search, {base_name(each.program.name) for each in kernels})
    kernels += file.compile()
    if not kernels and not file.skipped:
        raise KernelCompileError(file.why_no_kernel(refusal))
    return LoadedFile(tuple(kernels), tuple(file.skipped))
