"""Runs one made-up launch, with arrays as long as it turns out to need."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpunb._kernels.check import MAX_THREADS, Run, require_launchable, run_launch
from gpunb._kernels.host.formulas import unknowns
from gpunb._kernels.pace import Pace
from gpunb._kernels.search.inputs import Pattern
from gpunb._kernels.search.plan import Plan, Settings, power_of_two
from gpunb._kernels.shape import LaunchShape
from gpunb._reports.kernel import Finding, SourceLine

MAX_MADE_UP_BYTES = 96 << 20
#: A grid this large leaves a block the least of a loop over the grid.
MANY_BLOCKS = 65_535
#: Of a larger launch, only the first blocks and the last are run.
_WHOLE_LAUNCH_THREADS = 1 << 13
_FIRST_THREADS = 1 << 10
_LEAST_LENGTH = 1 << 14
_LIKELY_BYTES = 16 << 20
_ROW_LENGTH = 1 << 10
_MAX_GROWTHS = 5


@dataclass(eq=False)
class Trial:
    plan: Plan
    chosen: Settings
    shape: LaunchShape
    #: Elements in each array, and before the element that its pointer is at.
    lengths: dict[str, int]
    margins: dict[str, int]
    run: Run
    #: Accesses before a pointer, where the file does not show that the host has left room for them.
    underruns: list[Finding]

    @property
    def ended(self) -> bool:
        return self.run.ended

    @property
    def errors(self) -> list[Finding]:
        return self.run.errors

    @property
    def lines_run(self) -> set[SourceLine]:
        coverage = self.run.coverage
        return {*coverage.barriers, *coverage.shared_accesses, *self.run.lines}

    @property
    def has_outgrown_its_arrays(self) -> bool:
        cells = (each.cell for each in self.errors if each.cell and each.kind == "out-of-bounds")
        return any(
            c.index >= c.length and c.variable in self.lengths.keys() - self.plan.sizes.keys() for c in cells
        )

    def flags(self) -> str:
        """The options of ``gpunb check`` that give this launch."""
        plan, shape = self.plan, self.shape
        words = [
            f"--{name} {_extents(each)}" for name, each in (("grid", shape.grid), ("block", shape.block))
        ]
        words += [f"--shared-mem {shape.shared_mem}"] * plan.has_dynamic_shared_memory
        overrun = {
            f.cell.variable for f in self.errors if f.cell and f.kind == "out-of-bounds"
        } & self.lengths.keys()
        values = plan.values(self.chosen)
        for name in dict.fromkeys([*plan.inputs.pointers, *plan.inputs.numbers]):
            number, value = plan.inputs.numbers.get(name), values.get(name)
            parts = [str(self.lengths[name])] if name in overrun else []
            if number and value is not None and not number.is_array:
                is_usual = value == 1 and not number.is_integer and not plan.influence.decides(name)
                parts = [f"{value:.10g}"] * (not is_usual)
            elif number and value is not None and value != Pattern("random", 1):
                is_telling = plan.influence.decides(name) or value == Pattern("signed", 4)
                parts += [str(value) if isinstance(value, Pattern) else f"all:{value:.10g}"] * is_telling
            words += [f"--arg {name}={','.join(parts)}"] * bool(parts)
        return " ".join(words)


def run_trial(
    plan: Plan,
    chosen: Settings,
    pace: Pace,
    like: Trial | None = None,
    exact: Mapping[str, int] | None = None,
) -> Trial:
    """Arrays start as long as in ``like``, but for the ``exact`` ones.

    Raises ``ValueError`` if it cannot be launched.
    """
    shape = plan.shape(chosen)
    require_launchable(plan.program, shape)
    if plan.given.grid is not None and shape.blocks * shape.block_threads > MAX_THREADS:
        raise ValueError(f"The limit is {MAX_THREADS:,} threads; check a smaller launch.")
    inputs, margins = plan.inputs, dict(like.margins) if like else {}
    sizes = {name: inputs.element_sizes[f"*{name}"] for name in inputs.pointers}
    fixed = {name: max(plan.number(nbytes, chosen), 0) // sizes[name] for name, nbytes in plan.sizes.items()}
    fixed |= exact or {}
    threads = min(shape.blocks * shape.block_threads, _WHOLE_LAUNCH_THREADS)
    lengths = {name: _first_length(plan, name, threads, like) for name in sizes} | fixed
    underruns = list(like.underruns) if like else []
    growable = lengths.keys() - fixed.keys() - plan.objects.keys()
    for left in reversed(range(_MAX_GROWTHS)):
        if sum(length * sizes[name] for name, length in lengths.items()) > MAX_MADE_UP_BYTES * (
            3 if plan.given.grid else 1
        ):
            raise ValueError("The arrays are too large; check a smaller launch.")
        arguments = inputs.bind(plan.values(chosen), lengths, margins, plan.objects)
        pace.growable = growable if left else set()
        run = run_launch(plan.program, shape, arguments, blocks_to_run(plan, shape), pace)
        pace.growable = set()
        trial = Trial(plan, chosen, shape, dict(lengths), dict(margins), run, list(underruns))
        for finding, cell in ((f, f.cell) for f in trial.errors if f.cell and f.kind == "out-of-bounds"):
            name = cell.variable if cell.variable in sizes else f"{cell.variable.partition('[')[0]}[]"
            if cell.space != "global" or cell.length != trial.lengths.get(name) or name in plan.objects:
                continue
            if name in fixed and (exact or not _may_be_longer(plan, name, finding)):
                continue
            if cell.index >= cell.length:
                lengths[name] = max(lengths[name], 4 * trial.lengths[name], power_of_two(2 * cell.index))
            elif cell.index < 0 and name in plan.moved:
                margins[name] = margins.get(name, 0) + power_of_two(max(-4 * cell.index, 64))
                lengths[name] += margins[name]
                underruns += [] if plan.moved[name] else [finding]
        is_too_large = sum(length * sizes[name] for name, length in lengths.items()) > MAX_MADE_UP_BYTES
        if pace.is_spent or ((lengths == trial.lengths or is_too_large) and not run.was_cut_for_room):
            break
        if lengths == trial.lengths or is_too_large:  # They cannot grow after all.
            lengths, margins, growable = dict(trial.lengths), dict(trial.margins), set()
    return trial


def blocks_to_run(plan: Plan, shape: LaunchShape) -> list[range]:
    program, count = plan.program, shape.blocks
    first = 2 if count == MANY_BLOCKS else max(_FIRST_THREADS // shape.block_threads, 2)
    if count * shape.block_threads <= _WHOLE_LAUNCH_THREADS or count <= first + 1:
        return [range(count)]
    if plan.given.grid is not None or program.has_fences or program.is_cooperative:
        return [range(count)]
    return [range(first), range(count - 1, count)]


def _may_be_longer(plan: Plan, name: str, overrun: Finding) -> bool:
    """Whether the host's formula for its length leaves out a guessed number that the index depends on."""
    lines = (SourceLine(line, overrun.file) for line in overrun.lines)
    causes = frozenset().union(*(plan.influence.causes_of_address(line, name) for line in lines))
    guessed = {each for each in plan.choices_behind(causes) if each in plan.inputs.numbers}
    return name not in plan.given.values and not guessed <= {*unknowns(plan.sizes[name])}


def _first_length(plan: Plan, name: str, threads: int, like: Trial | None) -> int:
    element: Any = plan.inputs.pointers[name].ctype.element
    if name.endswith("[]"):
        usual = _ROW_LENGTH
    elif element.kind == "pointer":
        usual = threads
    else:
        usual = min(max(_LEAST_LENGTH, 4 * threads), math.ceil((1 << 20) / (element.size or 1)))
    usual = max(usual, min(plan.likely_sizes.get(name, 0), _LIKELY_BYTES) // (element.size or 1))
    return max(usual, like.lengths[name] if like and name not in plan.sizes else 0)


def _extents(extents: tuple[int, ...]) -> str:
    return ",".join(map(str, extents)).removesuffix(",1").removesuffix(",1")
