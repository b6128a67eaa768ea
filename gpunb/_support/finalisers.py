"""Puts off the finalisers of GPU libraries' objects. While the process is parked, one would wait for good."""

import atexit
import contextlib
import ctypes
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

GPU_PACKAGES = frozenset(
    {"cupy", "cupy_backends", "cupyx", "torch", "jax", "jaxlib", "numba", "rmm", "cuda"}
    | {"cudf", "pylibcudf", "pycuda", "triton", "warp", "tensorflow"}
)
_OWN_MODULES = ("gpunb._pool", "gpunb._core", "gpunb.streams")


def is_gpu_type(kind: type) -> bool:
    """Whether the class, or one of its bases, is a GPU library's, or a pool or a stream of gpunb's."""
    for base in type.__getattribute__(kind, "__mro__"):
        with contextlib.suppress(AttributeError, TypeError):
            module = type.__getattribute__(base, "__module__")
            if str.partition(module, ".")[0] in GPU_PACKAGES or module.startswith(_OWN_MODULES):
                return True
    return False


def gpu_objects() -> list[Any]:
    """Those that the garbage collector knows of."""
    objects = gc.get_objects()
    # By address, since a metaclass can make its classes unhashable.
    kinds = list(map(type, objects))
    addresses = list(map(id, kinds))
    wanted = {
        address for address, kind in dict(zip(addresses, kinds, strict=True)).items() if is_gpu_type(kind)
    }
    return list(itertools.compress(objects, map(wanted.__contains__, addresses)))


class _AnyGpuHandler:
    """Equal to each function of a GPU library. ``atexit`` lists no handlers, but unregisters by equality."""

    def __eq__(self, other: object) -> bool:
        return str(getattr(other, "__module__", "")).partition(".")[0] in GPU_PACKAGES


class _Keeper:
    """Keeps objects alive, and the garbage collector off. There is one, as there is one collector."""

    def __init__(self) -> None:
        self._kept: list[Any] | None = None
        self._was_collecting = False

    def keep(self, objects: list[Any]) -> None:
        """Takes the list over."""
        self._kept, self._was_collecting = objects, gc.isenabled()
        gc.disable()

    def release(self) -> None:
        if self._kept is not None and self._was_collecting:
            gc.enable()
        self._kept = None

    @contextlib.contextmanager
    def loosened(self) -> Iterator[None]:
        """Hold only what would otherwise die, so that a look at the heap sees the user's references alone."""
        if (kept := self._kept) is None:
            yield
            return
        self._kept = []
        try:
            while kept:
                # The two references are this name and the call's argument.
                each = kept.pop()
                if sys.getrefcount(each) <= 2:
                    self._kept.append(each)
                del each
            yield
        finally:
            self._kept = gpu_objects()

    def abandon(self) -> None:
        """For a process that exits: the finalisers never run, nor do the libraries' exit handlers."""
        atexit.unregister(_AnyGpuHandler())  # type: ignore[arg-type]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._kept))
        for finaliser in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if (pending := finaliser.peek()) and is_gpu_type(type(pending[0])):
                finaliser.detach()


keeper = _Keeper()
