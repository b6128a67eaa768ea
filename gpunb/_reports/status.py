"""How full each device is now."""

from dataclasses import dataclass

from gpunb._reports.base import Record, Report
from gpunb._reports.devices import Bound
from gpunb._reports.holders import OtherProcess
from gpunb._reports.outside import OutsideChange


@dataclass(frozen=True)
class PoolStatus(Record):
    device: str
    library: str
    name: str
    used: int | None
    cached: int | None
    #: The highest ``used`` since recording began.
    peak: int | None
    bound: Bound = "exact"
    limit: int | None = None

    @property
    def held(self) -> int | None:
        return None if self.used is None or self.cached is None else self.used + self.cached

    @property
    def label(self) -> str:
        return f"{self.library} ({self.name})"


@dataclass(frozen=True)
class DeviceStatus(Record):
    """A card, or the host's RAM. A figure that cannot be had is None, and ``reason`` says why."""

    device: str
    name: str
    total: int | None = None
    #: By all processes.
    used: int | None = None
    #: By this process.
    process: int | None = None
    outside_pools: int | None = None
    other_processes: int | None = None
    uuid: str | None = None
    reason: str | None = None
    #: If so, ``total`` and ``used`` are the RAM's.
    shares_host_ram: bool = False
    #: While the process is parked, what it has moved from this card to RAM. That includes its pools.
    parked: int | None = None

    @property
    def free(self) -> int | None:
        return None if self.total is None or self.used is None else self.total - self.used


@dataclass(frozen=True, repr=False)
class Status(Report):
    pools: tuple[PoolStatus, ...]
    devices: tuple[DeviceStatus, ...]
    notes: tuple[str, ...] = ()
    #: The cells that changed the memory outside pools most, in the order in which they ran.
    outside_changes: tuple[OutsideChange, ...] = ()
    #: What each of this process's children has, as a lower bound. A device's ``other_processes`` is without.
    children: tuple[OtherProcess, ...] = ()

    _view = "status:describe"
