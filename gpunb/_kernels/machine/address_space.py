"""The regions of memory: where each lies, and which of them an address falls in."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.errors import CannotContinue
from gpunb._kernels.isa import addresses
from gpunb._kernels.machine.access import Access, Accessor
from gpunb._kernels.machine.history import AccessHistory
from gpunb._kernels.machine.log import Log
from gpunb._kernels.machine.ordering import Ordering
from gpunb._kernels.machine.regions import BYTES, HEAP_BYTES, Heap, Region, StackCell, Storage, padded
from gpunb._kernels.machine.threads import Threads
from gpunb._kernels.machine.work import Cost

_MAX_STACK_BYTES = 1 << 30
_MAX_TEXT_BYTES = 4096


class RegionAccess(NamedTuple):
    """The threads of an access that point into one region."""

    region: Region
    #: Their positions among the accessor's lanes; ``None`` for all.
    chosen: Array | None
    lanes: Array
    offsets: Array


def _holds(region: Region, access: Access, low: int, high: int, bits: int) -> bool:
    """Whether addresses from ``low`` to ``high``, with those ``bits`` among them, are inside and aligned."""
    start, width = region.address, access.width
    return start <= low and high + width <= start + region.size and not bits % width


class AddressSpace:
    def __init__(self, order: Ordering, log: Log) -> None:
        self._order = order
        self._log = log
        self.regions: dict[int, Region] = {}
        self.shared: list[Region] = []
        self._next_window = addresses.SHARED_WINDOWS.stop
        #: Eight bytes of every thread, then the next eight, so that it can grow without moving anything.
        self._stack = Storage(np.zeros(0, np.uint8))
        self._stack_depth = 0
        self._stack_cells: dict[tuple[int, int], list[StackCell]] = {}
        self._heap: Heap | None = None

    def add(
        self, name: str, ctype: CType, space: str, size: int, buffer: Storage | None = None, start: int = 0
    ) -> Region:
        if space == "shared":
            window = addresses.SHARED_WINDOWS.start + len(self.shared)
            if window not in addresses.SHARED_WINDOWS:
                raise CannotContinue(f"The kernel has more than {len(self.shared)} shared variables.")
        else:
            window, self._next_window = self._next_window, self._next_window + 1
        buffer = self._stack if space == "local" else buffer or Storage(np.zeros(padded(size), np.uint8))
        region = self.regions[window] = Region(name, ctype, space, window, buffer, start, size)
        if space == "shared":
            self.shared.append(region)
        elif space == "global" and not buffer.history:
            self._watch(region)
        return region

    def heap(self) -> Heap:
        self._heap = self._heap or Heap(self.add("the heap", BYTES, "global", HEAP_BYTES))
        return self._heap

    def start_batch(self, threads: Threads) -> None:
        self._threads = threads
        for region in self.regions.values():
            region.buffer.taints = None
        for region in self.shared:
            size = padded(region.size) * len(threads.blocks)
            region.buffer = Storage(np.zeros(size, np.uint8), written=np.full(size, region.is_internal))
            self._watch(region)
        self._stack.data = np.zeros(self._stack_depth * threads.count, np.uint8)
        self._stack_cells.clear()

    def end_batch(self) -> None:
        for region in self.regions.values():
            if region.space == "global" and region.buffer.history:
                region.buffer.history.end_batch()

    def shared_use(self) -> dict[str, float]:
        """By static shared array, the largest share of its bytes that a block of this batch has written."""
        return {
            region.name: written.reshape(-1, padded(region.size)).sum(1).max() / region.size
            for region in self.shared
            if region.ctype.shape[:1] > (0,) and (written := region.buffer.written) is not None
        }

    def reserve_stack(self, depth: int) -> None:
        if depth <= self._stack_depth:
            return
        self._stack_depth = padded(depth + depth // 4)
        size = self._stack_depth * self._threads.count
        if size > _MAX_STACK_BYTES:
            raise CannotContinue(
                f"The threads' local memory passed the limit of {_MAX_STACK_BYTES >> 30} GiB."
            )
        old, self._stack.data = self._stack.data, np.zeros(size, np.uint8)
        self._stack.data[: old.size] = old
        self._stack_cells.clear()
        if self._stack.taints is not None:
            self._stack.taints = np.pad(self._stack.taints, (0, size - old.size))

    def stack_cells(self, access: Access, address: int) -> list[StackCell] | None:
        """One for each element, or ``None`` unless it is sound and to the stack. It is known by its id."""
        if (known := self._stack_cells.get((id(access), address))) is None:
            region = self.regions.get(address >> addresses.WINDOW_BITS)
            if not (region and region.space == "local" and _holds(region, access, address, address, address)):
                return None
            offset, size = address - addresses.start_of(region.window), access.dtype.itemsize
            rows = self._stack.data.view(access.dtype).reshape(-1, self._threads.count, 8 // size)
            known = self._stack_cells[id(access), address] = [
                StackCell(self._stack, at, rows[at // 8, :, at % 8 // size])
                for at in range(offset, offset + access.width, size)
            ]
        return known

    def is_in(self, space: str, address: Array) -> Array:
        windows = [window for window, region in self.regions.items() if region.space == space]
        return np.isin(address >> addresses.WINDOW_BITS, windows)

    def peek(self, lane: int, address: int, size: int) -> bytes:
        """Up to ``size`` bytes as one thread sees them, unchecked."""
        region = self.regions.get(address >> addresses.WINDOW_BITS)
        if region is None or address < region.address:
            return b""
        offsets = region.start + np.arange(
            address - region.address, min(address - region.address + size, region.size)
        )
        return region.buffer.data[
            self._index(RegionAccess(region, None, np.array([lane]), offsets))
        ].tobytes()

    def peek_text(self, lane: int, address: int) -> str:
        return self.peek(lane, address, _MAX_TEXT_BYTES).partition(b"\0")[0].decode(errors="replace")

    def _watch(self, region: Region) -> None:
        report = functools.partial(self._log.race, region, self.regions)
        region.buffer.history = AccessHistory(
            region.buffer.data.size, region.space == "shared", self._order, report
        )

    def _locate(self, who: Accessor, access: Access, address: Array) -> Iterator[RegionAccess]:
        """Sorts threads by region, and reports and leaves out those whose address is wrong."""
        self._order.work.add(Cost.ACCESS, who.lanes.size)
        single = address.size == 1
        low, high = (
            (int(address[0]),) * 2
            if single
            else (int(address[address.argmin()]), int(address[address.argmax()]))
        )
        region = self.regions.get(low >> addresses.WINDOW_BITS)
        writes = not access.use.only_reads
        if (
            region
            and _holds(region, access, low, high, low if single else np.bitwise_or.reduce(address))
            and region.usable is None
            and not (writes and region.space == "const")
        ):
            yield RegionAccess(region, None, who.lanes, address - addresses.start_of(region.window))
            return
        line = access.line or who.call_line
        address = spread(address, who.lanes.size)
        windows = address >> addresses.WINDOW_BITS
        for window in np.unique(windows).tolist():
            self._order.work.add(Cost.STRAY_ACCESS, who.lanes.size)
            chosen = np.flatnonzero(windows == window)
            if not (region := self.regions.get(window)):
                self._log.wild_pointer(access, line, who.lanes[chosen], int(address[chosen[0]]))
                continue
            offsets = address[chosen] - addresses.start_of(window)
            outside = (offsets < region.start) | (offsets + access.width > region.start + region.size)
            if region.usable is not None:
                outside |= ~region.usable.take([offsets, offsets + access.width - 1], mode="clip").all(0)
            faults = {
                "outside": outside,
                "misaligned": ~outside & (offsets % access.width != 0),
                "constant": np.full(chosen.size, writes and region.space == "const"),
            }
            for fault, wrong in faults.items():
                if wrong.any():
                    self._log.bad_access(
                        fault, access, line, region, who.lanes[chosen[wrong]], offsets[wrong]
                    )
            if (right := ~np.any(list(faults.values()), 0)).any():
                yield RegionAccess(region, chosen[right], who.lanes[chosen[right]], offsets[right])

    def _index(self, part: RegionAccess) -> Array:
        """Where the bytes are in the buffer."""
        threads, offsets = self._threads, part.offsets
        if part.region.space == "local":
            offsets = (offsets >> 3) * (8 * threads.count) + (offsets & 7) + (part.lanes << 3)
        elif part.region.space == "shared" and len(threads.blocks) > 1:
            offsets = threads.take(threads.block_of, part.lanes) * padded(part.region.size) + offsets
        return offsets

    def _elements(self, part: RegionAccess, index: Array, access: Access) -> list[Array]:
        """For each element of a vector, where it is in the buffer seen as elements."""
        size = access.dtype.itemsize
        first = index >> size.bit_length() - 1
        if access.count == 1:
            return [first]
        row = 8 * self._threads.count if part.region.space == "local" else 8
        return [first, *(first + (at // 8 * row + at % 8) // size for at in range(size, access.width, size))]
