"""Rules about variables that the failed cell could do without."""

from collections.abc import Iterator
from typing import NamedTuple

from gpunb._explain.advice.deletion import deletion_of, deletion_with_aliases, in_order
from gpunb._explain.advice.facts import WASTE_WEIGHT, Pressure, Proposal, Situation
from gpunb._reports.advice import Advice
from gpunb._reports.holders import Holder
from gpunb._reports.sizes import format_size as size

_MAX_VARIABLES = 5


class _Candidate(NamedTuple):
    holder: Holder
    commands: tuple[str, ...]
    freed: int
    #: The variables that the commands touch.
    names: tuple[str, ...]


def propose(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    candidates = sorted(_candidates(situation, pressure), key=lambda each: -each.freed)
    if proposal := _old_value(candidates, pressure) or _loaded_copy(situation, pressure):
        yield proposal
    else:
        yield from _unread([each for each in candidates if not pressure.needs_any(each.names)], pressure)


def _candidates(situation: Situation, pressure: Pressure) -> Iterator[_Candidate]:
    for holder in (each.holder for each in situation.holdings):
        if holder.kind != "variable" or holder.inside is not None or holder.graphs or not holder.variable:
            continue
        if situation.matters(holder.frees) and holder.deletion:
            yield _Candidate(holder, (holder.deletion,), holder.frees, (holder.variable,))
        commands, freed = deletion_with_aliases(holder)
        if situation.matters(freed) and 10 * holder.alias_bytes > holder.frees and holder.aliases:
            yield _Candidate(holder, commands, freed, holder.aliases)


def _old_value(candidates: list[_Candidate], pressure: Pressure) -> Proposal | None:
    for holder, commands, freed, names in candidates:
        others = set(names) - pressure.stale_names
        if len(others) == len(names) or pressure.needs_any(others) or freed < pressure.deficit:
            continue
        name = holder.variable if holder.variable not in others else next(n for n in names if n not in others)
        finding = f"`{name}` keeps its old value, {size(freed)}, until the new one is made."
        line = pressure.lines[0]
        cure = f"Run {in_order(commands)} before {line.where}."
        if pressure.is_in_loop:
            # `del` would fail in the first turn.
            cure = f"Put `{' = '.join(names)} = None` before {line.where}."
        advice = Advice("unused", freed, finding, cure, holder.name, line, commands=commands)
        return Proposal(WASTE_WEIGHT * freed, advice)
    return None


def _loaded_copy(situation: Situation, pressure: Pressure) -> Proposal | None:
    for holding in situation.holdings:
        holder, place = holding.holder, holding.loaded_at
        commands, freed = deletion_of(holder)
        if not (place and commands and situation.matters(freed)):
            continue
        if not any(each.file == place.file and each.line <= place.line for each in pressure.lines):
            finding = f"`{holder.name}` is a second copy of what `load_state_dict` has loaded."
            cure = f"After {place.where}, run {in_order(commands)}."
            advice = Advice("unused", freed, finding, cure, holder.name, place, commands=commands)
            return Proposal(WASTE_WEIGHT * freed, advice)
    return None


def _unread(candidates: list[_Candidate], pressure: Pressure) -> Iterator[Proposal]:
    """The fewest whose deletion would have let the request through."""
    chosen: list[_Candidate] = []
    for each in candidates[:_MAX_VARIABLES]:
        # A name can be deleted only once, and rows that share one may promise the same bytes.
        overlaps = any(
            set(each.names) & set(other.names) and len({*each.names, *other.names}) > 1 for other in chosen
        )
        if not chosen or (sum(other.freed for other in chosen) < pressure.deficit and not overlaps):
            chosen.append(each)
    if chosen and (freed := sum(each.freed for each in chosen)) >= pressure.deficit:
        holder = chosen[0].holder
        lines = dict.fromkeys(line for each in chosen for line in each.commands)
        commands = tuple(sorted(lines, key=lambda line: line[0] == "%"))
        verb = f"and {len(chosen) - 1} more hold" if chosen[1:] else "holds"
        finding = f"`{holder.name}` {verb} {size(freed)} that this cell does not use."
        cure = f"If you are done with it, run {in_order(commands)}."
        yield Proposal(
            freed, Advice("unused", freed, finding, cure, holder.name, holder.origin, commands=commands)
        )
