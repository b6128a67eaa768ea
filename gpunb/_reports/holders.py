"""Who holds the memory, why it ran out, and what keeps growing."""

from dataclasses import dataclass, replace
from typing import Literal

from gpunb._reports.advice import Advice
from gpunb._reports.base import Record, Report, RowsReport
from gpunb._reports.place import Place
from gpunb._reports.profile import OTHER, PeakPart

HolderKind = Literal[
    "variable", "module", "frame", "result", "traceback", "stored error", "script", "cache", "garbage"
]
HIDDEN_KINDS = ("result", "traceback", "stored error", "script", "cache", "garbage")

#: Besides a profile's parts, what a holder's blocks can be for.
UNUSED_ADAPTERS, GRAPHS = "unused adapters", "autograd graphs"


@dataclass(frozen=True)
class Holder(Record):
    #: As it is shown. For one of the user's own it is an expression.
    name: str
    device: str
    #: The size of the blocks that it reaches.
    bytes: int
    #: What dropping this reference alone would give back to the pool.
    frees: int
    kind: HolderKind = "variable"
    #: How many blocks it reaches.
    count: int = 1
    #: Both None unless it is one array.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    #: The line that allocated most of it. None before recording, and for libraries without events.
    origin: Place | None = None
    #: The thread that did, unless it was the main one.
    thread: str | None = None
    note: str = ""
    #: Whether most of it is known to be from before recording.
    is_older: bool = False

    #: Evaluates to the holder in a cell. None if nothing does, as for a traceback's local.
    expression: str | None = None
    #: A statement that drops this reference, and so gives ``frees`` back.
    deletion: str | None = None
    #: The user's variable that ``expression`` starts from.
    variable: str | None = None
    #: The name of the holder's class.
    type_name: str = ""
    #: The row that includes this one: a model's, say, for a list that the model hides.
    inside: str | None = None
    #: If the row stands for one attribute of several layers, an expression for each.
    members: tuple[str, ...] = ()
    #: The line of a model's hook that adds to it.
    filled_at: Place | None = None
    #: How many arrays it holds. A view counts, and what only an autograd graph keeps does not.
    arrays: int = 0

    #: ``bytes`` by what they are for, largest first, and the name of the first.
    parts: tuple[PeakPart, ...] = ()
    role: str = OTHER
    #: For the row of a model's unused adapters, their names. ``expression`` is then the model.
    adapters: tuple[str, ...] = ()
    #: What only autograd graphs keep, and how many forward passes made those graphs.
    graph_bytes: int = 0
    graphs: int = 0
    #: The blocks that only small views keep alive, what the views use of them, and the line that made most.
    pinned_bytes: int = 0
    view_bytes: int = 0
    pinned_origin: Place | None = None
    #: ``alias_bytes`` more would go if all the variables in ``aliases`` were deleted, its own among them,
    #: and the hidden references too if ``needs_hidden``.
    aliases: tuple[str, ...] = ()
    alias_bytes: int = 0
    needs_hidden: bool = False

    @property
    def hidden(self) -> bool:
        return self.kind in HIDDEN_KINDS


@dataclass(frozen=True)
class SharedHold(Record):
    """Memory that comes back only if several references go."""

    variables: tuple[str, ...]
    #: Whether hidden references must go too.
    needs_hidden: bool
    device: str
    frees: int


@dataclass(frozen=True)
class MappedWeights(Record):
    """A variable's weights that lie in a mapped file. They are in no pool, and no limit counts them."""

    name: str
    bytes: int
    type_name: str


@dataclass(frozen=True)
class Orphan(Record):
    """Live blocks whose holder was not found: C code, say, or another thread's local storage."""

    origin: Place
    thread: str | None
    bytes: int


@dataclass(frozen=True)
class Coverage(Record):
    """A device's live blocks, each counted once."""

    device: str
    found: int
    not_found: int
    #: In use since before recording, with no holder found.
    older: int
    orphans: tuple[Orphan, ...]


@dataclass(frozen=True)
class OtherProcess(Record):
    device: str
    pid: int
    bytes: int | None
    #: All three None if the process cannot be seen from here, as from inside a container.
    user: str | None = None
    seconds_old: float | None = None
    command: str | None = None
    relation: Literal["your kernel", "child of this kernel"] | None = None


@dataclass(frozen=True, repr=False)
class Holders(RowsReport[Holder]):
    """Largest first. Rows may overlap; ``coverage`` does not."""

    rows: tuple[Holder, ...]
    shared: tuple[SharedHold, ...]
    coverage: tuple[Coverage, ...]
    processes: tuple[OtherProcess, ...]
    #: Why the list is partial, if it is.
    partial: str | None = None
    advice: tuple[Advice, ...] = ()
    #: The devices on which the other processes matter.
    crowded: tuple[str, ...] = ()
    #: Largest first. They are in no row, and each weight counts once.
    mapped: tuple[MappedWeights, ...] = ()

    _view = "holders:describe"


Cause = Literal["full", "limit", "fragmentation", "other cache", "other process", "too large", "unknown"]


@dataclass(frozen=True, repr=False)
class OutOfMemory(Report):
    """A request that failed. The figures are those of that moment, and None where unknown."""

    requested: int | None
    device: str
    cause: Cause
    holders: tuple[Holder, ...]
    origin: Place | None
    #: The card's size or, if it was a limit that refused, that limit.
    capacity: int | None
    is_limited: bool
    #: Of the capacity, what nobody held.
    free: int | None
    used: int
    #: By the pool that was asked.
    cached: int
    largest_free_block: int | None
    #: By other pools on the device.
    cached_elsewhere: int
    processes: tuple[OtherProcess, ...]
    #: What ``collect(hidden=True)`` would give back to the pool, and the references that it would drop.
    hidden: int
    hidden_names: tuple[str, ...]
    #: How much more the job needs than there is, even with all waste freed. 0 if it would then fit.
    shortfall: int | None
    #: What the asking library's memory was for, if it can tell.
    parts: tuple[PeakPart, ...] = ()
    #: The libraries whose cache is in ``cached_elsewhere``, and the part of it that can never be released.
    other_libraries: tuple[str, ...] = ()
    preallocated: int = 0
    #: The most useful first.
    advice: tuple[Advice, ...] = ()
    #: The name of the process that ran out, if it was another of the job's.
    process: str = ""
    #: Only the essentials are shown under a traceback.
    _brief: bool = False

    _view = "out_of_memory:describe"

    def without_commands(self) -> "OutOfMemory":
        """For where no cell can be run: a script, a child, or a process that has ended."""
        advice = tuple(each for each in self.advice if each.code != "hidden")
        return replace(self, hidden=0, advice=advice) if self.hidden or advice != self.advice else self


@dataclass(frozen=True)
class Leak(Place):
    device: str
    #: The growth with each run of the cell or, in a loop, the mean size of the blocks left behind.
    bytes_per_run: int
    #: What the line's blocks add up to now.
    bytes: int
    #: The runs of the cell or, in a loop, the blocks left behind.
    runs: int
    grows_with: Literal["re-runs", "loop"]
    holder: str | None


@dataclass(frozen=True, repr=False)
class Leaks(RowsReport[Leak]):
    rows: tuple[Leak, ...]
    #: Whether old cells were dropped.
    is_incomplete: bool = False
    advice: tuple[Advice, ...] = ()

    _view = "leaks:describe"
