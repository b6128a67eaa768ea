"""CUDA streams and events, through the driver, and made current in each imported library."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from gpunb._devices import driver, selection, streams
from gpunb._devices.stream_calls import CudaCallError, NoContextError, StreamCalls
from gpunb._devices.streams import PER_THREAD_DEFAULT
from gpunb._reports import devices
from gpunb._support.forks import reset_in_child
from gpunb.streams import _arrays, _tracing
from gpunb.streams._backend import Mark, StreamDevice, WorkQueue
from gpunb.streams._holds import holds
from gpunb.streams._interface import EventBase, StreamBase, mismatch
from gpunb.streams._libraries import ArrayLibrary, ImportedLibraries

_T = TypeVar("_T")

#: Making and destroying an event each give up the GIL, which is costly when threads are competing for it.
_SPARE_EVENTS = 1024


class _EventMark(Mark):
    """An event's latest record. ``owner`` keeps the event alive."""

    def __init__(self, device: "GpuDevice", ptr: int, owner: object = None) -> None:
        self._device, self.ptr, self._owner = device, ptr, owner

    def passed(self) -> bool:
        return not self.ptr or self._device.call_anywhere(self._device.calls.has_passed, self.ptr)

    def block(self) -> None:
        with contextlib.suppress(CudaCallError):
            self._device.call_anywhere(self._device.calls.synchronize_event, self.ptr)


class _RecycledMark(_EventMark):
    """A mark whose event serves another once it dies. A stream waits for a record, not for the event."""

    ptr = 0
    _has_passed = False

    def __init__(self, device: "GpuDevice", timed: bool) -> None:
        self._device, self._spares = device, device.spare_events[timed]
        try:
            self.ptr = self._spares.pop()
        except IndexError:
            self.ptr = device.call(device.calls.create_event, timed)

    def passed(self) -> bool:
        """It is recorded once, so the device is not asked again."""
        if not self._has_passed:
            device = self._device
            self._has_passed = not self.ptr or device.call_anywhere(device.calls.has_passed, self.ptr)
        return self._has_passed

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        event, self.ptr = self.ptr, 0
        if event and len(self._spares) < _SPARE_EVENTS:
            self._spares.append(event)
        elif event and not is_finalizing():
            self._device.calls.destroy_event(event)


class CudaQueue(WorkQueue):
    device: "GpuDevice"

    def __init__(self, device: "GpuDevice", ptr: int, stream: Any) -> None:
        self.ptr, self.ordinal = ptr, device.ordinal
        super().__init__(device, stream, (device.ordinal, streams.identity(ptr)))
        # Which stream a default handle names depends on the current device.
        is_ambiguous = ptr <= PER_THREAD_DEFAULT and not device.is_alone
        self._call = device.call if is_ambiguous else device.call_anywhere

    @property
    def name(self) -> str:
        if isinstance(self.stream, CudaStream):
            return self.stream.name
        return "default stream" if self.ptr <= PER_THREAD_DEFAULT else f"stream {self.ptr:#x}"

    def mark(self, timed: bool = False) -> _EventMark:
        mark = _RecycledMark(self.device, timed)
        self._call(self.device.calls.record, mark.ptr, self.ptr)
        if timed:
            mark.queue = self
        return mark

    def wait(self, mark: Mark) -> None:
        assert isinstance(mark, _EventMark)
        if not mark.passed():
            self._call(self.device.calls.wait, self.ptr, mark.ptr)

    def wait_for_event(self, event: object) -> None:
        """As ``wait``, but it never queries the event, which a graph capture would forbid."""
        if not (marks := self.device.mark_of(event)):
            raise mismatch(event, self.device.name)
        if marks[0].ptr:
            with _tracing.waiting(self, marks[1]):
                self._call(self.device.calls.wait, self.ptr, marks[0].ptr)

    def idle(self) -> bool:
        return self._call(self.device.calls.is_idle, self.ptr)

    def activated(self) -> "_Activation":
        return _Activation(self)

    def admit_direct_work(self) -> None:
        """Array code is queued on the current stream, so there is nothing to do."""

    def capturing(self) -> bool:
        return self._call(self.device.calls.is_capturing, self.ptr)

    def refuse_capture(self, action: str) -> None:
        if self.ptr >= PER_THREAD_DEFAULT:  # the legacy default stream cannot be captured
            super().refuse_capture(action)

    def begin_reading(self, array: object) -> WorkQueue:
        # The legacy default stream waits for every thread's default stream.
        reader = self.device.default_queue if self.ptr == PER_THREAD_DEFAULT else self
        if torch := self.device.libraries.torch:
            torch.note_reading(array, reader)
        return reader

    def trim(self) -> None:
        """PyTorch cannot release one stream's cache. That serves the next stream to get this handle."""
        if cupy := self.device.libraries.cupy:
            with contextlib.suppress(RuntimeError):
                self.device.call(cupy.trim, self)


class _ChosenQueue(threading.local):
    """The stream that gpunb has made current on one device, and the ``with stream:`` blocks that are open."""

    queue: CudaQueue | None = None

    def __init__(self) -> None:
        self.blocks: list[_Activation] = []


class _Activation:
    """Makes a stream and its device current for a block, in every imported library."""

    def __init__(self, queue: CudaQueue) -> None:
        self._queue = queue
        self._entered: list[tuple[ArrayLibrary, object]] = []

    def __enter__(self) -> None:
        queue, device = self._queue, self._queue.device
        self._outer_context = device.enter()
        self._outer_queue, device.chosen.queue = device.chosen.queue, queue
        try:
            for library in device.libraries.find():
                self._entered.append((library, library.enter(queue)))
        except BaseException:
            self._restore()
            raise

    def __exit__(self, *exc_info: object) -> None:
        queue = self._queue
        try:
            # A library that the block itself imported has queued its work on its default stream.
            if len(queue.device.libraries.find()) > len(self._entered) and not queue.capturing():
                for other in queue.device.active_queues():
                    queue.wait(other.mark())
        finally:
            self._restore()

    def _restore(self) -> None:
        device = self._queue.device
        if not device.is_alone:
            device.bind()  # the block may have switched to another
        for library, outer in self._entered:
            library.leave(outer)
        device.chosen.queue = self._outer_queue
        if self._outer_context is not None:
            device.leave(self._outer_context)


class CudaStream(StreamBase):
    # CuPy's methods read these.
    ptr = 0
    _foreign_stream_ref = None

    def __init__(self, device: "GpuDevice", name: str | None) -> None:
        super().__init__(device.name, name)
        self._device, self.device_id = device, device.ordinal
        self.ptr = device.call(device.take_stream)

    def __del__(self) -> None:
        if self.ptr:
            self._device.spare_streams.append(self.ptr)

    def __getattr__(self, name: str) -> Any:
        """A stream that was made before CuPy was imported gets CuPy's methods when one is wanted."""
        self._device.libraries.find()
        return object.__getattribute__(self, name)

    def __hash__(self) -> int:
        return self.ptr

    def __cuda_stream__(self) -> tuple[int, int]:
        return (0, self.ptr)

    def launch(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        queue = self._queue()
        queue.refuse_capture("launch()")
        arrays = _arrays.in_call(fn, args, kwargs)
        with holds.holding(queue, (fn, args, kwargs), arrays), queue.activated(), _tracing.span(queue, fn):
            fn(*args, **kwargs)

    def record(self, event: Any = None) -> Any:
        event = self._device.new_event() if event is None else event
        if isinstance(event, CudaEvent):
            event.record(self)
        elif self._device.mark_of(event):
            with _Activation(self._queue()):  # a library's event knows only that library's streams
                event.record()
        else:
            raise mismatch(event, self.device)
        return event

    #: PyTorch's ``wait_stream`` calls it by this name.
    record_event = record

    def wait_event(self, event: Any) -> None:
        self._queue().wait_for_event(event)

    def synchronize(self) -> None:
        self._device.call(self._device.calls.synchronize_stream, self.ptr)
        holds.collect()

    @property
    def done(self) -> bool:
        return self._queue().idle()

    def use(self) -> Self:
        self._device.bind()
        queue = self._device.chosen.queue = self._queue()
        for library in self._device.libraries.find():
            library.use(queue)
        return self

    def __enter__(self) -> Self:
        activation = _Activation(queue := self._queue())
        activation.__enter__()
        self._device.chosen.blocks.append(activation)
        _tracing.enter_block(queue)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._device.chosen.blocks.pop().__exit__()
        _tracing.leave_block(self._queue())

    def _queue(self) -> CudaQueue:
        return CudaQueue(self._device, self.ptr, self)


class CudaEvent(EventBase):
    ptr = 0
    #: The latest record as a timeline saw it. The event itself may be recorded again before that is drawn.
    _timed: Mark | None = None

    def __init__(self, device: "GpuDevice") -> None:
        self._device, self.device = device, device.name
        self.ptr = device.call(device.calls.create_event, True)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.ptr and not is_finalizing():
            self._device.calls.destroy_event(self.ptr)

    def _queue_of(self, stream: object, expected: str) -> CudaQueue:
        if stream is None:
            return gpus.current().active_queue()
        if streams.is_host_stream(stream):
            raise mismatch(self, devices.HOST)
        return gpus.queue_of(stream, expected)

    def record(self, stream: Any = None) -> None:
        queue = self._queue_of(stream, "an event is recorded on a stream")
        if queue.device is not self._device:
            raise mismatch(self, queue.device.name)
        self._device.call(self._device.calls.record, self.ptr, queue.ptr)
        self._timed = queue.mark(timed=True) if _tracing.state.tracer and not queue.capturing() else None

    def wait(self, stream: Any = None) -> None:
        self._queue_of(stream, "an event is waited for by a stream").wait_for_event(self)

    def synchronize(self) -> None:
        self._device.call_anywhere(self._device.calls.synchronize_event, self.ptr)
        holds.collect()

    @property
    def done(self) -> bool:
        return self._device.call_anywhere(self._device.calls.has_passed, self.ptr)

    def seconds_since(self, start: Any) -> float:
        marks = self._device.mark_of(start)
        if not marks or (isinstance(start, CudaEvent) and start.device != self.device):
            raise mismatch(start, self.device)
        start.synchronize()
        self.synchronize()
        try:
            return self._device.call(self._device.calls.seconds_between, marks[0].ptr, self.ptr)
        except CudaCallError as error:
            raise ValueError("both events must have been recorded, with timing") from error


class GpuDevice(StreamDevice):
    has_brief_tasks = True

    def __init__(self, ordinal: int, calls: StreamCalls, libraries: ImportedLibraries) -> None:
        self.ordinal, self.name = ordinal, devices.cuda(ordinal)
        self.calls, self.libraries = calls, libraries
        self.is_alone = calls.device_count == 1
        self.default_queue = CudaQueue(self, 0, None)
        self.chosen = _ChosenQueue()
        #: Untimed events, then timed ones.
        self.spare_events: tuple[list[int], list[int]] = ([], [])
        #: A stream is never destroyed, since PyTorch's allocators may use its handle at any later time.
        self.spare_streams: list[int] = []

    @functools.cached_property
    def _context(self) -> int:
        return self.calls.primary_context(self.ordinal)

    def enter(self) -> int | None:
        """Make this device current, and return what ``leave`` needs to undo that."""
        if self.calls.current_ordinal() == self.ordinal:
            return None
        outer = self.calls.swap_context(self._context)
        # A thread with no context is on device 0, so there the context can stay.
        return outer if outer or self.ordinal else None

    def leave(self, outer: int | None) -> None:
        if outer is not None:
            self.calls.swap_context(outer)

    def call(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call ``function`` with this device current."""
        outer = self.enter()
        try:
            return function(*args)
        finally:
            self.leave(outer)

    def call_anywhere(self, function: Callable[..., _T], *args: Any) -> _T:
        """As ``call``, and quicker, for a driver call whose handles tell the device."""
        try:
            return function(*args)
        except NoContextError:
            return self.call(function, *args)

    def take_stream(self) -> int:
        """The handle of a dropped stream that has drained, or else a new one. The latest has a warm cache."""
        with driver.sparing_captures():
            for ptr in self.spare_streams[:-9:-1] + self.spare_streams[:1]:
                with contextlib.suppress(CudaCallError, ValueError):  # another thread may have taken it
                    if self.calls.is_idle(ptr):
                        self.spare_streams.remove(ptr)
                        return ptr
        return self.calls.create_stream()

    def new_stream(self, name: str | None) -> CudaStream:
        stream = CudaStream(self, name)
        self.libraries.introduce(stream)
        return stream

    def new_event(self) -> CudaEvent:
        event = CudaEvent(self)
        if self.libraries.find() and self.libraries.cupy:
            self.libraries.cupy.adopt_event(event)
        return event

    def own_queue(self, name: str) -> WorkQueue:
        queue = self.new_stream(name)._queue()
        if self.libraries.cupy:
            with queue.activated():
                self.libraries.cupy.find_pool()
        return queue

    def active_queues(self) -> list[Any]:
        chosen = self.chosen.queue or self.default_queue
        queues: list[CudaQueue] = []
        for library in self.libraries.find():
            ptr, stream = library.current(self.ordinal)
            if not queues or ptr != queues[0].ptr:
                known = chosen if ptr == chosen.ptr else None if ptr else self.default_queue
                queues.append(known or CudaQueue(self, ptr, stream))
        return queues or [chosen]

    def active_queue(self) -> CudaQueue:
        # gpunb sets every library's stream, so one that differs was set since, by that library.
        chosen = self.chosen.queue or self.default_queue
        queues: list[CudaQueue] = self.active_queues()
        return max(queues, key=lambda queue: (queue is not chosen, queue.ptr > PER_THREAD_DEFAULT))

    def mark_of(self, event: Any) -> tuple[_EventMark, Mark | None] | None:
        if isinstance(event, CudaEvent):
            return _EventMark(self, event.ptr, event), event._timed
        for library in self.libraries.find():
            if (ptr := library.event_handle(event)) is not None:
                return _EventMark(self, ptr, event), None
        return None

    def clock(self) -> Callable[[Any], float]:
        queue = self.new_stream("clock")._queue()
        readings = []
        # A new stream's first event is slow, and any one can be delayed. The quickest pins the time best.
        for _ in range(3):
            before = time.perf_counter()
            now = queue.mark(timed=True)
            now.block()
            after = time.perf_counter()
            readings.append((after - before, after, now))
        _, seconds, now = min(readings, key=lambda reading: reading[0])
        return lambda mark: seconds - self.call(self.calls.seconds_between, mark.ptr, now.ptr)

    def bind(self) -> None:
        self.enter()

    def spare_captures(self) -> None:
        driver.set_capture_mode()

    def peer(self) -> StreamDevice:
        return self if self.is_alone else gpus.current()

    def array_libraries(self) -> tuple[ArrayLibrary, ...]:
        return self.libraries.find()


class GpuTable:
    """The process's GPUs. The driver is started when they are first asked about."""

    def __init__(self) -> None:
        self._devices: list[GpuDevice] = []
        self._start_afresh()
        reset_in_child(self._start_afresh)

    def _start_afresh(self) -> None:
        for device in self._devices:
            device.is_inherited = True
        self._devices = []
        self._absence: str | None = None
        self._lock = threading.RLock()
        self.libraries = ImportedLibraries()

    def why_none(self) -> str | None:
        """Why there is no GPU to use, or None if there is one."""
        if not (self._devices or self._absence):
            with self._lock:
                try:
                    self._devices = self._devices or self._start()
                    self._absence = None if self._devices else "there is no GPU"
                except driver.NoGpuError as error:
                    self._absence = str(error)
        return self._absence

    def _start(self) -> list[GpuDevice]:
        calls = StreamCalls()
        return [GpuDevice(ordinal, calls, self.libraries) for ordinal in range(calls.device_count)]

    def _require(self, what: object) -> list[GpuDevice]:
        if reason := self.why_none():
            raise ValueError(f"{what!r} needs a GPU, but {reason}. Without one, the device is 'host'.")
        return self._devices

    def at(self, ordinal: int) -> GpuDevice:
        found = self._require(devices.cuda(ordinal))
        return found[selection.check_ordinal(ordinal, len(found))]

    def current(self) -> GpuDevice:
        found = self._devices or self._require("cuda")
        return found[(len(found) > 1 and found[0].calls.current_ordinal()) or 0]

    def queue_of(self, stream: object, expected: str) -> CudaQueue:
        """``expected`` opens the error for a thing that is no stream, such as ``"to= must be a stream"``."""
        if isinstance(stream, CudaStream):
            return stream._queue()
        if (ptr := streams.cuda_handle(stream)) is None:
            raise TypeError(
                f"{expected} (gpunb's, CuPy's, PyTorch's, or any with a __cuda_stream__ method), "
                f"not {type(stream).__name__}"
            )
        found = self._require(stream)
        ordinal = getattr(stream, "device_index", getattr(stream, "device_id", -1))
        if ordinal < 0 and ptr > PER_THREAD_DEFAULT and len(found) > 1:
            calls = found[0].calls
            outer = calls.swap_context(calls.context_of(ptr))
            ordinal = calls.current_ordinal()
            calls.swap_context(outer)
        return CudaQueue(self.current() if ordinal < 0 else found[ordinal], ptr, stream)


gpus = GpuTable()
