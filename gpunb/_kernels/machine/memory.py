"""Performs accesses, and checks each for races and unwritten shared memory."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arrays import UNSIGNED, Array, bits_of, collapse, pick, spread
from gpunb._kernels.isa import addresses
from gpunb._kernels.machine.access import Access, AccessEvent, AccessKind, Accessor
from gpunb._kernels.machine.address_space import AddressSpace, RegionAccess
from gpunb._kernels.machine.atomics import Update
from gpunb._kernels.machine.history import AccessHistory
from gpunb._kernels.machine.log import Log
from gpunb._kernels.machine.ordering import Ordering
from gpunb._kernels.machine.regions import Storage, padded
from gpunb._kernels.machine.taints import Taint, Taints
from gpunb._kernels.machine.traffic import Traffic
from gpunb._kernels.machine.work import Cost


class Loaded(NamedTuple):
    """For each element of a vector."""

    values: list[Array]
    taints: list[Taint]


#: An access that other threads can see, with the history of the array that it touches.
Seen = tuple[AccessHistory, AccessEvent]


class Memory(AddressSpace):
    def __init__(self, order: Ordering, log: Log, taints: Taints, contrary: bool) -> None:
        """If ``contrary``, the highest of the threads that make an atomic access at once goes first."""
        super().__init__(order, log)
        self._turn = slice(None, None, -1 if contrary else 1)
        self._taints = taints
        self.traffic = Traffic()
        #: Goes up whenever memory that other threads can see may have changed.
        self.changes = 0
        #: Goes up with each ordinary load from such memory.
        self.plain_reads = 0
        #: Whether an atomic has come back having changed nothing, as those of a waiting thread do.
        self.polled = False

    def load(self, who: Accessor, access: Access, address: Array, seen: list[Seen] | None = None) -> Loaded:
        """Threads whose address is wrong get zeros. The reads are added to ``seen``."""
        results: list[Array] = []
        taints: list[Taint] = [None] * access.count
        for part in self._locate(who, access, address):
            buffer, index = part.region.buffer, self._index(part)
            elements = self._elements(part, index, access)
            values = [buffer.data.view(access.dtype).take(each) for each in elements]
            fresh: list[Taint] = []
            if part.region.space == "local":
                values = [collapse(each) for each in values]
            elif buffer.history:
                event = self._event(who, access, part, index)
                fresh = self._unwritten_elements(part, event, access)
                buffer.history.read(event)
                if seen is not None:
                    seen.append((buffer.history, event))
                self.plain_reads += access.use is not AccessKind.ATOMIC_READ
                if access.use is AccessKind.ATOMIC_READ:
                    self.polled = True
                    offers = self._hand_off(part, event, reads=True, writes=False)
                    fresh = [
                        self._taints.combine(part.lanes, own, offers)
                        for own in fresh or [None] * access.count
                    ]
            if fresh or buffer.taints is not None:
                for position, (each, own) in enumerate(itertools.zip_longest(elements, fresh)):
                    stored = buffer.taint_at(
                        part.offsets, spread(each, part.lanes.size) * access.dtype.itemsize
                    )
                    taint = self._taints.combine(part.lanes, own, stored)
                    taints[position] = _placed(taints[position], taint, part, who)
            if part.chosen is None:
                return Loaded(values, taints)
            results = results or [np.zeros(who.lanes.size, access.dtype) for _ in values]
            for result, each in zip(results, values, strict=True):
                result[part.chosen] = each
        return Loaded(results or [np.zeros(1, access.dtype)] * access.count, taints)

    def store(
        self, who: Accessor, access: Access, address: Array, values: list[Array], taints: Sequence[Taint] = ()
    ) -> list[Seen]:
        """Returns the writes that other threads can see. Stores to a wrong address are dropped."""
        writes = []
        for part in self._locate(who, access, address):
            buffer, event = part.region.buffer, None
            data = buffer.data.view(UNSIGNED[access.dtype.itemsize])
            index = spread(self._index(part), part.lanes.size)
            elements = self._elements(part, index, access)
            stores = [
                (where, bits_of(pick(each, part.chosen)))
                for where, each in zip(elements, values, strict=True)
            ]
            changes = _differ(data, stores) if buffer.history else None
            for where, each in stores:
                data[where] = each
            if buffer.history and changes is not None:
                event = self._event(who, access, part, index)
                plain = event.use.is_plain_write
                self._note_write(buffer, event, changes)
                buffer.history.write(
                    event, changes if plain else None, _differ(data, stores) if plain else None
                )
                writes.append((buffer.history, event))
                if access.use not in (AccessKind.WRITE, AccessKind.COPY):
                    self._hand_off(part, event, reads=False, writes=True)
            if taints or buffer.taints is not None:
                for where, taint in itertools.zip_longest(elements, taints):
                    self._store_taint(part, event, where, data.itemsize, taint)
        return writes

    def update(
        self,
        who: Accessor,
        access: Access,
        address: Array,
        apply: Update,
        operands: list[Array],
        uses_old: bool,
    ) -> Loaded:
        result, taint = np.zeros(who.lanes.size, access.dtype), None
        turn = self._turn
        for part in self._locate(who, access, address):
            buffer, count = part.region.buffer, part.lanes.size
            data, index = buffer.data.view(access.dtype), spread(self._index(part), count)
            inputs = [spread(pick(each, part.chosen), count) for each in operands]
            (where,) = self._elements(part, index, access)
            old = apply(data, where[turn], *(each[turn] for each in inputs))[turn]
            result[slice(None) if part.chosen is None else part.chosen] = old
            if buffer.history:
                event = self._event(who, access, part, index)
                if uses_old:
                    self._taints.use(part.lanes, self._unwritten(part, event))
                    self._taints.use(part.lanes, buffer.taint_at(part.offsets, index))
                buffer.set_taint(part.offsets, index, access.width, None)
                changes = bits_of(old) != bits_of(data[where])
                self.polled |= not changes.all()
                self._note_write(buffer, event, changes)
                if event.use is AccessKind.ATOMIC_STORE and not _is_only_value(buffer, inputs[0]):
                    event.use = AccessKind.ATOMIC
                buffer.history.write(event, changes if event.use.overwrites else None, None)
                wrote = changes & (old == inputs[0]) if len(inputs) == 2 else changes
                taint = _placed(taint, self._hand_off(part, event, reads=True, writes=wrote), part, who)
                if access.may_lock and (took := wrote & (old == 0)).any():
                    locks = self._places(part, event)[took]
                    self._order.handoffs.locks.take(part.lanes[took], locks, self._order.now)
        return Loaded([result], [taint])

    def act_on(self, lane: int, address: int) -> None:
        """Notes that the value which one thread has at that address makes a difference."""
        region = self.regions.get(address >> addresses.WINDOW_BITS)
        if region and region.buffer.taints is not None and 0 <= address - region.address < region.size:
            offsets = np.array([address - addresses.start_of(region.window)])
            part = RegionAccess(region, None, np.array([lane]), offsets)
            self._taints.use(part.lanes, region.buffer.taint_at(offsets, self._index(part)))

    def _event(self, who: Accessor, access: Access, part: RegionAccess, index: Array) -> AccessEvent:
        line, shared = access.line or who.call_line, part.region.space == "shared"
        if access.counted:
            self.traffic.count(self._threads, access, line, shared, part.lanes, part.offsets)
        use = access.use
        if use is AccessKind.ATOMIC and access.block_scope and not shared:
            use = AccessKind.BLOCK_ATOMIC
        elif use is AccessKind.VOLATILE_WRITE and self._order.handoffs.have_fenced(part.lanes).all():
            use = AccessKind.SIGNAL
        if access.releases:
            self._order.handoffs.fence(part.lanes, access.block_scope)
        return AccessEvent(
            use, line, self._order.stamp(line), part.lanes, index, access.width, access.own_data
        )

    def _note_write(self, buffer: Storage, event: AccessEvent, changes: Array) -> None:
        buffer.modified = True
        self.changes += bool(changes.any())
        if buffer.written is not None:
            flags, first, count = _flags(buffer.written, event)
            for word in range(count):
                flags[first + word] = np.ones(flags.itemsize, bool).view(flags.dtype)

    def _unwritten_elements(self, part: RegionAccess, event: AccessEvent, access: Access) -> list[Taint]:
        """The taint of each element that is loaded; empty if all have been written."""
        written = part.region.buffer.written
        if written is None or access.may_be_padding:
            return []
        if not access.has_numbers_only or access.count == 1:
            return [] if (taint := self._unwritten(part, event)) is None else [taint] * access.count
        if written.reshape(-1, event.width).take(event.index // event.width, 0).all():
            return []
        size = access.dtype.itemsize
        return [
            self._unwritten(
                part._replace(offsets=part.offsets + at),
                replace(event, time=self._order.stamp(event.line), index=event.index + at, width=size),
            )
            for at in range(0, event.width, size)
        ]

    def _unwritten(self, part: RegionAccess, event: AccessEvent) -> Taint:
        """Only an access that finds no written byte counts, since a struct is copied with its padding."""
        if part.region.buffer.written is None:
            return None
        flags, first, count = _flags(part.region.buffer.written, event)
        written = functools.reduce(
            np.bitwise_or, [flags.take(first + word if word else first) for word in range(count)]
        )
        if written.all():
            return None
        return self._taints.of_unwritten(event, part.region, part.offsets, written == 0)

    def _store_taint(
        self, part: RegionAccess, event: AccessEvent | None, elements: Array, size: int, taint: Taint
    ) -> None:
        if taint is not None:
            taint = pick(taint, part.chosen)
            if part.region.space == "global":
                self._taints.report_unwritten(taint)
                taint = np.minimum(taint, 0)
            elif event:
                self._taints.report_updates(taint, event, part.region)
        part.region.buffer.set_taint(part.offsets, elements * size, size, taint)

    def _places(self, part: RegionAccess, event: AccessEvent) -> Array:
        """Like addresses, but a shared one is a different place in each block."""
        blocks = self._threads.blocks.start * padded(part.region.size) * (part.region.space == "shared")
        return spread(event.index + blocks + addresses.start_of(part.region.window), part.lanes.size)

    def _hand_off(self, part: RegionAccess, event: AccessEvent, reads: bool, writes: Array | bool) -> Taint:
        handoffs = self._order.handoffs
        if not handoffs.has_releasers:
            return None
        self._order.work.add(Cost.SIGNAL, part.lanes.size)
        lanes, places = part.lanes[self._turn], self._places(part, event)[self._turn]
        writing = np.broadcast_to(writes, lanes.size)[self._turn]
        return -handoffs.exchange(lanes, places, reads, writing, event.time)[self._turn]


def _placed(whole: Taint, taint: Taint, part: RegionAccess, who: Accessor) -> Taint:
    """``whole``, which is for all the accessor's lanes, with the taint of a part of them."""
    if taint is None or part.chosen is None:
        return whole if taint is None else taint
    whole = np.zeros(who.lanes.size, np.int64) if whole is None else whole
    whole[part.chosen] = taint
    return whole


def _is_only_value(buffer: Storage, values: Array) -> bool:
    """Exchanges do not race with each other, so no report would tell that their values differ."""
    bits = bits_of(values)
    buffer.exchanged = int(bits[0]) if buffer.exchanged is None else buffer.exchanged
    return int(bits.min()) == int(bits.max()) == buffer.exchanged


def _flags(written: Array, event: AccessEvent) -> tuple[Array, Array, int]:
    """The flags as words, each thread's first word, and the words in an access."""
    size = min(event.width, 8)
    return written.view(UNSIGNED[size]), event.index >> size.bit_length() - 1, event.width // size


def _differ(data: Array, stores: list[tuple[Array, Array]]) -> Array:
    differs: Array = functools.reduce(np.logical_or, [data.take(where) != values for where, values in stores])
    return differs
