"""Each thread's own streams: made on first use, and released when the thread ends."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterable

from gpunb.streams import _devices, _spinning, _tracing
from gpunb.streams._backend import Mark, StreamDevice, WorkQueue
from gpunb.streams._holds import holds
from gpunb.streams._interface import StreamBase


class ThreadQueues:
    """One thread's streams, by device. Only that thread adds to them, so making one needs no lock."""

    def __init__(self) -> None:
        self.queues: dict[StreamDevice, WorkQueue] = {}
        self.ended = False
        #: The end of the latest task whose outcome the thread fetched.
        self.last_fetched: Mark | None = None
        self.spinner: _spinning.Spinner | None = None
        self._has_sought_spinner = False
        self._bound: StreamDevice | None = None

    def prepare_to_wait(self, device: StreamDevice) -> None:
        """Get a spinner, if waiting for the device's tasks is worth one."""
        if device.has_brief_tasks and not self._has_sought_spinner:
            self.spinner, self._has_sought_spinner = _spinning.new_spinner(), True

    def work_on(self, device: StreamDevice) -> WorkQueue:
        """As ``on``, for a worker. The device stays current between its tasks."""
        if device is not self._bound:
            device.bind()
            self.prepare_to_wait(device)
            self._bound = device
        return self.queues.get(device) or self.on(device)

    def on(self, device: StreamDevice) -> WorkQueue:
        queue = self.queues.get(device)
        if queue is None:
            queue = self.queues[device] = device.own_queue(threading.current_thread().name)
        return queue

    def in_use(self, device: StreamDevice) -> list[WorkQueue]:
        """Where this thread queues work for ``device``: on the current streams, and on its own."""
        active, own = device.active_queues(), self.queues.get(device)
        return active if own is None else [queue for queue in active if queue.key != own.key] + [own]

    def in_use_with(self, device: StreamDevice) -> list[WorkQueue]:
        """As ``in_use``, for both ``device`` and the thread's current device."""
        if device.is_alone and not self.queues:
            return device.active_queues()
        peer = device.peer()
        return self.in_use(device) if peer is device else self.in_use(device) + self.in_use(peer)

    def release(self) -> None:
        for queue in [queue for queue in self.queues.values() if not queue.device.is_inherited]:
            with contextlib.suppress(RuntimeError):  # a failed device has nothing left to wait for
                queue.device.bind()
                queue.mark().block()
            queue.retired = True
            holds.collect()
            queue.trim()
        self.queues.clear()
        self.last_fetched = None
        self.ended = True


class _ThreadEnd:
    """A local that dies with its thread. So does CuPy's FFT plan cache, but in no set order.

    The plans' work areas must be back in the pool before the pool is trimmed. Python clears a thread's
    context after all of its locals, and before ``join()`` returns, so the release is left there.
    """

    def __init__(self, own: ThreadQueues) -> None:
        self._own = own
        self._ident = threading.get_ident()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A fork or the interpreter's exit clears other threads' locals too, and CUDA is unusable then.
        if not is_finalizing() and threading.get_ident() == self._ident:
            _last_act.set(_Release(self._own))


class _Release:
    """Releases a thread's streams when it dies."""

    def __init__(self, own: ThreadQueues) -> None:
        self._own = own

    def __del__(self) -> None:
        self._own.release()


class _OwnState(threading.local):
    def __init__(self) -> None:
        self.own = ThreadQueues()
        self.end = _ThreadEnd(self.own)


_last_act: contextvars.ContextVar[_Release] = contextvars.ContextVar("gpunb.streams.last_act")
_local = _OwnState()


def own() -> ThreadQueues:
    return _local.own


def mark_queued_work(queues: Iterable[WorkQueue]) -> list[Mark]:
    """A mark behind the work on each queue that has any."""
    timed = _tracing.state.tracer is not None
    return [queue.mark(timed) for queue in queues if not queue.idle()]


def current(device: _devices.DeviceLike = None) -> StreamBase:
    """This thread's own stream for ``device``, by default the current device.

    It is made on first use, and starts after the work then queued on the thread's current stream. Use
    ``with current():`` to queue CuPy's and PyTorch's work on it. When the thread ends, it is drained and
    released, along with the blocks that CuPy's pool has cached for it.
    """
    resolved = _devices.resolve(device)
    thread = own()
    if resolved not in thread.queues:
        earlier = mark_queued_work(queue for queue in thread.in_use(resolved) if not queue.capturing())
        queue = thread.on(resolved)
        for mark in earlier:
            _tracing.wait(queue, mark)
    return thread.queues[resolved].stream  # type: ignore[no-any-return]
