"""``Pool``: the pool core, with its arguments checked and its last resorts before out-of-memory."""

import functools
import gc
import numbers
from typing import Any

from gpunb._core import native
from gpunb._pool import captures, errors, options, ordering, registry
from gpunb._pool.buffer import Buffer
from gpunb._reports.devices import HOST, PINNED
from gpunb._reports.sizes import parse_limit, parse_size
from gpunb._reports.status import PoolStatus

LIBRARY = "gpunb"
MAX_ALIGNMENT = 1 << 30


class Pool:
    """A stream-ordered memory pool that is safe from any thread. ``use_pool`` puts one under a library.

    Args:
        device: ``"cuda:N"``, ``"pinned"`` or ``"host"``. By default the current card, or else the host.
        kind: ``"paged"``, ``"binned"``, ``"cuda"`` or ``"none"``. By default ``$GPUNB_POOL``, or else
            ``"paged"`` where the memory can be mapped and ``"binned"`` where it cannot.
        limit: The most that it may hold, as a size or a percentage of the device.
        managed: Hand out the card's managed memory.
        poison: Overwrite freed blocks with ``0xFF``, which reads as NaN or -1.
    """

    def __init__(
        self,
        device: object = None,
        kind: str | None = None,
        limit: int | float | str | None = None,
        *,
        managed: bool = False,
        poison: bool = False,
    ) -> None:
        self._target = options.find_target(device, managed)
        self._kind = options.choose_kind(kind, self._target)
        self._poison = bool(poison)
        self._core = native.PoolCore(self._target.memory, self._target.ordinal, self._kind, self._poison)
        self._core.limit = parse_limit(limit, self._target.total)
        self._host_order = ordering.HostOrder()
        #: `use_pool` has taken it from under its library, and nobody has used it since.
        self._is_retired = False
        if self.device != HOST:
            captures.watch_cupy()
        registry.add(self)

    @property
    def device(self) -> str:
        return self._target.device

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def limit(self) -> int | None:
        """It can be set, as in the constructor. Blocks in use stay, even if they exceed it."""
        return self._core.limit

    @limit.setter
    def limit(self, value: int | float | str | None) -> None:
        self._core.limit = limit = parse_limit(value, self._target.total)
        if limit is not None and self._core.held > limit:
            self.trim()

    def allocate(self, nbytes: int | str, stream: Any = None, *, alignment: int = 256) -> Buffer:
        """A block for use in the order of ``stream``, which is CuPy's current stream by default.

        Raises:
            MemoryError: Also a ``cupy.cuda.memory.OutOfMemoryError`` once CuPy is imported.
        """
        size = parse_size(nbytes)
        alignment = _checked_alignment(alignment)
        if self._is_retired:
            self._is_retired = False
            registry.add(self)
        handle, anchor, lease = 0, None, None
        if self.device != HOST:
            handle, anchor = ordering.cuda_stream(stream, self._target.ordinal, self.device == PINNED)
        else:
            if stream is not None:
                ordering.check_host_stream(stream)
                lease = self._host_order.reuse(size, alignment, stream)
            self._host_order.release_finished()
        if not size:
            return Buffer(self._core, self.device, 0, 0, handle, lambda: None)
        lease = lease or self._core.allocate(self, size, alignment, handle, anchor)
        give_back = lease.release
        if self.device == HOST and stream is not None:
            give_back = functools.partial(self._host_order.add, lease, size, stream)
        return Buffer(self._core, self.device, lease.address, size, handle, give_back)

    def usage(self) -> PoolStatus:
        """A row as in ``status()``. Its peak is the highest since the pool was made."""
        self._host_order.release_finished()
        core = self._core
        used = core.used
        cached = max(core.held - used, 0)
        return PoolStatus(self.device, LIBRARY, self._name, used, cached, core.peak, limit=core.limit)

    def trim(self) -> int:
        """Wait for the device, release all the cache that can be, and return the bytes released.

        During a graph capture it does nothing.
        """
        return self._trim() or 0

    def __repr__(self) -> str:
        return f"<Pool {self._name!r} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a pool cannot be copied or pickled; make one in each process")

    @property
    def _name(self) -> str:
        return ", ".join([self._kind] + ["managed"] * self._is_managed + ["poison"] * self._poison)

    @property
    def _is_managed(self) -> bool:
        return self._target.memory == "managed"

    def _trim(self) -> int | None:
        """None during a graph capture."""
        held = self._core.held
        self._host_order.release_finished(wait=True)
        return max(held - self._core.held, 0) if self._core.trim() else None

    def _relieve(self, attempt: int, requested: int, cause: str, status: int, message: str) -> None:
        """Called by the core, with no lock held, after each failure of a request. Makes room, or raises."""
        refusal = errors.Refusal(cause, status, message)
        if cause == "other":
            raise errors.cuda_error(self.usage(), refusal)
        if attempt == 0:
            gc.collect()
            self._host_order.release_finished(wait=True)
        elif attempt == 1 and cause == "exhausted":
            registry.release_other_caches(self)
        else:
            registry.note_failure(self, requested)
            raise errors.out_of_memory(requested, self.usage(), refusal)


def _checked_alignment(alignment: object) -> int:
    if isinstance(alignment, bool) or not isinstance(alignment, numbers.Integral):
        raise TypeError(f"alignment must be a number of bytes, not {alignment!r}")
    value = int(alignment)
    if not 0 < value <= MAX_ALIGNMENT or value.bit_count() != 1:
        raise ValueError(f"alignment must be a power of two, from 1 to 2**30, not {value}")
    return value
