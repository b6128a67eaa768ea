"""What the ledger can ask of one library's pool on one device."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

UNKNOWN_HIGH = 2**56


class PoolReading(NamedTuple):
    """A pool without events, read now. Its highest use since the last reading lies between the highs."""

    used: int
    held: int
    least_high: int
    most_high: int
    #: Its use was never below this.
    low: int = 0
    #: Whether so little has moved that it can count as one event, at the reading.
    is_slight: bool = False


class Extent(NamedTuple):
    """A live block, or a free range that the pool keeps."""

    address: int
    size: int
    #: A live block's key in the ledger (0 if the ledger cannot know it); None for a free range.
    key: int | None


class SegmentLayout(NamedTuple):
    """One piece of memory that a pool has taken from the driver."""

    address: int
    size: int
    #: The extents tile the segment, in address order.
    extents: list[Extent]
    #: The only stream that can reuse its free ranges, if there is one and it is known.
    stream: int | None = None
    #: Whether its free pages can go back one by one, so that live blocks pin only their own.
    is_paged: bool = False


@dataclass(eq=False)
class PoolProbe:
    """One library's pool on one device. This base class is a pool with no cache, counter or limit.

    Reading must work from any thread, and must not touch the device.
    """

    #: True for a pool that has no events, and gives readings instead.
    is_polled: ClassVar[bool] = False
    #: False if its cache never goes back to the driver.
    can_release: ClassVar[bool] = True

    device: str
    library: str
    name: str
    #: False for managed memory, which is not charged to the process on the card.
    resident: bool = True
    #: The pool's number in the ledger.
    id: int = -1
    #: False if it has a cache but does not tell the size, which then counts as outside pools.
    tells_cache: bool = True

    def take_reading(self) -> PoolReading | None:
        return None

    def held(self) -> int | None:
        return None

    def limit(self) -> int | None:
        return None

    def is_gone(self) -> bool:
        return False

    def segments(self) -> list[SegmentLayout] | None:
        """The pool's segments, or None if it has none or does not show them."""
        return None

    def largest_free_block(self) -> int | None:
        """The largest request that the cache could serve, on any stream."""
        return None
