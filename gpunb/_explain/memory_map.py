"""``memory_map()``: each pool's segments, with the holders of their blocks."""

from collections import Counter
from collections.abc import Iterator

from gpunb._explain.holders import Inventory
from gpunb._ledger.probes import Extent, PoolProbe, SegmentLayout
from gpunb._libraries.roles import (
    BlockId,
)
from gpunb._record.recorder import Recorder
from gpunb._record.session import Session
from gpunb._reports.devices import display_order
from gpunb._reports.memory_map import MappedBlock, MappedSegment, MemoryMap, StreamCache

#: Smaller NumPy arrays share the C heap's pages, and say nothing about segments.
MIN_UNPOOLED_BYTES = 128 << 10


def read_map(session: Session) -> MemoryMap:
    with session.borrowed() as recorder:
        mapper = _Mapper(recorder)
        segments = [segment for pool in list(recorder.ledger.pools) for segment in mapper.segments(pool)]
    segments.sort(key=lambda each: (display_order(each.device), -each.cached * bool(each.used), -each.size))
    by_stream: Counter[tuple[str, int]] = Counter()
    for segment in segments:
        if segment.stream is not None:
            by_stream[segment.device, segment.stream] += segment.cached
    streams = tuple(StreamCache(*key, cached) for key, cached in (+by_stream).most_common())
    return MemoryMap(tuple(segments), streams, tuple(mapper.notes))


class _Mapper:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inventory = Inventory(recorder)
        self.notes: list[str] = []
        #: By device and address: the block, and the holder that reaches the least besides.
        self._found: dict[tuple[str, int], tuple[BlockId, str]] = {}
        for finding in sorted(
            self._inventory.census.findings, key=lambda each: (-len(each.reaches), -len(each.name))
        ):
            for block in finding.reaches.values():
                self._found[block.device, block.address] = block, finding.name

    def segments(self, pool: PoolProbe) -> Iterator[MappedSegment]:
        status = self._recorder.pool_status(pool)
        layouts = pool.segments()
        if layouts is None:
            layouts = list(self._as_own_segments(pool))
            if status.cached:
                self.notes.append(f"{status.label} on {pool.device} does not show how its cache is laid out.")
        elif (status.held or 0) > sum(layout.size for layout in layouts):
            self.notes.append(f"Full segments of {status.label} from before recording are left out.")
        for layout in layouts:
            blocks = tuple(
                self._block(pool, layout, extent) for extent in layout.extents if extent.key is not None
            )
            used = sum(block.size for block in blocks)
            yield MappedSegment(
                pool.device,
                status.label,
                layout.address,
                layout.size,
                used,
                layout.size - used,
                layout.stream,
                blocks,
                layout.is_paged,
            )

    def _as_own_segments(self, pool: PoolProbe) -> Iterator[SegmentLayout]:
        # A block that the ledger does not know goes to the device's first pool of its kind.
        alike = (
            each for each in self._recorder.ledger.pools_on(pool.device) if each.is_polled == pool.is_polled
        )
        is_first = pool is next(alike)
        for block, _ in self._found.values():
            if block.device == pool.device and block.size >= MIN_UNPOOLED_BYTES:
                entry = self._recorder.ledger.find_block(block.key)
                if entry.pool is pool if entry else is_first and block.has_lines != pool.is_polled:
                    yield SegmentLayout(
                        block.address, block.size, [Extent(block.address, block.size, block.key)]
                    )

    def _block(self, pool: PoolProbe, layout: SegmentLayout, extent: Extent) -> MappedBlock:
        unnamed = BlockId(extent.key or 0, pool.device, extent.address, extent.size, True), None
        block, holder = self._found.get((pool.device, extent.address), unnamed)
        birth = self._inventory.look_up(block)[1]
        return MappedBlock(
            extent.address - layout.address,
            extent.size,
            holder,
            self._inventory.place(birth) if birth else None,
        )
