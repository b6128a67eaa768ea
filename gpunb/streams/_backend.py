"""What CUDA and the host each provide. Everything else in this package is written against these three."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any


class Mark(ABC):
    """A point in a stream's queue. Unlike an ``Event`` it is recorded once, and users never see it."""

    #: Set on timed marks only, so that the others keep no stream alive.
    lane: "Lane | None" = None

    @abstractmethod
    def passed(self) -> bool:
        """Whether the work before the mark is over. Work on a failed device is over. Never raises."""

    @abstractmethod
    def block(self) -> None:
        """Hold up the calling thread until ``passed()``. Never raises the work's errors."""


class Lane(ABC):
    """A stream, whoever made it, together with its device."""

    #: Set when the thread that owned the stream has ended, and the stream has drained.
    retired = False

    def __init__(self, device: "Device", stream: Any, key: Hashable) -> None:
        self.device = device
        self.stream = stream
        #: Equal for all lanes of one stream.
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
    def idle(self) -> bool: ...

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

    def for_any_thread(self) -> "Lane":
        """A lane whose marks come after this one's work, whichever thread records them."""
        return self

    @abstractmethod
    def trim(self) -> None:
        """Give back the memory that pools have cached for this stream."""


class Device(ABC):
    """``"host"`` or ``"cuda:N"``. There is one instance of each."""

    name: str
    stream_type: type[Any]
    event_type: type[Any]

    @abstractmethod
    def bind(self) -> None:
        """Make this the device of the calling thread, which must be one of gpunb's, or ending."""

    @abstractmethod
    def stand_aside(self) -> None:
        """Keep the calling thread's queries from spoiling a graph that another thread is capturing."""

    @abstractmethod
    def peer(self) -> "Device":
        """The calling thread's current device, among those of this kind."""

    @abstractmethod
    def own_lane(self, name: str) -> Lane:
        """Make a stream for a thread to own."""

    @abstractmethod
    def active_lane(self) -> Lane | None:
        """The stream that is current in the calling thread, if any."""

    @abstractmethod
    def mark_of(self, event: object) -> tuple[Mark, Mark | None] | None:
        """For an event of this kind, a mark to wait for and its timed twin, if it has one."""

    @abstractmethod
    def base_of(self, array: object) -> object | None:
        """For an array whose block can be reused too early, the array that all its views keep alive."""

    @abstractmethod
    def block_of(self, array: object) -> object:
        """What keeps an array's memory from its pool, without keeping the array alive."""

    @abstractmethod
    def clock(self) -> Callable[[Mark], float]:
        """A function from a timed mark that has passed to its time on ``time.perf_counter``."""

    @abstractmethod
    def generator_type(self) -> Any: ...

    @abstractmethod
    def generator(self, seed: Any) -> Any:
        """A random generator for a ``numpy.random.SeedSequence``."""
