"""What CuPy's objects mean for memory: which own a block, which cache some, and which errors lack it."""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
from cupy._core import dlpack
from cupy.cuda import driver as cupy_driver
from cupy.cuda import memory, runtime

from gpunb._devices import driver
from gpunb._devices.gate import gate
from gpunb._ledger.ledger import Ledger
from gpunb._libraries.roles import (
    BlockId,
    Inspector,
    LibraryCache,
    Shortage,
)
from gpunb._reports.devices import PINNED, cuda

_CUDA_OUT_OF_MEMORY = 2
_FROM_THE_DRIVER = (memory.PooledMemory, memory.MemoryAsync, memory.Memory, memory.ManagedMemory)
_OTHER_THREAD = "only its own thread can clear it, by ending or with `cupy.fft.config.clear_plan_cache()`"


class CupyInspector(Inspector):
    array_types = (cupy.ndarray,)
    owner_types = (memory.BaseMemory, cupy.cuda.PinnedMemoryPointer, cupy.ndarray)
    bookkeeping_types = (memory._Chunk,)

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def blocks_of(self, owner: Any) -> list[BlockId]:
        kind, ledger = type(owner), self._ledger
        if issubclass(kind, cupy.ndarray):
            return _imported_blocks(owner)
        if not issubclass(kind, memory.BaseMemory):
            pinned = owner.mem
            return (
                [BlockId(pinned.ptr, PINNED, pinned.ptr, pinned.size, is_counted=False)] if pinned.ptr else []
            )
        fields = (memory.BaseMemory.ptr, memory.BaseMemory.size, memory.BaseMemory.device_id)
        address, size, device = (field.__get__(owner) for field in fields)
        # gpunb's own pool enters its blocks by address.
        key = address if ledger.find_block(address) and not ledger.find_block(id(owner)) else id(owner)
        if not address or issubclass(kind, dlpack.DLPackMemory):
            return []
        if not issubclass(kind, _FROM_THE_DRIVER) and not ledger.find_block(key):  # another library's
            is_borrowed = issubclass(kind, memory.UnownedMemory)
            return [BlockId(key, cuda(device), address, size, False, False, is_borrowed)]
        is_pooled = issubclass(kind, memory.PooledMemory | memory.MemoryAsync)
        return [BlockId(key, cuda(device), address, size, is_pooled)]

    def library_caches(self, objects: Sequence[Any], /) -> Iterator[LibraryCache]:
        module = sys.modules.get("cupy.fft._cache")
        caches = [each for each in objects if type(each) is module.PlanCache] if module else []
        # Finding this thread's caches asks CUDA for the current device.
        own = caches if gate.parked or not caches else list(own_plan_caches().values())
        for cache in caches:
            plans = [(node, node.plan) for _, node in cache]
            if any(cache is each for each in own):
                yield LibraryCache("FFT plan cache", plans)
            else:
                yield LibraryCache("FFT plan cache of another thread", plans, _OTHER_THREAD)

    def read_error(self, error: BaseException) -> Shortage | None:
        if isinstance(error, memory.OutOfMemoryError):
            limit = getattr(error, "_limit", 0)
            return Shortage(None, getattr(error, "_size", None), limit if 0 < limit < 2**63 else None)
        if isinstance(error, runtime.CUDARuntimeError | cupy_driver.CUDADriverError):
            return Shortage(None, None) if error.status == _CUDA_OUT_OF_MEMORY else None
        # cuBLAS, cuFFT, cuSOLVER and the rest all name their status this way.
        if type(error).__module__.startswith("cupy") and "_ALLOC_FAILED" in str(error):
            return Shortage(None, None)
        return None


def _imported_blocks(array: Any) -> list[BlockId]:
    """For an array from DLPack, whose memory object gives a meaningless size: the bytes that it spans."""
    pointer = cupy.ndarray.data.__get__(array)
    if type(pointer.mem) is not dlpack.DLPackMemory:
        return []
    shape, strides, size = (
        getattr(cupy.ndarray, name).__get__(array) for name in ("shape", "strides", "itemsize")
    )
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    address, size = pointer.ptr + sum(min(step, 0) for step in steps), size + sum(map(abs, steps))
    return [BlockId(address, cuda(pointer.device_id), address, size, False, False)] if all(shape) else []


def own_plan_caches() -> dict[int, Any]:
    """This thread's caches of FFT plans, by device. CuPy itself gives only the current device's."""
    if "cupy.cuda.cufft" not in sys.modules or driver.device_count() is None:
        return {}
    from cupy.fft._cache import get_plan_cache

    current = get_plan_cache()
    by_device = next(each for each in gc.get_referrers(current) if type(each) is list)
    return {device: cache for device, cache in enumerate(by_device) if cache is not None}
