"""CuPy and PyTorch, which each keep a current stream of their own. Neither is imported here."""

import contextlib
import functools
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from gpunb._devices.streams import PER_THREAD_DEFAULT
from gpunb.streams._interface import StreamBase

#: PyTorch may use a stream's handle long after the work, as when a pinned tensor is freed. gpunb never
#: destroys a stream of its own, and keeps alive this many of those that others made.
FOREIGN_STREAMS_KEPT = 256


class StreamRef(Protocol):
    """A CUDA stream: its handle, its device, and the object that owns it, if that is known."""

    ptr: int
    ordinal: int
    stream: Any


class ArrayLibrary(ABC):
    """One library's streams and arrays. Calls that name a stream are made with its device current."""

    @abstractmethod
    def current(self, ordinal: int) -> tuple[int, Any]:
        """The handle of the calling thread's current stream, and its object if there is one."""

    @abstractmethod
    def use(self, target: StreamRef) -> None:
        """Make the stream current."""

    @abstractmethod
    def enter(self, target: StreamRef) -> Any:
        """As ``use``, and returns what ``leave`` needs to undo it."""

    @abstractmethod
    def leave(self, outer: Any) -> None: ...

    @abstractmethod
    def event_handle(self, event: object) -> int | None:
        """None for anything but an event of this library, and 0 for one that has no handle yet."""

    @abstractmethod
    def base_of(self, array: Any) -> Any:
        """The array that the views of ``array`` keep alive. None unless it is this library's, on a GPU."""

    @abstractmethod
    def block_of(self, array: Any) -> Callable[[], object]:
        """For such a base, a function to call as it dies. What that returns keeps its memory in use."""


class CupyLibrary(ArrayLibrary):
    def __init__(self, cupy: Any) -> None:
        self._cuda = cupy.cuda
        self._base, self._array = cupy.cuda.stream._BaseStream, cupy.ndarray
        self._current, self._pooled = cupy.cuda.get_current_stream, cupy.cuda.memory.PooledMemory
        #: Every pool that a block was seen to come from. Allocators can be wrapped, so only a block tells.
        self._pools: set[Callable[[], Any]] = {cupy.get_default_memory_pool}

    def adopt_stream(self, stream: Any) -> None:
        """Make one of gpunb's streams a ``cupy.cuda.Stream`` too."""
        self._base.__init__(stream, stream.ptr, stream.device_id)
        stream.__class__ = _subclass(stream.__class__, self._cuda.Stream)

    def adopt_event(self, event: Any) -> None:
        event.__class__ = _subclass(event.__class__, self._cuda.Event)

    def _stream_for(self, target: StreamRef) -> Any:
        if isinstance(target.stream, self._base):
            return target.stream
        # CuPy 14 deprecates this constructor, and 13 lacks its successor.
        wrapper = object.__new__(self._cuda.ExternalStream)
        self._base.__init__(wrapper, target.ptr, target.ordinal)
        wrapper._foreign_stream_ref = target.stream
        return wrapper

    def current(self, ordinal: int) -> tuple[int, Any]:
        stream = self._current(ordinal)
        return stream.ptr, stream

    def use(self, target: StreamRef) -> None:
        self._base.use(self._stream_for(target))

    def enter(self, target: StreamRef) -> Any:
        outer = self._current(target.ordinal)
        # A `with` block of CuPy's goes back to the enclosing block's stream, and forgets any `use()`.
        self._base.__enter__(self._stream_for(target))
        return outer

    def leave(self, outer: Any) -> None:
        self._base.__exit__(outer)
        self._base.use(outer)

    def event_handle(self, event: Any) -> int | None:
        return event.ptr if isinstance(event, self._cuda.Event) else None

    def base_of(self, array: Any) -> Any:
        if not isinstance(array, self._array):
            return None
        base = array.base
        return base if base is not None and isinstance(base, self._array) else array

    def block_of(self, array: Any) -> Callable[[], object]:
        block = array.data
        self._note_pool(block.mem)
        return lambda: block

    def find_pool(self) -> None:
        """Learn which pool will cache for the current stream."""
        with contextlib.suppress(MemoryError):
            self._note_pool(self._cuda.alloc(1).mem)

    def _note_pool(self, memory: Any) -> None:
        if isinstance(memory, self._pooled) and memory.pool() is not None:
            self._pools.add(memory.pool)

    def trim(self, target: StreamRef) -> None:
        for reference in self._pools.copy():
            if (pool := reference()) is None:
                self._pools.discard(reference)
            else:
                pool.free_all_blocks(self._stream_for(target))


@functools.cache
def _subclass(own: Any, cupys: Any) -> type:
    return own if issubclass(own, cupys) else type(own.__name__, (own, cupys), {})


class TorchLibrary(ArrayLibrary):
    """PyTorch's public calls on the current stream build an object each, so its C functions are used."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._foreign: OrderedDict[int, object] = OrderedDict()
        self._lock = threading.RLock()
        self._wrap = functools.lru_cache(4 * FOREIGN_STREAMS_KEPT)(self._wrap_handle)

    def _wrap_handle(self, ptr: int, ordinal: int) -> Any:
        cuda = self._torch.cuda
        cuda.init()
        return (
            cuda.ExternalStream(ptr, ordinal) if ptr >= PER_THREAD_DEFAULT else cuda.default_stream(ordinal)
        )

    def _is_foreign(self, target: StreamRef) -> bool:
        known = target.stream is None or isinstance(target.stream, (StreamBase, self._torch.cuda.Stream))
        return not known and target.ptr > PER_THREAD_DEFAULT

    def _stream_for(self, target: StreamRef) -> Any:
        if isinstance(target.stream, self._torch.cuda.Stream):
            return target.stream
        if self._is_foreign(target):
            with self._lock:
                self._foreign[target.ptr] = target.stream
                self._foreign.move_to_end(target.ptr)
                if len(self._foreign) > FOREIGN_STREAMS_KEPT:
                    self._foreign.popitem(last=False)
        return self._wrap(target.ptr, target.ordinal)

    def current(self, ordinal: int) -> tuple[int, Any]:
        return self._torch._C._cuda_getCurrentRawStream(ordinal), None

    def use(self, target: StreamRef) -> None:
        self.enter(target)

    def enter(self, target: StreamRef) -> Any:
        stream = self._stream_for(target)
        outer = self._torch._C._cuda_getCurrentStream(target.ordinal)
        self.leave((stream.stream_id, stream.device_index, stream.device_type))
        return outer

    def leave(self, outer: Any) -> None:
        self._torch._C._cuda_setStream(*outer)

    def event_handle(self, event: Any) -> int | None:
        return event.cuda_event if isinstance(event, self._torch.cuda.Event) else None

    def base_of(self, array: Any) -> Any:
        if not (isinstance(array, self._torch.Tensor) and array.is_cuda):
            return None
        return array if array._base is None else array._base

    def block_of(self, array: Any) -> Callable[[], object]:
        """The storage is held weakly, since ``model.cpu()`` gives a living tensor another."""
        try:
            return weakref.ref(array.untyped_storage())
        except RuntimeError:  # a sparse tensor has several
            alias = array.data
            return lambda: alias

    def note_reading(self, array: Any, reader: StreamRef) -> None:
        """``record_stream`` also covers the tensors that share the block without being its views."""
        if self.base_of(array) is not None and not self._is_foreign(reader):
            with contextlib.suppress(RuntimeError):  # sparse tensors lack it
                array.data.record_stream(self._stream_for(reader))


class ImportedLibraries:
    """Those of the two that the program has imported, and that can use a GPU."""

    def __init__(self) -> None:
        self.cupy: CupyLibrary | None = None
        self.torch: TorchLibrary | None = None
        self._found: tuple[ArrayLibrary, ...] = ()
        self._awaited: tuple[str, ...] = ("cupy", "torch")
        self._streams_before_cupy: weakref.WeakSet[StreamBase] = weakref.WeakSet()
        self._lock = threading.RLock()

    def introduce(self, stream: StreamBase) -> None:
        """Make a new stream one of CuPy's too, now or when CuPy is found."""
        with self._lock:
            self.find()
            self.cupy.adopt_stream(stream) if self.cupy else self._streams_before_cupy.add(stream)

    def find(self) -> tuple[ArrayLibrary, ...]:
        """CuPy comes first. This also brings the two attributes up to date."""
        for name in self._awaited:
            module = sys.modules.get(name)
            if module and not getattr(module.__spec__, "_initializing", False):
                self._add(name, module)
        return self._found

    def _add(self, name: str, module: Any) -> None:
        with self._lock:
            if name == "cupy":
                self.cupy = self.cupy or CupyLibrary(module)
                while self._streams_before_cupy:
                    self.cupy.adopt_stream(self._streams_before_cupy.pop())
            elif module.cuda.is_available():
                self.torch = self.torch or TorchLibrary(module)
            self._found = tuple(library for library in (self.cupy, self.torch) if library)
            self._awaited = tuple(other for other in self._awaited if other != name)
