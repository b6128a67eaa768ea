"""Each thread's own streams: made on first use, and released when the thread ends."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterable

from gpunb.streams import _devices, _keeper, _tracing
from gpunb.streams._backend import Device, Lane, Mark
from gpunb.streams._stream import Stream


class OwnLanes:
    """One thread's streams, by device. Only that thread adds to them, so making one needs no lock."""

    def __init__(self) -> None:
        self.lanes: dict[Device, Lane] = {}
        self.ended = False
        #: The end of the latest task whose outcome the thread fetched.
        self.last_fetched: Mark | None = None

    def on(self, device: Device) -> Lane:
        lane = self.lanes.get(device)
        if lane is None:
            lane = self.lanes[device] = device.own_lane(threading.current_thread().name)
        return lane

    def in_use(self, device: Device) -> list[Lane]:
        """Where this thread queues work for ``device``: on the current stream, and on its own."""
        active, own = device.active_lane(), self.lanes.get(device)
        if own is None:
            return [active] if active else []
        return [own] if active is None or active.key == own.key else [active, own]

    def in_use_with(self, device: Device) -> list[Lane]:
        """As ``in_use``, for both ``device`` and the thread's current device."""
        peer = device.peer()
        return self.in_use(device) if peer is device else self.in_use(device) + self.in_use(peer)

    def release(self) -> None:
        for lane in self.lanes.values():
            with contextlib.suppress(RuntimeError):  # a failed device has nothing left to wait for
                lane.device.bind()
                lane.mark().block()
            lane.retired = True
            _keeper.collect()
            lane.trim()
        self.lanes.clear()
        self.last_fetched = None
        self.ended = True


class _ThreadEnd:
    """Dies with the thread's locals. So does CuPy's FFT plan cache, but in no set order.

    The plans' work areas must be back in the pool before the pool is trimmed. Python clears a thread's
    context after all of its locals, and before ``join()`` returns, so the release is left there.
    """

    def __init__(self, own: OwnLanes) -> None:
        self._own = own
        self._ident = threading.get_ident()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A fork or the interpreter's exit clears other threads' locals too, and CUDA is unusable then.
        if not is_finalizing() and threading.get_ident() == self._ident:
            _last_act.set(_Release(self._own))


class _Release:
    def __init__(self, own: OwnLanes) -> None:
        self._own = own

    def __del__(self) -> None:
        self._own.release()


class _Local(threading.local):
    def __init__(self) -> None:
        self.own = OwnLanes()
        self.end = _ThreadEnd(self.own)


_last_act: contextvars.ContextVar[_Release] = contextvars.ContextVar("gpunb.streams.last_act")
_local = _Local()


def own() -> OwnLanes:
    return _local.own


def mark_queued_work(lanes: Iterable[Lane]) -> list[Mark]:
    """A mark behind the work on each lane that has any."""
    timed = _tracing.active is not None
    return [lane.mark(timed) for lane in lanes if not lane.idle()]


def current(device: _devices.DeviceLike = None) -> Stream:
    """This thread's own stream for ``device``, by default the current device.

    It is made on first use, and starts after the work then queued on the thread's current stream. Use
    ``with current():`` to queue CuPy's work on it. When the thread ends, the stream is drained and
    released, along with the blocks that CuPy's pool has cached for it.
    """
    resolved = _devices.resolve(device)
    thread = own()
    if resolved not in thread.lanes:
        earlier = mark_queued_work(lane for lane in thread.in_use(resolved) if not lane.capturing())
        lane = thread.on(resolved)
        for mark in earlier:
            _tracing.wait(lane, mark)
    return thread.lanes[resolved].stream  # type: ignore[no-any-return]
