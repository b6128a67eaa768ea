"""Finds accesses that are not what they look like, by where their addresses come from and their values go."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from gpunb._kernels.code.dataflow import (
    call_parts,
    closure,
    flow_of_values,
    influenced_by,
    is_copy,
    reads_and_writes,
    registers,
    steady_in,
)
from gpunb._kernels.code.flow import MEETINGS, Graph
from gpunb._kernels.code.ptx import Address, Function, Instruction, Literal, Operand, Symbol


def _is_volatile_load(instruction: Instruction) -> bool:
    return instruction.opcode == "ld" and "volatile" in instruction.modifiers


def _volatile_loads(instruction: Instruction, functions: Mapping[str, Function]) -> list[Instruction]:
    """The instruction itself, or those of a helper that it calls and that only looks at memory."""
    if instruction.opcode != "call":
        return [instruction] * _is_volatile_load(instruction)
    target = call_parts(instruction)[1]
    body = (
        functions[target.name].instructions if isinstance(target, Symbol) and target.name in functions else []
    )
    acts = any(each.opcode in MEETINGS or (each.opcode == "st" and not is_copy(each)) for each in body)
    return [] if acts else list(filter(_is_volatile_load, body))


def polling_loads(graph: Graph, functions: Mapping[str, Function], has_fences: bool) -> Iterator[Instruction]:
    """Volatile loads that a loop waits on, as in ``while (*flag == 0);``.

    Such a loop repeats one test until memory changes. Where fences show that threads signal each other, it is
    enough that the load decides when the loop ends: a scan's look-back waits for one tile after another.
    """
    everything = [instruction for block in graph.blocks for instruction in block.instructions]
    copies = list(filter(is_copy, everything))
    polled: set[str] = set()
    for loop in (each.members for each in graph.loops):
        instructions = [instruction for block in loop for instruction in block.instructions]
        looks = [each for each in instructions if _volatile_loads(each, functions)]
        if not looks:
            continue
        tests = set(filter(steady_in(instructions), registers(b.end.guard for b in loop if b.end)))
        if has_fences:
            tests.update(registers(b.end.guard for b in loop if b.end and not loop.issuperset(b.successors)))
        for look in looks:
            if tests & influenced_by(look, instructions):
                polled |= influenced_by(look, copies)
                yield from _volatile_loads(look, functions)
    # The first look can come before the loop: `f = *flag; while (!f) f = *flag;`.
    for look in everything if polled else ():
        if (loads := _volatile_loads(look, functions)) and polled & influenced_by(look, copies):
            yield from loads


def first_guesses(graph: Graph, compares_and_swaps: Callable[[Instruction], bool]) -> Iterator[Instruction]:
    """Loads that only seed a retry loop around ``atomicCAS``, where a stale value costs one more turn."""
    expected: set[str] = set()
    for block in set().union(*(loop.members for loop in graph.loops)):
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
        each
        for each in instructions
        if (is_copy(each) or each.opcode == "call") and not compares_and_swaps(each)
    ]
    for load in instructions:
        if load.opcode == "ld" and reads_and_writes(load)[1] and expected & influenced_by(load, copies):
            yield load


def stores_of_own_data(graph: Graph) -> dict[Instruction, frozenset[str]]:
    """Stores to a cell that all share, of a value from each "thread"'s own element or each "block"'s.

    Where those values are equal, that is the data's doing. A call may make them equal, as a shuffle does.
    """
    instructions = [instruction for block in graph.blocks for instruction in block.instructions]
    stores = [each for each in instructions if each.opcode == "st" and not is_copy(each)]
    if not stores:
        return {}
    effects = {each: flow_of_values(each) for each in instructions}
    loads = [each for each in instructions if each.opcode == "ld" and not is_copy(each)]
    assignments = Counter(key for _, writes in effects.values() for key in writes)
    # What the arms of `c ? a : b` assign depends on `c`.
    choices = [
        ({end.guard.key}, {key for each in arm.body for key in effects[each][1] if assignments[key] > 1})
        for block in graph.blocks
        if (end := block.end) and end.guard
        for successor in block.successors
        for arm in (successor.successors[:1] if not successor.body else [successor])
    ]
    computations = [flow for each, flow in effects.items() if each.opcode not in {"call", *MEETINGS}]
    found: dict[Instruction, frozenset[str]] = {}
    for owner, index in (("thread", "%tid"), ("block", "%ctaid")):
        indices = {
            key
            for each, (_, writes) in effects.items()
            if any(
                isinstance(operand, Symbol) and operand.name.startswith(index) for operand in each.operands
            )
            for key in writes
        }
        varying = closure(indices, list(effects.values()))
        if fixed := [each for each in stores if varying.isdisjoint(registers(each.operands[:1]))]:
            own = {key for each in loads if effects[each][0] & varying for key in effects[each][1]}
            data = closure(own, computations + choices)
            for store in fixed:
                if not data.isdisjoint(registers(store.operands[1:])):
                    found[store] = found.get(store, frozenset()) | {owner}
    return found


def padding_loads(graph: Graph) -> Iterator[Instruction]:
    """Loads in the copy of a struct that may fetch nothing but its padding.

    A copy is a burst of loads from one address, or for a large struct a loop of one block, which no loop in
    the source becomes.
    """
    copy_loops = [loop.members for loop in graph.loops if len(loop.members) == 1]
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
