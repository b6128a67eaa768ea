"""Recovers what the debug information leaves out, by following how addresses are computed."""

import itertools
import re
from collections.abc import Mapping

import numpy as np

from gpunb._kernels.code.dataflow import call_parts, reads_and_writes, registers
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.ptx import (
    Address,
    Function,
    Literal,
    Symbol,
    Variable,
    element_size,
)

_MAX_CALL_DEPTH = 4


def source_name(symbol: str) -> str:
    """``_ZZ6reducePfE4tile`` is ``tile``, declared in ``reduce``."""
    for match in re.finditer(r"E(\d+)(?=(\w+))", symbol):
        name, rest = match[2][: int(match[1])], match[2][int(match[1]) :]
        if len(name) == int(match[1]) and re.fullmatch(r"(_\d|__\d+_)?", rest):
            return name
    return symbol


def guess_type(variable: Variable, functions: Mapping[str, Function]) -> CType:
    """A function's ``__shared__`` variables have no debug information. The guess only labels cells."""
    strides: set[int] = set()
    types: set[str] = set()
    symbol = Symbol(variable.name)

    def follow(function: Function, pointers: set[str], depth: int) -> None:
        scales: dict[str, int] = {}
        for instruction in function.instructions:
            opcode, operands = instruction.opcode, instruction.operands
            reads, writes = reads_and_writes(instruction)
            if opcode in ("mul", "shl") and isinstance(factor := operands[2], Literal):
                scales.update(
                    dict.fromkeys(
                        writes, int(factor.value if opcode == "mul" else 2 ** min(factor.value, 30))
                    )
                )
            elif opcode in ("mov", "cvt", "cvta", "add") or "param" in instruction.modifiers:
                if reads & pointers or symbol in operands:
                    pointers |= writes
                    strides.update(scales[key] for key in reads & scales.keys())
            elif opcode == "call":
                _, target, arguments = call_parts(instruction)
                if isinstance(target, Symbol) and target.name in functions and depth < _MAX_CALL_DEPTH:
                    pairs = zip(
                        registers(arguments), registers(functions[target.name].parameters), strict=False
                    )
                    if passed := {parameter for argument, parameter in pairs if argument in pointers}:
                        follow(functions[target.name], passed, depth + 1)
            elif pointers.intersection(registers(o for o in operands if isinstance(o, Address))):
                types.update(m for m in instruction.modifiers if re.fullmatch(r"[bsuf](8|16|32|64)", m))

    for function in functions.values():
        if variable.name in function.symbols:
            follow(function, set(), 0)
    # The compiler moves floats about as integers, but never the reverse.
    best = min(types or {variable.element}, key=lambda name: (name[0] != "f", element_size(name)))
    dtype = np.dtype(f"{'f' if best[0] == 'f' else 'i'}{element_size(best)}")
    element = CType(dtype.name, "number", dtype.itemsize, dtype)
    sizes = [variable.size]
    for stride in sorted(strides, reverse=True):
        if stride >= element.size and not sizes[-1] % stride and (stride < sizes[-1] or len(sizes) == 1):
            sizes.append(stride)
    if len(sizes) > 1 and sizes[-1] > element.size:
        element = CType("struct", "struct", sizes[-1], fields=(("", 0, element),))
    elif len(sizes) == 1 and variable.size == element.size:
        return element
    elif len(sizes) == 1:
        sizes.append(element.size)
    shape = tuple(outer // inner for outer, inner in itertools.pairwise(sizes))
    return CType(f"{element.name}[]", "array", variable.size, element=element, shape=shape)
