"""A compiled Numba kernel as a ``Program``, with Python's lines, names and terms."""

import inspect
import linecache
import re
import types
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from gpunb._kernels.code import ptx
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.lines import SourceFiles, is_users_file
from gpunb._kernels.code.nvrtc import SOURCE_NAME, Source
from gpunb._kernels.code.parser import Module
from gpunb._kernels.code.program import Program
from gpunb._kernels.python.compiler import CompiledKernel
from gpunb._kernels.python.stack_slots import promote_stack_slots

#: The findings' C++, as Numba spells it.
_TERMS = {
    "runs `__trap()`": "raises an exception",
    "On a GPU that ends the launch.": "On a GPU, Numba ends the thread in silence unless `debug=True`.",
    "An `extern __shared__` array": "A shared array of shape 0",
    "a flag such as `bool active`": "a flag such as `active`",
    "`atomicAdd`": "`cuda.atomic.add`",
    "`__": "`cuda.",
}


def element_type(dtype: np.dtype[Any]) -> CType:
    if dtype.kind in "biuf":
        return CType(dtype.name, "number", dtype.itemsize, dtype)
    if dtype.kind != "c":
        return CType(dtype.name, "opaque", dtype.itemsize)
    part = element_type(np.dtype(f"f{dtype.itemsize // 2}"))
    return CType(dtype.name, "struct", dtype.itemsize, fields=(("real", 0, part), ("imag", part.size, part)))


class NumbaProgram(Program):
    def __init__(self, compiled: CompiledKernel) -> None:
        self._arrays = compiled.arrays
        texts = _texts(compiled.functions)
        kernel = compiled.functions[0]
        module = _NumbaModule(
            compiled, {_label(code, compiled): texts[code.co_filename] for code in compiled.functions}
        )
        super().__init__(Source(texts[kernel.co_filename]), module, module.entries[0])
        self.name = kernel.co_name

    def declaration(self, variable: ptx.Variable) -> tuple[str, CType]:
        array = self._arrays.get(variable.name)
        if array is None or array.dtype is None:
            name, ctype = super().declaration(variable)
            return array.name if array else name, ctype
        element = element_type(array.dtype)
        return array.name, CType(f"{element.name}[]", "array", variable.size, None, element, array.shape)


class _NumbaModule(Module):
    def __init__(self, compiled: CompiledKernel, texts: dict[str, str]) -> None:
        self._arrays = compiled.arrays
        labels = {
            Path(code.co_filename).name: _label(code, compiled) for code in reversed(compiled.functions)
        }
        own, *libraries = compiled.modules
        own = re.sub(r'(\.file\s+\d+\s+")([^"]*)', lambda m: m[1] + labels.get(Path(m[2]).name, ""), own)
        libraries.append((resources.files(__package__) / "grid_sync.ptx").read_text())
        # Each library numbers its files from 1 again, and none of them is the user's.
        library = "\n".join(
            re.sub(r"\.(file|loc)\s.*", "", text.partition(".section")[0]) for text in libraries
        )
        super().__init__(f"{library}\n{own}", SOURCE_NAME, lambda label: texts[label] if label else None)
        self.files = SourceFiles(self.files.included, _TERMS)

    def function(self, name: str) -> ptx.Function:
        function = super().function(name)
        _take_loop_marks(function)
        if name in self.entries:
            _join_returns(function)
        promote_stack_slots(function)
        for symbol, array in self._arrays.items():
            if array.is_local and symbol in function.symbols and (variable := super().variable(symbol)):
                function.variables[symbol] = replace(variable, space="local")
        return function


def _label(code: types.CodeType, compiled: CompiledKernel) -> str:
    """What reports call the function's file. It is empty for a library's."""
    path = code.co_filename
    if path == compiled.functions[0].co_filename:
        return SOURCE_NAME
    if Path(path).is_file():
        return path if is_users_file(path) else ""
    first = next(each for each in compiled.functions if each.co_filename == path)
    return f"the cell that defines {first.co_name}"


def _texts(functions: list[types.CodeType]) -> dict[str, str]:
    """Each file with only those functions in it, at their own lines."""
    kept: dict[str, dict[int, str]] = {}
    for code in functions:
        block = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
        lines = inspect.getblock(block) if block else []
        kept.setdefault(code.co_filename, {}).update(enumerate(lines, code.co_firstlineno))
    return {
        path: "".join(lines.get(number, "\n") for number in range(1, max(lines, default=0) + 1))
        for path, lines in kept.items()
    }


def _take_loop_marks(function: ptx.Function) -> None:
    """The compiler's watcher has marked each branch in a loop with the lines left in that loop."""
    function.loop_branches, body = {}, list[ptx.Instruction | str]()
    lines = None
    for item in function.body:
        match item:
            case ptx.Instruction("loop", _, (ptx.Literal(int(left)),), line):
                lines = range(line, line + left)
                continue
            case ptx.Instruction("bra") if lines:
                function.loop_branches[item], lines = lines, None
        body.append(item)
    function.body = body


def _join_returns(kernel: ptx.Function) -> None:
    """Gives the kernel the ending that NVRTC would. Only an exception still reaches Numba's own ``ret``."""

    def jump(label: str, line: int) -> ptx.Instruction:
        return ptx.Instruction("bra", (), (ptx.Symbol(label),), line)

    for index, item in enumerate(kernel.body):
        if not isinstance(item, str) and item.opcode == "ret":
            ending = jump(item.modifiers[0], item.line) if item.modifiers else replace(item, opcode="trap")
            kernel.body[index] = ending
    kernel.body += ["end", jump("statement", 0), "statement"]
