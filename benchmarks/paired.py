"""Paired timing, which shows a 1% difference on a machine whose speed drifts by 30%.

A batch is timed with and without the thing under test, back to back, alternating which goes first. The
result is the median of the ratios. A baseline against itself is the control, and should give 1.00.
"""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

Setting = Callable[[], AbstractContextManager[object]]


class Ratio(NamedTuple):
    ratio: float
    baseline_seconds: float


def compare(
    batch: Callable[[], object],
    setting: Setting,
    baseline: Setting = contextlib.nullcontext,
    rounds: int = 200,
    settle: Callable[[], object] = lambda: None,
) -> Ratio:
    """Time ``batch`` under ``setting`` and under ``baseline``. ``settle`` runs before each timing."""

    def timed(context: Setting) -> float:
        with context():
            batch()  # refills the processor's caches after the switch
            settle()
            start = time.perf_counter()
            batch()
            return time.perf_counter() - start

    return alternate(lambda: timed(setting), lambda: timed(baseline), rounds)


def alternate(time_with: Callable[[], float], time_without: Callable[[], float], rounds: int) -> Ratio:
    gc.collect()
    pairs = []
    for round_ in range(rounds):
        if round_ % 2:
            without, with_ = time_without(), time_with()
        else:
            with_, without = time_with(), time_without()
        pairs.append((with_, without))
    return Ratio(statistics.median(a / b for a, b in pairs), statistics.median(b for _, b in pairs))
