"""Follows the values that matter only once a thread acts on them.

A value read from unwritten shared memory is a fault if it decides a branch, forms an address or leaves the
block. The value of an atomic read orders accesses only if it decides a branch or forms an address. Each
carries a *taint* through registers and memory: a number for each lane, zero for an ordinary value.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.machine.access import AccessEvent
from gpunb._kernels.machine.log import Log
from gpunb._kernels.machine.ordering import Ordering
from gpunb._kernels.machine.regions import Region
from gpunb._reports.kernel import Severity

#: ``None`` where no lane has one. An atomic's taint is the negated number of what it offers. An unwritten
#: value's is positive: the read's number above bit 32, and the lane's position in that read below.
Taint = Array | None


class _UnwrittenRead(NamedTuple):
    event: AccessEvent
    region: Region
    offsets: Array


class Taints:
    def __init__(self, order: Ordering, log: Log) -> None:
        self._order = order
        self._log = log

    def start_batch(self) -> None:
        #: By call depth and register, a taint for every lane. While it is empty, nothing needs following.
        self.registers: dict[tuple[int, str], Array] = {}
        #: The same registers, by call depth.
        self.keys_at: dict[int, set[str]] = defaultdict(set)
        self._reads: dict[int, _UnwrittenRead] = {}

    def of_unwritten(self, event: AccessEvent, region: Region, offsets: Array, unwritten: Array) -> Array:
        self._reads[event.time] = _UnwrittenRead(event, region, spread(offsets, event.lanes.size))
        return np.where(unwritten, event.time << 32 | np.arange(event.lanes.size), 0)

    def get(self, depth: int, lanes: Array, keys: Iterable[str]) -> Taint:
        """The taint of a value computed from those registers."""
        taint = None
        for key in keys:
            if (column := self.registers.get((depth, key))) is not None:
                taint = self.combine(lanes, taint, column[lanes])
        return taint

    def put(self, depth: int, lanes: Array, keys: Iterable[str], taint: Taint) -> None:
        tainted = taint is not None and np.count_nonzero(taint)
        for key in keys:
            column = self.registers.get((depth, key))
            if column is None and tainted:
                column = self.registers[depth, key] = np.zeros(self._order.threads.count, np.int64)
                self.keys_at[depth].add(key)
            if column is not None:
                column[lanes] = taint if tainted else 0
                if not tainted and not np.count_nonzero(column):
                    del self.registers[depth, key]
                    self.keys_at[depth].remove(key)

    def combine(self, lanes: Array, one: Taint, other: Taint) -> Taint:
        if one is None or other is None:
            return other if one is None else one
        # A lane has room for one taint. An offer that has to give way is taken up, which raises no alarm.
        if min(one[one.argmin()], other[other.argmin()]) >= 0:
            return np.maximum(one, other)
        clash = (one != other) & (one != 0) & (other != 0)
        self.use(lanes, np.minimum(np.minimum(one, other), 0) * clash)
        return np.where(clash, np.maximum(one, other), one | other)

    def use(self, lanes: Array, taint: Taint) -> None:
        """The lanes act on a value."""
        if taint is None:
            return
        if (offered := taint < 0).any():
            self._order.handoffs.learn(lanes[offered], -taint[offered])
        self.report_unwritten(taint)

    def report_unwritten(self, taint: Array, severity: Severity = "error") -> None:
        if (unwritten := taint[taint > 0]).size:
            for time in np.unique(unwritten >> 32).tolist():
                event, region, offsets = self._reads[time]
                positions = np.unique(unwritten[unwritten >> 32 == time] & 0xFFFFFFFF)
                self._log.uninitialized(event, region, event.lanes[positions], offsets[positions], severity)

    def report_updates(self, taint: Array, event: AccessEvent, region: Region) -> None:
        """Warns of ``s[t] += x`` on an unwritten cell. It is an error once the sum is used."""
        for time in np.unique(taint[taint > 0] >> 32).tolist():
            read = self._reads[time]
            if read.event.line == event.line and read.region is region:
                mine = np.flatnonzero(taint >> 32 == time)
                cells = spread(read.event.index, read.offsets.size)[taint[mine] & 0xFFFFFFFF]
                self.report_unwritten(taint[mine[cells == event.index[mine]]], "warning")
