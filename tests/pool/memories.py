"""Reading and writing a pool's memory, on the host or through whichever libcuda is loaded."""

import ctypes
import functools

import pytest

MiB = 1 << 20

#: Device, whether managed, and kind.
EVERY_POOL = [
    pytest.param(
        (device, managed, kind), id=f"{name}-{kind}", marks=[] if name == "host" else pytest.mark.gpu
    )
    for name, device, managed, kinds in [
        ("host", "host", False, "paged binned none"),
        ("device", "cuda:0", False, "paged binned cuda none"),
        ("pinned", "pinned", False, "binned none"),
        ("managed", "cuda:0", True, "binned none"),
    ]
    for kind in kinds.split()
]


class Host:
    def write(self, address, nbytes, value, stream=None):
        ctypes.memset(address, value, nbytes)

    def read(self, address, nbytes):
        return ctypes.string_at(address, nbytes)

    def new_stream(self):
        from gpunb.streams import Stream

        return Stream("host")

    def destroy(self, stream):
        pass


class Cuda:
    """Streams are bare handles, which a pool cannot keep alive."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        assert self._library.cuInit(0) == 0
        assert self._library.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), 0) == 0

    def _call(self, name, *arguments):
        """The context is current for this call alone, so the pool has to manage without."""
        self._library.cuCtxPushCurrent_v2(self._context)
        status = getattr(self._library, name)(
            *(ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments)
        )
        self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        assert status == 0, f"{name} gave {status}"

    def write(self, address, nbytes, value, stream=None):
        self._call("cuMemsetD8Async", address, value, nbytes, stream or 0)

    def read(self, address, nbytes):
        copy = ctypes.create_string_buffer(nbytes)
        self._call("cuCtxSynchronize")
        self._call("cuMemcpy", copy, address, nbytes)
        return copy.raw

    def new_stream(self):
        stream = ctypes.c_size_t()
        self._call("cuStreamCreate", ctypes.byref(stream), 1)
        return stream.value

    def destroy(self, stream):
        self._call("cuStreamDestroy_v2", stream)


@functools.cache
def access_to(device):
    return Host() if device == "host" else Cuda()
