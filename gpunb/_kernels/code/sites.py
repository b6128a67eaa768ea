"""Finds the barriers, shared-memory accesses and loops that a launch could reach in the user's own code."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gpunb._kernels.code.dataflow import call_parts, flow_of_values, reads_and_writes, registers, stack_slot
from gpunb._kernels.code.flow import Block, Graph, Loop
from gpunb._kernels.code.ptx import (
    Address,
    Function,
    Instruction,
    Literal,
    Operand,
    Parameter,
    Register,
    Symbol,
)

_MOVES_ADDRESS = {"mov", "cvt", "cvta", "add", "sub", "mad", "selp", "and", "or"}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(frozen=True)
class Sites:
    #: By line, the blocks of which any one runs that line's barrier, or its access.
    barriers: dict[int, set[Block]]
    shared_accesses: dict[int, set[Block]]
    loops: list[Loop]


def find_sites(
    functions: Mapping[str, Function],
    kernel: str,
    graph_of: Callable[[str], Graph],
    shared_names: set[str],
    may_synchronise: Callable[[Instruction], bool],
) -> Sites:
    """A call into a library counts as what the callee does. Code that constants rule out is left out."""
    own = {name for name, function in functions.items() if any(i.line for i in function.instructions)}
    accesses = _shared_accesses(functions, own, shared_names) if shared_names else set()
    sites = Sites(defaultdict(set), defaultdict(set), [])
    wanted = [kernel]
    possible_in = _possible_in_each(functions, own, kernel, graph_of)
    for name in wanted:
        graph, possible = graph_of(name), possible_in[name]
        sites.loops.extend(loop for loop in graph.loops if loop.latch in possible and loop.latch.line)
        for block in possible:
            for instruction in block.instructions:
                callee = _callee(instruction)
                if callee in own:
                    wanted += [callee] * (callee not in wanted)
                elif instruction.line and may_synchronise(instruction):
                    sites.barriers[instruction.line].add(block)
                elif instruction.line and (instruction.line, instruction.operands) in accesses:
                    sites.shared_accesses[instruction.line].add(block)
        if name == kernel:  # A library can call back into the user's code, as CUB calls an operator.
            called = {_callee(i) for each in own for i in functions[each].instructions}
            wanted += sorted(own - called - {kernel})
    return sites


def _callee(instruction: Instruction) -> str:
    target = call_parts(instruction)[1] if instruction.opcode == "call" else None
    return target.name if isinstance(target, Symbol) else ""


def _shared_accesses(
    functions: Mapping[str, Function], own: set[str], names: set[str]
) -> set[tuple[int, tuple[Operand, ...]]]:
    """The line and operands of each access through an address computed from a shared variable's."""
    pointers: dict[str, set[str]] = defaultdict(set)
    found = set()
    known = -1
    while known < (known := sum(map(len, pointers.values()))):
        for name in own:
            here = pointers[name]
            for instruction in functions[name].instructions:
                opcode, operands = instruction.opcode, instruction.operands
                if (callee := _callee(instruction)) in functions:
                    results, _, arguments = call_parts(instruction)
                    pairs = zip(registers(arguments), registers(functions[callee].parameters), strict=False)
                    passed = {parameter for argument, parameter in pairs if argument in here}
                    pointers[callee] |= passed
                    if passed and callee not in own:
                        found.add((instruction.line, operands))
                    if not pointers[callee].isdisjoint(registers(functions[callee].results)):
                        here.update(registers(results))
                elif opcode in _MOVES_ADDRESS or "param" in instruction.modifiers or stack_slot(instruction):
                    reads, writes = flow_of_values(instruction)
                    if reads & here or any(isinstance(o, Symbol) and o.name in names for o in operands):
                        here |= writes
                elif any(
                    isinstance(place, Address)
                    and (
                        place.base.name in names
                        if isinstance(place.base, Symbol)
                        else here & {*registers([place])}
                    )
                    for place in operands
                ):
                    found.add((instruction.line, operands))
    return found


def _possible_in_each(
    functions: Mapping[str, Function], own: set[str], kernel: str, graph_of: Callable[[str], Graph]
) -> dict[str, set[Block]]:
    """By function. A constant argument counts where a function has just one call."""
    calls = [
        (caller, each) for caller in functions for each in functions[caller].instructions if _callee(each)
    ]
    counts = Counter(_callee(each) for _, each in calls)
    only_call = {_callee(each): (caller, each) for caller, each in calls if counts[_callee(each)] == 1}
    found: dict[str, set[Block]] = {}
    values: dict[str, dict[str, int | None]] = {}

    def visit(name: str) -> None:
        values[name] = {}
        if name in only_call and (caller := only_call[name][0]) in own:
            if caller not in values:
                visit(caller)
            arguments = registers(call_parts(only_call[name][1])[2])
            passed = map(values[caller].get, arguments)
            values[name].update(zip(registers(functions[name].parameters), passed, strict=False))
        found[name] = _possible_blocks(graph_of(name), values[name])

    for name in own | {kernel}:
        if name not in values:
            visit(name)
    return found


def _possible_blocks(graph: Graph, values: dict[str, int | None]) -> set[Block]:
    """``-G`` keeps the arms of ``if (BLOCK >= 512)`` that can never run, behind a constant test.

    It adds to ``values``, which has ``None`` for a register that can hold several.
    """
    possible = {graph.blocks[0]}
    state = None
    while state != (state := (len(possible), dict(values))):
        for block in graph.blocks:
            if block in possible:
                for instruction in block.instructions:
                    for key in reads_and_writes(instruction)[1]:
                        value = _constant(instruction, values)
                        values[key] = value if values.get(key, value) == value else None
                possible.update(_possible_successors(block, values))
    return possible


def _possible_successors(block: Block, values: Mapping[str, int | None]) -> Iterator[Block]:
    guard = block.end and block.end.guard
    if guard and (value := values.get(guard.key)) is not None:
        yield block.successors[bool(value) == guard.negated]
    else:
        yield from block.successors


def _constant(instruction: Instruction, values: Mapping[str, int | None]) -> int | None:
    def value_of(operand: Operand) -> int | None:
        if isinstance(operand, Literal) and isinstance(operand.value, int):
            return int(bool(operand.value)) if "pred" in instruction.modifiers else operand.value
        return values.get(operand.key) if isinstance(operand, Register) and not operand.negated else None

    match instruction.opcode, instruction.operands:
        case "st", (Address(Parameter(size=4), 0), source):
            return value_of(source)
        case "ld", (_, Address(Parameter(size=4) as parameter, 0)) if instruction.modifiers[-1].endswith(
            "32"
        ):
            return value_of(parameter.words[0])
    if not instruction.operands or not isinstance(instruction.operands[0], Register):
        return None
    match instruction.opcode, instruction.modifiers, list(map(value_of, instruction.operands[1:])):
        case "mov", _, [int(value)]:
            return value
        case "not", ("pred",), [int(value)]:
            return int(not value)
        case "setp", (comparison, _), [int(a), int(b)] if comparison in _COMPARISONS and min(a, b) >= 0:
            return int(_COMPARISONS[comparison](a, b))
    return None
