"""The first launch to try, and the changes that may mend one."""

import math
import re
from collections.abc import Iterator
from typing import Any

from gpunb._kernels.host.formulas import unknowns
from gpunb._kernels.search.inputs import Pattern, Setting
from gpunb._kernels.search.plan import BLOCK, GRID, Plan, Settings, power_of_two
from gpunb._kernels.search.roles import Role
from gpunb._kernels.shape import MAX_BLOCK_THREADS, WARP_SIZE

_USUAL_BLOCKS = [(128, 1, 1), (256, 1, 1), (64, 1, 1), (32, 1, 1), (512, 1, 1), (1024, 1, 1)]
_USUAL_TILES = [
    (16, 16, 1),
    (32, 8, 1),
    (8, 8, 1),
    (32, 32, 1),
    (32, 4, 1),
    (16, 4, 1),
    (32, 16, 1),
    (16, 8, 1),
]
_USUAL_CUBES = [(8, 4, 4), (8, 8, 8), (4, 4, 4), (8, 8, 4), (8, 4, 1), (32, 4, 2)]
#: A size that is more than one tile, even where the tile is large.
_MANY_TILES = 2048
_STARTS = re.compile(r"off(set)?s?$|offset|start|begin|first|base|skip", re.I)
_LOWER_LIMIT = re.compile(r"[Mm]in(?![a-z])|^min|[Ll]ower|^lo(w|$)|^l[bg]$|[Tt]hresh")
_SMALL = re.compile(
    r"radius|halo|pad|mask_?(w|s|l)|(kernel|filter|window)_?(w|h|s|l)|ksize|dilat|^k[hw]$|iter", re.I
)


def first_guess(plan: Plan) -> Settings:
    chosen: Settings = dict.fromkeys(plan.free, 1)
    chosen |= next(block_choices(plan), {})
    chosen |= {name: 1 + plan.influence.reads(name[1:]) for name in GRID if name in plan.free}
    for name in (each for each in plan.free if each in plan.inputs.numbers):
        chosen[name] = _first_value(plan, name, chosen)
    chosen |= _covering_grid(plan, chosen)
    # The host's formulas must give whole warps, and more than one block.
    for name, least in (
        *zip(BLOCK, (WARP_SIZE, 1, 1), strict=True),
        *((n, 1 + plan.influence.reads(n[1:])) for n in GRID),
    ):
        chosen = _grown(plan, chosen, name, least) or _grown(plan, chosen, name, 1) or chosen
    allowed = (chosen | change for change in ({}, *changes(plan, chosen, unknowns(*plan.conditions))))
    if (found := next(filter(plan.allows, allowed), None)) is None:
        plan.conditions.clear()
    return found or chosen


def block_choices(plan: Plan) -> Iterator[Settings]:
    """The shapes that the code hints at, and then the usual ones."""
    program, uses = plan.program, plan.influence.uses
    axes = max((n + 1 for n, axis in enumerate("xyz") if plan.influence.reads(f"tid.{axis}")), default=0)
    arrays = [program.declaration(v)[1] for v in program.variables.values() if v.space == "shared" and v.size]
    shapes = sorted((each.shape for each in arrays if each.shape), key=math.prod, reverse=True)
    steps = [sorted(uses[f"ctaid.{axis}*"].constants) for axis in "xy"]
    hints: list[tuple[int, ...]] = []
    if axes == 1:
        named = [int(each) for each in re.findall(r"[<,] ?(\d+)", program.name)]
        lengths = [n for shape in shapes for n in (math.prod(shape), *shape)]
        sure = [program.entry.max_threads or 0, *(n for n in named if n in lengths or not lengths)]
        likely = [
            *([] if plan.influence.reads("ntid.x") else steps[0]),
            *(_rounded_down(n) for n in lengths if n > WARP_SIZE),
        ]
        hints = [(n, 1, 1) for n in (*sure, *likely) if n >= WARP_SIZE]
        hints += [(WARP_SIZE, 1, 1)] * is_for_one_warp(plan) + _USUAL_BLOCKS[:1]
        hints += [(_rounded_down(n), 1, 1) for shape in shapes if len(shape) > 1 for n in shape if n >= 8]
        hints += _USUAL_BLOCKS
        hints += [
            (n, 1, 1)
            for n in (*lengths, *steps[0], *named, *uses["tid.x"].constants, *(n // 2 for n in lengths))
            if n > 1
        ]
    elif axes == 2:
        tiles = [(shape[-1], shape[-2]) for shape in shapes if len(shape) > 1]
        tiles = [*((_rounded_down(x), _rounded_down(y)) for x, y in tiles), *tiles]
        tiles += [(x, y) for x in steps[0] for y in steps[1]]
        tiles += [(x, y) for x in uses["tid.y*"].constants for y in (x, 8, 4)]
        hints += [(x, y, 1) for x, y in tiles[:1]] + [(y, x, 1) for x, y in tiles[:1]] + _USUAL_TILES[:3]
        hints += (
            [(x, y, 1) for x, y in tiles]
            + _USUAL_TILES[3:]
            + [(x, y, 1) for x, _ in tiles[:1] for y in (8, 4, 2, 1)]
        )
    elif axes == 3:
        hints = [
            tuple(map(_rounded_down, shape[:-4:-1])) for shape in shapes if len(shape) > 2
        ] + _USUAL_CUBES
    if (
        axes > 1 and all(len(each) == 1 for each in shapes) and _has_opcode(plan, "shfl", "vote")
    ):  # Such code takes a row for a warp.
        hints.sort(key=lambda shape: shape[0] != WARP_SIZE)
    most = program.entry.max_threads or MAX_BLOCK_THREADS
    fitting = [shape for shape in dict.fromkeys(hints) if 0 < math.prod(shape) <= most]
    if plan.influence.tells_warps_apart:  # One warp would only hide a race between two.
        fitting = [shape for shape in fitting if math.prod(shape) > WARP_SIZE]
    for shape in fitting or [(min(most, WARP_SIZE) if axes else 1, 1, 1)]:
        yield {name: extent for name, extent in zip(BLOCK, shape, strict=True) if name in plan.free}


def is_for_one_warp(plan: Plan) -> bool:
    """Whether its threads share memory, and meet only as a warp."""
    program = plan.program
    meets = _has_opcode(plan, "bar", "barrier")
    is_alone = not (program.sites.barriers or plan.influence.tells_warps_apart)
    return meets and bool(program.sites.shared_accesses) and is_alone


def changes(plan: Plan, chosen: Settings, names: list[str], only: str = "") -> Iterator[Settings]:
    """Other values for ``names``, the likeliest first. ``only`` may be ``larger`` or ``smaller``."""
    if only:
        names = sorted(names, key=lambda name: type(chosen[name]) is not int)
    sizes = [name for name in names if name not in (*BLOCK, *GRID) and type(chosen[name]) is int]
    lists = [
        [{name: value} for value in _other_values(plan, name, chosen, only)]
        for name in names
        if name not in (*BLOCK, *GRID)
    ]
    if len(sizes) > 1:
        factors = {"larger": (4, 2), "smaller": (0.125, 0.03125)}.get(only, (2, 4, 0.5, 0.25))
        values: dict[str, Any] = chosen
        lists.insert(
            0,
            [
                {name: max(int(values[name] * factor), min(values[name], 2)) for name in sizes}
                for factor in factors
            ],
        )
    arrays = [
        name for name in names if isinstance(chosen[name], Pattern) and plan.inputs.numbers[name].is_integer
    ]
    if len(arrays) > 1 and not only:
        lists.insert(0, [dict.fromkeys(arrays, 0)])
    if not only and not {*BLOCK}.isdisjoint(names):
        blocks = list(block_choices(plan))
        lists = [blocks[::2], blocks[1::2], *lists]
    for turn in range(max(map(len, lists), default=0)):
        yield from (each[turn] for each in lists if turn < len(each))


def with_block(plan: Plan, chosen: Settings, change: Settings) -> Settings:
    """The sizes that were guessed from the block follow it."""
    changed = chosen | change
    if {*BLOCK}.isdisjoint(change):
        return changed
    for name in (each for each in plan.free if each in plan.inputs.numbers):
        if chosen[name] == _first_value(plan, name, chosen):
            changed[name] = _first_value(plan, name, changed)
    return changed | _covering_grid(plan, changed)


def _has_opcode(plan: Plan, *opcodes: str) -> bool:
    functions = plan.program.functions.values()
    return any(each.opcode in opcodes for function in functions for each in function.instructions)


def _covering_grid(plan: Plan, chosen: Settings) -> Settings:
    """Enough blocks for a size that is given, where the kernel guards with it."""
    grid: Settings = {}
    for name, size in plan.terms.items():
        use = plan.influence.uses[name]
        for axis in use.axes & use.grid_axes if use.factors == 1 and Role.TURNS not in use.roles else ():
            if (
                f"nctaid.{axis}" in plan.free
                and plan.influence.reads(f"ctaid.{axis}")
                and isinstance(size, int)
            ):
                threads = max(plan.number(plan.terms[f"ntid.{axis}"], chosen), 1)
                grid[f"nctaid.{axis}"] = min(max(-(-size // threads), 1), 65535)
    return grid


def _first_value(plan: Plan, name: str, chosen: Settings) -> Setting:
    number, use = plan.inputs.numbers[name], plan.influence.uses[name]
    roles = use.roles
    if not number.is_integer:
        if Role.INDEXED in roles or (number.is_array and not plan.influence.decides(name)):
            return Pattern("random", 1)
        return 0.0 if _LOWER_LIMIT.search(name.rpartition(".")[2]) and Role.SELECTS in roles else 1.0
    if number.is_array and (Role.COUNTER in roles or (Role.WRITTEN in roles and Role.INDEXED not in roles)):
        return 0
    if number.is_array and (Role.INDEXED in roles or not roles):
        if Role.ADDRESS in roles:  # One index for a whole block is where its part starts.
            is_start = roles.isdisjoint((Role.PER_THREAD, Role.FACTOR)) and _STARTS.search(name)
            return Pattern("steps", _covered(plan, "x", chosen) if is_start else 1)
        if roles.isdisjoint((Role.BOUND, Role.TURNS)):
            return Pattern("random", 4 if Role.FLAG in roles else 100)
    return min(_first_number(plan, name, chosen), _largest(plan, name))


def _first_number(plan: Plan, name: str, chosen: Settings) -> int:
    use, word = plan.influence.uses[name], name.rpartition(".")[2]
    roles, values = use.roles, plan.values(chosen)
    extents = {axis: _covered(plan, axis, values) for axis in "xyz"}
    if plan.influence.is_exponent(name):
        return extents["x"].bit_length() - 1 if "log" in word.lower() else 2
    if (_STARTS.search(word) or _LOWER_LIMIT.search(word)) and roles.isdisjoint(
        (Role.FACTOR, Role.DIVISOR, Role.HALVED)
    ):
        return 0
    if _SMALL.search(word) and not (Role.BOUND in roles and use.factors == 1):
        return 3
    if Role.BOUND in roles:
        extent = max(extents[axis] for axis in use.axes | ({"x"} if Role.FACTOR in roles else set()))
        is_product = use.factors > 1 and Role.FACTOR in roles
        return power_of_two(extent ** (1 / use.factors)) if is_product else extent
    if Role.FACTOR in roles and (Role.TURNS not in roles or plan.influence.reads("tid.y")):
        return max(extents.values())
    if not roles.isdisjoint((Role.MASK, Role.HALVED)):
        return power_of_two(extents["x"])
    if Role.TURNS in roles:
        return 32 if Role.ADDRESS in roles else 4
    if Role.FLAG in roles and Role.ADDRESS not in roles:
        return min(use.constants - {0}, default=1)
    return 16 if roles & {Role.DIVISOR, Role.CONDITION} else 2


def _covered(plan: Plan, axis: str, chosen: Settings) -> int:
    """The elements along an axis that two blocks cover, or one if the kernel knows of no other."""
    steps = [step for step in plan.influence.uses[f"ctaid.{axis}*"].constants if step <= 4096]
    threads = plan.number(plan.terms[f"ntid.{axis}"], chosen)
    return max(threads, *steps, 1) * (1 + plan.influence.reads(f"ctaid.{axis}"))


def _other_values(plan: Plan, name: str, chosen: Settings, only: str) -> list[Setting]:
    number, use, value = plan.inputs.numbers[name], plan.influence.uses[name], chosen[name]
    threads = max(plan.number(plan.terms[BLOCK[0]], chosen), 1)
    if not number.is_integer:
        reals: list[Setting] = [Pattern("signed", 4), Pattern("steps", 1), Pattern("random", 0.01), 1e6, 0.0]
        if only:  # As a tolerance or a step, a larger float ends a loop sooner.
            return [] if Role.INDEXED in use.roles else [0.01 if only == "larger" else 1e6]
        return reals if Role.INDEXED in use.roles else [0.01, 1e6, 0.0, -1.0]
    near = [each + step for step in (0, 1) for each in sorted(use.constants)[:6]]
    others: list[Setting]
    if not isinstance(value, int):
        others = [
            Pattern("steps", 1),
            Pattern("random", 2),
            Pattern("steps", 4),
            Pattern("steps", 2 * threads),
        ]
        # Text is often indexed by its distance from a letter.
        letters = [ord(each) for each in "aA0"] * (number.ctype.size == 1)
        return [*others, Pattern("random", 16), 0, 1, *near, threads, *letters]
    larger = [4 * value, 2 * value, 16 * value] if value else [1, threads]
    larger += [_MANY_TILES] * (16 * value < _MANY_TILES and Role.TURNS in use.roles)
    # With next to no thread at work, any kernel looks right.
    least = min(threads // 2, 16) if Role.BOUND in use.roles and use.factors == 1 else 1
    smaller = [each for each in (value // 2, value // 4, threads, value // 16, 2, 1) if least <= each < value]
    if plan.influence.is_exponent(name):
        larger, smaller = (
            [value + 1, value + 2, value + 4],
            [each for each in (value - 1, value - 2, 0) if each >= 0],
        )
    if only:
        others = [*(larger if only == "larger" else sorted(smaller, key=lambda each: each != value // 4))]
    elif Role.FLAG in use.roles and use.roles.isdisjoint((Role.BOUND, Role.FACTOR)):
        others = [*near, *larger, *smaller]
    else:
        others = [
            *larger[1:2],
            *smaller[:1],
            *larger,
            *smaller,
            *near,
            *[0] * use.roles.isdisjoint((Role.BOUND, Role.TURNS, Role.DIVISOR, Role.FACTOR)),
        ]
    others = [
        each for each in dict.fromkeys(others) if not isinstance(each, int) or each <= _largest(plan, name)
    ]
    return [*others, Pattern("steps", 4), Pattern("random", 8)] if Role.INDEXED in use.roles else others


def _grown(plan: Plan, chosen: Settings, name: str, least: int) -> Settings | None:
    """With the sizes doubled that an extent follows from, until it is at least ``least``."""
    term = plan.terms[name]
    sizes = [each for each in unknowns(term) if each in plan.inputs.numbers]
    for _ in range(20):
        if (before := plan.number(term, chosen)) >= least or not sizes:
            return chosen
        # A size that the extent is divided by stays as it is.
        doubled = {size: _doubled(plan, size, chosen[size]) for size in sizes}
        far = {
            size: plan.number(term, chosen | {size: _doubled(plan, size, value, 12)})
            for size, value in doubled.items()
        }
        chosen = chosen | {size: value for size, value in doubled.items() if far[size] > before}
    return None


def _doubled(plan: Plan, name: str, value: Setting, times: int = 1) -> int:
    number = int(value) if isinstance(value, int | float) else 1
    return number + times if plan.influence.is_exponent(name) else max(number, 1) << times


def _largest(plan: Plan, name: str) -> int:
    dtype = plan.inputs.numbers[name].ctype.dtype
    return 1 if dtype is None or dtype.kind == "b" else 1 << min(8 * dtype.itemsize - 2, 24)


def _rounded_down(extent: int) -> int:
    """A shared array is often a power of two, with padding or a halo."""
    return 1 << max(extent.bit_length() - 1, 0)
