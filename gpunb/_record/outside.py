"""``OutsideMeter``: each device's memory outside pools, at scopes' edges and over time."""

import bisect
import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from gpunb._devices import driver, host, mappings, usage
from gpunb._devices.gate import gate
from gpunb._ledger.ledger import Ledger, fault_name
from gpunb._reports.devices import HOST, PINNED, ordinal
from gpunb._reports.outside import NOTABLE_BYTES, OutsideCause, OutsideSample, add_sample
from gpunb._reports.status import DeviceStatus
from gpunb._support import faults, forks

MAX_SAMPLES = 2048

CONTEXT = OutsideCause("CUDA's context")
PARKED = OutsideCause("parking")
LOCAL_MEMORY = OutsideCause(
    "kernels' local arrays",
    "The driver keeps the largest kernel's local memory for every thread that the card can hold, however few "
    "were launched. Make the array smaller, or pass in a scratch array.",
)
FREED_MEMORY = OutsideCause("freed memory that the C heap keeps", "`%gpumem gc` gives it back to the system.")
MAPPED_FILES = OutsideCause(
    "mapped files",
    "Weights from safetensors and `memmap` arrays take RAM as they are used. Linux takes back the pages that "
    "were only read when it needs them.",
)

#: A smaller change gets no sample, and no new search for causes and for pages that were never written.
_STEP_BYTES = 4 << 20
#: Smaller blocks come from the C heap, whose pages are mostly in RAM already.
_LARGE_BLOCK_BYTES = 128 << 10
_PART = "the measuring of memory outside pools"

Causes = Mapping[OutsideCause, int]
_Found = TypeVar("_Found")


class OutsideLevel(NamedTuple):
    #: None if it cannot be known.
    bytes: int | None
    #: The parts that have a name.
    causes: Causes


class OutsideGrowth(NamedTuple):
    bytes: int | None
    cause: OutsideCause | None = None


class _Survey(Generic[_Found]):
    """Something too dear to find out at each reading. It is asked anew once the figures have moved."""

    def __init__(self, find: Callable[[str], _Found]) -> None:
        self._find = find
        self._last: dict[str, tuple[int, _Found]] = {}

    def on(self, device: str, difference: int) -> _Found:
        if device not in self._last or _differ(self._last[device][0], difference, _STEP_BYTES):
            self._last[device] = difference, self._find(device)
        return self._last[device][1]


class _Edge(threading.local):
    """Subshells begin and end cells on threads of their own."""

    is_open = False
    levels: dict[str, OutsideLevel] | None = None


class OutsideMeter:
    def __init__(self, ledger: Ledger, causes_on: Callable[[str], Causes]) -> None:
        """``causes_on`` gives what the libraries know that they keep outside pools on a device."""
        self._ledger, self._causes_on = ledger, causes_on
        self._untouched, self._causes = _Survey(self._find_untouched), _Survey(self._find_causes)
        self._shares, self._edge = usage.ShareReader(self._held_on), _Edge()
        self._samples: dict[str, list[OutsideSample]] = {}
        self._levels: dict[str, OutsideLevel] = {}
        self._others: dict[str, int | None] = {}
        #: Rises when this process's own figure gets a sample.
        self.version = 0
        self._renew_lock()
        forks.reset_in_child(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def one_edge(self) -> Iterator[None]:
        """The scopes that open or close meanwhile share one reading, so a cell and its profile agree."""
        self._edge.is_open = True
        try:
            yield
        finally:
            self._edge.is_open, self._edge.levels = False, None

    def read(self) -> dict[str, OutsideLevel]:
        """The host, and each card on which this process has a context. The ledger must be up to date."""
        levels = self._edge.levels or self._read()
        if self._edge.is_open:
            self._edge.levels = levels
        return levels

    def _read(self) -> dict[str, OutsideLevel]:
        if _PART in faults.switched_off:
            return {}
        with self._lock, faults.contained(_PART):
            # What a parked card has outside pools comes back with it.
            levels = self._levels if gate.parked else {}
            for device, difference in self._differences().items():
                causes = {} if difference is None else self._causes.on(device, difference)
                levels[device] = OutsideLevel(self._outside(device, difference), causes)
                self._add_sample(device, levels[device].bytes)
            self._levels = dict(levels)
            return dict(levels)
        return {}

    def sample(self) -> None:
        """From any thread, in mid-cell: add to the history, unless the figures move while they are read."""
        if _PART in faults.switched_off:
            return
        with self._lock, faults.contained(_PART):
            first = self._differences()
            figures = {device: self._outside(device, difference) for device, difference in first.items()}
            self._ledger.poll()
            for device, difference in self._differences().items():
                if device in first and not _differ(first[device], difference, _STEP_BYTES):
                    self._add_sample(device, figures[device])
            parked = gate.parked
            for device in parked.moved if parked else ():
                self._add_sample(device, 0, is_parked=True)

    def outside(self, device: str, share: int | None) -> int | None:
        """The part of ``share``, which is all that this process has on the device, that is in no pool."""
        return self._outside(device, self._difference(device, share))

    def note_other_processes(self, devices: Iterable[DeviceStatus]) -> None:
        """They cost more to read than a cell should pay, so whoever has read them hands them in."""
        self._others = {status.device: status.other_processes for status in devices}

    def samples(self, device: str, origin: float, since: float) -> tuple[OutsideSample, ...]:
        """The device's history from ``since`` on. All its times count from ``origin``."""
        with self._lock:
            samples = self._samples.get(device, [])
            first = max(bisect.bisect_left(samples, origin + since, key=lambda sample: sample.time) - 1, 0)
            return tuple(sample._replace(time=sample.time - origin) for sample in samples[first:])

    def _add_sample(self, device: str, outside: int | None, is_parked: bool = False) -> None:
        samples = self._samples.setdefault(device, [])
        sample = OutsideSample(time.monotonic(), outside, self._others.get(device), is_parked)
        has_moved = not samples or samples[-1].is_parked != is_parked
        has_moved = has_moved or _differ(samples[-1].outside, outside, _STEP_BYTES)
        if has_moved or _differ(samples[-1].other_processes, sample.other_processes, NOTABLE_BYTES):
            add_sample(samples, sample, MAX_SAMPLES)
        self.version += has_moved

    def _differences(self) -> dict[str, int | None]:
        return {device: self._difference(device, share) for device, share in self._shares.read().items()}

    def _difference(self, device: str, share: int | None) -> int | None:
        held = self._held_on(device)
        return None if share is None or held is None else share - held

    def _held_on(self, device: str) -> int | None:
        """None if a fault has switched off the recording of one of its pools."""
        charged = (HOST, PINNED) if device == HOST else (device,)
        pools = [pool for pool in self._ledger.pools if pool.device in charged and pool.resident]
        if any(fault_name(pool.library) in faults.switched_off for pool in pools):
            return None
        return sum(self._ledger.usage(pool).held for pool in pools)

    def _outside(self, device: str, difference: int | None) -> int | None:
        if difference is None:
            return None
        return max(difference + (self._untouched.on(HOST, difference) if device == HOST else 0), 0)

    def _find_untouched(self, device: str) -> int:
        """What the pools hold that takes no RAM, as ``numpy.empty`` does until it is written to."""
        ranges: list[tuple[int, int]] = []
        for pool in self._ledger.pools_on(device):
            if (segments := pool.segments()) is None:
                ranges += self._ledger.core.large_blocks(pool.id, _LARGE_BLOCK_BYTES)
            else:
                ranges += ((segment.address, segment.size) for segment in segments)
        return sum(itertools.starmap(host.absent_bytes, ranges))

    def _find_causes(self, device: str) -> Causes:
        if parked := gate.parked:
            return {PARKED: sum(parked.moved.values())}
        if (number := ordinal(device)) is not None:
            return {LOCAL_MEMORY: driver.extra_local_memory(number), **self._causes_on(device)}
        causes = {FREED_MEMORY: host.free_in_heap(), **self._causes_on(device)}
        with contextlib.suppress(OSError):  # gVisor has no map of pages
            causes[MAPPED_FILES] = mappings.resident_in_data_files()
        return causes


def growth(before: Mapping[str, OutsideLevel], after: Mapping[str, OutsideLevel]) -> dict[str, OutsideGrowth]:
    """Between two readings, by device."""
    if not before or not after:
        return {}
    nothing = OutsideLevel(0, {})
    return {
        device: _growth(before.get(device, nothing), after.get(device, nothing), device not in before)
        for device in {*before, *after}
    }


def _growth(before: OutsideLevel, after: OutsideLevel, is_new_card: bool) -> OutsideGrowth:
    if before.bytes is None or after.bytes is None:
        return OutsideGrowth(None)
    if (grown := after.bytes - before.bytes) < NOTABLE_BYTES:
        return OutsideGrowth(grown)
    # A cause is named if it explains at least a third.
    for cause, size in (Counter(after.causes) - Counter(before.causes)).most_common(1):
        if 3 * size >= grown:
            return OutsideGrowth(grown, cause)
    return OutsideGrowth(grown, CONTEXT if is_new_card else None)


def _differ(first: int | None, second: int | None, step: int) -> bool:
    return first != second if first is None or second is None else abs(first - second) >= step
