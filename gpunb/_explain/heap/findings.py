"""What a look at the heap finds, as plain data."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpunb._explain.heap.blocks import Blocks
from gpunb._explain.heap.classes import class_name
from gpunb._explain.heap.graph import HeapGraph
from gpunb._explain.heap.passes import PassCounter
from gpunb._libraries.roles import BlockId
from gpunb._reports.holders import GRAPHS, HolderKind, MappedWeights
from gpunb._reports.place import Place

#: Modules, classes, functions and discarded figures hold many small tables, which get no row below this.
MIN_INCIDENTAL_BYTES = 256 << 10
# Through the base class, which a subclass cannot override.
_MAX_LENGTH = vars(deque)["maxlen"]


class Sharing(NamedTuple):
    """Blocks that go only if all these variables do."""

    variables: tuple[str, ...]
    needs_hidden: bool
    frees: Blocks


@dataclass
class HolderFinding:
    """A holder on all devices. ``Holder`` explains the fields that the two share."""

    name: str
    kind: HolderKind
    reaches: Blocks
    frees: Blocks
    note: str = ""
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    type_name: str = ""
    expression: str | None = None
    deletion: str | None = None
    variable: str | None = None
    inside: str | None = None
    members: tuple[str, ...] = ()
    filled_at: Place | None = None
    adapters: tuple[str, ...] = ()
    graphs: int = 0
    #: For a list or a deque: how many items it has, and whether it has a ``maxlen``.
    length: int = 0
    has_max_length: bool = False
    #: If views pin its blocks: the method that copies them, and whether it is a list of only such arrays.
    copy_method: str = "copy"
    is_list_of_arrays: bool = False
    #: Both by device.
    arrays: dict[str, int] = field(default_factory=dict)
    sharings: dict[str, Sharing] = field(default_factory=dict)
    #: The name of the outermost container on its path.
    container: str | None = None
    #: False for a hidden holder that ``collect`` cannot drop.
    is_releasable: bool = True


@dataclass
class Census:
    """It refers to none of the user's objects."""

    #: Every block, with what it is for and, if only small views keep it, how much of it they use.
    table: list[BlockId]
    purposes: list[str]
    used_by_views: dict[int, int]
    #: All that some named holder reaches.
    found: Blocks
    #: What dropping the hidden references would free, and their names.
    freed_by_hidden: Blocks
    hidden_names: list[str] = field(default_factory=list)
    findings: list[HolderFinding] = field(default_factory=list)
    sharings: list[Sharing] = field(default_factory=list)
    mapped: list[MappedWeights] = field(default_factory=list)
    partial: str | None = None


class CensusWriter:
    def __init__(self, graph: HeapGraph) -> None:
        self.graph = graph
        self.census = Census(graph.table, graph.purposes, graph.used_by_views, graph.nothing, graph.nothing)
        self.census.partial = graph.walk.partial
        self._passes = PassCounter(graph)
        self._pinned = Blocks.of(graph.table, graph.used_by_views)
        self._in_graphs = self.blocks_for([GRAPHS])

    def blocks_for(self, purposes: Iterable[str]) -> Blocks:
        wanted = set(purposes)
        return Blocks.of(
            self.graph.table, (n for n, each in enumerate(self.graph.purposes) if each in wanted)
        )

    def describe(self, name: str, kind: HolderKind, nodes: tuple[int, ...], frees: Blocks) -> HolderFinding:
        """Of ``frees``, only what the nodes reach is put down to them."""
        reach = self.graph.reach(nodes)
        frees &= reach.whole
        finding = HolderFinding(name, kind, reach.own | frees, frees, arrays=reach.arrays)
        value = self.graph.objects[nodes[0]]
        finding.type_name = class_name(value)
        for inspector in self.graph.inspectors:
            if len(nodes) == 1 and issubclass(type(value), inspector.array_types):
                finding.shape, finding.dtype, _, finding.note = inspector.describe_array(value)
                finding.arrays = {
                    device: max(reach.arrays.get(device, 0), 1) for device in self.graph.sizes(reach.own)
                }
        if finding.reaches & self._in_graphs:
            finding.graphs = self._passes.count(nodes)
        for kind_of_sequence in (list, deque):
            if len(nodes) == 1 and issubclass(type(value), kind_of_sequence):
                finding.length = kind_of_sequence.__len__(value)
        finding.has_max_length = issubclass(type(value), deque) and _MAX_LENGTH.__get__(value) is not None
        if pinned := finding.reaches & self._pinned:
            self._describe_views(finding, value, pinned)
        return finding

    def _describe_views(self, finding: HolderFinding, value: Any, pinned: Blocks) -> None:
        """A view need not be of its block's library, as after ``.numpy()``."""
        finding.copy_method = method = self.graph.copy_methods[pinned.indexes()[0]]
        inspectors = (each for each in self.graph.inspectors if each.copy_method == method)
        kinds = tuple(kind for each in inspectors for kind in each.array_types)
        finding.is_list_of_arrays = type(value) is list and all(
            issubclass(type(each), kinds) for each in value
        )

    def add(self, finding: HolderFinding, note: str = "") -> HolderFinding:
        finding.note = "; ".join(filter(None, [note, finding.note]))
        if finding.reaches:
            self.census.findings.append(finding)
            self.census.found |= finding.reaches
        return finding

    def is_worth_a_row(self, blocks: Blocks) -> bool:
        return self.graph.size(blocks) >= MIN_INCIDENTAL_BYTES
