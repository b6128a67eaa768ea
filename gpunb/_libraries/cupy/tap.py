"""Decides which pool each of CuPy's blocks belongs to, and keeps those pools in step with the ledger."""

import weakref
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import memory, runtime
from cupy_backends.cuda import stream as backend_stream
from cupy_backends.cuda.api import runtime as backend_runtime

from gpunb._core import native
from gpunb._devices import driver
from gpunb._ledger.ledger import fault_name
from gpunb._ledger.probes import PoolProbe
from gpunb._libraries.cupy.allocators import AllocatorTaps
from gpunb._libraries.cupy.pinned import PinnedMemoryTap
from gpunb._libraries.cupy.pools import (
    AsyncPoolProbe,
    CountedProbe,
    MemoryPoolProbe,
    device_pools,
    is_managed,
)
from gpunb._libraries.roles import Surroundings, Tap
from gpunb._reports.devices import cuda
from gpunb._support import faults
from gpunb._support.patches import Patches

#: Further ``MemoryPool``s on a device share one row.
MAX_POOLS_PER_DEVICE = 16

_PART = fault_name("cupy")
_UNPOOLED_NAMES = {"Memory": "no pool", "ManagedMemory": "managed", "SystemMemory": "system"}


class CupyTap(Tap):
    """A route leads from a block's *owner* (its pool's weak reference, or else its type) to a probe."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._ledger, self._is_owned = surroundings.ledger, surroundings.is_owned
        self._routes: dict[tuple[int, int], tuple[Any, PoolProbe]] = {}
        self._probes: dict[tuple[str, str], PoolProbe] = {}
        #: The owners, with their devices, whose blocks another library counts.
        self._left_out: list[tuple[Any, int]] = []
        #: Called after the first allocation from each pool.
        self.on_first_use: Callable[[], None] = lambda: None
        self._allocators = AllocatorTaps(self._find_pools_of)
        self.pinned = PinnedMemoryTap(self._ledger)
        self._shared: set[int] = set()
        self._patches = Patches()

    def attach(self) -> None:
        native.tap_cupy(self, memory, backend_stream)
        self._find_pools_in(cupy.get_default_memory_pool())
        self._allocators.install()
        self.pinned.install()
        self._patches.wrap([runtime, backend_runtime], "ipcGetMemHandle", self._export)
        self._patches.wrap([runtime, backend_runtime], "ipcOpenMemHandle", self._import)

    def detach(self) -> None:
        native.untap_cupy()
        self._patches.undo()
        self.pinned.remove()
        self._allocators.remove()

    def reconcile(self) -> None:
        if self._allocators.restore():
            self._ledger.core.mark_scopes_incomplete()
        # What is found only now came straight from `pool.malloc`, and is booked as missed.
        self._find_pools_in(cupy.get_default_memory_pool(), was_missed=True)
        for probe in self.counted_probes():
            native.reconcile_cupy(probe.id, probe.used)

    def _export(self, export: Callable[[int], bytes], devPtr: int) -> bytes:
        handle = export(devPtr)
        self._shared.add(devPtr)
        return handle

    def _import(self, open_handle: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        self._shared.add(address := open_handle(*args, **kwargs))
        return address

    def shared_addresses(self) -> list[int]:
        self._shared = {address for address in self._shared if driver.allocation_around(address)}
        return list(self._shared)

    def add_route(self, block: Any, owner: Any) -> None:
        """Called by the core, for a block that has just been allocated from an owner it does not know."""
        if _PART in faults.switched_off:
            return
        with faults.contained(_PART):
            if self._is_counted_elsewhere(block):
                native.set_cupy_route(owner, block.device_id, -1, None)
                self._left_out.append((owner, block.device_id))
                return
            built_in = next(kind for kind in type(block).__mro__ if kind.__module__ == memory.__name__)
            native.watch_cupy_frees(built_in)
            self._route(owner, block.device_id, just_allocated=block.size)
            self.on_first_use()

    def note_failure(self, allocator: Any, size: int) -> None:
        """Called by the core, for a request that ran out of memory."""
        with faults.contained(_PART):
            device, pool = runtime.getDevice(), getattr(allocator, "__self__", None)
            owner: Any = memory.MemoryAsync if isinstance(pool, memory.MemoryAsyncPool) else None
            if isinstance(pool, memory.MemoryPool) and device in device_pools(pool):
                owner = weakref.ref(device_pools(pool)[device])
            probe = self._route(owner, device) if owner else None
            self._ledger.note_failure(cuda(device), int(size), native.current_site(), probe)

    def _is_counted_elsewhere(self, block: Any) -> bool:
        if isinstance(block, memory.PooledMemory):
            return False
        is_gpunbs = type(block).__module__ == "gpunb"
        return is_gpunbs or self._is_owned(cuda(block.device_id), block.ptr, getattr(block, "_owner", None))

    def counted_probes(self) -> list[CountedProbe]:
        return [probe for probe in list(self._probes.values()) if isinstance(probe, CountedProbe)]

    def _find_pools_of(self, allocator: Any) -> None:
        with faults.contained(_PART):
            self._forget_custom_routes()
            pool = getattr(allocator, "__self__", None)
            if isinstance(pool, memory.MemoryPool):
                self._find_pools_in(pool)
            elif isinstance(pool, memory.MemoryAsyncPool) or allocator is memory.malloc_async:
                for device in driver.devices_with_context():
                    if driver.pool_bytes(driver.current_pool(device), "reserved"):
                        self._route(memory.MemoryAsync, device)

    def _find_pools_in(self, pool: Any, was_missed: bool = False) -> None:
        for device, device_pool in device_pools(pool).items():
            if device_pool.total_bytes():
                # A plain weak reference is shared, so this is the object that the pool's blocks hold.
                self._route(weakref.ref(device_pool), device, None if was_missed else 0)
            elif device_pool.get_limit() and driver.has_context(device):
                self._route(weakref.ref(device_pool), device)

    def _route(self, owner: Any, device: int, just_allocated: int | None = 0) -> PoolProbe:
        """Memory that the owner had handed out already is its baseline, unless ``just_allocated`` is None."""
        with self._ledger.lock:
            if (id(owner), device) in self._routes:
                return self._routes[id(owner), device][1]
            self._forget_dead_pools()
            probe = self._probe_for(owner, device)
            if probe.id < 0:
                used = probe.used() if isinstance(probe, CountedProbe) else None
                # Other threads' first blocks may be in the count, yet still on their way to the ledger.
                if used is None or just_allocated is None or native.cupy_calls_under_way() > 1:
                    used = just_allocated = 0
                self._ledger.add_pool(probe, max(used - just_allocated, 0))
                self.pinned.show()
            if isinstance(owner, type) and owner.__module__ == memory.__name__:
                native.watch_cupy_frees(owner)
            self._routes[id(owner), device] = owner, probe
            native.set_cupy_route(
                owner, device, probe.id, probe.held if isinstance(probe, CountedProbe) else None
            )
            return probe

    def _probe_for(self, owner: Any, device: int) -> PoolProbe:
        probe: PoolProbe
        if isinstance(owner, weakref.ref):
            name = self._name_pool(owner(), device)
            probe = MemoryPoolProbe(cuda(device), "cupy", name, resident=not is_managed(owner()))
        elif issubclass(owner, memory.MemoryAsync):
            probe = AsyncPoolProbe(cuda(device), "cupy", "async")
        else:
            name = _UNPOOLED_NAMES.get(owner.__name__, "custom")
            probe = PoolProbe(cuda(device), "cupy", name, resident=name not in ("managed", "system"))
        probe = self._probes.setdefault((probe.device, probe.name), probe)
        if isinstance(probe, MemoryPoolProbe):
            probe.members = [*(member for member in probe.members if member() is not None), owner]
            probe.is_shared = probe.id >= 0
        return probe

    def _name_pool(self, device_pool: Any, device: int) -> str:
        if device_pools(cupy.get_default_memory_pool()).get(device) is device_pool:
            return "default"
        others = [
            probe
            for probe in self._probes.values()
            if isinstance(probe, MemoryPoolProbe) and probe.device == cuda(device) and probe.name != "default"
        ]
        if len(others) >= MAX_POOLS_PER_DEVICE - 2:
            return "further pools"
        return f"{'managed ' if is_managed(device_pool) else ''}pool {len(others) + 2}"

    def _forget_custom_routes(self) -> None:
        """Custom allocators share types of memory, so each has to be asked anew whose pool it draws on."""
        while self._left_out:
            native.remove_cupy_route(*self._left_out.pop())
        for (key, device), (owner, probe) in list(self._routes.items()):
            if probe.name == "custom":
                native.remove_cupy_route(owner, device)
                self._routes.pop((key, device), None)

    def _forget_dead_pools(self) -> None:
        for (key, device), (owner, _) in list(self._routes.items()):
            if isinstance(owner, weakref.ref) and owner() is None:
                native.remove_cupy_route(owner, device)
                del self._routes[key, device]
