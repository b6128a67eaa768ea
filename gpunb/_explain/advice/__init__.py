"""Advice: pure rules that turn a ``Situation`` into findings, each with a cure."""

from dataclasses import replace

from gpunb._explain.advice import room, step, unused, waste
from gpunb._explain.advice.facts import WASTE_WEIGHT, Proposal, Situation
from gpunb._reports.advice import Advice

MAX_ADVICE = 4
#: Advice that weighs less than this share of the first is left out.
_LEAST_SHARE = 0.25


def advise(situation: Situation) -> tuple[Advice, ...]:
    """Ranked by where the bulk of the memory is, and how surely it need not be there."""
    proposals: list[Proposal] = [*waste.propose(situation)]
    if pressure := situation.pressure:
        # A step is not too large if most of the room went to waste.
        is_wasted = any(2 * each.weight > WASTE_WEIGHT * situation.used for each in proposals)
        named = {each.advice.holder for each in proposals}
        proposals += (each for each in unused.propose(situation, pressure) if each.advice.holder not in named)
        proposals += room.propose(situation, pressure)
        if not (is_wasted and pressure.could_fit):
            proposals += step.propose(situation, pressure)
        if not any(each.weight for each in proposals):
            proposals += step.blame_largest(situation, pressure)
    proposals.sort(key=lambda each: -each.weight)
    chosen = [each for each in proposals if each.weight >= _LEAST_SHARE * proposals[0].weight][:MAX_ADVICE]
    # What the error itself holds has to go before any retry, however little it weighs.
    chosen += [each for each in proposals if each.advice.code == "hidden" and each not in chosen]
    return tuple(replace(each.advice, device=situation.device) for each in chosen)
