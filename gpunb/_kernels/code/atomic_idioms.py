"""Finds the uses of atomics whose races with ordinary accesses do no harm."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Literal

from gpunb._kernels.code.dataflow import (
    call_parts,
    flow_of_values,
    influenced_by,
    is_copy,
    registers,
)
from gpunb._kernels.code.flow import Block, Graph, reachable
from gpunb._kernels.code.ptx import Address, Function, Instruction, Operand

Test = Callable[[Instruction], bool]

_EFFECTS = {"st", "atom", "red", "call", "cp", "bar", "barrier"}
_MAX_ADDRESS_DEPTH = 12


def fate_of_result(
    source: Instruction, function: Function, acts: Test
) -> Literal["used", "returned", "dropped"]:
    """``acts`` tells an instruction that does more than copy, or a call that can reach one."""
    instructions = function.instructions
    held = influenced_by(source, (each for each in instructions if not acts(each)))
    if any(flow_of_values(each)[0] & held for each in instructions if acts(each)):
        return "used"
    return "dropped" if held.isdisjoint(registers(function.results)) else "returned"


def early_looks(graph: Graph, is_atomic: Test, is_idempotent: Test) -> Iterator[Instruction]:
    """Loads that only decide whether an atomic on the same cell is worth trying.

    The atomic must have the last word: its result is tested again, or it is all that the load guards and
    doing it in vain changes nothing, as in ``if (v > *most) atomicMax(most, v)``.
    """
    atomics = [(each, block) for block in graph.blocks for each in block.instructions if is_atomic(each)]
    if not atomics:
        return
    instructions = [each for block in graph.blocks for each in block.instructions]
    branches = [(block, block.end.guard.key) for block in graph.blocks if block.end and block.end.guard]
    computations = [each for each in instructions if not _has_effect(each)]
    cell_of = _cell_namer(instructions)
    loads = [(each, cell_of(each)) for each in instructions if each.opcode == "ld" and not is_copy(each)]
    for atomic, home in atomics:
        cell = cell_of(atomic)
        for load in (each for each, read in loads if read == cell):
            derived = influenced_by(load, computations)
            acting = (each for each in instructions if _has_effect(each))
            tests = [block for block, guard in branches if guard in derived]
            if not tests or any(flow_of_values(each)[0] & derived for each in acting):
                continue
            if not derived.isdisjoint(registers(graph.function.results)):
                continue
            result = influenced_by(atomic, computations)
            is_retested = any(guard in result for _, guard in branches)
            arms = [[_before_any_effect(arm) for arm in test.successors] for test in tests]
            ends = {
                block
                for block in _before_any_effect(home.successors[0])
                if block is not home and not _is_passage(block)
            }
            is_all = is_idempotent(atomic) and all(ends <= one | other for one, other in arms)
            if (is_retested or is_all) and all(home in one | other for one, other in arms):
                yield load


def _has_effect(instruction: Instruction) -> bool:
    return instruction.opcode in _EFFECTS and not is_copy(instruction)


def _is_passage(block: Block) -> bool:
    return bool(block.successors) and not any(map(_has_effect, block.instructions))


def _before_any_effect(start: Block) -> set[Block]:
    """The blocks up to and with the first that writes memory, calls or waits."""
    return reachable(start, lambda block: block.successors if _is_passage(block) else [])


def _cell_namer(instructions: list[Instruction]) -> Callable[[Instruction], Hashable]:
    """Gives equal names to the addresses of two accesses if they are computed alike."""
    written = [(key, each) for each in instructions for key in flow_of_values(each)[1]]
    counts = Counter(key for key, _ in written)
    definitions = {key: each for key, each in written if counts[key] == 1}

    def name(operand: Operand, depth: int) -> Hashable:
        if isinstance(operand, Address):
            return name(operand.base, depth), operand.offset
        definition = definitions.get(next(registers([operand]), ""))
        if not definition or not depth or _has_effect(definition):
            return operand
        match definition.opcode, definition.operands:
            case "mov" | "cvta" | "st", (_, source):
                return name(source, depth)
        return definition.mnemonic, *(name(each, depth - 1) for each in definition.operands[1:])

    def cell(access: Instruction) -> Hashable:
        places = [Address(each, 0) for each in call_parts(access)[2][:1]] if access.opcode == "call" else []
        place = next((each for each in (*places, *access.operands) if isinstance(each, Address)), None)
        if place is None:
            return access
        match name(place.base, _MAX_ADDRESS_DEPTH):
            case ("add.s64", base, offset) if not place.offset:
                return base, getattr(offset, "value", offset)
            case base:
                return base, place.offset

    return cell
