"""``forecast()``: runs a step at a few small sizes, and replays its allocations at any other."""

import bisect
import gc
import numbers
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from gpunb._actions.forecast.model import StepModel
from gpunb._actions.forecast.runs import BlockTable
from gpunb._actions.forecast.stranding import HABITS, PoolReplica
from gpunb._devices.gate import gate
from gpunb._devices.usage import read_room_for
from gpunb._ledger.blocks import BlockEvent, EventTrace
from gpunb._ledger.probes import PoolProbe
from gpunb._record import places
from gpunb._record.recorder import Recorder
from gpunb._record.session import Session
from gpunb._reports.devices import HOST, ordinal, parse_device
from gpunb._reports.forecast import Forecast
from gpunb._reports.profile import DeviceUsage
from gpunb._support.muting import unrecorded

MAX_SIZES = 10
_CARD_ROUNDING = 512
MAX_N = 1 << 40
#: No number is given if more than this share of the peak rests on blocks that follow no law.
MAX_DOUBT = 0.2
#: The share of the room that ``largest`` leaves free: for the forecast's own error, and for what a pool
#: strands whose ways are not known.
_MARGIN, _UNKNOWN_STRANDING = 0.02, 0.05


class _TracedRun(NamedTuple):
    n: int
    trace: EventTrace
    usages: dict[str, DeviceUsage]
    #: The keys of its blocks that were gone once garbage and caches had been cleared.
    cleared: set[int]

    def events(self, device: str) -> list[BlockEvent]:
        return [event for event in self.trace.events if event.device == device]


def forecast(
    session: Session, step: Callable[[int], object], sizes: Iterable[int], device: object
) -> Forecast:
    ns = checked_sizes(step, sizes)
    wanted = None if device is None else parse_device(device)
    gate.refuse_if_parked()
    with session.borrowed() as recorder:
        # The first call makes what later ones find ready, such as an optimiser's state.
        step(ns[0])
        _start_afresh(recorder)
        previous = ns[0]
        # A library may try out algorithms when it first meets a shape, so runs that differ get a second go.
        for rounds in (1, 2):
            trials = [_try(recorder, step, n) for n in ns]
            with unrecorded():
                report = _judge(recorder, trials, [previous, *ns[:-1]], wanted or _busiest(trials[-1]))
            report = replace(report, name=getattr(step, "__name__", "step"), calls=1 + rounds * len(ns))
            if report.peak(1) is not None or not any(trial.trace.events for trial in trials):
                break
            previous = ns[-1]
    return report


def checked_sizes(step: object, sizes: Any) -> list[int]:
    if not callable(step):
        raise TypeError(f"step must be a function that takes the size, not {type(step).__name__}")
    given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes]
    if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0 for n in given):
        raise ValueError(f"sizes are whole numbers from 1 up, such as (2, 3, 4), not {sizes!r}")
    if not 3 <= len(set(given)) <= MAX_SIZES:
        raise ValueError(f"give from 3 to {MAX_SIZES} different sizes, such as (2, 3, 4), not {sizes!r}")
    return sorted(set(map(int, given)))


def _start_afresh(recorder: Recorder) -> None:
    """So that each run makes its own FFT plans and workspaces, and gets no block of another size's."""
    gc.collect()
    recorder.clear_library_caches()
    recorder.release_caches()
    recorder.reconcile()


def _try(recorder: Recorder, step: Callable[[int], object], n: int) -> _TracedRun:
    scope = recorder.open_scope()
    try:
        with recorder.tracing() as trace:
            step(n)
        recorder.reconcile()
    finally:
        reading = scope.close()
    _start_afresh(recorder)
    cleared = {key for key in {event.key for event in trace.events} if not recorder.ledger.find_block(key)}
    return _TracedRun(n, trace, {usage.device: usage for usage in reading.devices}, cleared)


def _busiest(trial: _TracedRun) -> str:
    """The card that rose most, or else the host."""
    risen = [usage for usage in trial.usages.values() if usage.rise or usage.bound != "exact"]
    busiest = max(risen, key=lambda usage: (ordinal(usage.device) is not None, usage.rise), default=None)
    return busiest.device if busiest else HOST


def _judge(recorder: Recorder, trials: list[_TracedRun], previous_sizes: list[int], device: str) -> Forecast:
    usages = [trial.usages.get(device) for trial in trials]
    measured = tuple(
        (trial.n, usage.peak if usage else 0) for trial, usage in zip(trials, usages, strict=True)
    )
    report = Forecast("", device, measured, 0, None, False, None, None)
    if any(usage and usage.bound != "exact" for usage in usages):
        return replace(
            report, caveat=f"A library on {device} does not tell each allocation, as JAX does not."
        )
    if not all(trial.trace.is_complete for trial in trials):
        return replace(report, caveat="The step makes over a million allocations. Try smaller sizes.")
    events = [trial.events(device) for trial in trials]
    if not any(event.size > 0 for event in events[-1]):
        return replace(report, caveat=f"The step took no memory from a pool on {device}.")

    pool = max(events[-1], key=lambda event: event.size).pool
    runs = [BlockTable.of(trial.n, each, trial.cleared) for trial, each in zip(trials, events, strict=True)]
    used = recorder.ledger.used_on(device)
    model = StepModel(runs, previous_sizes, used, 1 if device == HOST else _CARD_ROUNDING)
    if (doubt := model.doubt()).share > MAX_DOUBT:
        where = places.place_of(places.users_site(doubt.site)).where
        return replace(
            report,
            caveat=f"The runs do not agree: the blocks of {where} change in number, or their sizes follow no "
            "simple law of the size.",
        )

    room, is_limited = _room(recorder, pool)
    report = replace(report, room=room, is_limited=is_limited, _peak=model.peak)
    if model.peak(MAX_N) <= model.peak(runs[-1].n):
        return replace(report, caveat="The peak does not grow with the size, so there is no largest.")
    if room is None:
        return replace(report, caveat=f"How much {device} has free is not known.")
    if not (largest := _largest(recorder, model, pool, room, used)):
        return replace(report, caveat="Not even size 1 leaves a safe margin.")
    return replace(report, largest=largest)


def _room(recorder: Recorder, pool: PoolProbe) -> tuple[int | None, bool]:
    """The most that the device's pools can have in use, if only this one grows."""
    ledger = recorder.ledger
    used = ledger.used_on(pool.device)
    free = read_room_for(pool.device).free
    rooms = [(used + free + ledger.usage(pool).cached, False)] if free is not None else []
    if limit := pool.limit():
        rooms.append((limit + used - ledger.usage(pool).used, True))
    if pool.device == HOST and ledger.host_limit:
        rooms.append((ledger.host_limit, True))
    return min(rooms, default=(None, False))


def _largest(recorder: Recorder, model: StepModel, pool: PoolProbe, room: int, used: int) -> int:
    habits = HABITS.get((pool.library, pool.name)) if pool.device != HOST else None
    strands_unseen = habits is None and (pool.device != HOST or pool.held() is not None)
    usable = room * (1 - (_UNKNOWN_STRANDING if strands_unseen else _MARGIN))
    ceiling = bisect.bisect_left(range(1, MAX_N), True, key=lambda n: model.peak(n) > usable)
    if habits is None:
        return ceiling
    segments = pool.segments() or []
    spare = int(usable) - used - recorder.ledger.usage(pool).cached

    def runs(n: int) -> bool:
        replica = PoolReplica(habits, spare)
        for segment in segments:
            for extent in (each for each in segment.extents if each.key is None):
                replica.add_cached(extent.size, segment.size)
        # The first step leaves the cache cut up for the next.
        return all(replica.serves(model.requests(n, is_first=not step)) for step in range(3))

    # What is stranded does not rise smoothly with the size, so the search goes down from the top.
    while ceiling and not runs(ceiling):
        ceiling -= 1 + ceiling // 100
    return ceiling
