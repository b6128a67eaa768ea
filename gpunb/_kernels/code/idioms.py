"""Finds loads that only look like faults, by where their addresses come from and their values go."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from gpunb._kernels.code.dataflow import call_parts, influenced_by, reads_and_writes, registers
from gpunb._kernels.code.flow import Graph
from gpunb._kernels.code.ptx import Address, Instruction, Literal, Operand


def polling_loads(graph: Graph) -> Iterator[Instruction]:
    """Volatile loads that decide when a loop ends, as in ``while (*flag == 0);``."""
    for loop in graph.loops:
        instructions = [instruction for block in loop for instruction in block.instructions]
        exits = set(registers(b.end.guard for b in loop if b.end and not loop.issuperset(b.successors)))
        for load in instructions:
            if (
                load.opcode == "ld"
                and "volatile" in load.modifiers
                and exits & influenced_by(load, instructions)
            ):
                yield load


def first_guesses(graph: Graph, compares_and_swaps: Callable[[Instruction], bool]) -> Iterator[Instruction]:
    """Loads that only seed a retry loop around ``atomicCAS``, where a stale value costs one more turn."""
    expected: set[str] = set()
    for block in set().union(*graph.loops):
        for instruction in filter(compares_and_swaps, block.instructions):
            arguments = (
                call_parts(instruction)[2] if instruction.opcode == "call" else instruction.operands[1:]
            )
            expected.update(registers(arguments[1:2]))
    if not expected:
        return
    # Only copies and calls such as __float_as_int: a value that was computed with is more than a guess.
    instructions = [instruction for block in graph.blocks for instruction in block.instructions]
    copies = [
        instruction
        for instruction in instructions
        if (instruction.opcode in ("mov", "call") or "param" in instruction.modifiers)
        and not compares_and_swaps(instruction)
    ]
    for load in instructions:
        if load.opcode == "ld" and reads_and_writes(load)[1] and expected & influenced_by(load, copies):
            yield load


def padding_loads(graph: Graph) -> Iterator[Instruction]:
    """Loads in the copy of a struct that may fetch nothing but its padding.

    A copy is a burst of loads from one address, or for a large struct a loop of one block, which no loop in
    the source becomes.
    """
    copy_loops = [loop for loop in graph.loops if len(loop) == 1]
    for block in graph.blocks:
        stored = set(registers(each.operands[1] for each in block.body if each.opcode == "st"))
        for loads in _bursts(block.body):
            first = min(offset for offset, _ in loads)  # A struct never starts with padding.
            for offset, load in loads:
                copied = load.modifiers[-1] == "u8" or stored.issuperset(registers(load.operands[:1]))
                if {block} in copy_loops or (offset > first and copied and load.modifiers[-1][0] != "f"):
                    yield load


def _bursts(body: list[Instruction]) -> Iterator[list[tuple[int, Instruction]]]:
    """Loads at fixed offsets from one address, with no store between them."""
    origins: dict[Operand, tuple[Operand, int]] = {}
    by_origin: dict[Operand, list[tuple[int, Instruction]]] = defaultdict(list)
    for instruction in body:
        match instruction.opcode, instruction.operands:
            case "add", (result, base, Literal(int(offset))):
                origin, start = origins.get(base, (base, 0))
                origins[result] = origin, start + offset
            case "ld", (_, Address(base, offset), *_):
                origin, start = origins.get(base, (base, 0))
                by_origin[origin].append((start + offset, instruction))
            case "st", _:
                yield from by_origin.values()
                by_origin.clear()
    yield from by_origin.values()
