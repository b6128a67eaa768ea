"""The bytes of a buffer that asynchronous copies may still be reading."""

from collections.abc import Iterator

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.machine.access import AccessEvent

#: Copies that an ``mbarrier`` tracks are never waited for by their own thread. Only those can be this old.
MAX_PENDING_COPIES = 1 << 14


class CopySources:
    """Many copies can read one cell, and a source is seldom written, so they are listed and not filed."""

    def __init__(self) -> None:
        #: By the time of a copy's start: each thread's record, its first byte, and the bytes that it reads.
        self._copies: dict[int, tuple[Array, Array, int]] = {}

    def add(self, start: AccessEvent, records: Array) -> None:
        self._copies[start.time] = records, spread(start.index, records.size), start.width
        if len(self._copies) > MAX_PENDING_COPIES:
            del self._copies[next(iter(self._copies))]

    def remove(self, start: AccessEvent, records: Array) -> None:
        if (copy := self._copies.get(start.time)) is None:
            return
        if copy[0].size == records.size:
            del self._copies[start.time]
        else:
            left = ~np.isin(copy[0], records)
            self._copies[start.time] = copy[0][left], copy[1][left], copy[2]

    def readers(self, written: Array, width: int) -> Iterator[tuple[Array, Array]]:
        """Pairs of a position in ``written``, which has first bytes, and the record of a copy from there."""
        if not self._copies:
            return
        by_byte = np.argsort(written)
        starts = written[by_byte]
        for records, index, reach in self._copies.values():
            first = np.searchsorted(starts, index - width, "right")
            last = np.searchsorted(starts, index + reach)
            # More writes than the copy has bytes would race with each other.
            for step in range(min(int((last - first).max()), reach)):
                overlaps = first + step < last
                yield by_byte[first[overlaps] + step], records[overlaps]
