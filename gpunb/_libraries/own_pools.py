"""gpunb's own pools, as a library like the others. The pool core feeds the ledger itself."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from gpunb._core import native
from gpunb._ledger.ledger import Ledger
from gpunb._ledger.probes import Extent, PoolProbe, SegmentLayout
from gpunb._libraries.roles import (
    BlockId,
    Control,
    Inspector,
    Shortage,
    Tap,
)
from gpunb._pool import errors
from gpunb._pool.buffer import Buffer
from gpunb._pool.pool import LIBRARY, BasePool
from gpunb._reports.limits import AppliedLimit


def _is_spent(pool: BasePool) -> bool:
    return pool._is_retired and not pool._core.held


@dataclass(eq=False)
class _OwnPoolProbe(PoolProbe):
    member: weakref.ref[BasePool] | None = None

    def pool(self) -> BasePool | None:
        return self.member() if self.member else None

    def held(self) -> int:
        return pool._core.held if (pool := self.pool()) else 0

    def limit(self) -> int | None:
        pool = self.pool()
        return None if pool is None or pool._is_retired else pool.limit

    def is_gone(self) -> bool:
        pool = self.pool()
        return pool is None or _is_spent(pool)

    def segments(self) -> list[SegmentLayout] | None:
        pool = self.pool()
        if pool is None or pool.kind in ("cuda", "none"):
            return None
        return [
            SegmentLayout(
                start,
                length,
                [Extent(address, size, key or None) for address, size, key in parts],
                is_paged=pool.kind == "paged",
            )
            for start, length, parts in pool._core.layout()
        ]

    def largest_free_block(self) -> int | None:
        pool = self.pool()
        return None if pool is None or pool.kind == "cuda" else pool._core.largest_reusable()


class OwnPoolTap(Tap):
    def __init__(self, ledger: Ledger, pools: Callable[[], list[BasePool]]) -> None:
        self._ledger, self._pools = ledger, pools
        self._probes: dict[tuple[str, str], _OwnPoolProbe] = {}
        self.is_attached = False

    def attach(self) -> None:
        self.is_attached = True
        for pool in self._pools():
            if not _is_spent(pool):
                self.show(pool)

    def detach(self) -> None:
        self.is_attached = False
        for pool in self._pools():
            pool._core.record_as(-1)

    def reconcile(self) -> None:
        for pool in self._pools():
            pool._host_order.release_finished()

    def note_failure(self, pool: BasePool, requested: int) -> None:
        self._ledger.note_failure(pool.device, requested, native.current_site(), self._probe_of(pool))

    def _probe_of(self, pool: BasePool) -> _OwnPoolProbe | None:
        return next((probe for probe in list(self._probes.values()) if probe.pool() is pool), None)

    def show(self, pool: BasePool) -> None:
        """A pool takes over the row of one that has gone, so that making many costs the ledger nothing."""
        with self._ledger.lock:
            if self._probe_of(pool):
                return
            for number in itertools.count(1):
                name = pool._name if number == 1 else f"{pool._name} {number}"
                probe = self._probes.get((pool.device, name))
                if probe is None or probe.is_gone():
                    break
            if probe is None:
                probe = _OwnPoolProbe(
                    pool.device, LIBRARY, name, not pool._is_managed, member=weakref.ref(pool)
                )
                self._ledger.add_pool(probe, pool._core.used)
                self._probes[pool.device, name] = probe
            elif previous := probe.pool():
                previous._core.record_as(-1)
            probe.member = weakref.ref(pool)
            pool._core.record_as(probe.id)


class OwnPoolInspector(Inspector):
    owner_types = (Buffer,)

    def blocks_of(self, owner: Buffer) -> list[BlockId]:
        if not owner.ptr or owner._is_freed:
            return []
        return [BlockId(owner.ptr, owner.device, owner.ptr, owner.nbytes, is_counted=True)]

    def read_error(self, error: BaseException) -> Shortage | None:
        if isinstance(error, errors.OutOfMemoryError):
            return Shortage(error.usage.device, error.requested, error.usage.limit)
        return None


@dataclass
class OwnPoolControl(Control):
    pools: Callable[[], list[BasePool]]
    #: Gives the pools that are under a library the limits, and returns those pools.
    limit_placed_pools: Callable[[], list[BasePool]]

    def release_caches(self, is_wanted: Callable[[str], bool]) -> dict[str, str]:
        failures: dict[str, str] = {}
        for pool in (pool for pool in self.pools() if is_wanted(pool.device)):
            try:
                if pool._trim() is None:
                    failures[pool.device] = "a CUDA graph is being captured"
            except native.DriverError as error:
                failures[pool.device] = str(error)
        native.release_abandoned_pools()
        return failures

    def apply_limits(self) -> list[AppliedLimit]:
        return [AppliedLimit(LIBRARY, pool.device, pool.limit) for pool in self.limit_placed_pools()]
