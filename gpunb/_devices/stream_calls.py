"""The driver's calls on streams, events and contexts. They serve every library alike."""

import ctypes
from ctypes import byref, c_float, c_int, c_uint, c_void_p
from typing import Any

from gpunb._devices import driver

_NO_CONTEXT, _NOT_READY = 201, 600
_CAPTURE_ERRORS = range(900, 909)
_NON_BLOCKING, _NO_TIMING = 1, 2


class CudaCallError(RuntimeError):
    """The driver refused a call. After a kernel has failed, it refuses them all."""


class NoContextError(CudaCallError):
    """The calling thread has no current context."""


class StreamCalls:
    """Starts the driver. Streams, events and contexts are handles.

    A query keeps the GIL, since taking it back is slow when threads compete. Any call that can wait for the
    device gives it up, since the device may be waiting for a host function.
    """

    def __init__(self) -> None:
        self.device_count = driver.start()
        self._waiting = ctypes.CDLL(driver.LIBRARY)
        self._quick = ctypes.PyDLL(driver.LIBRARY)
        self._record = _typed(self._waiting.cuEventRecord, c_void_p, c_void_p)
        self._wait = _typed(self._waiting.cuStreamWaitEvent, c_void_p, c_void_p, c_uint)
        self._query_event = _typed(self._quick.cuEventQuery, c_void_p)
        self._query_stream = _typed(self._quick.cuStreamQuery, c_void_p)

    def _check(self, status: int) -> None:
        if status:
            raise (NoContextError if status == _NO_CONTEXT else CudaCallError)(
                driver.error_name(self._quick, status)
            )

    def _get(self, function: Any, *arguments: object) -> int:
        handle = c_void_p()
        self._check(function(byref(handle), *arguments))
        return handle.value or 0

    def current_ordinal(self) -> int | None:
        """The calling thread's device, or None if it has no context."""
        ordinal = c_int()
        return None if self._quick.cuCtxGetDevice(byref(ordinal)) else ordinal.value

    def primary_context(self, ordinal: int) -> int:
        return self._get(self._waiting.cuDevicePrimaryCtxRetain, ordinal)

    def context_of(self, stream: int) -> int:
        context = c_void_p()
        self._check(self._quick.cuStreamGetCtx(c_void_p(stream), byref(context)))
        return context.value or 0

    def swap_context(self, context: int) -> int:
        """Makes ``context`` current, and returns the one that was. Either is 0 for none."""
        outer = self._get(self._quick.cuCtxGetCurrent)
        self._check(self._waiting.cuCtxSetCurrent(c_void_p(context)))
        return outer

    def create_stream(self) -> int:
        """A non-blocking stream. A blocking one would take turns with the default stream."""
        return self._get(self._waiting.cuStreamCreate, _NON_BLOCKING)

    def is_idle(self, stream: int) -> bool:
        status = self._query_stream(stream)
        if status and status != _NOT_READY:
            self._check(status)
        return not status

    def is_capturing(self, stream: int) -> bool:
        """Also true once a capture has failed, until it is ended."""
        state = c_int()
        status = self._quick.cuStreamIsCapturing(c_void_p(stream), byref(state))
        if status == _NO_CONTEXT:
            self._check(status)
        return status in _CAPTURE_ERRORS or bool(state.value)

    def synchronize_stream(self, stream: int) -> None:
        self._check(self._waiting.cuStreamSynchronize(c_void_p(stream)))

    def create_event(self, timed: bool) -> int:
        return self._get(self._waiting.cuEventCreate, 0 if timed else _NO_TIMING)

    def destroy_event(self, event: int) -> None:
        """Never raises."""
        self._waiting.cuEventDestroy_v2(c_void_p(event))

    def record(self, event: int, stream: int) -> None:
        if status := self._record(event, stream):
            self._check(status)

    def wait(self, stream: int, event: int) -> None:
        if status := self._wait(stream, event, 0):
            self._check(status)

    def has_passed(self, event: int) -> bool:
        """Work on a failed device is over."""
        status: int = self._query_event(event)
        if status == _NO_CONTEXT:
            self._check(status)
        return status != _NOT_READY

    def synchronize_event(self, event: int) -> None:
        self._check(self._waiting.cuEventSynchronize(c_void_p(event)))

    def seconds_between(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self._check(self._waiting.cuEventElapsedTime(byref(milliseconds), c_void_p(start), c_void_p(end)))
        return milliseconds.value / 1000


def _typed(function: Any, *argument_types: type) -> Any:
    function.argtypes = argument_types
    return function
