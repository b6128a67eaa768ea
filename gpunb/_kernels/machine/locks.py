"""Locks that are taken with no fence after them.

Until that fence, a thread's accesses may move out above the lock. They then race with those of the lock's
other holders, whichever of them happened to get it first in this run.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.machine.threads import Threads


class _Gap(NamedTuple):
    lock: int
    scope: int
    start: int
    end: int


class UnfencedLocks:
    """Scopes are numbered from the widest."""

    def __init__(self, scopes: int) -> None:
        self._scopes = scopes
        #: By thread of the launch: the spans in which it held a lock and had not yet fenced.
        self._gaps: dict[int, list[_Gap]] = defaultdict(list)

    def start_batch(self, threads: Threads) -> None:
        self._first = threads.first
        self._lock = np.zeros(threads.count, np.int64)
        self._open_since = np.zeros((self._scopes, threads.count), np.int64)
        self._in_use = False

    def take(self, lanes: Array, locks: Array, now: int) -> None:
        self._lock[lanes], self._open_since[:, lanes] = locks, now
        self._in_use = True

    def fence(self, lanes: Array, widest: int, now: int) -> None:
        for scope in range(widest, self._scopes) if self._in_use else ():
            since = self._open_since[scope]
            for lane in lanes[(since[lanes] > 0) & (since[lanes] < now)].tolist():
                self._gaps[self._first + lane].append(_Gap(self._lock[lane], scope, since[lane], now))
            since[lanes] = 0

    def forget(self, lanes: Array) -> None:
        """The threads have synchronised in another way, so what they took was perhaps no lock at all."""
        if self._in_use:
            self._open_since[:, lanes] = 0

    def exposed(self, earlier_threads: Array, times: Array, lanes: Array, scopes: Array) -> Array:
        """Whether both threads took the same lock, and one of the two accesses came before its fence."""
        exposed = np.zeros(lanes.size, bool)
        for index in np.flatnonzero(self._lock[lanes]).tolist() if self._in_use else ():
            lane, scope, earlier = lanes[index], scopes[index], int(earlier_threads[index])
            lock, in_batch = self._lock[lane], earlier >= self._first
            exposed[index] = any(
                (gap.lock, gap.scope) == (lock, scope) and gap.start <= times[index] < gap.end
                for gap in self._gaps.get(earlier, ())
            ) or (in_batch and self._open_since[scope, lane] and self._lock[earlier - self._first] == lock)
        return exposed
