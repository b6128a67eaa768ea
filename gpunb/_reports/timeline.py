"""Each device's usage over time. Times are seconds since recording began."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpunb._reports.base import Record, Report
from gpunb._reports.devices import Bound
from gpunb._reports.profile import Profile
from gpunb._reports.status import PoolStatus


class Sample(NamedTuple):
    """One pool's ``used`` within a bucket, and its ``cached`` at the end."""

    low: int
    high: int
    last: int
    cached: int


class Bucket(NamedTuple):
    """A stretch of time with events. Until the next one, the last values hold."""

    start: float
    end: float
    #: Of all the device's pools together.
    high: int
    #: In the order of the device's pools. Pools that came later are missing from the end.
    pools: tuple[Sample, ...]


@dataclass(frozen=True)
class DeviceTimeline(Record):
    device: str
    name: str
    capacity: int | None
    #: By all processes, when last read.
    in_use: int | None
    peak: int
    bound: Bound
    pools: tuple[PoolStatus, ...]
    buckets: tuple[Bucket, ...]

    @property
    def limit(self) -> int | None:
        return min((pool.limit for pool in self.pools if pool.limit), default=None)


@dataclass(frozen=True)
class Band(Record):
    """A cell's run. While it lasts, ``end`` and ``profile`` are None."""

    execution_count: int
    title: str
    start: float
    end: float | None
    profile: Profile | None


@dataclass(frozen=True)
class Failure(Record):
    """A request that ran out of memory."""

    time: float
    device: str
    requested: int | None


@dataclass(frozen=True, repr=False)
class Timeline(Report):
    #: When recording began, as a Unix time.
    origin: float
    now: float
    devices: tuple[DeviceTimeline, ...]
    bands: tuple[Band, ...]
    failures: tuple[Failure, ...]
    #: Whether old buckets have merged.
    merged: bool

    _view = "timeline.summary:describe"


class TimelineFeed(Protocol):
    """A timeline that is still growing, as the live views see it."""

    @property
    def is_live(self) -> bool: ...

    @property
    def is_busy(self) -> bool:
        """Whether a cell is running."""

    def poll(self) -> object:
        """Read the pools' caches, and give a value that changes whenever the timeline does."""

    def read(self, since: float = 0.0) -> Timeline:
        """All that was added or changed from ``since`` on."""

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None]:
        """Call ``listener`` from the kernel's own thread as cells start and end, and when recording
        stops. Gives the function that unsubscribes."""

    def unrecorded(self) -> AbstractContextManager[None]:
        """Leaves this thread's arrays out, so that drawing the timeline does not change it."""
