"""Finds loads that only look like faults, by where their addresses come from and their values go."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from gpunb._kernels.code.dataflow import call_parts, influenced_by, reads_and_writes, registers
from gpunb._kernels.code.flow import Graph
from gpunb._kernels.code.ptx import Address, Instruction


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
    """Byte loads in the copy of a struct, which takes its padding along. A copy's loads share one address."""
    for block in graph.blocks:
        by_base = defaultdict(list)
        for load in block.body:
            if load.opcode == "ld" and isinstance(place := load.operands[1], Address):
                by_base[place.base].append(load)
        for loads in by_base.values():
            yield from (load for load in loads if load.modifiers[-1] == "u8" and len(loads) > 1)
