"""Works out why threads are not at a barrier: they returned before it, or they went past it."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.machine.log import Party
from gpunb._kernels.machine.threads import Threads

_REMEMBERED_FORKS = 64


def verb(lanes: Array, plural: str) -> str:
    """``plural`` with its first word in the right number."""
    first, space, rest = plural.partition(" ")
    return (
        plural if lanes.size > 1 else f"{first}{'es' * first.endswith(('o', 'ch', 'ss')) or 's'}{space}{rest}"
    )


class Absence:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._forks: deque[tuple[int, Array, Array]] = deque(maxlen=_REMEMBERED_FORKS)

    def note_fork(self, line: int, one_way: Array, other_way: Array) -> None:
        self._forks.append((line, one_way, other_way))

    def returned(self, lanes: Array, before: Array | int) -> Array:
        """The scheduler runs code in source order, so a thread that returned *later* had first gone past."""
        threads = self._threads
        early: Array = threads.exited[lanes] & (threads.returned_at[lanes] < before)
        return early

    def returners(self, lanes: Array) -> Iterator[Party]:
        lines = self._threads.return_line[lanes]
        for line in np.unique(lines).tolist():
            here = lanes[lines == line]
            yield Party(here, verb(here, f"return at line {line}"), (line,), absent=True)

    def skippers(self, lanes: Array, waiter: int, action: str) -> Party:
        line = self._parting_line(int(lanes[0]), waiter)
        return Party(
            lanes, verb(lanes, action) + f", having branched off at line {line}" * bool(line), (line,), True
        )

    def _parting_line(self, one: int, other: int) -> int:
        for line, left, right in reversed(self._forks):
            if (one in left and other in right) or (one in right and other in left):
                return line
        return 0
