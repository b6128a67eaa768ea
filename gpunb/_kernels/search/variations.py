"""Changes to a launch that fits, each of which brings out a kind of fault."""

from collections.abc import Iterator
from typing import Any

from gpunb._kernels.host.formulas import unknowns
from gpunb._kernels.search import blame, guesses
from gpunb._kernels.search.inputs import Pattern
from gpunb._kernels.search.plan import BLOCK, GRID, Plan, Settings
from gpunb._kernels.search.roles import Role
from gpunb._kernels.search.trial import Trial
from gpunb._reports.kernel import Finding

#: The last block is this full in a ragged launch.
_RAGGED_SHARE = 25 / 32
#: One hits small markers such as -1, and one lies on both sides of most limits.
_SCALES_OF_UNEVEN_DATA = (3, 1000)


def variations(base: Trial, spare_work: float) -> Iterator[tuple[str, Settings]]:
    """Each with its name, the most telling first."""
    plan, uses = base.plan, base.plan.influence.uses
    chosen: dict[str, Any] = base.chosen
    numbers = [name for name in plan.free if name in plan.inputs.numbers]
    sizes = [name for name in numbers if type(chosen[name]) is int and chosen[name] > 3]
    ragged = [name for name in sizes if _may_be_ragged(plan, name, chosen)]
    if ragged:
        yield "ragged sizes", {name: int(chosen[name] * _RAGGED_SHARE) for name in ragged}
    labels = [n for n in numbers if chosen[n] == Pattern("steps", 1) and plan.inputs.numbers[n].is_integer]
    if labels := [name for name in labels if uses[name].roles.isdisjoint((Role.BOUND, Role.TURNS))]:
        yield "repeated indices", dict.fromkeys(labels, Pattern("random", 16))
    reals = [
        name for name in numbers if chosen[name] == Pattern("random", 1) and Role.INDEXED in uses[name].roles
    ]
    if any(plan.influence.decides(name) or Role.SELECTS in uses[name].roles for name in reals):
        yield (
            "signed data",
            {name: Pattern("signed", 4) for name in reals if Role.ADDRESS not in uses[name].roles},
        )
    for scale in _SCALES_OF_UNEVEN_DATA:
        if uneven := _uneven_data(base, scale):
            yield "data that differs between threads", uneven
    if many := [name for name in sizes if not uses[name].roles.isdisjoint((Role.BOUND, Role.TURNS))]:
        larger = [name for name in sizes if name in many or Role.FACTOR in uses[name].roles]
        factor = 4 if base.run.work * 4 ** min(len(many), 2) < spare_work else 2
        grid = {name: 2 * chosen[name] for name in GRID if name in plan.free and chosen[name] > 1}
        yield (
            "more tiles",
            {name: factor * chosen[name] for name in larger if not plan.influence.is_exponent(name)} | grid,
        )
    takes_any_block = plan.influence.reads("ntid.x") or not base.run.shared_use
    if takes_any_block and chosen.get(BLOCK[0], 1) > 1 and not guesses.is_for_one_warp(plan):
        yield "a larger block", {BLOCK[0]: 2 * chosen[BLOCK[0]]}
    if ragged:
        yield "ragged sizes", {name: chosen[name] - 3 for name in ragged}
    for name in ragged if len(ragged) > 1 else ():
        yield "ragged sizes", {name: int(chosen[name] * _RAGGED_SHARE)}
    if single := {name: 1 for name in GRID if name in plan.free and chosen[name] > 1}:
        yield "one block", {**single}


def _uneven_data(base: Trial, scale: int) -> Settings:
    """For the arrays in which a thread's own element decides whether it gets to a barrier."""
    plan, changes = base.plan, Settings()
    causes = frozenset().union(
        *(plan.influence.conditions.get(line, ()) for line in base.run.coverage.barriers)
    )
    for name in plan.choices_behind(causes):
        use, value = plan.influence.uses[name], base.chosen[name]
        if Role.PER_THREAD not in use.roles or Role.COUNTER in use.roles:
            continue
        if isinstance(value, int):
            changes[name] = Pattern("random", value + 1)
        elif use.roles.isdisjoint((Role.ADDRESS, Role.TURNS)):
            changes[name] = Pattern("signed", scale)
    return changes


def _may_be_ragged(plan: Plan, name: str, chosen: Settings) -> bool:
    """Whether the kernel guards against it, or the host rounds the grid up for it."""
    roles = plan.influence.uses[name].roles
    if not roles.isdisjoint((Role.MASK, Role.HALVED, Role.SHIFT)) or name in unknowns(
        *(plan.terms[n] for n in BLOCK)
    ):
        return False
    grids = [plan.terms[axis] for axis in GRID if name in unknowns(plan.terms[axis])]
    above = chosen | {name: plan.number(plan.terms[name], chosen) + 1}
    return (
        all(plan.number(g, above) > plan.number(g, chosen) for g in grids) if grids else Role.BOUND in roles
    )


def is_shown_by(variation: str, change: Settings, trial: Trial, symptom: Finding) -> bool:
    """Whether a symptom that a variation brings is the very fault that it looks for."""
    plan, cell = trial.plan, symptom.cell
    if variation == "repeated indices":
        return blame.is_brought_by_labels(trial, symptom)
    if variation == "signed data":
        return symptom.kind == "race" and blame.needs_no_guess(trial, symptom)
    if variation == "ragged sizes" and symptom.kind == "out-of-bounds":
        is_past_the_end = bool(cell and cell.index >= cell.length and cell.variable in plan.sizes)
        return is_past_the_end and GRID[0] not in plan.free and plan.given.grid is None
    return (
        variation == "ragged sizes"
        and symptom.kind == "uninitialized"
        and blame.follows_from(trial, symptom, change)
    )
