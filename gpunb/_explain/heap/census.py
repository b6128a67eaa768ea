"""One look at the heap: every holder, with the blocks that it reaches and would free."""

from types import FrameType, FunctionType

from gpunb._explain.heap import frames
from gpunb._explain.heap.findings import Census, CensusWriter, HolderFinding
from gpunb._explain.heap.graph import HeapGraph, Reference, TooManySteps
from gpunb._explain.heap.hidden import HiddenReferences, HiddenSurvey
from gpunb._explain.heap.mapped import find_mapped_weights
from gpunb._explain.heap.naming import Namer, Path
from gpunb._explain.heap.roots import Namespaces, running_functions
from gpunb._explain.heap.sharing import SharingSurvey
from gpunb._explain.heap.walk import HeapWalk
from gpunb._libraries.roles import BlockId
from gpunb._record.recorder import Recorder
from gpunb._reports.holders import HolderKind
from gpunb._reports.profile import GRADIENTS, OPTIMISER_STATE, WEIGHTS
from gpunb._support.collector import collector_off
from gpunb._support.finalisers import keeper

#: What a library's object conceals gets a row if it is at least this share of the object.
MIN_CONCEALED_SHARE = 0.01


def take_census(recorder: Recorder) -> Census:
    # Or the walk's own allocations would start a collection, and change what it looks at.
    with collector_off(), keeper.loosened():
        return _Surveyor(recorder).survey(only_hidden=False)


def find_hidden(recorder: Recorder) -> tuple[Census, HiddenReferences]:
    """A census of the hidden holders alone, and the means to drop them."""
    with collector_off(), keeper.loosened():
        surveyor = _Surveyor(recorder)
        return surveyor.survey(only_hidden=True), surveyor.hidden.droppable


def find_blocks(recorder: Recorder) -> set[BlockId]:
    """All that any object keeps alive."""
    with collector_off(), keeper.loosened():
        return set(HeapWalk(recorder, [], []).indexes)


class _Surveyor:
    def __init__(self, recorder: Recorder) -> None:
        self._namespaces = Namespaces()
        self._running = running_functions()
        self._graph = HeapGraph(
            recorder,
            self._namespaces.barriers(),
            [value for function in self._running for value in frames.variables(function.frame).values()],
        )
        self._writer = CensusWriter(self._graph)
        self._census = self._writer.census
        self._namer = Namer(self._graph)
        self._expected = self._writer.blocks_for([WEIGHTS, GRADIENTS, OPTIMISER_STATE])
        #: What has been found inside libraries' objects, which several variables may lead to.
        self._concealed: dict[tuple[Reference, ...], HolderFinding] = {}
        running = [value for function in self._running for value in frames.variables(function.frame).values()]
        self.hidden = HiddenSurvey(self._writer, self._namespaces, running)

    def survey(self, only_hidden: bool) -> Census:
        try:
            self.hidden.survey()
            if not only_hidden:
                variables = self._add_variables()
                for thread, frame in self._running:
                    self._add_running(frame, thread)
                self._add_module_globals()
                self._census.findings += self._concealed.values()
                SharingSurvey(self._graph, variables, self.hidden.references).survey(self._census)
                self._census.mapped = find_mapped_weights(self._graph, variables)
        except TooManySteps:
            self._census.partial = "too many variables lead to the same large structures"
        return self._census

    def _add_paths(self, name: str, node: int, kind: HolderKind) -> list[HolderFinding]:
        is_incidental = kind == "module" or issubclass(type(self._graph.objects[node]), type | FunctionType)
        findings: list[HolderFinding] = []
        whole = 0
        for path in self._namer.paths(name, node):
            reaches = self._graph.reach(path.nodes).own
            if not path.is_concealed:
                whole = self._graph.size(reaches)
                if not is_incidental or self._writer.is_worth_a_row(reaches):
                    findings.append(self._writer.add(self._describe(path, name, kind), path.note))
                continue
            unexpected = reaches - self._expected
            least = max(whole * MIN_CONCEALED_SHARE, self._graph.size(reaches) / 2)
            known = self._concealed.get(path.references)
            if (
                self._writer.is_worth_a_row(unexpected)
                and self._graph.size(unexpected) >= least
                and (known is None or (known.kind == kind and len(path.name) < len(known.name)))
            ):
                findings.append(self._describe(path, name, kind))
                findings[-1].note = path.note
                self._concealed[path.references] = findings[-1]
        return findings

    def _describe(self, path: Path, root: str, kind: HolderKind) -> HolderFinding:
        finding = self._writer.describe(path.name, kind, path.nodes, self._graph.freed_by(path.references))
        finding.container, finding.inside, finding.members = path.container, path.inside, path.members
        finding.filled_at, finding.adapters = path.filled_at, path.adapters
        if kind == "variable":
            finding.variable = root
        if kind != "frame":
            finding.expression, finding.deletion = path.expression, path.deletion
        return finding

    def _add_variables(self) -> dict[str, int]:
        nodes = ((name, self._graph.node_of(value)) for name, value in self._namespaces.variables())
        variables = {name: node for name, node in nodes if node is not None}
        for name, node in variables.items():
            self._namer.start_from([node])
            self._add_paths(name, node, "variable")
        self._census.found |= self._graph.reach(variables.values()).whole
        return variables

    def _add_running(self, frame: FrameType, thread: str) -> None:
        for local, value in frames.variables(frame).items():
            if (node := self._graph.node_of(value)) is None:
                continue
            self._namer.start_from([node])
            for finding in self._add_paths(local, node, "frame"):
                finding.note = f"a local of {frame.f_code.co_name}(), running on {thread}"
                if local in frame.f_code.co_cellvars + frame.f_code.co_freevars and finding.name == local:
                    finding.frees = self._graph.nothing  # other functions may share the variable

    def _add_module_globals(self) -> None:
        """Modules import from one another, so one search serves them all, and names each block once."""
        names: dict[int, str] = {}
        errors = {self._graph.node_of(slot.value) for slot in self._namespaces.error_slots()}
        errors.update(self.hidden.stored.nodes)
        for module, namespace in self._namespaces.module_globals():
            # Nearly all of a module's globals lead to no array.
            if self._graph.walk.nodes.keys().isdisjoint(map(id, list(namespace.values()))):
                continue
            for key, value in list(namespace.items()):
                if (
                    (node := self._graph.node_of(value)) is not None
                    and node not in errors
                    and type(key) is str
                ):
                    names[node] = min(f"{module}.{key}", names.get(node) or f"{module}.{key}", key=len)
        self._namer.start_from(list(names), self.hidden.stored.nodes)
        cached = self._graph.nothing
        for finding in self._census.findings:
            if finding.kind == "cache":
                cached |= finding.reaches
        for node, name in names.items():
            # CuPy also registers its plan caches with `weakref.finalize`.
            if name != "weakref.finalize" or self._graph.reach([node]).own - cached:
                self._add_paths(name, node, "module")
        self._census.found |= self._graph.reach(names).whole
