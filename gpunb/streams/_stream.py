"""The public ``Stream`` and ``Event``. Making one gives an instance of the device's own subclass."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from gpunb.streams._devices import DeviceLike

_numbers = itertools.count(1)


def default_name() -> str:
    return f"stream {next(_numbers)}"


class Stream:
    """A queue of work that runs in order, and alongside other streams unless an event orders them.

    On a GPU it is a non-blocking ``cupy.cuda.Stream``. On the host, a thread runs what ``launch`` queues.
    ``with stream:`` makes it this thread's current stream.

    Args:
        device: ``"host"``, ``"cuda:N"``, ``N`` or a ``cupy.cuda.Device``. By default, CuPy's current
            device, or the host where there is no GPU.
        name: What ``timeline()`` calls it.
    """

    #: ``"host"`` or ``"cuda:N"``.
    device: str
    name: str

    def __new__(cls, device: "DeviceLike" = None, *, name: str | None = None) -> Self:
        from gpunb.streams._devices import resolve

        return object.__new__(resolve(device).stream_type if cls is Stream else cls)

    def __init__(self, device: "DeviceLike" = None, *, name: str | None = None) -> None:
        raise NotImplementedError

    def launch(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Queue the work of ``fn(*args, **kwargs)``, and keep the arguments alive until it is done.

        On a GPU, ``fn`` is called now with this stream current, so that its kernels are queued here. On the
        host it is called when its turn comes, and an exception is raised by the next ``synchronize()``.
        """
        raise NotImplementedError

    def record(self, event: "Event | None" = None) -> "Event":
        """Record ``event``, or a new one, after the work queued so far."""
        raise NotImplementedError

    def wait_event(self, event: "Event") -> None:
        """Order the work queued from now on after the event's latest record. The caller does not wait."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        raise NotImplementedError

    @property
    def done(self) -> bool:
        """Whether all queued work has finished."""
        raise NotImplementedError

    def use(self) -> Self:
        """Make this the calling thread's current stream, from now on."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        raise NotImplementedError

    def __exit__(self, *exc_info: object) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Stream {self.name!r} on {self.device}>"


class Event:
    """A point in a stream's queue, for other streams or the caller to wait for.

    On a GPU it is a ``cupy.cuda.Event``. An event that was never recorded counts as done.
    """

    device: str

    def __new__(cls, device: "DeviceLike" = None) -> Self:
        from gpunb.streams._devices import resolve

        return object.__new__(resolve(device).event_type if cls is Event else cls)

    def __init__(self, device: "DeviceLike" = None) -> None:
        raise NotImplementedError

    def record(self, stream: Any = None) -> None:
        """Move the event to the end of ``stream``'s queue, by default the current stream's."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the work before the event."""
        raise NotImplementedError

    @property
    def done(self) -> bool:
        """Whether the work before the event has finished."""
        raise NotImplementedError

    def seconds_since(self, start: "Event") -> float:
        """Wait for both events, and give the time from ``start`` to this one."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Event on {self.device}>"


def mismatch(event: object, stream_device: str) -> Exception:
    """The error for using ``event`` with a stream or event on ``stream_device``."""
    if isinstance(event, Event):
        return ValueError(f"an event of {event.device} cannot be used on {stream_device}")
    return TypeError(f"expected an event of {stream_device}, not {type(event).__name__}")
