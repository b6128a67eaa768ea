"""The room that a device had when a request failed, and the wall that the request hit."""

from dataclasses import dataclass

from gpunb._devices import host
from gpunb._devices.usage import read_room_for
from gpunb._explain.advice.facts import is_substantial
from gpunb._ledger.ledger import FailedRequest
from gpunb._record.recorder import Recorder
from gpunb._reports.devices import HOST
from gpunb._reports.holders import Cause


@dataclass
class Room:
    capacity: int | None
    is_limited: bool
    free: int | None
    used: int
    cached: int
    #: Neither counts against a limit.
    cached_elsewhere: int = 0
    other_processes: int = 0
    can_fragment: bool = True
    #: The part of the cache that only CUDA graphs can use.
    in_graphs: int = 0

    def is_substantial(self, amount: int) -> bool:
        return is_substantial(amount, self.capacity)

    def is_fragmented(self, requested: int) -> bool:
        """A full pool always has a little cached, and that is not why it is full."""
        stranded = self.cached - self.in_graphs
        return (
            self.can_fragment and requested <= (self.free or 0) + stranded and self.is_substantial(stranded)
        )


def measure_room(recorder: Recorder, failure: FailedRequest, limit: int | None) -> Room:
    """``limit`` is the one that the error names."""
    room = _measure(recorder, failure, limit)
    # A pool with no events shows what the failed step had as cache, and one that never shrinks has no cure.
    asked = [pool for pool, usage in failure.pools.items() if usage.cached and failure.pool in (None, pool)]
    room.can_fragment = all(pool.can_release for pool in asked)
    holdings = recorder.native_holdings(only_with_cache=True) if room.cached else []
    room.in_graphs = sum(each.cached for each in holdings if each.device == failure.device)
    return room


def _measure(recorder: Recorder, failure: FailedRequest, limit: int | None) -> Room:
    ledger, requested = recorder.ledger, failure.requested or 0
    status = read_room_for(failure.device)
    used = sum(each.used for each in failure.pools.values())
    cached = sum(each.cached for each in failure.pools.values())
    # The error's way up the stack has let go of temporaries.
    released_since = used + cached - sum(ledger.usage(pool).held for pool in failure.pools)

    in_ram = ledger.host_limit if failure.device == HOST and not cached else None
    if in_ram and used + requested > in_ram and requested <= (status.total or requested):
        return Room(in_ram, True, max(in_ram - used, 0), used, 0)
    limits = {pool: each for pool in failure.pools if failure.pool in (None, pool) and (each := pool.limit())}
    if status.total is None or requested <= status.total:
        for pool, pool_limit in limits.items():
            pool_used, pool_cached = failure.pools[pool].used, failure.pools[pool].cached
            if limit in (None, pool_limit) and pool_used + pool_cached + requested > pool_limit:
                free = max(pool_limit - pool_used - pool_cached, 0)
                return Room(pool_limit, True, free, pool_used, pool_cached)
        if limit and not limits and used + cached + requested > limit:  # since lifted
            return Room(limit, True, max(limit - used - cached, 0), used, cached)
        ulimit = host.tightest_ulimit() if failure.device == HOST else None
        if ulimit and (free := max(ulimit.room - released_since, 0)) < requested:
            return Room(ulimit.total, True, free, used, cached)

    asked = failure.pools[failure.pool] if failure.pool else None
    own_cache = asked.cached if asked else cached if len(failure.pools) == 1 else 0
    left = None if status.free is None else max(status.free - released_since, 0)
    return Room(status.total, False, left, used, own_cache, cached - own_cache, status.other_processes or 0)


def judge(requested: int | None, room: Room) -> Cause:
    """The first thing that, were it otherwise, would have let the request through."""
    if requested is None or room.free is None:
        if requested is not None and room.capacity is not None and requested > room.capacity:
            return "too large"
        # With the size unknown, the best guess is whatever keeps the most from being used.
        suspects: dict[Cause, int] = {"full": room.used, "other cache": room.cached + room.cached_elsewhere}
        suspects["other process"] = room.other_processes
        if room.is_limited:
            return "limit"
        is_crowded = room.free is None or room.free * 10 < (room.capacity or 0)
        return max(suspects, key=suspects.__getitem__) if is_crowded else "unknown"
    if room.is_fragmented(requested):
        return "fragmentation"
    if room.is_limited:
        return "limit"
    if room.capacity is not None and requested > room.capacity:
        return "too large"
    available = room.free + room.cached + room.cached_elsewhere
    if room.cached_elsewhere and requested <= available and room.is_substantial(room.cached_elsewhere):
        return "other cache"
    # A small neighbour is not to blame for a card that this process has filled.
    is_substantial = room.other_processes * 10 >= room.used
    return (
        "other process"
        if is_substantial and available < requested <= available + room.other_processes
        else "full"
    )
