"""Where the live blocks lie in the memory that the pools hold."""

from dataclasses import dataclass

from gpunb._reports.base import Record, Report
from gpunb._reports.place import Place


@dataclass(frozen=True)
class MappedBlock(Record):
    offset: int
    size: int
    holder: str | None
    origin: Place | None


@dataclass(frozen=True)
class MappedSegment(Record):
    """One piece that a pool took from the driver. Unless paged, it goes back only once it is all free."""

    device: str
    pool: str
    address: int
    size: int
    used: int
    cached: int
    #: The handle of the only stream that can reuse its cache, where that is known.
    stream: int | None
    blocks: tuple[MappedBlock, ...]
    #: If so, its free pages can go back one by one.
    is_paged: bool = False


@dataclass(frozen=True)
class StreamCache(Record):
    device: str
    #: Its handle; 0 is the default stream.
    stream: int
    cached: int


@dataclass(frozen=True, repr=False)
class MemoryMap(Report):
    #: Those with the most cache that live blocks pin come first.
    segments: tuple[MappedSegment, ...]
    streams: tuple[StreamCache, ...]
    notes: tuple[str, ...] = ()

    _view = "memory_map:describe"

    @property
    def blocks(self) -> tuple[MappedBlock, ...]:
        return tuple(block for segment in self.segments for block in segment.blocks)
