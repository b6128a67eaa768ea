"""What a cell, or a ``with profile()`` block, did to memory."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gpunb._reports.advice import Advice
from gpunb._reports.base import Record, Report, RowsReport
from gpunb._reports.devices import HOST, PINNED, Bound, parse_device
from gpunb._reports.outside import NOTABLE_BYTES, OutsideCause
from gpunb._reports.place import Place

#: What a block is for.
WEIGHTS, GRADIENTS, OPTIMISER_STATE = "weights", "gradients", "optimiser state"
ACTIVATIONS, BACKWARD_TEMPORARIES, KV_CACHE = "activations", "backward temporaries", "KV cache"
LIBRARY_CACHES, KEPT_RESULTS, OTHER = "library caches", "kept results", "other"
PARTS = (
    WEIGHTS,
    GRADIENTS,
    OPTIMISER_STATE,
    ACTIVATIONS,
    BACKWARD_TEMPORARIES,
    KV_CACHE,
    LIBRARY_CACHES,
    KEPT_RESULTS,
    OTHER,
)


@dataclass(frozen=True)
class LineUsage(Place):
    device: str
    #: All the bytes that the line asked for during the scope, freed or not.
    allocated: int
    #: The bytes of the line's blocks that were alive when the device was at its peak.
    at_peak: int
    #: The library lines that this line called, each with its share.
    frames: tuple["LineUsage", ...] = ()


@dataclass(frozen=True)
class DeviceUsage(Record):
    """The ``used`` bytes of all the pools on a device, over a scope."""

    device: str
    start: int
    end: int
    peak: int
    rise: int
    net: int
    bound: Bound
    #: How much the memory outside pools grew, or None if that is unknown.
    outside: int | None = None
    outside_cause: OutsideCause | None = None

    @property
    def notable_outside(self) -> int:
        """``outside`` if it is worth reporting, or else 0."""
        return self.outside if self.outside and abs(self.outside) >= NOTABLE_BYTES else 0


@dataclass(frozen=True)
class PeakPart(Record):
    """What some of the bytes at a peak were for. ``name`` is one of ``PARTS``."""

    device: str
    name: str
    bytes: int


@dataclass(frozen=True)
class ModuleUsage(Record):
    """A module's own bytes at a peak, without its children's: its weights, their gradients and optimiser
    state, and what its ``forward`` took."""

    #: As ``named_modules()`` gives it, so the model itself is "".
    name: str
    device: str
    at_peak: int
    #: The variable that holds its outermost model, or else that model's class.
    model: str


@dataclass(frozen=True)
class ProcessPeak(Record):
    """The most that another process of the job had on a device."""

    device: str
    #: Of its pools, if it was recorded.
    peak: int | None
    bound: Bound
    #: A lower bound on all that it had, in pools or not, if it was sampled.
    sampled: int | None = None


@dataclass(frozen=True)
class ProcessUsage(Record):
    """Another process of the job, over a scope. In its methods, ``device`` defaults to the highest."""

    name: str
    pid: int | None
    rank: int | None
    devices: tuple[ProcessPeak, ...]
    #: What was alive at its highest peaks, largest first, if those lie within the scope.
    lines: tuple[LineUsage, ...] = ()
    #: ``"error"`` or ``"killed"``, if that is how it ended.
    ending: str = ""
    #: False if it only kept what it had.
    has_changed: bool = True

    def peak(self, device: object = None) -> int:
        """The most that its pools had in use at once or, if it was not recorded, the most that was seen."""
        return self._peak(device)[0]

    def bound(self, device: object = None) -> Bound:
        return self._peak(device)[1]

    def _peak(self, device: object) -> tuple[int, Bound]:
        name = None if device is None else parse_device(device)
        found = [each for each in self.devices if name in (None, each.device)]
        peaks = [(each.peak if each.peak is not None else each.sampled or 0, each.bound) for each in found]
        is_recorded = any(each.peak is not None for each in self.devices)
        return max(peaks, default=(0, "exact" if is_recorded else "lower"))


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """In its methods, ``device`` defaults to the one that rose most."""

    devices: tuple[DeviceUsage, ...]
    #: The lines that allocated during the scope, in the order of the source.
    lines: tuple[LineUsage, ...]
    #: Lines that ran before the scope and still held memory at its peak, largest first.
    earlier_lines: tuple[LineUsage, ...]
    seconds: float
    execution_count: int | None = None
    #: A cell's first line.
    title: str = ""
    #: For PyTorch.
    parts: tuple[PeakPart, ...] = ()
    #: Why some lines are missing.
    notes: tuple[str, ...] = ()
    #: For PyTorch, largest first.
    modules: tuple[ModuleUsage, ...] = ()
    #: The part "library caches", by cache.
    caches: tuple[PeakPart, ...] = ()
    #: This process's children.
    processes: tuple[ProcessUsage, ...] = ()
    #: Empty unless the scope kept memory for nothing, or nearly filled a device.
    advice: tuple[Advice, ...] = ()

    _view = "profile:describe"

    def peak(self, device: object = None) -> int:
        """The most bytes in use at once."""
        return self._usage(device).peak

    def rise(self, device: object = None) -> int:
        """The peak less the bytes in use at the start: what the code needed."""
        return self._usage(device).rise

    def net(self, device: object = None) -> int:
        """The bytes in use at the end less those at the start: what the code kept."""
        return self._usage(device).net

    def bound(self, device: object = None) -> Bound:
        """Whether the peak and the rise are exact, or only a bound."""
        return self._usage(device).bound

    def outside(self, device: object = None) -> int | None:
        """How much the memory outside pools grew, or None if that is unknown. It can be negative.

        ``device`` defaults to the one on which it grew most. Pinned memory counts under ``host``.
        """
        grown = {usage.device: usage.outside for usage in self.devices}
        if device is None:
            return max((each for each in grown.values() if each is not None), default=None)
        name = parse_device(device)
        # A card is listed if the process has a context there.
        return grown.get(name, None if name == PINNED or grown.get(HOST) is None else 0)

    def _usage(self, device: object) -> DeviceUsage:
        if device is None and self.devices:
            return max(self.devices, key=lambda usage: usage.rise)
        name = HOST if device is None else parse_device(device)
        unused = DeviceUsage(name, 0, 0, 0, 0, 0, "exact")
        return next((usage for usage in self.devices if usage.device == name), unused)


@dataclass(frozen=True, repr=False)
class Cells(RowsReport[Profile]):
    """The cells run since recording began, oldest first."""

    rows: tuple[Profile, ...]
    #: How many older cells are no longer kept.
    dropped: int = 0

    _view = "profile:describe_cells"


@dataclass(frozen=True, repr=False)
class Footer(Report):
    """The line that ``%gpumem auto on`` puts under a cell."""

    devices: tuple[DeviceUsage, ...]

    _view = "profile:describe_footer"


def fold_layers(by_module: Mapping[str, int]) -> Counter[str]:
    """Sums the layers of a stack, one level deep: ``h.3.attn.c_proj`` counts under ``h.*.attn``."""
    folded: Counter[str] = Counter()
    for name, size in by_module.items():
        in_stack = re.match(r"((?:[^.]+\.)*?)\d+(?=\.|$)(\.[^.\d][^.]*)?", name)
        folded[f"{in_stack[1]}*{in_stack[2] or ''}" if in_stack else name] += size
    return folded
