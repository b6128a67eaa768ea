"""Searches from each launch that the file has, or from none, and sums the trials up as one report."""

from dataclasses import replace
from typing import get_args

from gpunb._kernels.check import DEFAULT_TIME_LIMIT, report_of, rerun_first_finding
from gpunb._kernels.code.nvrtc import SOURCE_NAME
from gpunb._kernels.host.launches import HostLaunch
from gpunb._kernels.host.values import Allocation
from gpunb._kernels.loaded import LoadedKernel
from gpunb._kernels.pace import Pace
from gpunb._kernels.search.blame import fills_a_shared_array
from gpunb._kernels.search.influence import Influence
from gpunb._kernels.search.inputs import Inputs
from gpunb._kernels.search.plan import BLOCK, GRID, GivenLaunch, Plan
from gpunb._kernels.search.search import Outcome, Search
from gpunb._kernels.search.trial import blocks_to_run
from gpunb._kernels.shape import LaunchShape
from gpunb._reports.kernel import CodeCoverage, Finding, KernelReport, Kind, SourceLine, TriedLaunch
from gpunb._support.muting import unrecorded

MAX_HOST_LAUNCHES = 3
#: At the default time limit. Work is counted in nanoseconds of a typical machine.
SEARCH_WORK = 3.5e9
_WORK_FOR_STEPS = SEARCH_WORK / 16


@unrecorded()
def search_launches(kernel: LoadedKernel, given: GivenLaunch, time_limit: float) -> KernelReport:
    """The search is bounded by work, which ``time_limit`` scales, so that every machine gives one verdict."""
    program = kernel.program
    inputs = Inputs(program)
    influence = Influence(program, inputs)
    hosts = [*{_essence(each): each for each in reversed(kernel.instance.launches)}.values()][::-1]
    if kernel.instance.guessed:  # The host's arrays may be of another type.
        hosts = [each.without_sizes() for each in hosts]
    is_given = given.grid is not None and given.block is not None
    hosts = hosts[: 1 if is_given else MAX_HOST_LAUNCHES]
    work = (SEARCH_WORK - influence.work) * time_limit / DEFAULT_TIME_LIMIT / max(len(hosts), 1)
    searches = []
    with Pace(program.name, 0, time_limit) as pace:
        for host in [*hosts, None][: max(len(hosts), 1)]:
            plans = [Plan(program, inputs, influence, given, host)]
            plans += [Plan(program, inputs, influence, given, each, True) for each in (host, None) if host]
            searches.append(search := _started(plans, pace, work, kernel.instance.guessed_numbers < 2))
            search.carry_on()
        if given.grid is None and given.block is None and not given.values:
            searches[-1].outcomes += _with_more_turns(searches, pace, work * len(searches) - pace.work)
        report = _report(kernel, searches, pace)
    return replace(report, remarks=(*report.remarks, *filter(None, map(_why_impossible, hosts))))


def _why_impossible(launch: HostLaunch) -> str:
    """Empty unless the file's constants give a shape that no GPU takes."""
    grid, block = (
        [each if isinstance(each, int) else 1 for each in extents] for extents in (launch.grid, launch.block)
    )
    try:
        LaunchShape.parse(grid, block, 0)
    except ValueError as error:
        return f"The launch at line {launch.line} would fail, so another was checked: {error}"
    return ""


def _essence(launch: HostLaunch) -> object:
    """What is known of a launch. Those that agree in it are checked once."""
    parts = (*launch.grid, *launch.block, launch.shared_mem, *launch.arguments)
    return tuple(each if isinstance(each, int) else isinstance(each, Allocation) for each in parts)


def _started(plans: list[Plan], pace: Pace, work: float, trusts_symptoms: bool) -> Search:
    """With the first plan whose first launch can be run: the file's own, or that scaled down, or none."""
    for plan, fallback in zip(plans, [*plans[1:], None], strict=True):
        search = Search(plan, pace, work, trusts_symptoms)
        freed = set(fallback.free) - set(plan.free) if fallback and not plan.scales_down else set()
        has_fallback = any(map(plan.influence.sets_turns, freed)) or bool(freed and plan.program.has_fences)
        try:
            trial = search.first(has_fallback)
            if not ((has_fallback and trial.run.was_too_long) or (freed and trial.has_outgrown_its_arrays)):
                break
        except ValueError:
            if not fallback:
                raise
        else:
            work *= 0.75
    return search


def _with_more_turns(searches: list[Search], pace: Pace, work: float) -> list[Outcome]:
    """The file's launch may give each block one tile, which hides a barrier that is missing between two."""
    fitting = [each for search in searches for each in search.outcomes if each.fits]
    if not fitting or any(each.faults for each in fitting) or work <= 0:
        return []
    plan = fitting[0].trial.plan
    idle = [loop for loop in _coverage(fitting).loops if loop.has_barrier and loop.turns == 1]
    causes = {
        name for loop in idle for name in plan.influence.turns.get(SourceLine(loop.line, loop.file), ())
    }
    # The search has tried the free ones, but the host may have fixed a size or tied the grid to it.
    if not plan.host or all(name in plan.free for name in causes & {*plan.inputs.numbers, *GRID}):
        return []
    freed = Plan(
        plan.program, plan.inputs, plan.influence, plan.given, plan.host.with_its_block_alone(), True
    )
    search = Search(freed, pace, work, trusts_symptoms=False)
    try:
        search.first(has_fallback=False)
    except ValueError:
        return []
    return search.find_races()


def _report(kernel: LoadedKernel, searches: list[Search], pace: Pace) -> KernelReport:
    outcomes = [each for search in searches for each in search.outcomes]
    shown = min(outcomes, key=_rank)
    trial, plan = shown.trial, shown.trial.plan
    findings = list(shown.faults)
    for other in outcomes:
        for finding in other.faults:
            is_new = all(f.kind != finding.kind or not {*f.lines} & {*finding.lines} for f in findings)
            if is_new and other.trial.shape.block == trial.shape.block:
                findings.append(
                    replace(finding, message=f"{finding.message} Seen with `{other.trial.flags()}`.")
                )
    doubt = " No launch that was tried avoids this, but it may need other arguments than the made-up ones."
    findings += [
        replace(each, severity="warning", message=each.message + doubt, fix="") for each in shown.doubts
    ]
    underrun = " That is right only if the host passes a pointer into the middle of an array."
    findings += [
        replace(each, severity="warning", message=each.message + underrun) for each in trial.underruns
    ]
    warned = [
        each
        for each in (shown, *outcomes)
        if each.trial.shape == trial.shape and (each.fits or each is shown)
    ]
    for finding in (f for each in warned for f in each.trial.run.found if f.severity == "warning"):
        findings += [finding] * all((f.kind, f.lines) != (finding.kind, finding.lines) for f in findings)
    coverage = _coverage([each for each in outcomes if each.fits] or [shown])
    is_faulty = any(finding.severity == "error" for finding in findings)
    gap = None if is_faulty else _gap(searches, shown, coverage)
    findings += [gap] if gap and all(finding.kind != "incomplete" for finding in findings) else []
    tried = [shown, *(each for each in outcomes if each is not shown)]
    pace.work_limit = pace.work + _WORK_FOR_STEPS
    arguments = plan.inputs.bind(plan.values(trial.chosen), trial.lengths, trial.margins, plan.objects)
    blocks = blocks_to_run(plan, trial.shape)
    trace = rerun_first_finding(
        kernel.program, trial.shape, arguments, sorted(findings, key=_order), blocks, pace
    ).trace
    return replace(
        report_of(kernel.program, trial.shape, trial.run),
        verdict="faulty" if is_faulty else "incomplete" if gap else "clean",
        findings=tuple(sorted(findings, key=_order)),
        coverage=coverage,
        remarks=kernel.remarks,
        launches=tuple(map(_described, tried)) if len(tried) > 1 or not plan.is_given else (),
        _trace=trace,
    )


def _order(finding: Finding) -> tuple[bool, int]:
    return finding.severity != "error", get_args(Kind).index(finding.kind)


def _rank(outcome: Outcome) -> tuple[object, ...]:
    """The trial to show: that of the worst fault, or else of a doubt, a warning, or the most code."""
    warns = outcome.fits and any(each.severity == "warning" for each in outcome.trial.run.found)
    coverage = outcome.trial.run.coverage
    unreached = len(coverage.unreached_barriers) + len(coverage.unreached_shared_accesses)
    return (
        min(map(_order, outcome.faults), default=(True, 99)),
        not outcome.doubts,
        not warns,
        not outcome.fits,
        unreached,
    )


def _coverage(outcomes: list[Outcome]) -> CodeCoverage:
    every = [each.trial.run.coverage for each in outcomes]

    def lines(field: str, in_all: bool) -> tuple[SourceLine, ...]:
        found = dict.fromkeys(line for each in every for line in getattr(each, field))
        return tuple(
            line for line in found if not in_all or all(line in getattr(each, field) for each in every)
        )

    loops = [
        max(same, key=lambda loop: loop.turns) for same in zip(*(each.loops for each in every), strict=True)
    ]
    reached = (lines(field, False) for field in ("barriers", "shared_accesses"))
    unreached = (lines(field, True) for field in ("unreached_barriers", "unreached_shared_accesses"))
    return CodeCoverage(*reached, *unreached, tuple(loops))  # type: ignore[arg-type,call-arg]


def _gap(searches: list[Search], shown: Outcome, coverage: CodeCoverage) -> Finding | None:
    """Why the launches tried are not enough to call the kernel clean."""
    plan = shown.trial.plan
    unreached = [*coverage.unreached_barriers, *coverage.unreached_shared_accesses]
    # What the file's or the user's own launch leaves out is only listed.
    choices = [plan.choices_behind(plan.influence.conditions.get(line, frozenset())) for line in unreached]
    # So is what needs a larger block than the shared arrays have room for.
    settled = (
        BLOCK
        if fills_a_shared_array(shown.trial) and _has_overrun_with_a_larger_block(searches, shown)
        else ()
    )
    by_guess = any(name not in settled for names in choices for name in names)
    fitting = [each for search in searches for each in search.outcomes if each.fits]
    missing = {line for search in searches for line in search.missing_lines()}.difference(
        *(f.trial.lines_run for f in fitting)
    )
    if not fitting or shown.doubts or missing:
        reason = "No launch was found that fits the kernel."
    elif by_guess:
        reason = "No launch that was tried runs all of the barriers and shared accesses."
    elif unturned := [
        SourceLine(loop.line, loop.file)
        for loop in coverage.loops
        if all(s.was_cut_short(loop) for s in searches)
    ]:
        reason = f"There was no time for a launch that repeats the barrier in the loop at line {unturned[0]}."
    else:
        return None
    return Finding(
        "incomplete", "warning", (), reason, "Give the launch and the arguments that the kernel is meant for."
    )


def _has_overrun_with_a_larger_block(searches: list[Search], shown: Outcome) -> bool:
    return any(
        each.trial.shape.block_threads > shown.trial.shape.block_threads
        and any(f.kind == "out-of-bounds" and f.cell and f.cell.space == "shared" for f in each.trial.errors)
        for search in searches
        for each in search.outcomes
    )


def _described(outcome: Outcome) -> TriedLaunch:
    trial, host = outcome.trial, outcome.trial.plan.host
    is_faulty = any(each.severity == "error" for each in outcome.faults)
    return TriedLaunch(
        flags=trial.flags(),
        outcome="faulty"
        if is_faulty
        else "clean"
        if outcome.fits
        else "misfit"
        if trial.ended
        else "unfinished",
        variation=outcome.variation,
        blocks_run=sum(map(len, blocks_to_run(trial.plan, trial.shape))),
        taken_from=SourceLine(host.line, None if host.file == SOURCE_NAME else host.file) if host else None,
        is_scaled_down=bool(host and trial.plan.scales_down),
    )
