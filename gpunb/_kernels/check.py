"""Checks one launch."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arguments import Arguments, ArrayArgument, write_back
from gpunb._kernels.arrays import Array
from gpunb._kernels.code.program import Program
from gpunb._kernels.errors import CannotContinue, WaitsForLaterBlocks
from gpunb._kernels.machine.log import Log
from gpunb._kernels.machine.machine import Machine
from gpunb._kernels.machine.work import Cost
from gpunb._kernels.pace import Pace
from gpunb._kernels.shape import MAX_SHARED_BYTES, LaunchShape
from gpunb._reports.kernel import CodeCoverage, Finding, KernelReport, LineTraffic, SourceLine, Trace
from gpunb._support.muting import unrecorded

DEFAULT_TIME_LIMIT = 20.0
MAX_THREADS = 1 << 26
MAX_COOPERATIVE_THREADS = 1 << 18
MAX_ARRAY_BYTES = 1 << 28

#: Wide enough to hide Python's cost for each instruction, and narrow enough for the processor's cache.
_BATCH_THREADS = 1 << 14
#: Threads that retry a compare-and-swap take time that grows with the square of their number.
_CONTENDED_BATCH_THREADS = 1 << 11
_BATCH_SHARED_BYTES = 1 << 22
_BATCH_LOCAL_BYTES = 1 << 27
#: Other arrays are often overrun soon after the first.
_WORK_AFTER_AN_OVERRUN = 5e7
_SMALLER = "Check a smaller launch: barrier mistakes show in a few blocks."

Outputs = dict[ArrayArgument, Array]


class Run(NamedTuple):
    found: list[Finding]
    traffic: tuple[LineTraffic, ...]
    printed: str
    trace: Trace | None
    outputs: Outputs | None
    coverage: CodeCoverage
    #: Whether fences and atomics ordered any accesses, which another schedule may not repeat.
    handed_off: bool
    #: The rest tells a search how well the launch fits.
    lines: frozenset[SourceLine]
    #: The variables in which two writes race, and those in which a read or an atomic does.
    overwritten: set[str]
    read_early: set[str]
    #: By static shared array, the largest share of it that a block wrote.
    shared_use: dict[str, float]
    work: float
    was_too_long: bool
    #: Whether it was stopped so that its made-up arrays can be lengthened.
    was_cut_for_room: bool

    @property
    def ended(self) -> bool:
        return all(finding.kind != "incomplete" for finding in self.found)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.found if finding.severity == "error"]


@unrecorded()
def check(
    program: Program, shape: LaunchShape, arguments: Arguments, time_limit: float
) -> tuple[KernelReport, Outputs | None]:
    """Runs on copies. The outputs are ``None`` if the run did not end."""
    require_launchable(program, shape)
    blocks = [range(shape.blocks)]
    with Pace(program.name, shape.blocks, time_limit) as pace:
        run = run_launch(program, shape, arguments, blocks, pace, traced=0)
        report = report_of(program, shape, run)
        # The steps are those of block 0. Another is run again alone, unless blocks may wait for each other.
        if run.ended and not program.has_fences and _first_block(shape, report.findings):
            alone = rerun_first_finding(program, shape, arguments, report.findings, blocks, pace)
            report = dataclasses.replace(report, _trace=alone.trace if alone.ended else run.trace)
    return report, run.outputs


def run_launch(
    program: Program,
    shape: LaunchShape,
    arguments: Arguments,
    blocks: list[range],
    pace: Pace,
    traced: int = -1,
) -> Run:
    """Runs those ``blocks``, and keeps the steps of the ``traced`` one."""
    run = _run(program, shape, arguments, blocks, pace, traced)
    if run.handed_off and run.ended and not program.is_cooperative and not run.errors:
        other = _run(program, shape, arguments, blocks, pace, -1, contrary=True)
        run = run._replace(found=[*other.errors, *run.found])
    return run


def rerun_first_finding(
    program: Program,
    shape: LaunchShape,
    arguments: Arguments,
    findings: Sequence[Finding],
    blocks: list[range],
    pace: Pace,
) -> Run:
    """Runs that block again for its steps, alone unless blocks may wait for each other."""
    block = _first_block(shape, findings)
    again = blocks if program.has_fences else [range(block, block + 1)]
    return _run(program, shape, arguments, again, pace, block)


def report_of(program: Program, shape: LaunchShape, run: Run) -> KernelReport:
    return KernelReport(
        kernel=program.name,
        grid=shape.grid,
        block=shape.block,
        verdict="faulty" if run.errors else "clean" if run.ended else "incomplete",
        findings=tuple(finding for finding in run.found if finding.severity != "note"),
        notes=tuple(finding for finding in run.found if finding.severity == "note"),
        traffic=run.traffic,
        printed=run.printed,
        source=program.source.text,
        ran_on=None,
        coverage=run.coverage,
        _trace=run.trace,
        _included=program.module.files.included,
    )


def deliver(report: KernelReport, outputs: Outputs | None) -> KernelReport:
    """Gives NumPy arrays what the interpreter computed."""
    if outputs is None:
        return report
    write_back(outputs)
    return dataclasses.replace(report, ran_on="interpreter")


def require_launchable(program: Program, shape: LaunchShape) -> None:
    if shape.block_threads > (program.entry.max_threads or math.inf):
        raise ValueError(
            f"`__launch_bounds__` allows {program.entry.max_threads} threads in a block, not"
            f" {shape.block_threads}."
        )
    if (shared := program.bytes_in("shared") + shape.shared_mem) > MAX_SHARED_BYTES:
        raise ValueError(
            f"A block has at most {MAX_SHARED_BYTES:,} bytes of shared memory, and this needs {shared:,}."
        )


def _first_block(shape: LaunchShape, findings: Sequence[Finding]) -> int:
    x, y, z = findings[0].block or (0, 0, 0) if findings else (0, 0, 0)
    return x + shape.grid[0] * (y + shape.grid[1] * z)


def _run(
    program: Program,
    shape: LaunchShape,
    arguments: Arguments,
    blocks: list[range],
    pace: Pace,
    traced: int,
    contrary: bool = False,
) -> Run:
    size = max(_blocks_in_a_batch(program, shape), 1 + contrary)
    batches = (each[start : start + size] for each in blocks for start in range(0, len(each), size))
    try:
        return _run_in_batches(program, shape, arguments, blocks, batches, pace, traced, contrary)
    except WaitsForLaterBlocks:  # As at a hand-made barrier across the grid.
        return _run_in_batches(program, shape, arguments, blocks, blocks, pace, traced, contrary)


def _run_in_batches(
    program: Program,
    shape: LaunchShape,
    arguments: Arguments,
    blocks: list[range],
    batches: Iterable[range],
    pace: Pace,
    traced: int,
    contrary: bool,
) -> Run:
    threads = sum(map(len, blocks)) * shape.block_threads
    fits_at_once = len(blocks) == 1 and threads <= MAX_COOPERATIVE_THREADS
    log, outputs, done, work_before = Log(shape, program.module.files), None, 0, pace.work
    last_work = math.inf

    def tick(work: float) -> None:
        nonlocal last_work
        pace.tick(work)
        if not log.overrun.isdisjoint(pace.growable):
            last_work = min(last_work, pace.work + _WORK_AFTER_AN_OVERRUN)
            if pace.work > last_work:
                raise CannotContinue("The made-up arrays are too short.")

    with (
        contextlib.closing(Machine(program, shape, log, traced, tick, contrary)) as machine,
        np.errstate(all="ignore"),
    ):
        try:
            _require_within_limits(program, threads, arguments)
            machine.work.add(Cost.START, 0)
            for array in arguments.arrays:
                machine.work.add(Cost.ARRAY, array.nbytes)
            machine.load(arguments)
            for batch in batches:
                if done:
                    pace.finished(done)
                    machine.memory.end_batch()
                machine.run(batch, could_widen=fits_at_once and batch.stop < blocks[-1].stop)
                done += len(batch)
            outputs = machine.layout.outputs()
        except CannotContinue as stop:
            log.stopped(str(stop), stop.advice, machine.line)
        pace.work += machine.take_work()
        return Run(
            log.findings(),
            machine.memory.traffic.rows(program.module.files),
            log.printed.getvalue(),
            machine.tracer.trace(),
            outputs,
            machine.coverage(),
            machine.order.handoffs.relied_on,
            machine.lines_run(),
            log.overwritten,
            log.read_early,
            machine.memory.shared_use(),
            pace.work - work_before,
            outputs is None and pace.is_spent,
            outputs is None and pace.work > last_work,
        )


def _require_within_limits(program: Program, threads: int, arguments: Arguments) -> None:
    if threads > (limit := MAX_COOPERATIVE_THREADS if program.is_cooperative else MAX_THREADS):
        raise CannotContinue(f"The launch has {threads:,} threads, and the limit is {limit:,}.", _SMALLER)
    nbytes = sum(array.nbytes for array in arguments.arrays) + program.bytes_in("global")
    if nbytes > MAX_ARRAY_BYTES:
        raise CannotContinue(
            f"The arrays hold {nbytes >> 20:,} MiB, and the limit is {MAX_ARRAY_BYTES >> 20} MiB.", _SMALLER
        )


def _blocks_in_a_batch(program: Program, shape: LaunchShape) -> int:
    if program.is_cooperative:
        return shape.blocks
    threads = _CONTENDED_BATCH_THREADS if program.has_compare_and_swap else _BATCH_THREADS
    threads = min(threads, _BATCH_LOCAL_BYTES // (program.bytes_in("local") + 1))
    by_shared = _BATCH_SHARED_BYTES // (program.bytes_in("shared") + shape.shared_mem + 1)
    return max(min(threads // shape.block_threads, by_shared), 1)
