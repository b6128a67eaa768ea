"""One call on its way through the executor."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from gpunb.streams import _arrays, _random, _results, _threads, _tracing
from gpunb.streams._backend import Mark, StreamDevice, WorkQueue
from gpunb.streams._future import StreamFuture
from gpunb.streams._holds import holds

_Listener = Callable[[WorkQueue, Mark | None], None]
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Prerequisites:
    """What tasks on ``device`` come after: the work that the calling thread has queued so far."""

    marks: Sequence[Mark] = ()
    #: Raised in place of running the call.
    failure: BaseException | None = None

    def __init__(self, device: StreamDevice) -> None:
        self.device = device
        thread = _threads.own()
        #: The end of an earlier task that is among that work.
        self.last_fetched = thread.last_fetched
        if thread.spinner is None:
            thread.prepare_to_wait(device)
        queues = thread.in_use_with(device)
        for queue in queues:
            queue.refuse_capture("submit()")
        try:
            self.marks = _threads.mark_queued_work(queues)
        except RuntimeError as error:
            # With the standard executors too, it is the future that reports a failed device.
            self.failure = error


class Task:
    """A submitted call."""

    __slots__ = ("_call", "_path", "after", "failure", "future")

    def __init__(
        self, call: Call, after: Prerequisites, path: tuple[int, ...], future: StreamFuture[Any]
    ) -> None:
        self.future = future
        self.after = after
        #: Raised in place of running the call.
        self.failure = after.failure
        self._call = call
        self._path = path

    def run(self, queued: _Listener) -> None:
        """Run in a worker. ``queued`` hears of the mark behind the task's work before the future does."""
        future = self.future
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = self._execute(queued)
        except BaseException as error:
            # The traceback holds the frames that hold this task. Unlinked, the future is in no cycle.
            del self.future, self.failure, self.after
            future.set_exception(error)
        else:
            future.set_result(result)
        if spinner := future.spinner:
            spinner.stop()
        del future

    def _execute(self, queued: _Listener) -> Any:
        if self.failure:
            raise self.failure
        queue = _threads.own().work_on(self.after.device)
        fn, args, kwargs = self._call
        # Found first, because the task or its caller may empty a list that it was given.
        arguments = _arrays.in_call(fn, args, kwargs)
        for mark in self.after.marks:
            _tracing.wait(queue, mark)
        _random.local.task = _random.RandomScope(self._path)
        try:
            queue.admit_direct_work()
            with queue.activated(), _tracing.span(queue, fn):
                result = fn(*args, **kwargs)
                queue.admit_direct_work()
        except BaseException:
            with contextlib.suppress(Exception):
                queue.admit_direct_work()
            with contextlib.suppress(RuntimeError):
                self._close(queue, arguments, None, queued)
            raise
        finally:
            _random.local.task = None
        self._close(queue, arguments, result, queued)
        return result

    def _close(self, queue: WorkQueue, arguments: list[Any], result: object, queued: _Listener) -> None:
        if result is not None and (results := _arrays.find(result)):
            self.future.readers = _results.guard(results, arguments, queue)
            arguments = arguments + results
        # The stream is asked last: a brief kernel may be over by now, and then needs no mark and no hold.
        timed = _tracing.state.tracer is not None
        end = queue.mark(timed) if timed or not queue.idle() else None
        self.future.end = (queue.device, queue.key, end)
        if end:
            holds.hold(queue, end, (self._call, result), arguments)
        queued(queue, end)
