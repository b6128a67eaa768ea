"""The CUDA driver. Only ``start`` loads it: the other functions ask one that has already started.

None of them makes a context. They all fail before the driver has started, in a forked child, and while
the process is parked.
"""

import contextlib
import ctypes
import functools
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from typing import Literal

from gpunb._devices.gate import CudaDevice, gate

LIBRARY = "libcuda.so.1"
_POOL_ATTRIBUTES = {"release_threshold": 4, "reserved": 5, "used": 7}

_NOT_INITIALISED, _WOULD_JOIN_CAPTURE = 3, 906
_LASTING_ERRORS = range(700, 800)
_CAPTURE_MODE_RELAXED = 2
_IS_MANAGED, _DEVICE_ORDINAL, _RANGE_START, _RANGE_SIZE = 8, 9, 11, 12
_MULTIPROCESSORS, _THREADS_PER_MULTIPROCESSOR = 16, 39
_STACK_LIMIT, _DEFAULT_STACK_BYTES = 0, 1024

_library: ctypes.PyDLL | None = None


class NoGpuError(RuntimeError):
    """The driver cannot start. The message says why."""


def start() -> int:
    """Load and start the driver for code that is about to use a card. Returns how many cards there are."""
    gate.refuse_if_parked()
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        raise NoGpuError(f"there is no CUDA driver ({LIBRARY})") from None
    count = ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALISED:
        raise NoGpuError("CUDA cannot be used in a process that was forked after CUDA had started")
    if status:
        raise NoGpuError(f"CUDA does not start: {error_name(library, status)}")
    return count.value


def error_name(library: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    return f"{(name.value or b'error').decode()} ({status})"


def has_gpu() -> bool:
    """Whether there is a card to use. Asking starts the driver."""
    try:
        return start() > 0
    except NoGpuError:
        return False


def _call(function: str, *arguments: object) -> bool:
    return _status(function, *arguments) == 0


@functools.lru_cache(maxsize=1)
def _find_loaded(_libraries_loaded: object) -> ctypes.PyDLL | None:
    """A miss searches the disk, and each cell asks. So it is repeated only once a library has been loaded."""
    try:
        return ctypes.PyDLL(LIBRARY, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None


def _status(function: str, *arguments: object) -> int:
    global _library
    if _library is None:
        # The checker runs without the core, and asks too seldom for the search to matter.
        native = sys.modules.get("gpunb._core.native")
        _library = _find_loaded(native.libraries_loaded() if native else object())
        if _library is None:
            return _NOT_INITIALISED
    with gate.lock:
        return _NOT_INITIALISED if gate.parked else int(getattr(_library, function)(*arguments))


def device_count() -> int | None:
    """None until the driver has started."""
    count = ctypes.c_int()
    with gate.lock:
        if gate.parked:
            return len(gate.parked.devices)
        return count.value if _call("cuDeviceGetCount", ctypes.byref(count)) else None


def describe(ordinal: int) -> CudaDevice | None:
    if parked := gate.parked:
        return parked.devices[ordinal]
    identity, name, total = (ctypes.c_ubyte * 16)(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    if not (
        _call("cuDeviceGetUuid_v2", identity, ordinal)
        and _call("cuDeviceGetName", name, len(name), ordinal)
        and _call("cuDeviceTotalMem_v2", ctypes.byref(total), ordinal)
    ):
        return None
    return CudaDevice(str(uuid.UUID(bytes=bytes(identity))), name.value.decode(), total.value)


def has_context(ordinal: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    answered = _call("cuDevicePrimaryCtxGetState", ordinal, ctypes.byref(flags), ctypes.byref(active))
    return answered and bool(active.value)


def devices_with_context() -> list[int]:
    return [ordinal for ordinal in range(device_count() or 0) if has_context(ordinal)]


@contextlib.contextmanager
def _in_context(ordinal: int) -> Iterator[bool]:
    """Make the card's context current on this thread, if it has one, and say whether that worked."""
    context = ctypes.c_void_p()
    with gate.lock, contextlib.ExitStack() as stack:
        if has_context(ordinal) and _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal):
            stack.callback(_call, "cuDevicePrimaryCtxRelease_v2", ordinal)
        if is_current := bool(context) and _call("cuCtxPushCurrent_v2", context):
            stack.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(context))
        yield is_current


def extra_local_memory(ordinal: int) -> int:
    """What the driver has set aside, beyond its default, for the stacks and local arrays of kernels."""
    stack, multiprocessors, threads = ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int()
    with sparing_captures(), _in_context(ordinal) as is_current:
        if is_current and _call("cuCtxGetLimit", ctypes.byref(stack), _STACK_LIMIT):
            _call("cuDeviceGetAttribute", ctypes.byref(multiprocessors), _MULTIPROCESSORS, ordinal)
            _call("cuDeviceGetAttribute", ctypes.byref(threads), _THREADS_PER_MULTIPROCESSOR, ordinal)
    return max(stack.value - _DEFAULT_STACK_BYTES, 0) * multiprocessors.value * threads.value


def is_capturing(ordinal: int, streams: Iterable[int]) -> bool:
    """Whether one of the streams is in a graph capture, or must not be used because another is."""
    capture = ctypes.c_int()
    with _in_context(ordinal) as is_current:
        statuses = (
            _status("cuStreamIsCapturing", ctypes.c_void_p(s), ctypes.byref(capture)) for s in streams
        )
        return is_current and any(status == _WOULD_JOIN_CAPTURE or capture.value for status in statuses)


def has_failed(ordinal: int) -> bool:
    """Whether an error, such as an illegal address, has made the context useless. Never ask in a capture."""
    with _in_context(ordinal) as is_current:
        return not is_current or _status("cuStreamQuery", None) in _LASTING_ERRORS


def set_capture_mode(mode: int = _CAPTURE_MODE_RELAXED) -> int | None:
    """For this thread, and by default so that its calls spare other threads' captures. Gives the old mode."""
    exchanged = ctypes.c_int(mode)
    return exchanged.value if _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(exchanged)) else None


@contextlib.contextmanager
def sparing_captures() -> Iterator[None]:
    """Without this, a question about one of the driver's pools ruins any graph that is being captured."""
    previous = set_capture_mode()
    try:
        yield
    finally:
        if previous is not None:
            set_capture_mode(previous)


def current_pool(ordinal: int) -> int | None:
    """The handle of the pool that ``cudaMallocAsync`` draws on."""
    pool = ctypes.c_void_p()
    with sparing_captures():
        return pool.value if _call("cuDeviceGetMemPool", ctypes.byref(pool), ordinal) else None


def pool_bytes(pool: int | None, attribute: Literal["release_threshold", "reserved", "used"]) -> int | None:
    value = ctypes.c_uint64()
    arguments = ctypes.c_void_p(pool), _POOL_ATTRIBUTES[attribute], ctypes.byref(value)
    with sparing_captures():
        return value.value if pool and _call("cuMemPoolGetAttribute", *arguments) else None


def allocation_around(address: int) -> tuple[int, int] | None:
    """The allocation's start and size: what ``cuMemGetAddressRange`` gives, but with no context."""
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    for value, attribute in ((start, _RANGE_START), (size, _RANGE_SIZE)):
        if not _call("cuPointerGetAttribute", ctypes.byref(value), attribute, ctypes.c_uint64(address)):
            return None
    return start.value, size.value


def is_managed(address: int) -> bool:
    flag = ctypes.c_uint()
    answered = _call("cuPointerGetAttribute", ctypes.byref(flag), _IS_MANAGED, ctypes.c_uint64(address))
    return answered and bool(flag.value)


def device_of(address: int) -> int | None:
    ordinal = ctypes.c_int()
    answered = _call(
        "cuPointerGetAttribute", ctypes.byref(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(address)
    )
    return ordinal.value if answered else None
