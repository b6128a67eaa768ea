"""What the ledger can ask of PyTorch's pools. Nothing here changes PyTorch's own statistics."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from gpunb._devices import driver
from gpunb._devices.gate import gate
from gpunb._ledger.probes import UNKNOWN_HIGH, Extent, PoolProbe, PoolReading, SegmentLayout

#: Before that, `active_bytes` is missing or never falls, so all that the pinned pool holds is shown as used.
COUNTS_PINNED_FREES = torch.__version__ >= "2.13"


@dataclass(eq=False)
class CardProbe(PoolProbe):
    """The caching allocator on one card."""

    number: int = 0
    #: For releases that cannot be asked: the last memory fraction that was set.
    last_fraction: float = 1.0

    def stats(self) -> dict[str, Any] | None:
        """None in a forked child."""
        return torch._C._cuda_memoryStats(self.number) if torch.cuda.is_initialized() else None

    def held(self) -> int | None:
        return stats["reserved_bytes"]["all"]["current"] if (stats := self.stats()) else None

    def fraction(self) -> float:
        if (
            self.name != "async"
            and hasattr(torch._C, "_cuda_getMemoryFraction")
            and torch.cuda.is_initialized()
            and not gate.parked  # some releases ask the card for its size
        ):
            self.last_fraction = float(torch._C._cuda_getMemoryFraction(self.number))
        return self.last_fraction

    def limit(self) -> int | None:
        fraction = self.fraction()
        card = driver.describe(self.number) if fraction < 1 else None
        return round(card.total * fraction) if card else None

    def snapshot(self) -> list[dict[str, Any]] | None:
        """PyTorch's own description of the card's segments, unless that would disturb it."""
        if self.name == "async" or not torch.cuda.is_initialized():
            return None
        # A snapshot would add an entry to a history that the user is keeping.
        if getattr(torch._C, "_cuda_isHistoryEnabled", bool)():
            return None
        return [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == self.number]

    def segments(self) -> list[SegmentLayout] | None:
        snapshot = self.snapshot()
        return None if snapshot is None else list(map(_layout, snapshot))

    def largest_free_block(self) -> int | None:
        layouts = self.segments()
        sizes = (span.size for layout in layouts or () for span in layout.extents if span.key is None)
        return None if layouts is None else max(sizes, default=0)


def _layout(segment: dict[str, Any]) -> SegmentLayout:
    spans, address = [], segment["address"]
    for block in segment["blocks"]:
        spans.append(Extent(address, block["size"], None if block["state"] == "inactive" else address))
        address += block["size"]
    is_paged = segment.get("is_expandable", False)
    return SegmentLayout(segment["address"], segment["total_size"], spans, segment["stream"], is_paged)


@dataclass(eq=False)
class PolledCardProbe(CardProbe):
    """An allocator that has statistics and no events. Its high is known only when it is a new peak."""

    is_polled = True
    used: int = 0
    peak: int = 0

    def held(self) -> int | None:
        return None

    def take_reading(self) -> PoolReading | None:
        with driver.sparing_captures() if self.name == "async" else contextlib.nullcontext():
            if not (stats := self.stats()):
                return None
        used, peak = stats["allocated_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["peak"]
        least = max(self.used, used, peak if peak > self.peak else 0)
        # A peak that has fallen was reset, and what it had reached by then is lost.
        most = max(peak, least) if peak >= self.peak else UNKNOWN_HIGH
        self.used, self.peak = used, peak
        return PoolReading(used, stats["reserved_bytes"]["all"]["current"], least, most)


@dataclass(eq=False)
class BlindProbe(PoolProbe):
    """An allocator with neither events nor statistics. It makes its device's peaks lower bounds."""

    is_polled = True

    def take_reading(self) -> PoolReading:
        return PoolReading(0, 0, 0, UNKNOWN_HIGH)


@dataclass(eq=False)
class TorchPinnedProbe(PoolProbe):
    """PyTorch's pinned peaks are sums over size classes, so they are not used."""

    is_polled = True
    used: int = 0
    handed_out: int = 0

    def take_reading(self) -> PoolReading:
        stats = torch._C._cuda_hostMemoryStats()
        held = pinned_held(stats)
        active = stats["active_bytes"] if COUNTS_PINNED_FREES else held
        before, fresh = self.used, active["allocated"] - self.handed_out
        self.used, self.handed_out = active["current"], active["allocated"]
        most = before + fresh if fresh >= 0 else UNKNOWN_HIGH
        return PoolReading(self.used, held["current"], max(before, self.used), max(most, self.used))


def pinned_held(stats: dict[str, Any]) -> Any:
    """The statistic of all that the pinned pool holds. Up to PyTorch 2.9 it has another name."""
    return stats["reserved_bytes" if "reserved_bytes" in stats else "allocated_bytes"]
