"""Compiles a ``@cuda.jit`` kernel to unoptimised PTX, with no GPU and no lasting change to Numba.

The PTX does not say what an array is called or where a loop's text ends, nor tell a ``return`` statement from
the end of the function. So the compiler is watched as it lowers the user's functions.
"""

import contextlib
import dis
import functools
import re
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from llvmlite import ir as llvm
from numba import cuda
from numba.cuda import cudaimpl, dispatcher, lowering
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvrtc, nvvm
from numba.cuda.np.numpy_support import as_dtype

from gpunb._kernels.code.nvrtc import CHECKED_ARCHITECTURE, Source, compile_for_checking
from gpunb._kernels.python.loops import loop_lines

_CAPABILITY = divmod(int(CHECKED_ARCHITECTURE.removeprefix("compute_")), 10)
_UNOPTIMISED = {"debug": False, "lineinfo": True, "opt": False}


class DeclaredArray(NamedTuple):
    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]
    is_local: bool


@dataclass
class CompiledKernel:
    #: The kernel's PTX, and then that of the libraries which it calls.
    modules: list[str] = field(default_factory=list)
    #: The kernel's code, and then that of its device functions.
    functions: list[types.CodeType] = field(default_factory=list)
    #: Shared and local arrays, by their names in the PTX.
    arrays: dict[str, DeclaredArray] = field(default_factory=dict)


def compile_kernel(kernel: Any, signature: tuple[Any, ...]) -> CompiledKernel:
    watcher = _CompilerWatcher(kernel.py_func.__code__)
    with global_compiler_lock, watcher.installed():
        modules, _ = cuda.compile_all(
            kernel.py_func,
            signature,
            device=False,
            abi="numba",
            output="ptx",
            cc=_CAPABILITY,
            fastmath=kernel.targetoptions.get("fastmath", False),
            launch_bounds=kernel.targetoptions.get("launch_bounds"),
            **_UNOPTIMISED,
        )
    watcher.compiled.modules = [module for module in modules if isinstance(module, str)]
    return watcher.compiled


class _CompilerWatcher:
    def __init__(self, kernel: types.CodeType) -> None:
        self.compiled = CompiledKernel(functions=[kernel])
        self._return_lines = _return_lines(kernel)
        self._loop_lines = functools.cache(loop_lines)
        #: Stand-ins for the user's device functions, which keep their own options and compiled code.
        self._copies: dict[Any, Any] = {}
        #: The function and line being lowered, while that is the user's. Numba caches all else for real use.
        self._lowering: tuple[types.CodeType, int] | None = None

    def installed(self) -> contextlib.ExitStack:
        type_of, lower, make_array = (
            dispatcher.CUDADispatcher._numba_type_.fget,
            lowering.Lower.lower_inst,
            cudaimpl._generic_array,
        )
        device = types.SimpleNamespace(compute_capability=_CAPABILITY)
        stack = contextlib.ExitStack()
        for owner, name, replacement in (
            (dispatcher, "get_current_device", lambda: device),
            (nvrtc, "compile", _compile_library),
            (dispatcher.CUDADispatcher, "_numba_type_", property(lambda it: type_of(self._copy_of(it)))),
            (lowering.Lower, "lower_inst", lambda *arguments: self._lower(lower, *arguments)),
            (cudaimpl, "_generic_array", lambda *where, **what: make_array(*where, **self._declare(what))),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        return stack

    def _copy_of(self, function: Any) -> Any:
        if function not in self._copies:
            options = {**function.targetoptions, **_UNOPTIMISED, "inline": "never", "forceinline": False}
            copy = dispatcher.CUDADispatcher(function.py_func, targetoptions=options)
            self._copies[function] = self._copies[copy] = copy
            self.compiled.functions.append(function.py_func.__code__)
            if not function._can_compile:  # Its signatures were declared, and callers cast to them.
                for signature in function.nopython_signatures:
                    copy.compile_device(signature.args, signature.return_type)
                copy.disable_compile()
        return self._copies[function]

    def _lower(self, lower: Any, lowerer: Any, statement: Any) -> None:
        code, line, kind = lowerer.func_ir.func_id.code, statement.loc.line, type(statement).__name__
        outer, self._lowering = self._lowering, (code, line) if code in self.compiled.functions else None
        if kind == "Return" and code is self.compiled.functions[0]:
            _emit(lowerer, line, "ret.statement;" if line in self._return_lines else "ret.end;")
        elif kind.endswith("Raise") and self._lowering:
            _emit(lowerer, line, "trap;")
        elif kind == "Branch" and self._lowering:
            around = [lines for lines in self._loop_lines(code) if line in lines]
            if innermost := max(around, key=lambda lines: (lines.start, lines.stop), default=None):
                _emit(lowerer, line, f"loop {innermost.stop - line};")
        try:
            lower(lowerer, statement)
        finally:
            self._lowering = outer

    def _declare(self, array: dict[str, Any]) -> dict[str, Any]:
        """A local array is compiled as a global one, which gives it a name and bounds of its own."""
        if self._lowering is None:
            return array
        symbol, is_local = f"array_{len(self.compiled.arrays)}", array["addrspace"] == nvvm.ADDRSPACE_LOCAL
        dtype = None
        with contextlib.suppress(Exception):  # Vectors have no NumPy type. It only labels cells.
            dtype = as_dtype(array["dtype"])
        name = _assigned_name(*self._lowering)
        self.compiled.arrays[symbol] = DeclaredArray(name, dtype, tuple(array["shape"]), is_local)
        space = nvvm.ADDRSPACE_GLOBAL if is_local else array["addrspace"]
        return {**array, "symbol_name": symbol, "addrspace": space}


def _compile_library(code: str | bytes, *_: Any, **__: Any) -> tuple[str, str]:
    """Numba writes half precision in C++, and its own way to compile that needs a driver."""
    source = Source(code if isinstance(code, str) else code.decode(), ("-rdc=true",))
    return compile_for_checking(source).image.rstrip(b"\0").decode(), ""


def _emit(lowerer: Any, line: int, text: str) -> None:
    lowerer.debuginfo.mark_location(lowerer.builder, line)
    assembly = llvm.InlineAsm(llvm.FunctionType(llvm.VoidType(), []), text, "", side_effect=True)
    lowerer.builder.call(assembly, [])


def _return_lines(code: types.CodeType) -> set[int | None]:
    """The lines of ``return`` statements. One that Python adds borrows another instruction's position."""
    instructions = list(dis.get_instructions(code))
    taken = {
        i.positions for i in instructions if not re.match("RETURN|LOAD_CONST|POP_TOP|POP_ITER", i.opname)
    }
    returns = {i.positions for i in instructions if i.opname.startswith("RETURN")}
    return {position.lineno for position in returns - taken if position}


def _assigned_name(code: types.CodeType, line: int) -> str:
    stores = (i for i in dis.get_instructions(code) if i.opname.startswith(("STORE_FAST", "STORE_DEREF")))
    names = [i.argrepr for i in stores if i.positions and i.positions.lineno == line]
    return names[0].partition(",")[0] if names else f"the array of line {line}"
