"""What CUDA and the host each provide. Everything else in this package is written against these three.

A method that is not abstract does what is right for the host.
"""

# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gpunb.streams._interface import EventBase, StreamBase
from gpunb.streams._libraries import ArrayLibrary


class Mark(ABC):
    """A point in a stream's queue. Unlike an ``Event`` it is recorded once, and users never see it."""

    #: Set on timed marks only, so that the others keep no stream alive.
    queue: "WorkQueue | None" = None
    #: In a forked child, whether the work before the mark was left to the parent.
    is_cut_off = False

    @abstractmethod
    def passed(self) -> bool:
        """Whether the work before the mark is over. Work on a failed device is over. Never raises."""

    @abstractmethod
    def block(self) -> None:
        """Hold up the calling thread until ``passed()``. Never raises the work's errors."""


class WorkQueue(ABC):
    """A stream, whoever made it, together with its device."""

    #: Set when the thread that owned the stream has ended, and the stream has drained.
    retired = False

    def __init__(self, device: "StreamDevice", stream: Any, key: Hashable) -> None:
        self.device = device
        self.stream = stream
        #: Equal for all the queues of one stream.
        self.key = key
        #: The ids of the task results that were allocated on this stream and still live.
        self.results: set[int] = set()

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def mark(self, timed: bool = False) -> Mark: ...

    @abstractmethod
    def wait(self, mark: Mark) -> None:
        """Order the work queued from now on after ``mark``, without holding up the caller."""

    @abstractmethod
    def idle(self) -> bool:
        """Whether all queued work has finished, and none has failed."""

    @abstractmethod
    def activated(self) -> AbstractContextManager[object]:
        """Make the stream and its device current for a block."""

    @abstractmethod
    def admit_direct_work(self) -> None:
        """Make sure that array code which this thread runs next comes after the stream's queued work."""

    def capturing(self) -> bool:
        """Whether a graph capture forbids marking or querying the stream."""
        return False

    def refuse_capture(self, action: str) -> None:
        if self.capturing():
            raise RuntimeError(
                f"{action} cannot be used while {self.name} is being captured in a CUDA graph: "
                "it relies on events that the host can query"
            )

    def begin_reading(self, array: object) -> "WorkQueue":
        """Tell the array's library that this stream uses it, if the library can be told.

        Returns a queue whose marks come after this one's work, whichever thread records them.
        """
        return self

    def trim(self) -> None:
        """Give back the memory that pools have cached for this stream."""


class StreamDevice(ABC):
    """``"host"`` or ``"cuda:N"``. There is one instance of each."""

    name: str
    #: True of a GPU in a forked child, where it cannot be used.
    is_inherited = False
    #: Whether a task only queues its work, and so tends to return at once.
    has_brief_tasks = False
    #: Whether there is no other device of this kind.
    is_alone = True

    @abstractmethod
    def new_stream(self, name: str | None) -> StreamBase: ...

    @abstractmethod
    def new_event(self) -> EventBase: ...

    @abstractmethod
    def own_queue(self, name: str) -> WorkQueue:
        """Make a stream for a thread to own."""

    @abstractmethod
    def active_queues(self) -> list[WorkQueue]:
        """The streams that are current in the calling thread. Each library has one; CuPy's comes first."""

    def active_queue(self) -> WorkQueue | None:
        """The one of those that the thread has most likely chosen last."""
        return next(iter(self.active_queues()), None)

    @abstractmethod
    def mark_of(self, event: object) -> tuple[Mark, Mark | None] | None:
        """For an event of this kind, a mark to wait for and its timed twin, if it has one."""

    @abstractmethod
    def clock(self) -> Callable[[Mark], float]:
        """A function from a timed mark that has passed to its time on ``time.perf_counter``."""

    def bind(self) -> None:
        """Make this the device of the calling thread, which must be one of gpunb's, or ending."""

    def spare_captures(self) -> None:
        """Keep the calling thread's queries from spoiling a graph that another thread is capturing."""

    def peer(self) -> "StreamDevice":
        """The calling thread's current device, among those of this kind."""
        return self

    def array_libraries(self) -> Sequence[ArrayLibrary]:
        """The imported libraries whose blocks can be reused too early."""
        return ()
