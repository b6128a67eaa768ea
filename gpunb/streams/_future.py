"""The future that orders its caller after a task's work."""

import contextlib
import threading
from _thread import LockType, RLock
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future
from concurrent.futures._base import FINISHED, PENDING
from typing import TypeVar

from gpunb.streams import _results, _spinning, _threads, _tracing, _turns
from gpunb.streams._backend import Mark, StreamDevice

_T = TypeVar("_T")


class _StateLock(RLock):  # type: ignore[misc]
    """The part of ``threading.Condition`` that a future uses. Making and entering one runs no Python."""

    _sleepers: tuple[LockType, ...] = ()

    def wait(self, timeout: float | None) -> None:
        woken = threading.Lock()
        woken.acquire()
        self._sleepers += (woken,)
        try:
            self.release()
            woken.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self._sleepers = tuple(other for other in self._sleepers if other is not woken)

    def notify_all(self) -> None:
        """A future calls this once."""
        for woken in self._sleepers:
            woken.release()


class StreamFuture(Future[_T]):
    """A future that is done once the task has queued its work. Fetching it orders the caller after that."""

    #: The device that the task ran on, the key of its stream, and the mark behind any unfinished work.
    end: tuple[StreamDevice, object, Mark | None] | None = None
    readers: Sequence[_results.ResultReaders] = ()
    #: That of a caller who is spinning for the outcome.
    spinner: _spinning.Spinner | None = None
    _result: _T | None = None
    _exception: BaseException | None = None

    def __init__(self, turns: _turns.Turns) -> None:
        # Future's own constructor would make a `threading.Condition`, which is the dearest part of `submit`.
        self._condition = _StateLock()  # type: ignore[assignment]
        self._state = PENDING
        self._waiters = []
        self._done_callbacks: list[object] = []
        self._turns = turns

    def result(self, timeout: float | None = None) -> _T:
        try:
            if self.exception(timeout) is not None:
                return super().result()
            self._order_caller()
            return self._result  # type: ignore[return-value]
        finally:
            del self  # the traceback of the task's exception would otherwise hold the future in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED and (timeout is None or timeout > _turns.PATIENCE):
            self._pause()
        error = self._exception if self._state == FINISHED else super().exception(timeout)
        if error is not None:
            # A task that failed may have queued work first. If the device failed, the task's error says so.
            with contextlib.suppress(RuntimeError):
                self._order_caller()
        return error

    def fail_in_child(self) -> None:
        """In a forked child, fail the copy of an unfinished future. Its callbacks are the parent's to run."""
        vars(self).update(_condition=_StateLock(), _waiters=[], _done_callbacks=[])
        if not self.done():
            self.set_exception(
                BrokenExecutor("this task was submitted before a fork, and runs only in the parent")
            )

    def _pause(self) -> None:
        """Wait for a moment, in a way that spares the worker from waking this thread."""
        if self._turns.holder is not None:
            self._turns.await_end()
        elif spinner := _threads.own().spinner:
            self.spinner = spinner
            spinner.spin(_spinning.SECONDS, _spinning.GRACE)
            self.spinner = None

    def _order_caller(self) -> None:
        if self.end is None:
            return
        device, key, mark = self.end
        if (mark is None and not self.readers) or device.is_inherited:
            return
        thread = _threads.own()
        queues = thread.in_use_with(device)
        for readers in self.readers:
            readers.add(thread, queues)
        if mark is None:
            return
        thread.last_fetched = mark
        for queue in queues:
            # A stream's handle can be reused once it is gone, but by then the mark has passed.
            if queue.key != key:
                _tracing.wait(queue, mark)
