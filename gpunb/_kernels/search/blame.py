"""Tells what is wrong with a kernel from what is wrong with a made-up launch.

A launch that does not fit shows itself by symptoms: accesses out of bounds, reads of unwritten memory, failed
assertions, and threads that write to one cell. A read and a write of shared memory with no barrier between
them is no symptom, and nor as a rule is a divergent barrier: no other launch would excuse them.
"""

from collections.abc import Collection

from gpunb._kernels.search.influence import Causes
from gpunb._kernels.search.plan import BLOCK
from gpunb._kernels.search.roles import Role
from gpunb._kernels.search.trial import Trial
from gpunb._reports.kernel import Finding, SourceLine

#: A block that fills this much of a shared array is the one that the array was made for.
_FULL = 0.85


def lines_of(finding: Finding) -> set[SourceLine]:
    return {SourceLine(line, finding.file) for line in finding.lines}


def variable_of(finding: Finding) -> str:
    return finding.cell.variable if finding.cell else ""


def symptoms(trial: Trial) -> list[Finding]:
    return [finding for finding in trial.errors if _is_symptom(trial, finding)]


def address_causes(trial: Trial, finding: Finding) -> Causes:
    influence, cell = trial.plan.influence, finding.cell
    if (
        finding.kind == "race"
        and cell
        and (cell.space, cell.name, cell.length) == ("shared", cell.variable, 1)
    ):
        return frozenset()  # The arrays on the same lines have causes, but a lone variable has one address.
    variable = "shared" if cell and cell.space == "shared" else variable_of(finding)
    causes = frozenset().union(*(influence.causes_of_address(line, variable) for line in lines_of(finding)))
    # What is left unwritten depends on where the writes went.
    if finding.kind == "uninitialized":
        for line, known in influence.addresses.items():
            causes |= known.get("shared", frozenset()) if line in trial.lines_run else frozenset()
    return causes


def condition_causes(trial: Trial, finding: Finding) -> Causes:
    influence, lines = trial.plan.influence, lines_of(finding)
    if finding.kind == "uninitialized":
        lines |= {line for line, known in influence.addresses.items() if "shared" in known}
    return frozenset().union(*(influence.conditions.get(line, ()) for line in lines))


def suspects(trial: Trial, finding: Finding) -> list[str]:
    """The choices that may have brought a symptom about."""
    causes = address_causes(trial, finding)
    if finding.kind == "divergence":
        causes = frozenset(name for name in condition_causes(trial, finding) if name in BLOCK)
    elif finding.kind != "race":
        causes |= condition_causes(trial, finding)
    else:  # Smaller sizes would only hide a race. But it may be meant for one warp, or for sorted keys.
        causes |= {"tid.x"} if len({group.block for group in finding.groups}) == 1 else set()
        causes |= {*_deciding_keys(trial, finding)}
    return trial.plan.choices_behind(causes)


def is_kernels_own(trial: Trial, finding: Finding, tried_all: bool) -> bool:
    """Whether a symptom is a fault. ``tried_all`` says that no change to its suspects got rid of it."""
    plan, cell = trial.plan, finding.cell
    if finding.kind == "divergence":
        return True
    if not cell and finding.kind == "out-of-bounds" and plan.given.grid is None:
        return False  # A pointer that only the host could have made.
    sizes, data = _guesses(trial, address_causes(trial, finding))
    other_sizes, other_data = _guesses(trial, condition_causes(trial, finding))
    if not _has_right_block(trial, finding, tried_all):
        return False
    if finding.kind == "race":
        others_fit = all(each.kind == "race" for each in symptoms(trial))
        if data:
            return tried_all and others_fit and is_brought_by_labels(trial, finding)
        if keys := _deciding_keys(trial, finding):
            return tried_all and len(keys) == 1 and not sizes
        is_plain = len(sizes) <= 2 or variable_of(finding) not in trial.run.overwritten
        return not sizes or (tried_all and others_fit and is_plain)
    if cell and cell.space == "global" and cell.index >= cell.length:
        is_made_up = cell.variable not in plan.sizes and cell.variable not in plan.objects
        if (is_made_up and cell.variable in trial.lengths) or may_need_fewer_blocks(trial, finding):
            return False
    unreached = (
        plan.influence.conditions.get(line, ()) for line in trial.run.coverage.unreached_shared_accesses
    )
    if finding.kind == "uninitialized" and _guesses(trial, frozenset().union(*unreached))[0]:
        return False  # The writes may be in code that a guess has kept the threads from.
    if finding.kind == "assert":
        # The file's own numbers may come from a branch that never launches this kernel with them.
        on_inputs = (
            plan.host and not plan.is_given and condition_causes(trial, finding) & plan.inputs.numbers.keys()
        )
        return not (other_sizes or other_data or on_inputs)
    return not (sizes or data or other_data) and (tried_all or not other_sizes)


def may_need_fewer_blocks(trial: Trial, finding: Finding) -> bool:
    """Whether a guessed grid runs past the end of an array whose length is known."""
    cell, plan = finding.cell, trial.plan
    is_known = cell and cell.index >= cell.length and cell.variable in plan.sizes.keys() | plan.objects.keys()
    is_guarded = any(
        Role.BOUND in plan.influence.uses[name].roles for name in condition_causes(trial, finding)
    )
    by_block = [
        name for name in address_causes(trial, finding) if "ctaid" in name and f"n{name}" in plan.free
    ]
    return bool(is_known and by_block and not is_guarded)


def is_brought_by_labels(trial: Trial, finding: Finding) -> bool:
    """Whether a thread reads the cell that its own datum names while another writes it.

    A histogram with no atomics does. Where only writes race, the data may be meant to be a permutation.
    """
    plan, variable = trial.plan, variable_of(finding)
    causes = address_causes(trial, finding)
    indices = [name for name in _guesses(trial, causes)[1] if name in causes]
    indices = [name for name in indices if Role.PER_THREAD in plan.influence.uses[name].roles]
    are_labels = all(plan.influence.uses[name].roles.isdisjoint((Role.BOUND, Role.TURNS)) for name in indices)
    return finding.kind == "race" and bool(indices) and are_labels and variable in trial.run.read_early


def follows_from(trial: Trial, finding: Finding, sizes: Collection[str]) -> bool:
    """Whether no other guess than ``sizes`` bears on it."""
    causes = address_causes(trial, finding) | condition_causes(trial, finding)
    return all(name in sizes for names in _guesses(trial, causes) for name in names)


def needs_no_guess(trial: Trial, finding: Finding) -> bool:
    """Whether it would be there whatever the numbers and the data."""
    causes = (
        condition_causes(trial, finding) if finding.kind == "divergence" else address_causes(trial, finding)
    )
    return not any(_guesses(trial, causes))


def holds_in_any_launch(trial: Trial, finding: Finding) -> bool:
    """Whether not even the block's shape is a guess that it could depend on."""
    is_by_block = not {*BLOCK}.isdisjoint(suspects(trial, finding)) and _is_symptom(trial, finding)
    is_by_block &= finding.kind != "divergence"
    return needs_no_guess(trial, finding) and not is_by_block


def inexcusable_races(trial: Trial) -> list[Finding]:
    """Those of a misfit that no guess has caused, though other data may keep the threads from them."""
    races = (each for each in trial.errors if each.kind == "race")
    is_in_bounds = all(each.kind in ("race", "uninitialized") for each in trial.errors)
    return [
        each
        for each in races
        if is_in_bounds and not _is_symptom(trial, each) and needs_no_guess(trial, each)
    ]


def fills_a_shared_array(trial: Trial) -> bool:
    """If so, its block is the one that the kernel was written for."""
    return max(trial.run.shared_use.values(), default=0) >= _FULL


def _is_symptom(trial: Trial, finding: Finding) -> bool:
    if finding.kind == "divergence":  # Only where the code compares with a block size that is guessed.
        return bool(suspects(trial, finding)) and needs_no_guess(trial, finding)
    if finding.kind != "race" or not finding.cell:
        return True
    if finding.cell.space != "shared" or finding.cell.variable in trial.run.overwritten:
        return True
    return bool(_guesses(trial, address_causes(trial, finding))[1]) and not is_brought_by_labels(
        trial, finding
    )


def _deciding_keys(trial: Trial, race: Finding) -> list[str]:
    """The made-up arrays of integers that choose which threads write, where only writes race."""
    if variable_of(race) in trial.run.read_early:
        return []
    data = _guesses(trial, condition_causes(trial, race))[1]
    return [name for name in data if trial.plan.inputs.numbers[name].is_integer]


def _guesses(trial: Trial, causes: Causes) -> tuple[list[str], list[str]]:
    """The made-up numbers among the causes, and the made-up arrays."""
    plan = trial.plan
    names = [name for name in plan.choices_behind(causes) if name in plan.inputs.numbers]
    data = [name for name in names if Role.INDEXED in plan.influence.uses[name].roles]
    return [name for name in names if name not in data], data


def _has_right_block(trial: Trial, finding: Finding, tried_all: bool) -> bool:
    if {*BLOCK}.isdisjoint(suspects(trial, finding)):
        return True
    is_by_thread = any(name.startswith("tid") for name in address_causes(trial, finding))
    return tried_all and (not is_by_thread or not trial.run.shared_use or fills_a_shared_array(trial))
