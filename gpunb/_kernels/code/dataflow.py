"""Which registers an instruction reads and writes."""

from collections.abc import Iterable, Iterator

from gpunb._kernels.code.ptx import Address, Group, Instruction, Operand, Parameter, Register

#: The flag that ``add.cc`` sets and ``addc`` reads.
CARRY = Register("%carry:1")

_NO_RESULT = {"st", "red", "bra", "bar", "barrier", "nanosleep", "prefetch", "cp"}


def registers(operands: Iterable[Operand | None]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, Register):
            yield operand.key
        elif isinstance(operand, Group):
            yield from registers(operand.items)
        elif isinstance(operand, Address):
            yield from registers([operand.base])
        elif isinstance(operand, Parameter):
            yield from registers(operand.words)


def call_parts(call: Instruction) -> tuple[tuple[Operand, ...], Operand, tuple[Operand, ...]]:
    """The results, target and arguments of a ``call``."""
    first, *rest = call.operands
    results = first.items if isinstance(first, Group) else ()
    target, *rest = rest if isinstance(first, Group) else call.operands
    return results, target, rest[0].items if rest and isinstance(rest[0], Group) else ()


def reads_and_writes(instruction: Instruction) -> tuple[set[str], set[str]]:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode == "call":
        results, target, arguments = call_parts(instruction)
        return set(registers([target, *arguments])), set(registers(results))
    if opcode == "st" and isinstance(place := operands[0], Address) and isinstance(place.base, Parameter):
        words = set(registers([place.base]))
        # A struct is filled field by field, so each store keeps the rest.
        return set(registers(operands[1:])) | (words if place.offset or len(words) > 1 else set()), words
    outputs = 0 if opcode in _NO_RESULT and "red" not in instruction.modifiers else 1
    reads = set(registers([*operands[outputs:], instruction.guard]))
    writes = set(registers(operands[:outputs]))
    if opcode in ("addc", "subc", "madc"):
        reads.add(CARRY.key)
    if "cc" in instruction.modifiers:
        writes.add(CARRY.key)
    return reads, writes


def influenced_by(source: Instruction, instructions: Iterable[Instruction]) -> set[str]:
    """The registers that ``instructions``, run in any order, can compute from the result of ``source``."""
    effects = [reads_and_writes(instruction) for instruction in instructions]
    influenced = reads_and_writes(source)[1]
    while more := {key for reads, writes in effects if reads & influenced for key in writes} - influenced:
        influenced |= more
    return influenced
