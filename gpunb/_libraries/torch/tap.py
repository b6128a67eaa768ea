"""Puts the core's tap on PyTorch's allocators, and reads those that it cannot tap."""

import os
import sys
from collections.abc import Callable

import torch

from gpunb._core import native
from gpunb._devices import driver
from gpunb._ledger.ledger import Ledger
from gpunb._ledger.probes import PoolProbe
from gpunb._libraries.limits import RamProbe
from gpunb._libraries.roles import Tap
from gpunb._libraries.torch.probes import (
    COUNTS_PINNED_FREES,
    BlindProbe,
    CardProbe,
    PolledCardProbe,
    TorchPinnedProbe,
    pinned_held,
)
from gpunb._reports.devices import HOST, PINNED, cuda, ordinal
from gpunb._support.patches import Patches

HAS_CUDA = hasattr(torch._C, "_cuda_memoryStats")


class TorchTap(Tap):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.on_scope_edge: Callable[[], None] = lambda: None
        self._taps_cards = False
        self._fractions: dict[int, float] = {}
        self._patches = Patches()

    @property
    def cards(self) -> dict[int, CardProbe]:
        return {pool.number: pool for pool in self._ledger.pools if isinstance(pool, CardProbe)}

    def attach(self) -> None:
        native.follow_torch(torch._C._ImperativeEngine.run_backward)
        self._tap_ram()
        if not HAS_CUDA:
            return
        self._ledger.make_unannounced_probe = lambda device: self._new_card(CardProbe, ordinal(device) or 0)
        self._taps_cards = native.tap_torch_cards()
        self._patches.wrap([torch._C], "_cuda_setMemoryFraction", self._note_fraction)
        self.find_pools(is_older=True)

    def _tap_ram(self) -> None:
        probe = RamProbe(HOST, "torch", "cpu", ledger=self._ledger)
        self._ledger.add_pool(probe)
        if not native.tap_torch_ram(probe.id):
            self._ledger.add_pool(BlindProbe(HOST, "torch", "not counted"))

    def detach(self) -> None:
        native.untap_torch()
        self._patches.undo()

    def trace_requests(self, is_on: bool) -> None:
        native.watch_torch_requests(is_on)

    def is_running(self) -> bool:
        """Whether PyTorch has started CUDA with an allocator of its own."""
        return HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() != "pluggable"

    def find_pools(self, is_older: bool = False) -> None:
        if not HAS_CUDA or not torch.cuda.is_initialized():
            return
        with self._ledger.lock:
            known = {pool.device for pool in self._ledger.pools if pool.library == "torch"}
            for number in range(driver.device_count() or 0):
                if cuda(number) not in known and driver.has_context(number):
                    self._add_card(number, is_older)
            if PINNED not in known:
                self._find_pinned(is_older)

    def _add_card(self, number: int, is_older: bool) -> None:
        backend = torch.cuda.get_allocator_backend()
        if backend == "pluggable" or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            # On RMM's pool, PyTorch's blocks are counted there.
            if "rmm.allocators.torch" not in sys.modules:
                self._ledger.add_pool(BlindProbe(cuda(number), "torch", "not counted"))
        elif backend == "native" and self._taps_cards:
            stats = torch._C._cuda_memoryStats(number)
            native.add_torch_card(
                number, stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]
            )
        else:
            self._add_polled(self._new_card(PolledCardProbe, number), is_older)

    def _new_card(self, kind: type[CardProbe], number: int) -> CardProbe:
        name = "native" if torch.cuda.get_allocator_backend() == "native" else "async"
        return kind(
            cuda(number), "torch", name, number=number, last_fraction=self._fractions.get(number, 1.0)
        )

    def _find_pinned(self, is_older: bool) -> None:
        read = getattr(torch._C, "_cuda_hostMemoryStats", None)
        if read and pinned_held(read())["current"]:
            name = "pinned" if COUNTS_PINNED_FREES else "pinned, with its cache"
            self._add_polled(TorchPinnedProbe(PINNED, "torch", name), is_older)

    def _add_polled(self, probe: PoolProbe, is_older: bool) -> None:
        # A peak from before recording is none of this recording's.
        reading = probe.take_reading() if is_older else None
        self._ledger.add_pool(probe, reading.used if reading else 0)

    def _note_fraction(
        self, set_fraction: Callable[[float, int], None], fraction: float, number: int
    ) -> None:
        set_fraction(fraction, number)
        self._fractions[number] = fraction
        if probe := self.cards.get(number):
            probe.last_fraction = fraction

    def reconcile(self) -> None:
        if native.restore_torch_tap():
            self._ledger.core.mark_scopes_incomplete()
        if self.is_running():
            self.on_scope_edge()

    def owns(self, device: str, address: int, owner: object = None) -> bool:
        if block := self._ledger.find_block(address):
            return block.pool.library == "torch"
        self.find_pools()
        probe = self.cards.get(ordinal(device) or 0)
        layouts = (probe.segments() if probe else None) or []
        return any(each.address <= address < each.address + each.size for each in layouts)
