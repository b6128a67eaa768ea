"""``holders()``, ``leaks()`` and a profile, each with its advice."""

from collections import Counter
from dataclasses import replace

from gpunb._devices.usage import read_room_for
from gpunb._explain.advice import advise
from gpunb._explain.advice.facts import LEAST_BYTES, Holding, Situation
from gpunb._explain.growth import find_growth, is_added_to, is_meant, with_growth
from gpunb._explain.holders import Inventory
from gpunb._explain.holdings import read_holdings, situation_on
from gpunb._explain.pressure import pressure_of_peak
from gpunb._record import places
from gpunb._record.recorder import Recorder
from gpunb._record.scopes import Scope
from gpunb._record.session import Session
from gpunb._reports.advice import Advice
from gpunb._reports.holders import Holders, Leaks
from gpunb._reports.profile import GRADIENTS, OPTIMISER_STATE, WEIGHTS, Profile

#: A profile is advised on its step from this share of the room.
NEARLY_FULL = 0.9
#: The heap is searched after a profile only if one of its lines left this many blocks behind.
_LEAST_LEFT = 4
_LEAST_LEAK_BYTES = 1 << 20
_LEAST_DEVICE_BYTES = 1 << 30


def find_holders(session: Session) -> Holders:
    with session.borrowed() as recorder:
        inventory = Inventory(recorder)
        holdings = with_growth(recorder, read_holdings(recorder, inventory))
        report, advice = inventory.report(), _advice_on(recorder, inventory, holdings)
    crowded = tuple(filter(_is_crowded, dict.fromkeys(each.device for each in report.processes)))
    return replace(report, advice=advice, crowded=crowded)


def _is_crowded(device: str) -> bool:
    """Whether the others' share is large, or they have what little is missing. True if that is unknown."""
    status = read_room_for(device)
    if not status.total or status.other_processes is None or status.free is None:
        return True
    return 4 * status.other_processes >= status.total or status.other_processes > status.free


def find_leaks(session: Session) -> Leaks:
    recorder = session.require_latest()
    inventory = Inventory(recorder)
    holdings = read_holdings(recorder, inventory)
    found = [each for each in find_growth(recorder, holdings) if not is_meant(*each)]
    # Whoever asks about leaks wants the cure for each one listed, also if a loop may have meant to build it.
    growing = [
        replace(holding, growth=leak if is_added_to(leak, holding) else None, is_product=False)
        for leak, holding in found
        if holding
    ]
    advice = _advice_on(recorder, inventory, growing, _LEAST_LEAK_BYTES) if growing else ()
    if not any(each.holder.hidden for each in growing):
        advice = tuple(each for each in advice if each.code != "hidden")
    return Leaks(tuple(leak for leak, _ in found), recorder.cells.dropped > 0, advice)


def advise_profile(recorder: Recorder, scope: Scope, profile: Profile) -> tuple[Advice, ...]:
    """Nothing, if a request failed meanwhile: its own explanation knows more."""
    failures = recorder.ledger.failures
    if failures and failures[-1].time >= scope.start:
        return ()
    advice: list[Advice] = []
    sites = _sites_that_kept(recorder, profile)
    if sites:
        inventory = Inventory(recorder)
        holdings = with_growth(recorder, read_holdings(recorder, inventory))
        own = [each for each in holdings if not each.holder.hidden and not sites.isdisjoint(each.sites)]
        advice += (each for each in _advice_on(recorder, inventory, own) if each.code != "hidden")
    for usage in profile.devices if not advice else ():
        if (
            usage.rise >= LEAST_BYTES
            and (room := _room(recorder, usage.device, usage.peak))
            and usage.peak >= NEARLY_FULL * room[0]
        ):
            pressure = pressure_of_peak(recorder, usage, scope.blocks_at_peak(usage.device), *room)
            advice += advise(Situation(usage.device, usage.peak, pressure=pressure))
    return tuple(advice)


def _advice_on(
    recorder: Recorder, inventory: Inventory, holdings: list[Holding], least_bytes: int = LEAST_BYTES
) -> tuple[Advice, ...]:
    advice: list[Advice] = []
    for device in dict.fromkeys(each.holder.device for each in holdings):
        used = recorder.ledger.used_on(device)
        situation, room = situation_on(device, used, inventory, holdings), _room(recorder, device, used)
        advice += advise(replace(situation, least_bytes=least_bytes, capacity=room[0] if room else None))
    return tuple(sorted(advice, key=lambda each: -(each.bytes or 0)))


def _sites_that_kept(recorder: Recorder, profile: Profile) -> set[int]:
    """The profile's lines that left many blocks behind, if what it left is not just a model's."""
    in_models: Counter[str] = Counter()
    for part in profile.parts:
        in_models[part.device] += part.bytes * (part.name in (WEIGHTS, GRADIENTS, OPTIMISER_STATE))
    devices = {
        each.device
        for each in profile.devices
        if each.net >= LEAST_BYTES and each.end > 1.1 * in_models[each.device]
    }
    lines = {(line.file, line.line) for line in profile.lines}
    left: Counter[int] = Counter()
    for group in recorder.ledger.block_groups() if devices else ():
        if group.pool.device in devices:
            left[places.users_site(group.site)] += group.blocks
    return {site for site, count in left.items() if count >= _LEAST_LEFT and places.site(site)[1:3] in lines}


def _room(recorder: Recorder, device: str, used: int) -> tuple[int, bool] | None:
    """The most that the device's pools could have had in use, and whether a limit sets that."""
    pools = recorder.ledger.pools_on(device)
    if limit := min(
        filter(None, (pool.limit() for pool in pools if recorder.ledger.usage(pool).peak)), default=None
    ):
        return limit, True
    free = read_room_for(device).free if used >= _LEAST_DEVICE_BYTES else None
    return None if free is None else (free + sum(recorder.ledger.usage(pool).held for pool in pools), False)
