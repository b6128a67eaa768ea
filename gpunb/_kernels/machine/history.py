"""Remembers who touched each cell of a buffer, and finds the pairs of accesses that race."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.machine.access import AccessEvent, AccessKind
from gpunb._kernels.machine.copy_sources import CopySources
from gpunb._kernels.machine.ordering import TIME_MASK, Ordering
from gpunb._kernels.machine.shadows import Shadow
from gpunb._kernels.machine.work import Cost

_WIDEST_CELL = 16
_MAX_PENDING_READS = 1 << 22
_UPDATES = {AccessKind.ATOMIC, AccessKind.ATOMIC_STORE}
_ATOMICS = {*_UPDATES, AccessKind.ATOMIC_READ, AccessKind.BLOCK_ATOMIC}
_NEVER_RACE = [
    *({one, other} for one in _UPDATES for other in (*_UPDATES, AccessKind.ATOMIC_READ, AccessKind.SIGNAL)),
    {AccessKind.ATOMIC_READ, AccessKind.SIGNAL},
    {AccessKind.ATOMIC_READ, AccessKind.VOLATILE_WRITE},
]


@dataclass(frozen=True)
class Conflict:
    """Accesses that race with those of ``later``, all made by one line in one way."""

    later: AccessEvent
    earlier_use: AccessKind
    earlier_line: int
    #: Pair by pair: the threads' numbers in the launch, the later lanes, and the bytes' indices in the
    #: buffer.
    earlier_threads: Array
    lanes: Array
    index: Array
    same_value: bool

    @property
    def is_early_look(self) -> bool:
        """Whether it is between an atomic and a read that leaves the decision to one."""
        return {self.earlier_use, self.later.use} - _UPDATES == {AccessKind.EARLY_LOOK}


class AccessHistory:
    def __init__(self, size: int, shared: bool, order: Ordering, report: Callable[[Conflict], None]) -> None:
        self._size = size
        self._shared = shared
        self._order = order
        self._report = report
        #: Bytes in a cell: the narrowest access so far.
        self._cell = _WIDEST_CELL
        self._shadows: dict[AccessKind, Shadow] = {}
        #: For each cell, the record of an asynchronous copy into it that its thread has not waited for.
        self._in_flight: Array | None = None
        self._sources = CopySources()
        #: Reads matter only to a later write, and a barrier mostly comes first, so they wait here.
        self._pending: list[AccessEvent] = []
        self._pending_size = 0
        self._recent_writes: deque[AccessEvent] = deque(maxlen=8)

    def read(self, event: AccessEvent) -> None:
        self._check(event, None)
        if event.use is AccessKind.COPY_READ:
            self._sources.add(event, self._order.records(event.lanes, event.time))
        else:
            self._note_read(event)

    def write(self, event: AccessEvent, changes: Array | None, overwritten: Array | None) -> None:
        """By thread: whether it ``changes`` what was there, and another has ``overwritten`` its value."""
        self.file_pending_reads()
        if event.use is AccessKind.BLOCK_ATOMIC:  # It can race with itself in another block.
            self._file(event)
        self._check(event, changes)
        self._check_sources(event)
        cells, lanes = self._start_copy(event) if event.use is AccessKind.COPY else self._file(event)
        if overwritten is None:
            return
        self._recent_writes.append(event)
        if not (event.index[1:] > event.index[:-1]).all():
            # Of several threads that store to one cell at once, the last one's value stays.
            latest = self._in_flight if event.use is AccessKind.COPY else self._shadows[event.use].highest
            assert latest is not None
            winners = latest[cells]
            found = np.flatnonzero(
                (winners != self._order.records(lanes, event.time)) & (winners & TIME_MASK == event.time)
            )
            use = AccessKind.WRITE if event.use is AccessKind.COPY else event.use
            self._report_all(event, use, winners[found], found, overwritten)

    def land_copy(self, start: AccessEvent, time: int) -> None:
        """The threads have waited for the copy, which to all others is now an access like any other."""
        if start.use is AccessKind.COPY_READ:
            self._sources.remove(start, self._order.records(start.lanes, start.time))
            self._note_read(replace(start, use=AccessKind.READ, time=time))
            return
        assert self._in_flight is not None
        cells, lanes = self._cells(start)
        own = self._in_flight[cells] == self._order.records(lanes, start.time)
        if own.any():
            self._in_flight[cells[own]] = 0
            index = cells[own] * self._cell
            self._file(AccessEvent(AccessKind.WRITE, start.line, time, lanes[own], index, self._cell))

    def file_pending_reads(self) -> None:
        for event in self._pending:
            if not self._is_settled(event.time):
                self._file(event)
        self._pending, self._pending_size = [], 0

    def end_batch(self) -> None:
        self.file_pending_reads()
        self._recent_writes.clear()

    def writers(self, index: Array, since: int) -> Array:
        """For each byte, the number in the launch of a thread that wrote it since that time, or -1."""
        writers = np.full(index.size, -1)
        written = [shadow.highest for use, shadow in self._shadows.items() if not use.only_reads]
        for latest in written if self._in_flight is None else [*written, self._in_flight]:
            records = latest[index // self._cell]
            writers = np.where(records & TIME_MASK >= max(since, 1), records >> 32, writers)
        return writers

    def _note_read(self, event: AccessEvent) -> None:
        self._pending.append(event)
        self._pending_size += event.lanes.size + 100
        if self._pending_size > _MAX_PENDING_READS:
            self.file_pending_reads()

    def _start_copy(self, event: AccessEvent) -> tuple[Array, Array]:
        cells, lanes = self._cells(event)
        if self._in_flight is None:
            self._in_flight = np.zeros(self._size // self._cell, np.int64)
        self._in_flight[cells] = self._order.records(lanes, event.time)
        return cells, lanes

    def _is_settled(self, time: int) -> bool:
        return self._shared and time < self._order.settled

    def _cells(self, event: AccessEvent) -> tuple[Array, Array]:
        """The cells touched, and the lane that touches each."""
        if event.width < self._cell:
            for shadow in self._shadows.values():
                shadow.divide(self._cell // event.width)
            if self._in_flight is not None:
                self._in_flight = self._in_flight.repeat(self._cell // event.width)
            self._cell = event.width
        cells = spread(event.index >> self._cell.bit_length() - 1, event.lanes.size)
        if (count := event.width // self._cell) == 1:
            return cells, event.lanes
        return (cells[:, None] + np.arange(count)).ravel(), event.lanes.repeat(count)

    def _file(self, event: AccessEvent) -> tuple[Array, Array]:
        cells, lanes = self._cells(event)
        self._order.work.add(Cost.FILING, cells.size)
        shadow = self._shadows.get(event.use)
        if shadow is None or (self._is_settled(shadow.latest) and shadow.highest.size <= 8 * cells.size):
            shadow = self._shadows[event.use] = Shadow(self._size // self._cell, self._order.may_be_partial)
        else:
            quick = not event.use.is_plain_write
            shadow.supersede(cells, lambda records: self._order.unordered(records, lanes, quick=quick))
        shadow.add(cells, self._order.records(lanes, event.time))
        shadow.latest = event.time
        return cells, lanes

    def _check(self, event: AccessEvent, changes: Array | None) -> None:
        for use, shadow in self._shadows.items():
            pair = {use, event.use}
            if (
                self._is_settled(shadow.latest)
                or (use.only_reads and event.use.only_reads)
                or pair in _NEVER_RACE
            ):
                continue
            cells, lanes = self._cells(event)
            differs, across_blocks = changes if use.overwrites else None, pair <= _ATOMICS
            for records in shadow.extremes(cells):
                found = self._order.unordered(records, lanes, other_blocks_only=across_blocks)
                self._report_all(event, use, records[found], found, differs)
            if shadow.has_records_between and self._order.is_partial:
                positions, records = shadow.between(cells)
                found = self._order.unordered(records, lanes[positions], other_blocks_only=across_blocks)
                self._report_all(event, use, records[found], positions[found], differs)
                if event.use is AccessKind.WRITE and positions.size:
                    shadow.drop_between(cells)
        if self._in_flight is not None:
            self._check_copies(event, changes)

    def _check_copies(self, event: AccessEvent, changes: Array | None) -> None:
        """Until a copy is waited for, no barrier orders it, and not even its own thread may touch it."""
        cells, lanes = self._cells(event)
        assert self._in_flight is not None
        records = self._in_flight[cells]
        if (found := np.flatnonzero(records)).size:
            found = found[self._are_under_way(records[found], lanes[found])]
            differs = changes if event.use is AccessKind.COPY else None
            self._report_all(event, AccessKind.COPY, records[found], found, differs)
            if event.use.is_plain_write:
                self._in_flight[cells] = 0

    def _check_sources(self, write: AccessEvent) -> None:
        """A copy may read its source at any time until it is waited for."""
        cells, lanes = self._cells(write)
        for found, records in self._sources.readers(cells * self._cell, self._cell):
            early = self._are_under_way(records, lanes[found])
            self._report_all(write, AccessKind.COPY_READ, records[early], found[early], None)

    def _are_under_way(self, copies: Array, lanes: Array) -> Array:
        return ~self._order.handoffs.has_landed(copies >> 32, copies & TIME_MASK, lanes)

    def _report_all(
        self, event: AccessEvent, use: AccessKind, records: Array, found: Array, differs: Array | None
    ) -> None:
        """``records`` race with the event's cells at the positions ``found``."""
        if not found.size:
            return
        self._order.work.add(Cost.RACE, found.size)
        cells, lanes = self._cells(event)
        times, which = np.unique(records & TIME_MASK, return_inverse=True)
        lines = np.array([self._order.lines[time] for time in times.tolist()])[which]
        for line in np.unique(lines).tolist():
            here, threads = found[lines == line], records[lines == line] >> 32
            accesses = here // (lanes.size // event.lanes.size)
            if differs is not None:
                harmless = ~differs[accesses]
            elif event.use.only_reads and use.is_plain_write and use is not AccessKind.COPY:
                harmless = self._wrote_it_too(event, accesses, line)
            else:
                harmless = np.zeros(here.size, bool)
            for same_value in (False, True):
                if (some := here[harmless == same_value]).size:
                    earlier, index = threads[harmless == same_value], cells[some] * self._cell
                    self._report(Conflict(event, use, line, earlier, lanes[some], index, same_value))

    def _wrote_it_too(self, read: AccessEvent, accesses: Array, line: int) -> Array:
        """After ``size = n;`` by every thread, each may read ``size``.

        Different values are a race of their own.
        """
        asked = (read.lanes << 32 | read.index)[accesses]
        wrote = np.zeros(accesses.size, bool)
        for write in self._recent_writes:
            if write.line == line and write.width >= read.width and not self._is_settled(write.time):
                wrote |= np.isin(asked, write.lanes << 32 | write.index)
        return wrote
