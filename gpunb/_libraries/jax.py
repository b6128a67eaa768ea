"""JAX's pool on each card. It has no events, so its peaks come from its allocator's own."""

import os
import re
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import array as jax_array
from jax._src import xla_bridge

from gpunb._core import native
from gpunb._devices.gate import gate
from gpunb._devices.usage import read_devices
from gpunb._ledger.ledger import Ledger
from gpunb._ledger.probes import PoolProbe, PoolReading
from gpunb._libraries.limits import LimitSettings
from gpunb._libraries.roles import BlockId, Control, Inspector, Library, Shortage, Surroundings, Tap
from gpunb._reports.devices import HOST, cuda
from gpunb._reports.limits import AppliedLimit
from gpunb._reports.outside import OutsideCause
from gpunb._reports.sizes import parse_size
from gpunb._support import faults

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_ROUNDING = 256
_LOWER_PEAKS = "the measuring of JAX's peaks below its highest"
_CONSTANTS = OutsideCause(
    "JAX's compiled functions",
    "Each keeps a copy of the arrays that it closes over. Pass them in as arguments. "
    "`jax.clear_caches()` frees the copies.",
)


@dataclass(eq=False)
class _JaxProbe(PoolProbe):
    is_polled = True
    can_release = False
    card: Any = None
    #: After the last reading: used, the allocator's peak, and its number of allocations.
    last: tuple[int, int, int] = (0, 0, 0)
    bytes_limit: int | None = None

    def take_reading(self) -> PoolReading | None:
        if not (stats := self.card.memory_stats()):
            return None
        used_before, peak_before, count_before = self.last
        used, peak, count = stats["bytes_in_use"], stats["peak_bytes_in_use"], stats["num_allocs"]
        self.last = used, peak, count
        self.bytes_limit = max(stats.get("bytes_limit") or 0, 0) or None
        if (high := native.take_pjrt_high()) is not None:
            least = most = max(high, used)
        else:
            least = peak if peak > peak_before else max(used_before, used)
            most = least if count == count_before else peak
        return PoolReading(used, max(stats.get("pool_bytes") or 0, used), least, most)

    def limit(self) -> int | None:
        return self.bytes_limit


def connect(surroundings: Surroundings) -> Library:
    return Library(JaxTap(surroundings.ledger), JaxInspector(), JaxControl(surroundings.limits))


class JaxTap(Tap):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._has_started = False

    def attach(self) -> None:
        self.find_pools(is_older=True)

    def find_pools(self, is_older: bool = False) -> None:
        # Anything public would start the back ends, and `backends_are_initialized` waits while they start.
        client = xla_bridge._backends.get("cuda")
        with self._ledger.lock:
            if self._has_started or client is None:
                return
            self._has_started = True
            for card in client.local_devices():
                self._add_pool(card, is_older)

    def _add_pool(self, card: Any, is_older: bool) -> None:
        if not card.memory_stats():
            faults.switch_off(
                "the counting of JAX's pool",
                "its allocator keeps no figures, so its memory counts as outside pools",
                "Unset `XLA_PYTHON_CLIENT_ALLOCATOR` before JAX's first use.",
            )
            return
        grows = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
        name = "growing" if grows else "preallocated"
        probe = _JaxProbe(cuda(card.local_hardware_id), "jax", name, card=card)
        table = getattr(xla_bridge._backend_factories.get("cuda"), "c_api", None)
        if table is None or not native.tap_pjrt(table):
            reason = f"JAX {jax.__version__} cannot reset its peak, so they are lower bounds"
            faults.switch_off(_LOWER_PEAKS, reason, "Upgrade JAX and its CUDA plugin.")
        reading = probe.take_reading() if is_older else None
        self._ledger.add_pool(probe, reading.used if reading else 0)


class JaxControl(Control):
    def __init__(self, limits: LimitSettings) -> None:
        self._limits = limits
        #: The variable that gpunb has set, and the value that it had.
        self._earlier: dict[str, str | None] = {}

    def apply_limits(self) -> list[AppliedLimit]:
        if not self._limits.covers_a_card:
            return []
        if xla_bridge._backends:
            return [
                AppliedLimit(
                    "jax", None, None, "its limit was fixed when it started; set one before its first use."
                )
            ]
        totals = {each.device: each.total for each in read_devices(()) if each.total and each.device != HOST}
        if not totals:
            return []
        self.undo_limits()
        # JAX has one fraction for all cards, so the tightest holds.
        shares = [
            limit / total for card, total in totals.items() if (limit := self._limits.bytes(card, total))
        ]
        if shares:
            variable = next(
                (name for name in _FRACTION_VARIABLES if name in os.environ), _FRACTION_VARIABLES[1]
            )
            self._earlier[variable] = os.environ.get(variable)
            os.environ[variable] = f"{min(*shares, 1):.8f}"
        return [AppliedLimit("jax", None, None, "it takes effect when JAX starts.")]

    def undo_limits(self) -> None:
        for variable, value in self._earlier.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})
        self._earlier.clear()


class JaxInspector(Inspector):
    array_types = owner_types = (jax_array.ArrayImpl,)

    def blocks_of(self, owner: Any) -> list[BlockId]:
        if owner.is_deleted():
            return []
        blocks = []
        for shard in [owner] if len(owner.sharding.device_set) == 1 else owner._arrays:
            (card,) = shard.sharding.device_set
            is_on_card = card.platform == "gpu" and shard.sharding.memory_kind in (None, "device")
            # Asking for the address would wait for the array to be computed, or for a parked process.
            address = shard.unsafe_buffer_pointer() if not gate.parked and shard.is_ready() else 0
            size = -(-shard.on_device_size_in_bytes() // _ROUNDING) * _ROUNDING
            device = cuda(card.local_hardware_id) if is_on_card else HOST
            blocks.append(BlockId(address or id(shard), device, address, size, is_on_card, has_lines=False))
        return blocks

    def describe_array(self, array: Any) -> tuple[tuple[int, ...], str, int | None, str]:
        return tuple(array.shape), str(array.dtype), None, ""

    def outside_pools(self, device: str) -> dict[OutsideCause, int]:
        client = xla_bridge._backends.get("cuda")
        sizes = (
            max(executable.size_of_generated_code_in_bytes(), 0)
            for executable in (client.live_executables() if client and device != HOST else ())
            if any(cuda(card.local_hardware_id) == device for card in executable.local_devices())
        )
        return {_CONSTANTS: sum(sizes)}

    def read_error(self, error: BaseException) -> Shortage | None:
        is_jaxs = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        if not is_jaxs or "RESOURCE_EXHAUSTED" not in (message := str(error)):
            return None
        amount = re.search(r"allocat\w+ (?:request for )?([0-9.]+ ?(?:bytes|[KMGTP]iB|B))", message)
        on_card = "cuda" in xla_bridge._backends
        return Shortage(None if on_card else HOST, parse_size(amount[1]) if amount else None, library="jax")
