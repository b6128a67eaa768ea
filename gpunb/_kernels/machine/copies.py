"""``cp.async``: a copy into shared memory that may land at any time until its thread waits for it."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array, pick
from gpunb._kernels.machine.access import AccessEvent
from gpunb._kernels.machine.copy_sources import MAX_PENDING_COPIES
from gpunb._kernels.machine.history import AccessHistory
from gpunb._kernels.machine.memory import Seen
from gpunb._kernels.machine.ordering import Ordering


class _Copy(NamedTuple):
    history: AccessHistory
    start: AccessEvent
    #: The number of the group that each thread will commit it in.
    group: Array

    def part(self, chosen: Array) -> "_Copy":
        start = replace(self.start, lanes=self.start.lanes[chosen], index=pick(self.start.index, chosen))
        return _Copy(self.history, start, self.group[chosen])


class AsynchronousCopies:
    """The bytes are copied at once. The histories keep all threads off both ends until the wait."""

    def __init__(self, order: Ordering) -> None:
        self._order = order
        self._committed = np.zeros(order.threads.count, np.int64)
        self._pending: deque[_Copy] = deque(maxlen=2 * MAX_PENDING_COPIES)

    def start(self, accesses: list[Seen]) -> None:
        for history, event in accesses:
            self._pending.append(_Copy(history, event, self._committed[event.lanes]))

    def commit(self, lanes: Array) -> None:
        self._committed[lanes] += 1

    def wait(self, lanes: Array, groups_left: int) -> None:
        """Lands all but the latest groups; with -1, also the copies that are not yet committed."""
        limits = np.zeros_like(self._committed)
        limits[lanes] = self._committed[lanes] - groups_left
        for _ in range(len(self._pending)):
            copy = self._pending.popleft()
            lands = copy.group < limits[copy.start.lanes]
            if lands.any():
                copy.history.land_copy(copy.part(lands).start, self._order.stamp(copy.start.line))
            if not lands.all():
                self._pending.append(copy.part(~lands))
