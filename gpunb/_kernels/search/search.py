"""Looks for a launch that fits a kernel, and then varies it."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpunb._kernels.pace import Pace
from gpunb._kernels.search import blame, guesses
from gpunb._kernels.search.plan import BLOCK, GRID, Plan, Settings
from gpunb._kernels.search.roles import Role
from gpunb._kernels.search.trial import MANY_BLOCKS, Trial, run_trial
from gpunb._kernels.search.variations import is_shown_by, variations
from gpunb._reports.kernel import Finding, LoopTurns, SourceLine

MAX_TRIALS = 80
#: Changes to try for the sake of one loop that has not turned twice.
_CHANGES_FOR_A_LOOP = 4
_SHARE_OF_A_TRIAL = 0.25
#: For a few blocks that loop over the whole grid. If they need more, many blocks will need less.
_SHARE_OF_A_PROBE = 0.06
_SHARE_OF_A_HEAVY_TRIAL = 0.07
_MANY_TURNS = 32
#: A block that leaves more of a shared array unused than this has dodged an overrun, not mended it.
_HALF_EMPTY = 0.55


@dataclass
class Outcome:
    """One trial, and what it says of the kernel."""

    trial: Trial
    #: How it differs from the first launch that fitted.
    variation: str = ""
    fits: bool = False
    #: The findings that are the kernel's own, and those that may be the launch's.
    faults: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)


class Search:
    def __init__(self, plan: Plan, pace: Pace, work: float, trusts_symptoms: bool) -> None:
        """It stops once ``pace`` has counted ``work`` more."""
        self.outcomes: list[Outcome] = []
        self._plan, self._pace, self._trusts_symptoms = plan, pace, trusts_symptoms
        self._work, self._last_work = work, pace.work + work
        self._seen: set[str] = set()
        #: What trials with no symptom have done, and the lines that some such trial has yet to run.
        self._lines_run: set[SourceLine] = set()
        self._sites_run: set[SourceLine] = set()
        self._loops_turned: set[LoopTurns] = set()
        self._wanted: set[SourceLine] = set()
        self._overrun: set[str] = set()

    def first(self, has_fallback: bool) -> Trial:
        """Tries the first guess. Raises ``ValueError`` if it cannot be launched."""
        chosen = guesses.first_guess(self._plan)
        if self._plan.given.grid is not None:
            return self._run(chosen, math.inf).trial
        return self._run(chosen, _SHARE_OF_A_TRIAL if has_fallback else self._share(chosen)).trial

    def carry_on(self) -> None:
        best, tried_all = self._fit(self.outcomes[0])
        self._judge(best, tried_all)
        for other in self.outcomes if best.fits else ():
            if not other.fits and other.trial.shape.block == best.trial.shape.block:
                other.faults = other.faults or blame.inexcusable_races(other.trial)
        if best.fits and not self._plan.is_given:
            self._vary(best.trial)

    def find_races(self) -> list[Outcome]:
        """Fits a launch, and gives the trials that show a race which no launch would excuse."""
        self._fit(self.outcomes[0])
        return [
            replace(each, variation="more tiles", faults=[one for one in each.faults if one.kind == "race"])
            for each in self.outcomes
            if each.fits
        ]

    def missing_lines(self) -> set[SourceLine]:
        """Those with a symptom that no fitting launch has run."""
        fitting = (each.trial.lines_run for each in self.outcomes if each.fits)
        return self._wanted.difference(*fitting)

    def was_cut_short(self, loop: LoopTurns) -> bool:
        """Whether it is only for want of time that a loop around a barrier has not turned twice."""
        is_short = self._is_spent(kept=0.25) or any(each.trial.run.was_too_long for each in self.outcomes)
        is_idle = loop.has_barrier and loop.turns < 2 and replace(loop, turns=0) not in self._loops_turned
        return is_short and is_idle and bool(self._behind_loop(loop))

    def _fit(self, best: Outcome) -> tuple[Outcome, bool]:
        """Takes each change that leaves fewer problems. Also says whether it ran out of changes to try."""
        while True:
            best = self._lightened(best)
            for change in self._repairs(best.trial):
                # Some of the work is kept for the variations.
                if self._is_spent(kept=0.25 * any(each.fits for each in self.outcomes)):
                    return best, False
                chosen = guesses.with_block(self._plan, best.trial.chosen, change)
                outcome = self._try(chosen, best.trial)
                # One that the end of the search cuts off has had no time to show its problems.
                if not outcome or (self._is_spent() and not outcome.trial.ended):
                    continue
                if self._problems(outcome.trial) < self._problems(best.trial):
                    best = outcome
                    break
            else:
                if not best.trial.run.was_too_long or self._is_spent(kept=0.5):
                    return best, best.trial.ended
                best = self._run(
                    best.trial.chosen, 1, best.trial
                )  # Nothing shortens it, so it gets the rest.

    def _lightened(self, best: Outcome) -> Outcome:
        """A shorter launch that fits no worse, if this one leaves time for few changes."""
        trial = best.trial
        if not (trial.ended and trial.run.work > _SHARE_OF_A_HEAVY_TRIAL * self._work) or self._is_spent(0.5):
            return best
        longest = max(
            filter(self._behind_loop, trial.run.coverage.loops), key=lambda loop: loop.turns, default=None
        )
        if not longest or longest.turns < _MANY_TURNS:
            return best
        change = next(guesses.changes(self._plan, trial.chosen, self._behind_loop(longest), "smaller"), {})
        lighter = self._try(trial.chosen | change, trial)
        if lighter and lighter.trial.run.work < 0.7 * trial.run.work:
            is_as_good = len(blame.symptoms(lighter.trial)) == len(blame.symptoms(trial))
            return lighter if is_as_good and self._problems(lighter.trial) <= self._problems(trial) else best
        return best

    def _problems(self, trial: Trial) -> tuple[bool, float]:
        dodged = [name for name in self._overrun if trial.run.shared_use.get(name, 1) < _HALF_EMPTY]
        # A loop must not be cut short to get rid of a symptom between its barriers.
        loops = sum(1.1 if loop.has_barrier else 0.1 for loop in self._idle_loops(trial))
        return not trial.ended, len(blame.symptoms(trial)) + len(self._unreached(trial)) + len(dodged) + loops

    def _unreached(self, trial: Trial) -> list[SourceLine]:
        coverage = trial.run.coverage
        sites = {*coverage.unreached_barriers, *coverage.unreached_shared_accesses} - self._sites_run
        lines = sites | (self._wanted - trial.lines_run - self._lines_run)
        return sorted(lines, key=lambda each: (each.file or "", each.line))

    def _idle_loops(self, trial: Trial) -> list[LoopTurns]:
        loops = trial.run.coverage.loops
        turned = self._loops_turned | _turned(trial)
        return [loop for loop in loops if replace(loop, turns=0) not in turned and self._behind_loop(loop)]

    def _behind_loop(self, loop: LoopTurns) -> list[str]:
        causes = self._plan.influence.turns.get(_place(loop), frozenset())
        return [name for name in self._plan.choices_behind(causes) if name not in BLOCK]

    def _repairs(self, trial: Trial) -> Iterator[Settings]:
        plan, chosen = self._plan, trial.chosen
        for finding in blame.symptoms(trial):
            yield from _sizes_that_fit_the_array(trial, finding)
        if not trial.ended:
            yield from self._shortenings(trial)
        if any(blame.may_need_fewer_blocks(trial, each) for each in blame.symptoms(trial)):
            yield {name: 1 for name in GRID if name in plan.free}
        suspects = [name for finding in blame.symptoms(trial) for name in blame.suspects(trial, finding)]
        if trial.has_outgrown_its_arrays:
            yield from itertools.islice(
                guesses.changes(plan, chosen, [*dict.fromkeys(suspects)], "smaller"), 2
            )
        yield from guesses.changes(plan, chosen, [*dict.fromkeys(suspects)])
        if not trial.ended:
            return
        for loop in sorted(self._idle_loops(trial), key=lambda loop: not loop.has_barrier):
            yield from [*guesses.changes(plan, chosen, self._behind_loop(loop), "larger")][
                : _CHANGES_FOR_A_LOOP * (1 + loop.has_barrier)
            ]
        conditions = plan.influence.conditions
        causes = frozenset().union(*(conditions.get(line, ()) for line in self._unreached(trial)))
        # What also decides lines that did run has let the threads through so far.
        passed = Counter(name.lstrip("~") for line in trial.lines_run for name in conditions.get(line, ()))
        yield from guesses.changes(plan, chosen, sorted(plan.choices_behind(causes), key=passed.__getitem__))

    def _shortenings(self, trial: Trial) -> Iterator[Settings]:
        plan, program = self._plan, self._plan.program
        longest = sorted(trial.run.coverage.loops, key=lambda loop: -loop.turns)
        names = [
            *dict.fromkeys(name for loop in longest if loop.turns != 2 for name in self._behind_loop(loop))
        ]
        if trial.run.was_too_long and names:
            yield from guesses.changes(plan, trial.chosen, names, "smaller")
        elif trial.run.was_too_long and GRID[0] in plan.free and plan.influence.sets_turns(GRID[0]):
            # With more blocks, each has less of a loop over the grid to do, and only a few are run.
            yield {} if program.has_fences or program.is_cooperative else {GRID[0]: MANY_BLOCKS}
        # In a block of the wrong size, threads can wait for others that are not there.
        yield from itertools.islice(guesses.block_choices(plan), 3)

    def _judge(self, outcome: Outcome, tried_all: bool) -> None:
        trial = outcome.trial
        symptoms = blame.symptoms(trial)
        outcome.doubts = [
            f for f in symptoms if not (self._trusts_symptoms and blame.is_kernels_own(trial, f, tried_all))
        ]
        outcome.fits = trial.ended and not outcome.doubts
        outcome.faults = [
            finding
            for finding in trial.errors
            if finding not in outcome.doubts
            and (not outcome.doubts or blame.holds_in_any_launch(trial, finding))
        ]

    def _vary(self, base: Trial) -> None:
        known = {(each.kind, blame.variable_of(each)) for each in blame.symptoms(base)}
        for variation, change in variations(base, _SHARE_OF_A_TRIAL * self._work):
            if self._is_spent() or not (
                outcome := self._try(guesses.with_block(self._plan, base.chosen, change), base)
            ):
                continue
            trial = outcome.trial
            new = [
                each for each in blame.symptoms(trial) if (each.kind, blame.variable_of(each)) not in known
            ]
            misfits = [each for each in new if not is_shown_by(variation, change, trial, each)]
            outcome.variation, outcome.fits = variation, trial.ended and not misfits
            outcome.faults = [] if misfits else trial.errors
            if variation == "ragged sizes" and outcome.fits:
                self._excuse_if_never_ragged(outcome, base, change)
                self._try_exact_arrays(trial, change)

    def _excuse_if_never_ragged(self, outcome: Outcome, base: Trial, sizes: Settings) -> None:
        """What only a ragged size shows is a warning, if the file's own sizes fill their blocks."""
        own = [self._plan.replaced.get(name) for name in sizes]
        if all(size and not size % max(base.shape.block) for size in own):
            known = {(each.kind, each.lines) for each in base.errors}
            excuse = " The file's own sizes fill every block, and so avoid this."
            outcome.faults = [
                each
                if (each.kind, each.lines) in known
                else replace(each, severity="warning", message=each.message + excuse)
                for each in outcome.faults
            ]

    def _try_exact_arrays(self, trial: Trial, sizes: Settings) -> None:
        """Arrays with room to spare hide a guard that is off by one, such as ``i <= n``."""
        plan = self._plan
        for name, size in sizes.items():
            if Role.INCLUSIVE not in plan.influence.uses[name].roles or not isinstance(size, int):
                continue
            exact = {each: size for each in trial.lengths if each not in plan.sizes}
            shorter = run_trial(plan, trial.chosen, self._pace, trial, exact)
            overruns = [each for each in shorter.errors if each not in trial.errors]
            if overruns and all(
                each.cell and each.cell.index == size and len(each.threads) == 1 for each in overruns
            ):
                doubt = f" That is so if the array has `{name}` elements, as is usual."
                fix = f"Test `< {name}`, not `<= {name}`, unless the array has room for one more."
                warnings = [
                    replace(f, severity="warning", message=f.message + doubt, fix=fix) for f in overruns
                ]
                self.outcomes.append(Outcome(shorter, "arrays with no room to spare", True, warnings))

    def _try(self, chosen: Settings, like: Trial) -> Outcome | None:
        if repr(chosen) not in self._seen and self._plan.allows(chosen):
            with contextlib.suppress(ValueError):
                if not self._dodges_a_race(chosen):
                    return self._run(chosen, self._share(chosen), like)
        return None

    def _dodges_a_race(self, chosen: Settings) -> bool:
        """Whether the host's grid is one block for these sizes, where blocks have been seen to race."""
        races = (f for each in self.outcomes for f in each.trial.errors if f.kind == "race")
        is_derived = any(name not in self._plan.free for name in GRID)
        blocks_race = any(len({group.block for group in race.groups}) > 1 for race in races)
        return is_derived and blocks_race and self._plan.shape(chosen).blocks == 1

    def _share(self, chosen: Settings) -> float:
        """How much of the work a trial may take. One that nothing could shorten is all there is to try."""
        plan = self._plan
        names = [name for name in plan.free if plan.influence.sets_turns(name) and name not in BLOCK]
        if any(each.trial.ended for each in self.outcomes):
            return _SHARE_OF_A_TRIAL
        if all(chosen[name] == MANY_BLOCKS for name in names):
            return 1
        if all(name in GRID for name in names) and not (
            plan.program.has_fences or plan.program.is_cooperative
        ):
            return _SHARE_OF_A_PROBE
        # Ever shorter launches that all run out of time would leave none for one to end.
        return _SHARE_OF_A_TRIAL * max(sum(each.trial.run.was_too_long for each in self.outcomes), 0.75)

    def _run(self, chosen: Settings, share: float, like: Trial | None = None) -> Outcome:
        self._seen.add(repr(chosen))
        # A trial may take somewhat longer than one that it is a change to.
        limit = self._pace.work + max(share * self._work, 2.5 * like.run.work if like and like.ended else 0)
        self._pace.work_limit = limit if share == math.inf else min(limit, self._last_work)
        trial = run_trial(self._plan, chosen, self._pace, like)
        symptoms = blame.symptoms(trial)
        outcome = Outcome(trial, fits=trial.ended and not symptoms, faults=[] if symptoms else trial.errors)
        if outcome.fits:
            self._lines_run |= trial.lines_run
            self._sites_run.update(trial.run.coverage.barriers, trial.run.coverage.shared_accesses)
            self._loops_turned |= _turned(trial)
        for symptom in symptoms if not self.outcomes or not any(each.fits for each in self.outcomes) else ():
            self._wanted |= blame.lines_of(symptom) & trial.lines_run
            if symptom.kind == "out-of-bounds" and blame.needs_no_guess(trial, symptom):
                self._overrun.add(blame.variable_of(symptom))
        self.outcomes.append(outcome)
        return outcome

    def _is_spent(self, kept: float = 0) -> bool:
        is_out_of_work = self._pace.work >= self._last_work - kept * self._work
        return is_out_of_work or self._pace.is_out_of_time or len(self.outcomes) >= MAX_TRIALS * (1 - kept)


def _sizes_that_fit_the_array(trial: Trial, finding: Finding) -> Iterator[Settings]:
    """A shared array's length is often the most that a size may be."""
    if finding.kind == "out-of-bounds" and finding.cell and finding.cell.space != "global":
        length, chosen = finding.cell.length, trial.chosen
        for name in blame.suspects(trial, finding):
            if name not in BLOCK and isinstance(size := chosen[name], int) and size > length > 1:
                yield {name: length}


def _turned(trial: Trial) -> set[LoopTurns]:
    return {replace(loop, turns=0) for loop in trial.run.coverage.loops if loop.turns > 1}


def _place(loop: LoopTurns) -> SourceLine:
    return SourceLine(loop.line, loop.file)
