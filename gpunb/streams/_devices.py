"""From what users pass as a device or a stream to the backend's own objects."""

import functools
import importlib.util
import sys

from gpunb._devices import selection
from gpunb._reports import devices
from gpunb.streams import _host
from gpunb.streams._backend import StreamDevice, WorkQueue
from gpunb.streams._cuda import gpus

#: A name, an ordinal, or a device of CuPy or PyTorch.
DeviceLike = object


@functools.cache
def has_cupy() -> bool:
    """Whether CuPy is installed."""
    return bool(sys.modules.get("cupy") or importlib.util.find_spec("cupy"))


def resolve(device: DeviceLike = None) -> StreamDevice:
    """``None`` is the current GPU, or the host: in a host stream, or with no GPU or no library for one."""
    if device is None:
        if _host.is_current() or not (has_cupy() or sys.modules.get("torch")) or gpus.why_none():
            return _host.HOST
        return gpus.current() if has_cupy() or gpus.libraries.find() else _host.HOST
    name = selection.resolve_device(device)
    if name == devices.HOST:
        return _host.HOST
    if (ordinal := devices.ordinal(name)) is None:
        raise ValueError(f"{name} memory has no streams: give 'host' or 'cuda:N'")
    return gpus.at(ordinal)


def queue_of(stream: object, expected: str) -> WorkQueue:
    """``expected`` opens the error for a thing that is no stream, such as ``"to= must be a stream"``."""
    return (
        _host.HostQueue(stream) if isinstance(stream, _host.HostStream) else gpus.queue_of(stream, expected)
    )
