"""Counts what each line asks of memory."""

from collections import defaultdict

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.code.lines import SourceFiles
from gpunb._kernels.machine.access import Access
from gpunb._kernels.machine.threads import Threads
from gpunb._reports.kernel import LineTraffic

_SECTOR_BYTES = 32
_BANKS = 32
_BANK_BYTES = 4
_MAX_REMEMBERED = 64


class Traffic:
    def __init__(self) -> None:
        self._counts: dict[int, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        #: In a loop an instruction mostly repeats its pattern at another offset, which costs the same.
        self._last: dict[tuple[int, int, bool, int], tuple[Array, bytes, int]] = {}

    def count(
        self, threads: Threads, access: Access, line: int, shared: bool, lanes: Array, offsets: Array
    ) -> None:
        first = int(offsets[0])
        key = id(access), access.width, shared, first % (_BANK_BYTES if shared else _SECTOR_BYTES)
        pattern = (offsets - first).tobytes()
        last = self._last.get(key)
        if last and last[1] == pattern and (last[0] is lanes or last[0].tobytes() == lanes.tobytes()):
            cost = last[2]
        else:
            measure = _bank_conflicts if shared else _sectors
            cost = measure(threads, lanes, spread(offsets, lanes.size), access.width)
            if len(self._last) >= _MAX_REMEMBERED:
                self._last.clear()
            self._last[key] = lanes, pattern, cost
        counts = self._counts[line]
        counts[2 * shared] += lanes.size
        counts[2 * shared + 1] += cost

    def rows(self, files: SourceFiles) -> tuple[LineTraffic, ...]:
        rows = [(files.locate(number), counts) for number, counts in sorted(self._counts.items())]
        return tuple(LineTraffic(at.line, a, b, c, d, at.file) for at, (a, b, c, d) in rows)


def _distinct(keys: Array) -> Array:
    if (keys[1:] < keys[:-1]).any():
        keys = np.sort(keys)
    kept: Array = keys[np.concatenate(([True], keys[1:] != keys[:-1]))]
    return kept


def _sectors(threads: Threads, lanes: Array, offsets: Array, width: int) -> int:
    return _distinct(threads.take(threads.warp_of, lanes) << 32 | offsets // _SECTOR_BYTES).size


def _bank_conflicts(threads: Threads, lanes: Array, offsets: Array, width: int) -> int:
    """The banks serve 128 bytes at once, so wide accesses go by half or quarter warps."""
    unit = max(width, _BANK_BYTES)
    banks = _BANKS * _BANK_BYTES // unit
    requests = (
        threads.take(threads.warp_of, lanes) * _BANKS + threads.take(threads.place_in_warp, lanes)
    ) // banks
    words = _distinct((requests - requests[0]) << 32 | offsets // unit)
    depths = np.bincount((words >> 32) * banks + words % banks, minlength=int((words[-1] >> 32) + 1) * banks)
    return int(np.maximum(depths.reshape(-1, banks).max(1) - 1, 0).sum())
