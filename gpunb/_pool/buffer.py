"""What ``Pool.allocate`` gives."""

from collections.abc import Callable
from typing import Any, Self

from gpunb._core import native


class Buffer:
    """A block of a pool. It goes back on ``free()``, at the end of a ``with`` block, or when dropped.

    ``numpy.asarray`` and ``cupy.asarray`` view it as bytes, where they can reach it.
    """

    __slots__ = ("__weakref__", "_core", "_device", "_give_back", "_nbytes", "_ptr", "_stream")

    def __init__(
        self,
        core: native.PoolCore,
        device: str,
        ptr: int,
        nbytes: int,
        stream: int,
        give_back: Callable[[], object],
    ) -> None:
        # In a list, because `pop` lets just one of two threads have it.
        self._give_back = [give_back]
        self._core, self._device, self._ptr, self._nbytes, self._stream = core, device, ptr, nbytes, stream

    @property
    def ptr(self) -> int:
        """The address, which is 0 for an empty buffer."""
        return self._ptr

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def device(self) -> str:
        return self._device

    def free(self) -> None:
        """Work already queued on the buffer's own stream may go on using it."""
        if not self._free_once():
            raise ValueError(f"double free: {self!r}")

    @property
    def _is_freed(self) -> bool:
        return not self._give_back

    def _free_once(self) -> bool:
        try:
            give_back = self._give_back.pop()
        except IndexError:
            return False
        give_back()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._free_once()

    def __del__(self) -> None:
        self._free_once()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a pool's buffer cannot be copied or pickled; copy an array that views it")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self._core.host_can_reach:
            raise TypeError(f"NumPy cannot reach memory on {self._device}; use cupy.asarray")
        return self._as_bytes()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._core.device_can_reach:
            raise AttributeError("a GPU cannot reach plain host memory")
        return {**self._as_bytes(), "stream": self._stream or 1}

    def _as_bytes(self) -> dict[str, Any]:
        if self._is_freed:
            raise ValueError(f"use after free: {self!r}")
        return {"shape": (self._nbytes,), "typestr": "|u1", "data": (self._ptr, False), "version": 3}

    def __repr__(self) -> str:
        state = ", already freed" if self._is_freed else ""
        return f"<Buffer of {self._nbytes:,} bytes at {self._ptr:#x} on {self._device}{state}>"
