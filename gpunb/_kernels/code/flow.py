"""A function as a control-flow graph, numbered so that running the lowest block first reconverges threads."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpunb._kernels.code.dataflow import reads_and_writes, registers
from gpunb._kernels.code.ptx import Function, Instruction, Literal, Parameter, Register, Symbol

#: The tensor cores' instructions, which a whole warp runs together.
MATRIX_OPCODES = {"wmma", "mma", "ldmatrix"}
#: Instructions at which a thread may have to wait for others.
MEETINGS = {"bar", "barrier", "shfl", "vote", "match", "redux", *MATRIX_OPCODES}
_ENDS_BLOCK = MEETINGS | {"bra", "ret", "exit", "trap", "call"}


@dataclass(eq=False)
class Block:
    #: Its place in the PTX, which with ``-G`` follows the source.
    position: float
    line: int = 0
    body: list[Instruction] = field(default_factory=list)
    #: ``None`` for a plain jump to the only successor.
    end: Instruction | None = None
    #: After a conditional branch: where it goes when taken, and when not.
    successors: list["Block"] = field(default_factory=list)
    order: int = 0
    #: Every iteration of a loop ends in its one latch.
    is_latch: bool = False
    #: For the block through which threads enter a loop: that loop's latch.
    enters: "Block | None" = None
    #: Set where a thread commits to a ``return`` statement, with no barrier on the way: that statement's
    #: line.
    return_line: int = 0
    #: Registers that count the iterations of the surrounding loops that hold a barrier.
    counters: tuple[Register, ...] = ()
    live_in: frozenset[str] = frozenset()
    #: Live just before ``end``.
    live_at_end: frozenset[str] = frozenset()
    #: Whether the block before it in running order is the only way here.
    is_sequel: bool = False
    #: The code from here on, as the interpreter has translated it.
    translation: Any = None

    @property
    def instructions(self) -> list[Instruction]:
        return [*self.body, self.end] if self.end else self.body


@dataclass(frozen=True)
class Loop:
    #: Without the latch.
    members: set[Block]
    latch: Block
    has_barrier: bool
    #: Whether its body runs before the first test, as in ``do ... while``.
    tests_last: bool


@dataclass
class Graph:
    function: Function
    #: In running order; the first is the entry.
    blocks: list[Block]
    loops: list[Loop]
    #: Those whose address is taken, which puts them on the stack.
    addressed_parameters: list[Parameter]


def build_graph(
    function: Function, may_synchronise: Callable[[Instruction], bool], says_return: Callable[[int], bool]
) -> Graph:
    """``may_synchronise`` tells whether an instruction is a block's barrier, or a call that can reach one.

    ``says_return`` tells whether a line's text holds that word.
    """
    blocks = _split(function)
    _mark_returns(blocks, may_synchronise, says_return)
    nest = _LoopNest(blocks, may_synchronise, function.loop_branches)
    ordered = list(nest.arrange(set(blocks), None))
    predecessors = _predecessors(ordered)
    for order, block in enumerate(ordered):
        block.order, block.is_sequel = order, order > 0 and predecessors[block] == [ordered[order - 1]]
    _find_live_registers(function, ordered)
    moved = {each.operands[1] for block in ordered for each in block.body if each.opcode in ("mov", "cvta")}
    return Graph(function, ordered, nest.loops, [p for p in function.parameters if p in moved])


def _without_guards(body: list[Instruction | str]) -> Iterator[Instruction | str]:
    """Turns ``@p op`` into a branch around ``op``, so that only branches are conditional."""
    for index, item in enumerate(body):
        if isinstance(item, str) or item.guard is None or item.opcode == "bra":
            yield item
        else:
            label = f"skip@{index}"
            yield Instruction(
                "bra", (), (Symbol(label),), item.line, replace(item.guard, negated=not item.guard.negated)
            )
            yield replace(item, guard=None)
            yield label


def _split(function: Function) -> list[Block]:
    blocks = [Block(0), Block(1)]  # The entry stays empty, and so outside any loop.
    labels: dict[str, Block] = {}
    for item in [*_without_guards(function.body), Instruction("ret", (), (), 0)]:
        if blocks[-1].end or (isinstance(item, str) and blocks[-1].body):
            blocks.append(Block(len(blocks)))
        block = blocks[-1]
        if isinstance(item, str):
            labels[item] = block
            continue
        block.line = item.line
        if item.opcode in _ENDS_BLOCK:
            block.end = item
        else:
            block.body.append(item)
    for block, following in itertools.pairwise(blocks):
        end = block.end
        if end and end.opcode == "bra":
            assert isinstance(end.operands[0], Symbol)
            block.successors = [labels[end.operands[0].name], *([following] if end.guard else [])]
        elif not end or end.opcode not in ("ret", "exit", "trap"):
            block.successors = [following]
    live = reachable(blocks[0], lambda block: block.successors)
    return [block for block in blocks if block in live]


def reachable(start: Block, neighbours: Callable[[Block], list[Block]]) -> set[Block]:
    seen, frontier = {start}, [start]
    while frontier:
        for neighbour in neighbours(frontier.pop()):
            if neighbour not in seen:
                seen.add(neighbour)
                frontier.append(neighbour)
    return seen


def _predecessors(blocks: list[Block]) -> dict[Block, list[Block]]:
    found: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            found[successor].append(block)
    return found


def _mark_returns(
    blocks: list[Block], may_synchronise: Callable[[Instruction], bool], says_return: Callable[[int], bool]
) -> None:
    """Finds the arms of branches that end in ``return``, as opposed to running on to the closing brace.

    A function with ``return`` statements ends in a bare ``ret`` that has no source position. The block just
    above it is the closing brace, and every other jump to it is a ``return``. So it is with a function that
    ends by inlining such a one, but there only the text tells the jumps from those that end an ``if``.
    """
    last = blocks[-1]
    if last.body or not last.end or last.end.opcode != "ret":
        return
    predecessors = _predecessors(blocks)
    jumps = [block.end for block in predecessors[last] if block is not blocks[-2]]
    if last.end.located and not (
        jumps and all(j and not j.guard and j.line != blocks[-2].line and says_return(j.line) for j in jumps)
    ):
        return

    def reaching(targets: list[Block]) -> set[Block]:
        start = Block(0)
        return reachable(start, lambda block: targets if block is start else predecessors[block])

    barriers = [block for block in blocks if block.end and may_synchronise(block.end)]
    closing_brace = [blocks[-2]] if last in blocks[-2].successors else []
    not_returning = reaching(barriers + closing_brace)
    for block in blocks[:-1]:
        if block not in not_returning and not not_returning.isdisjoint(predecessors[block]):
            arm = reachable(block, lambda each: each.successors)
            block.return_line = min((each.line for each in arm if last in each.successors), default=0)


class _LoopNest:
    """Takes loops apart from the outside in, as strongly connected components, which copes with ``goto``."""

    def __init__(
        self,
        blocks: list[Block],
        may_synchronise: Callable[[Instruction], bool],
        loop_branches: Mapping[Instruction, range] | None,
    ) -> None:
        self._blocks = list(blocks)
        self._loop_branches = loop_branches
        self._may_synchronise = may_synchronise
        self.loops: list[Loop] = []

    def arrange(self, region: set[Block], header: Block | None) -> Iterator[Block]:
        """Yields ``region`` in topological order, each loop in one piece, ignoring jumps to ``header``."""

        def successors(block: Block) -> list[Block]:
            return [s for s in block.successors if s in region and s is not header]

        components = _components(region, successors)
        component_of = {block: index for index, component in enumerate(components) for block in component}
        targets = [
            {component_of[s] for block in component for s in successors(block)} - {index}
            for index, component in enumerate(components)
        ]
        waiting_for = [0] * len(components)
        for target in itertools.chain.from_iterable(targets):
            waiting_for[target] += 1
        first = [min(component, key=lambda block: block.position) for component in components]
        rank = [(block.position, index) for index, block in enumerate(first)]
        ready = sorted(rank[index] for index, count in enumerate(waiting_for) if not count)
        while ready:
            index = heapq.heappop(ready)[1]
            if len(components[index]) > 1 or first[index] in successors(first[index]):
                yield from self._arrange_loop(components[index], first[index])
            else:
                yield first[index]
            for target in targets[index]:
                waiting_for[target] -= 1
                if not waiting_for[target]:
                    heapq.heappush(ready, rank[target])

    def _arrange_loop(self, members: set[Block], top: Block) -> Iterator[Block]:
        entries = [s for b in self._blocks if b not in members for s in b.successors if s in members]
        header = min(entries, key=lambda block: block.position, default=top)
        bottom = max(block.position for block in members)
        latch = Block(bottom + 0.5, header.line, successors=[header], is_latch=True, counters=header.counters)
        preheader = Block(top.position - 0.5, header.line, successors=[header], counters=header.counters)
        preheader.enters = latch
        tests_last = all(not members.issuperset(b.successors) for b in members if header in b.successors)
        in_source = members | self._last_arms(members, top.position, bottom)
        for block in self._blocks:
            detour = latch if block in members else preheader
            block.successors = [detour if s is header else s for s in block.successors]
        self._blocks += [preheader, latch]
        has_barrier = any(block.end and self._may_synchronise(block.end) for block in in_source)
        self.loops.append(Loop(members, latch, has_barrier, tests_last))
        if has_barrier:
            counter = Register(f"%iteration{len(self.loops)}:32")
            preheader.body = [Instruction("mov", ("u32",), (counter, Literal(0)), header.line)]
            latch.body = [Instruction("add", ("u32",), (counter, counter, Literal(1)), header.line)]
            for block in in_source:
                block.counters += (counter,)
        yield preheader
        yield from self.arrange(members | {latch}, header)

    def _last_arms(self, members: set[Block], top: float, bottom: float) -> set[Block]:
        """An arm that ends in ``break`` never loops, but in the source it is still part of an iteration."""
        if self._loop_branches is None:
            return {block for block in self._blocks if top < block.position < bottom}
        lines = {line for block in members if block.end for line in self._loop_branches.get(block.end, ())}
        # What comes before the loop on its first line is no part of it.
        after = reachable(next(iter(members)), lambda block: [] if block.is_latch else block.successors)
        return {block for block in after if block.line in lines}


def _components(region: set[Block], successors: Callable[[Block], list[Block]]) -> list[set[Block]]:
    """Strongly connected components, by Kosaraju's method."""
    finished: list[Block] = []
    predecessors: dict[Block, list[Block]] = {block: [] for block in region}
    seen: set[Block] = set()
    stack: list[tuple[Block | None, Iterator[Block]]] = [(None, iter(region))]
    while stack:
        block, children = stack[-1]
        child = next(children, None)
        if child is None:
            stack.pop()
            finished += [block] if block else []
            continue
        if block:
            predecessors[child].append(block)
        if child not in seen:
            seen.add(child)
            stack.append((child, iter(successors(child))))
    components = []
    for block in reversed(finished):
        if block in seen:
            components.append(reachable(block, lambda b: [p for p in predecessors[b] if p in seen]))
            seen.difference_update(components[-1])
    return components


def _find_live_registers(function: Function, blocks: list[Block]) -> None:
    effects = {}
    for block in blocks:
        needed: set[str] = set()
        overwritten: set[str] = set()
        for reads, writes in map(reads_and_writes, block.body):
            needed |= reads - overwritten
            overwritten |= writes
        end_reads, end_writes = reads_and_writes(block.end) if block.end else (set(), set())
        if block.end and block.end.opcode != "bra":
            end_reads |= set(registers(function.results if block.end.opcode == "ret" else block.counters))
        effects[block] = needed, overwritten, end_reads, end_writes
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            needed, overwritten, end_reads, end_writes = effects[block]
            after = frozenset[str]().union(*(successor.live_in for successor in block.successors))
            block.live_at_end = after - end_writes | end_reads
            live_in = block.live_at_end - overwritten | needed
            changed |= live_in != block.live_in
            block.live_in = live_in
