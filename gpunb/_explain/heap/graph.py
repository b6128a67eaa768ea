"""What each object reaches, and what dropping references would free."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from gpunb._core import native
from gpunb._explain.heap.blocks import Blocks, Tally
from gpunb._explain.heap.walk import HeapWalk
from gpunb._libraries.roles import BlockId
from gpunb._record.recorder import Recorder
from gpunb._reports.holders import GRAPHS
from gpunb._reports.profile import OTHER, WEIGHTS

#: Objects visited while working out the rows, which may be many times over.
MAX_STEPS = 1_000_000_000
#: A smaller block is not asked how much of it is in use.
MIN_PINNED_BYTES = 16 << 10

#: As a reference's holder: a namespace, or a running frame. As its target: all that the holder refers to.
OUTSIDE = EVERYTHING = -1


class TooManySteps(Exception):
    pass


class Reference(NamedTuple):
    holder: int
    target: int


class Reach(NamedTuple):
    #: Without the weights and inputs that it reaches only through an autograd graph.
    own: Blocks
    whole: Blocks
    #: By device.
    arrays: dict[str, int]


class HeapGraph:
    """Nodes are indexes into ``objects``."""

    def __init__(self, recorder: Recorder, barriers: list[Any], running: list[Any]) -> None:
        self.inspectors = recorder.inspectors
        self.walk = walk = HeapWalk(recorder, barriers, running)
        self.objects, self.successors, self.table = walk.objects, walk.successors, walk.table
        self.nothing = Blocks(self.table)
        sizes = [block.size for block in self.table]
        self._by_device = Tally((block.device for block in self.table), sizes)
        self._devices = list({block.device for block in self.table})
        self.index = native.ReferenceIndex(
            self.successors, walk.outside, walk.blocks_at, sizes, list(walk.linked)
        )
        #: What only the garbage collector has yet to free.
        self.garbage = set(self.index.garbage)
        self._reaches: dict[tuple[int, ...], Reach] = {}
        self._freed: dict[tuple[Reference, ...], Blocks] = {}
        #: The blocks whose real owner was not found, so that nothing is known to free them.
        self._borrowed = Blocks.of(self.table, (n for n, block in enumerate(self.table) if block.is_borrowed))

        roots = [node for node, count in enumerate(walk.outside) if count]
        self._live = Blocks(self.table, self.index.blocks_reached(roots)[1])
        self._only_in_graphs = self._find_saved(roots)
        self.mapped_weights: set[BlockId] = set()
        #: For each block, what it is for.
        self.purposes = self._find_purposes()
        bases = self._find_bases()
        self.index.label_arrays(
            {
                node: self._devices.index(self.table[block].device)
                for node, (_, block) in walk.arrays.items()
                if node not in bases
            }
        )
        #: For each block that has views, the method of theirs that copies them.
        self.copy_methods: dict[int, str] = {}
        #: For each block that only small views keep alive, how much of it they use.
        self.used_by_views = self._find_pinned(n for n in walk.arrays if n not in bases or walk.outside[n])

    def _find_saved(self, roots: list[int]) -> Blocks:
        if not self.walk.linked:
            return self.nothing
        direct = self.index.blocks_reached([*roots, *(self.garbage - self.walk.linked)])[0]
        saved = self.index.blocks_reached(list(self.walk.linked))[1]
        return Blocks(self.table, saved) - Blocks(self.table, direct)

    def _find_purposes(self) -> list[str]:
        purposes = [OTHER] * len(self.table)
        for index in self._only_in_graphs.indexes():
            purposes[index] = GRAPHS
        for inspector in self.inspectors:
            for block, purpose in inspector.purposes(self.objects):
                if block in self.walk.indexes:
                    purposes[self.walk.indexes[block]] = purpose
                elif purpose == WEIGHTS:
                    self.mapped_weights.add(block)
        return purposes

    def _find_bases(self) -> set[int]:
        """The arrays that no object but their views refers to."""
        arrays = self.walk.arrays
        as_base = Counter(
            target
            for node, (_, block) in arrays.items()
            for target in self.successors[node]
            if target in arrays and arrays[target][1] == block
        )
        referrers = Counter(chain.from_iterable(self.successors)) if as_base else as_base
        return {node for node, count in as_base.items() if count == referrers[node]}

    def _find_pinned(self, arrays: Iterable[int]) -> dict[int, int]:
        used: dict[int, int] = {}
        for node in arrays:
            inspector, index = self.walk.arrays[node]
            size = self.table[index].size
            if size >= MIN_PINNED_BYTES and used.get(index, 0) * 2 < size and node not in self.garbage:
                self.copy_methods[index] = inspector.copy_method
                own = inspector.describe_array(self.objects[node])[2]
                used[index] = used.get(index, 0) + (size if own is None else own)
        # Copying a view frees nothing while a graph or a variable has the block too.
        others = (n for n, count in enumerate(self.walk.outside) if count or n in self.walk.linked)
        held = {
            index for node in others if node not in self.walk.arrays for index in self.walk.blocks_at[node]
        }
        return {
            index: size
            for index, size in used.items()
            if size * 2 < self.table[index].size
            and self.purposes[index] == OTHER
            and not (index in held or self.table[index].is_borrowed)
        }

    def check_steps(self) -> None:
        if self.index.steps > MAX_STEPS:
            raise TooManySteps

    def node_of(self, value: object) -> int | None:
        return self.walk.nodes.get(id(value))

    def sizes(self, blocks: Blocks) -> dict[str, int]:
        """By device."""
        return {device: total.bytes for device, total in self._by_device(blocks).items()}

    def size(self, blocks: Blocks) -> int:
        return sum(self.sizes(blocks).values())

    def reach(self, starts: Iterable[int]) -> Reach:
        if (key := tuple(starts)) not in self._reaches:
            self.check_steps()
            direct, everything, arrays = self.index.blocks_reached(key)
            own, whole = Blocks(self.table, direct), Blocks(self.table, everything)
            counts = dict(zip(self._devices, arrays, strict=False))
            self._reaches[key] = Reach(own | (whole & self._only_in_graphs), whole, counts)
        return self._reaches[key]

    def garbage_blocks(self) -> Blocks:
        return self.reach(self.garbage).whole - self._live - self._borrowed

    def freed_by(self, dropped: Iterable[Reference]) -> Blocks:
        """The blocks that would go, once garbage was collected, if these references went."""
        if (key := tuple(dropped)) not in self._freed:
            self.check_steps()
            self._freed[key] = Blocks(self.table, self.index.freed_by(key)) - self._borrowed
        return self._freed[key]
