"""Shows a long check's progress, and ends one that passes its time limit."""

import math
import sys
import time
from collections.abc import Set

from gpunb._kernels.errors import CannotContinue

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_UPDATES = 0.5
_ADVICE = "Look for a loop that never ends, check a smaller launch, or pass a larger `time_limit`."


class Pace:
    """The limit is on this thread's processor time, so a busy machine gives the same verdict."""

    def __init__(self, kernel: str, blocks: int, time_limit: float) -> None:
        """``blocks`` is 0 for a search, whose launches differ."""
        if not time_limit > 0:
            raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
        self._kernel = kernel
        self._blocks = blocks
        self._limit = time_limit
        self._done = 0
        self._started = time.thread_time()
        self._next_look = 0.0
        self._next_update = 0.0
        self._shown = ""
        #: As ``Machine.take_work`` counts it. A search sets a limit on it for each trial.
        self.work = 0.0
        self.work_limit = math.inf
        #: The arrays that a search will lengthen if they are overrun, so that the run need not be finished.
        self.growable: Set[str] = frozenset()

    @property
    def is_out_of_time(self) -> bool:
        return time.thread_time() - self._started > self._limit

    @property
    def is_spent(self) -> bool:
        return self.work > self.work_limit or self.is_out_of_time

    def __enter__(self) -> "Pace":
        return self

    def __exit__(self, *error: object) -> None:
        if self._shown:
            print("\r" + " " * len(self._shown), end="\r", file=sys.stderr, flush=True)

    def finished(self, blocks: int) -> None:
        self._done = blocks
        self.tick()
        used = time.thread_time() - self._started
        if used > _QUIET_SECONDS and (needed := used * self._blocks / blocks) > 3 * self._limit:
            raise CannotContinue(
                f"After {blocks:,} of {self._blocks:,} blocks, the check would need about {needed:,.0f} s,"
                f" and the time limit is {self._limit:g} s.",
                "Check a smaller launch, or pass a larger `time_limit`.",
            )

    def tick(self, work: float = 0) -> None:
        self.work += work
        if self.work > self.work_limit:
            raise CannotContinue(
                "The launch takes longer than a search allows.",
                "Give a smaller one, or a larger `time_limit`.",
            )
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + 0.02
        used = time.thread_time() - self._started
        if used > self._limit:
            raise CannotContinue(f"The check reached its time limit of {self._limit:g} s.", _ADVICE)
        if now >= self._next_update and used > _QUIET_SECONDS * (1 if self._blocks else 3):
            self._next_update = now + _SECONDS_BETWEEN_UPDATES
            done = f"{self._done:,} of {self._blocks:,} blocks done" if self._blocks else "trying launches"
            self._shown = f"Checking {self._kernel}: {done}, {used:.0f} s of at most {self._limit:g} s."
            self._shown += " Interrupt to stop."
            print("\r" + self._shown, end="", file=sys.stderr, flush=True)
