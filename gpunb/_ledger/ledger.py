"""``Ledger``: the only place that turns the core's numbers and tuples into named values."""

import contextlib
import functools
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpunb._core import native
from gpunb._devices.gate import gate
from gpunb._ledger.blocks import FATES, PHASES, BlockEvent, EventTrace, LiveBlock, Phase
from gpunb._ledger.probes import PoolProbe, PoolReading
from gpunb._reports.devices import HOST, Bound
from gpunb._reports.timeline import Bucket, Sample
from gpunb._support import faults, forks

MAX_FAILURES = 100


class PoolUsage(NamedTuple):
    used: int
    cached: int
    peak: int
    bound: Bound

    @property
    def held(self) -> int:
        return self.used + self.cached


class BlockGroup(NamedTuple):
    """The live blocks of one pool that one line made, in one cell and on one thread."""

    pool: PoolProbe
    site: int
    cell: int
    thread: int
    size: int
    blocks: int


class LineFigures(NamedTuple):
    """Bytes for each site, at one time."""

    time: float
    by_site: list[tuple[int, int]]


class SiteUsage(NamedTuple):
    """One site's part in a scope."""

    #: The device's index in ``Ledger.devices``.
    device: int
    site: int
    allocated: int
    at_peak: int
    #: What it held at the scope's end.
    held: int


class PackedLines(bytes):
    """Sites' parts in a scope, in little room."""

    __slots__ = ()

    def unpack(self) -> list[SiteUsage]:
        return list(map(SiteUsage._make, struct.iter_unpack("=IIqqq", self)))


class ScopeFigures(NamedTuple):
    """What a scope has seen of one device."""

    device: str
    start: int
    end: int
    peak: int
    bound: Bound
    sites: list[SiteUsage]


@dataclass(eq=False)
class FailedRequest:
    """An allocation that ran out of memory, and the state of the device's pools just then."""

    time: float
    device: str
    requested: int | None
    site: int
    pools: dict[PoolProbe, PoolUsage]
    #: The pool that was asked, if that is known.
    pool: PoolProbe | None
    #: What PyTorch was doing, as in ``LiveBlock``.
    phase: Phase | None
    module: int
    _list_blocks: Callable[[], list[LiveBlock]] = field(repr=False)
    largest_free_block: int | None = None

    @property
    def blocks(self) -> list[LiveBlock]:
        """The device's largest 100,000 blocks just then. Only the last four failures have them."""
        return self._list_blocks()


class Ledger:
    """One recording's blocks, pools and history. Taps write to ``core``; everything else asks here."""

    def __init__(self) -> None:
        self.core = native.LedgerCore()
        #: Gives the probe of a pool that a native tap has added, from its device.
        self.make_unannounced_probe: Callable[[str], PoolProbe] | None = None
        #: The most that the blocks in RAM may come to.
        self.host_limit: int | None = None
        self._pools: list[PoolProbe] = []
        self._failures: deque[FailedRequest] = deque(maxlen=MAX_FAILURES)
        self._next_failure = 0
        self._renew_lock()
        forks.reset_in_child(self._renew_lock)

    def _renew_lock(self) -> None:
        #: Held while pools are added or read. It is re-entrant, as a destructor may allocate at any point.
        self.lock = threading.RLock()

    @property
    def devices(self) -> list[str]:
        """Indexed by the core's numbers."""
        return self.core.device_names()

    @property
    def pools(self) -> list[PoolProbe]:
        """Indexed by the core's numbers."""
        if self.core.pool_count() > len(self._pools):
            with self.lock:
                self._adopt_pools()
        return self._pools

    def _adopt_pools(self) -> None:
        while (device := self.core.unannounced_device(len(self._pools))) and self.make_unannounced_probe:
            pool = self.make_unannounced_probe(device)
            pool.id = len(self._pools)
            self._pools.append(pool)

    def add_pool(self, pool: PoolProbe, used: int = 0) -> None:
        """``used`` is what the pool had handed out before it was found."""
        with self.lock:
            pool.id = self.core.add_pool(pool.device, used, pool.held() or 0)
            self._adopt_pools()
            self._pools.append(pool)

    def set_host_limit(self, limit: int | None) -> None:
        if limit != self.host_limit:
            self.host_limit = limit
            self.core.set_limit(HOST, limit)

    def poll(self) -> None:
        """Read what has no events: the caches, and the pools that are polled. While parked, only RAM's."""
        with self.lock:
            readings: dict[str, list[tuple[int, PoolReading]]] = {}
            for pool in self.pools:
                if fault_name(pool.library) in faults.switched_off or (gate.parked and pool.device != HOST):
                    continue
                with faults.contained(fault_name(pool.library)):
                    if (held := pool.held()) is not None:
                        self.core.set_held(pool.id, held)
                    if reading := pool.take_reading():
                        readings.setdefault(pool.device, []).append((pool.id, reading))
            for device, rows in readings.items():
                for is_slight in (False, True):
                    chosen = [(pool, *each[:5]) for pool, each in rows if each.is_slight == is_slight]
                    self.core.settle(self.devices.index(device), chosen)

    def note_failure(
        self, device: str, requested: int | None, site: int = 0, pool: PoolProbe | None = None
    ) -> FailedRequest:
        """For a library whose native tap does not note its failures."""
        with self.lock:
            self.poll()
            number = self.core.note_failure(device, pool.id if pool else None, requested, site)
            failure = self.failures[max(number - self._next_failure, -MAX_FAILURES)]
            sizes = (probe.largest_free_block() for probe in failure.pools if pool in (None, probe))
            failure.largest_free_block = max((size for size in sizes if size is not None), default=None)
            return failure

    @property
    def failures(self) -> deque[FailedRequest]:
        """The last hundred, oldest first."""
        with self.lock:
            rows, self._next_failure = self.core.failures_since(self._next_failure)
            for number, row in enumerate(rows, self._next_failure - len(rows)):
                time, device, requested, site, usages, pool, phase, module = row
                self._failures.append(
                    FailedRequest(
                        time,
                        self.devices[device],
                        requested,
                        site,
                        {self.pools[each]: PoolUsage(*usage) for each, usage in usages},
                        None if pool is None else self.pools[pool],
                        PHASES[phase],
                        module,
                        functools.partial(self._list, self.core.blocks_at_failure, number),
                    )
                )
            return self._failures

    @property
    def version(self) -> int:
        """A number that rises with every change of a figure."""
        return self.core.version()

    def pools_on(self, device: str) -> list[PoolProbe]:
        return [pool for pool in self.pools if pool.device == device]

    def usage(self, pool: PoolProbe) -> PoolUsage:
        return PoolUsage(*self.core.usage(pool.id))

    def used_on(self, device: str) -> int:
        return sum(self.usage(pool).used for pool in self.pools_on(device))

    def untracked(self, pool: PoolProbe) -> int:
        """For a pool with events, the part of its use that is in no known block."""
        return self.core.untracked(pool.id)

    def peak(self, device: str) -> tuple[int, Bound]:
        """The highest use of all the device's pools together."""
        return self.core.device_peak(self.devices.index(device)) if self.pools_on(device) else (0, "exact")

    def find_block(self, key: int) -> LiveBlock | None:
        row = self.core.find_block(key)
        return row and self._blocks([row], 0)[0]

    def live_blocks(self, device: str) -> list[LiveBlock]:
        """The device's largest 100,000 blocks."""
        return self._list(self.core.live_blocks, self.devices.index(device)) if device in self.devices else []

    def blocks_at_peak(self, scope: int, device: str) -> list[LiveBlock]:
        """The largest 100,000 of PyTorch's blocks that were alive at an open scope's peak."""
        return self._list(self.core.blocks_at_peak, scope, self.devices.index(device))

    def _list(self, read: Callable[..., tuple[int, list[Any]]], *arguments: int) -> list[LiveBlock]:
        last_backward, rows = read(*arguments)
        return self._blocks(rows, last_backward)

    def _blocks(self, rows: list[Any], last_backward: int) -> list[LiveBlock]:
        pools, new = self.pools, tuple.__new__  # three times as fast as `LiveBlock(...)`
        return [
            new(
                LiveBlock,
                (pools[row[0]], *row[1:11], PHASES[row[11]], FATES[row[12]], row[7] <= last_backward),
            )
            for row in rows
        ]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[EventTrace]:
        """Collects the events of all threads, in order."""
        trace, position = EventTrace(), self.core.begin_trace()
        try:
            with library_frames():
                yield trace
        finally:
            rows, trace.is_complete = self.core.end_trace(position)
            pools = self.pools
            trace.events = [
                BlockEvent(pools[pool].device, key, size, site, pools[pool], module, PHASES[phase])
                for pool, key, size, site, module, phase in rows
            ]

    def block_groups(self) -> list[BlockGroup]:
        return [BlockGroup(self.pools[row[0]], *row[1:]) for row in self.core.block_totals()]

    def line_floors(self, device: str) -> list[LineFigures]:
        """The least that each site held just before each time: what survived, without temporaries."""
        return list(map(LineFigures._make, self.core.snapshots(self.devices.index(device))))

    def line_levels(self, device: str, since: float) -> list[LineFigures]:
        """What the largest sites held at the end of each bucket, by the bucket's start."""
        return list(map(LineFigures._make, self.core.line_levels_since(self.devices.index(device), since)))

    def buckets(self, device: str, origin: float, since: float) -> tuple[Bucket, ...]:
        """The device's history from ``since`` on. All its times count from ``origin``."""
        if not (count := len(self.pools_on(device))):
            return ()
        rows = self.core.buckets_since(self.devices.index(device), origin + since)
        return tuple(
            Bucket(start - origin, end - origin, high, tuple(map(Sample._make, samples[:count])))
            for start, end, high, samples in rows
        )

    @property
    def has_merged_buckets(self) -> bool:
        return any(self.core.has_merged_buckets(self.devices.index(pool.device)) for pool in self.pools)

    def largest_lines(self, scope: int, most: int) -> PackedLines:
        """The user's lines, each with the library lines under it."""
        return PackedLines(self.core.pack_largest_lines(scope, most))

    def read_scope(self, scope: int, with_lines: bool = True) -> list[ScopeFigures]:
        return [
            ScopeFigures(self.devices[index], *row[:4], [SiteUsage(index, *line) for line in row[4]])
            for index, row in enumerate(self.core.read_scope(scope, with_lines))
        ]


@contextlib.contextmanager
def library_frames() -> Iterator[None]:
    """Record the library frames under each of the user's lines too."""
    native.want_frames(+1)
    try:
        yield
    finally:
        native.want_frames(-1)


def fault_name(library: str) -> str:
    """What the user is told was switched off."""
    return f"the recording of {library}"
