"""``collect()``: collect garbage, release every cache, and measure what came back."""

import gc
from collections import Counter

from gpunb._record import recorder
from gpunb._record.recorder import Recorder
from gpunb._reports.collection import Collection, Released
from gpunb._reports.devices import display_order


def collect() -> Collection:
    with recorder.borrowed() as recording:
        used_before, cached_before = _totals(recording)
        gc.collect()
        errors: dict[str, str] = {}
        for source in list(recording.sources.values()):
            errors |= source.release_caches()
        used, cached = _totals(recording)
        devices = sorted(recording.books.devices, key=display_order)
    rows = []
    for device in devices:
        # Another thread may have allocated meanwhile.
        freed = max(used_before[device] + cached_before[device] - used[device] - cached[device], 0)
        garbage = max(used_before[device] - used[device], 0)
        rows.append(Released(device, freed, garbage, used[device], cached[device], errors.get(device)))
    return Collection(tuple(rows))


def _totals(recording: Recorder) -> tuple[Counter[str], Counter[str]]:
    """Used and cached, by device."""
    recording.reconcile()
    used: Counter[str] = Counter()
    cached: Counter[str] = Counter()
    for pool in map(recording.pool_status, recording.books.pools):
        used[pool.device] += pool.used or 0
        cached[pool.device] += pool.cached or 0
    return used, cached
