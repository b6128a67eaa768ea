"""Whether an earlier access *must* come before what a thread does now, however the threads are scheduled.

An access is remembered as a *record*: its thread's number in the launch above bit 32, and its time below.
"""

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.machine.clocks import BarrierClocks
from gpunb._kernels.machine.handoffs import Handoffs
from gpunb._kernels.machine.threads import Threads
from gpunb._kernels.machine.work import Cost, Work
from gpunb._kernels.shape import WARP_SIZE

TIME_MASK = 0xFFFFFFFF


class Ordering(BarrierClocks):
    def __init__(self, may_be_partial: bool, work: Work) -> None:
        super().__init__()
        self.work = work
        #: Whether ``is_partial`` can ever come true.
        self.may_be_partial = may_be_partial
        self.handoffs = Handoffs(self)
        self._has_partial_masks = False

    def start_batch(self, threads: Threads) -> None:
        super().start_batch(threads)
        #: Within any running block, everything before this time is in order with everything to come.
        self.settled = 0
        self.handoffs.start_batch()

    @property
    def is_partial(self) -> bool:
        """Whether threads have synchronised other than by whole warps and whole blocks."""
        return self._has_partial_masks or self.handoffs.has_handed_off

    def records(self, lanes: Array, time: int) -> Array:
        return (lanes << 32) + (self.threads.first << 32 | time)

    def pass_barrier(self, blocks: Array) -> None:
        """``blocks`` has a flag for each block of the batch."""
        threads = self.threads
        lanes = np.flatnonzero(blocks[threads.block_of])
        self.handoffs.meet(
            lanes, threads.take(threads.block_of, lanes), True, threads.take(self.barrier_at, lanes)
        )
        self.barrier_at[lanes] = self.now
        self.settled = int(self.barrier_at[~threads.exited].min())

    def pass_warp_barrier(self, lanes: Array, teams: Array, masks: Array) -> None:
        """``teams`` numbers the sets of threads that meet, and ``masks`` names each lane's set."""
        self.handoffs.meet(lanes, teams, False, self.warp_met_at(lanes))
        existing = self.threads.existing[self.threads.warp_of[lanes]]
        if (masks & existing == existing).all():
            self._warp_at[lanes] = self.now
            return
        self._has_partial_masks = True
        if self._warp_clocks is None:
            self._warp_clocks = np.zeros((self.threads.count, WARP_SIZE), np.int32)
        by_team = np.argsort(teams, kind="stable")
        is_first = np.diff(teams[by_team], prepend=-1) > 0
        joined = np.maximum.reduceat(self._warp_clocks[lanes[by_team]], np.flatnonzero(is_first))
        joined[masks[by_team[is_first], None] >> np.arange(WARP_SIZE) & 1 == 1] = self.now
        self._warp_clocks[lanes[by_team]] = joined[np.cumsum(is_first) - 1]

    def unordered(
        self, records: Array, lanes: Array, *, other_blocks_only: bool = False, quick: bool = False
    ) -> Array:
        """The positions at which nothing orders the record before that lane. ``quick`` ignores fences."""
        threads = self.threads
        self.work.add(Cost.HISTORY, lanes.size)
        others = (records >> 32) - threads.first
        found = np.flatnonzero((others != lanes) & (records != 0))
        if not found.size:
            return found
        if found.size < lanes.size:
            others, lanes, records = others[found], lanes[found], records[found]
        times = records & TIME_MASK
        own = threads.thread_of[lanes]
        other = others - lanes + own
        ordered = (other >= 0) & (other < threads.per_block)
        if not other_blocks_only:
            in_warp = self._warp_at[lanes]
            if self._warp_clocks is not None:
                in_warp = np.maximum(in_warp, self._warp_clocks[lanes, other % WARP_SIZE])
            ordered &= (times < self.barrier_at[lanes]) | ((other ^ own < WARP_SIZE) & (times < in_warp))
        if self.handoffs.in_use and not quick:
            rest = np.flatnonzero(~ordered)
            self.work.add(Cost.HANDOFF, rest.size)
            ordered[rest] = self.handoffs.orders(records[rest] >> 32, times[rest], lanes[rest])
        return np.compress(~ordered, found)
