"""Gives each of a function's local arrays a variable of its own.

``-G`` packs all locals into one frame. There an array's neighbours would hide a small overrun, and an array
that the code moves as a ``float4`` may be misaligned, which it is not once the optimiser has been at it.
"""

from collections.abc import Mapping
from dataclasses import replace

from gpunb._kernels.code.dataflow import registers
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.ptx import (
    LOCAL_ARRAY_PREFIX,
    Address,
    Function,
    Instruction,
    Literal,
    Operand,
    Register,
    Symbol,
    Variable,
)

Declaration = tuple[str, CType]

_FRAME_POINTERS = ("%SP@", "%SPL@")
_WIDEST_ACCESS = 16


def separate_local_arrays(function: Function, declared: Mapping[int, Declaration]) -> dict[str, Declaration]:
    """``declared`` is by offset in the frame. Returns the new variables' declarations, by their names."""
    moved = {
        range(offset, offset + ctype.size): f"{LOCAL_ARRAY_PREFIX}{offset} of {function.name}"
        for offset, (_, ctype) in declared.items()
        if ctype.size and _needs_own_variable(offset, ctype)
    }
    if not moved or not all(map(_names_its_offset, function.instructions)):
        return {}

    def own(base: Operand, offset: int) -> Symbol | None:
        places = moved.items() if _is_frame_pointer(base) else ()
        return next((Symbol(name, offset - span.start) for span, name in places if offset in span), None)

    def redirected(instruction: Instruction) -> Instruction:
        match instruction.opcode, instruction.operands:
            case "add", (result, base, Literal(int(offset))) if symbol := own(base, offset):
                return replace(instruction, opcode="mov", operands=(result, symbol))
        operands = tuple(
            Address(symbol, 0)
            if isinstance(each, Address) and (symbol := own(each.base, each.offset))
            else each
            for each in instruction.operands
        )
        return replace(instruction, operands=operands)

    function.body = [item if isinstance(item, str) else redirected(item) for item in function.body]
    for span, name in moved.items():
        function.variables[name] = Variable(name, "local", "b8", len(span), (), False)
    return {name: declared[span.start] for span, name in moved.items()}


def _needs_own_variable(offset: int, ctype: CType) -> bool:
    """A struct stays if it can, since the analyses follow values through the frame."""
    widest = min(ctype.size & -ctype.size, _WIDEST_ACCESS)
    holds_array = any(member.kind == "array" for _, _, member in ctype.fields)
    return ctype.kind == "array" or (holds_array and offset % widest > 0)


def _is_frame_pointer(operand: Operand) -> bool:
    return isinstance(operand, Register) and operand.key.startswith(_FRAME_POINTERS)


def _names_its_offset(instruction: Instruction) -> bool:
    """False if it uses the frame's address for a place that only the run will tell."""
    match instruction.opcode, instruction.operands:
        case "add", (_, _, Literal()):
            return True
        case _, (first, *others) if not _is_frame_pointer(first):
            plain = (each for each in others if not isinstance(each, Address))
            return not any(key.startswith(_FRAME_POINTERS) for key in registers(plain))
    return True
