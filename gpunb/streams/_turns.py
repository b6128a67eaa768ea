"""Lets one worker at a time take tasks, while tasks are brief.

Every CUDA call gives up the GIL. Threads that run together therefore pass it round several times for each
task, which costs more than a brief task itself. So one worker queues a run of tasks on its stream while the
others sleep, and callers collect the results when its turn ends. A task never changes thread, nor a thread
its stream, since libraries keep state for each thread that two streams cannot share, such as FFT plans.
"""

import threading
from _thread import LockType

#: Tasks that take longer on average may be waiting, or working without the GIL, and so run side by side.
BRIEF = 0.0003
#: A turn lasts this long.
TURN = 0.0015
#: The longest that one task holds up the other workers, or the callers of tasks that are done.
PATIENCE = 0.004
#: Turns are given up when the tasks' excess over `BRIEF` adds up to this.
_MOST_EXCESS = 0.006
#: They are tried again after this long with no task that is long beyond doubt, GIL or no GIL.
_RETRY_AFTER = 0.25
_LONG = 0.01
#: A submitter that has added this many tasks during one has kept the GIL from it, so that it only seems slow.
_BURST = 16


class Turns:
    """Whose turn it is in one group of workers. Changing that needs the group's lock."""

    def __init__(self) -> None:
        self.holder: object = None
        self.ends_at = 0.0
        #: Until then, workers run side by side.
        self.resumes_at = 0.0
        self._excess = self._task_began = 0.0
        self._waiting = 0
        self._callers: list[LockType] = []

    def begin(self, worker: object, now: float) -> None:
        self.end()
        self.holder, self.ends_at, self._task_began = worker, now + TURN, now

    def end(self) -> None:
        self.holder = None
        while self._callers:
            self._callers.pop().release()

    def begin_task(self, now: float, waiting: int) -> None:
        """The holder takes one of ``waiting`` tasks."""
        self._task_began, self._waiting = now, waiting

    def end_task(self, now: float, waiting: int) -> None:
        """The holder's task has ended, or has outlasted the others' patience."""
        seconds = now - self._task_began
        if (seconds > BRIEF or self._excess) and waiting < self._waiting + _BURST:
            self._excess = max(0.0, self._excess + min(seconds, PATIENCE) - BRIEF)
            if self._excess > _MOST_EXCESS:
                self._excess, self.resumes_at = 0.0, now + _RETRY_AFTER
                self.end()

    def end_free_task(self, began: float, now: float) -> None:
        """A task that ran side by side with others has ended."""
        if now - began > _LONG:
            self.resumes_at = now + _RETRY_AFTER

    def is_stuck(self, now: float) -> bool:
        return now - self._task_began > PATIENCE

    def await_end(self) -> None:
        """Sleep until this turn is over. Being woken for each result would take the GIL from the holder."""
        ended = threading.Lock()
        ended.acquire()
        self._callers.append(ended)
        if self.holder is not None:
            ended.acquire(timeout=PATIENCE)
