"""``%%gpumem``, ``%gpumem cells`` and the footer of ``%gpumem auto``."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gpunb._reports.devices import negligible_host_devices
from gpunb._reports.profile import (
    OTHER,
    PARTS,
    Cells,
    DeviceUsage,
    Footer,
    LineUsage,
    ModuleUsage,
    PeakPart,
    Profile,
    fold_layers,
)
from gpunb._views.advice import describe_advice
from gpunb._views.lines import describe_lines
from gpunb._views.outside import describe_growth
from gpunb._views.parts import Bar, Column, Fold, Heading, Note, Part, Row, Segment, Table
from gpunb._views.processes import describe_processes
from gpunb._views.style import GREY, color, shorten, signed_size, size, worth_a_row

MAX_CELLS_SHOWN = 60
MAX_CHILDREN_OF_A_CELL = 2
MAX_MODULES_SHOWN = 4
MAX_MODULES_FOLDED = 100

_BOUND_NOTES = {
    "lower": "≥ marks a lower bound: a library does not tell its peak, or memory bypassed its allocator.",
    "upper": "≤ marks an upper bound: several libraries were at work, whose peaks may not have coincided.",
}


def describe(profile: Profile) -> Iterator[Part]:
    moved = _moved(profile.devices, profile.lines)
    children = profile.processes if any(each.has_changed for each in profile.processes) else ()
    if not moved and not children:
        yield Note("No pool's memory changed.")
    yield from describe_advice(profile.advice)
    highest = max((usage.rise for usage in moved), default=0)
    for usage in moved:
        yield Heading(usage.device, _figures(usage))
        parts = [part for part in profile.parts if part.device == usage.device]
        caches = [
            f"{each.name} ({size(each.bytes)})"
            for each in profile.caches
            if each.device == usage.device and worth_a_row(each.bytes, usage.peak)
        ]
        details = [
            *describe_parts(parts, usage.peak),
            *[Note(f"The library caches are {' and '.join(caches)}.")] * bool(caches),
            *describe_lines(
                usage, [line for line in profile.lines if line.device == usage.device], not parts
            ),
            *_describe_modules([each for each in profile.modules if each.device == usage.device], usage.peak),
        ]
        # A device that hardly rose would push the answer off the screen.
        is_aside = usage.rise * (10 if profile.parts else 1000) < highest
        yield from [Fold("Its lines", details)] if is_aside and usage.rise else [] if is_aside else details
        yield from describe_growth(usage)
    yield from _explain_bounds(moved)
    yield from describe_processes(children, "children")
    yield from map(Note, profile.notes)


def _explain_bounds(devices: Iterable[DeviceUsage]) -> Iterator[Part]:
    bounds = {usage.bound for usage in devices}
    return (Note(note) for bound, note in _BOUND_NOTES.items() if bound in bounds)


def describe_parts(parts: Iterable[PeakPart], total: int) -> Iterator[Part]:
    sizes = {part.name: part.bytes for part in parts if part.name != OTHER}
    shares = [(name, sizes[name], color(index)) for index, name in enumerate(PARTS) if name in sizes]
    if not shares:
        return
    if (rest := total - sum(sizes.values())) > 0:
        shares.append((OTHER, rest, GREY))
    whole = sum(nbytes for _, nbytes, _ in shares)
    yield Bar([Segment(f"{name}: {size(nbytes)}", nbytes, shade) for name, nbytes, shade in shares], whole)
    shown = sorted((each for each in shares if worth_a_row(each[1], whole)), key=lambda each: -each[1])
    rows = [Row((name, size(nbytes), f"{nbytes / whole:.0%}"), (), shade) for name, nbytes, shade in shown]
    yield Table((Column("what it was for"), Column("size", "number"), Column("share", "number")), rows)


def _describe_modules(modules: list[ModuleUsage], peak: int) -> Iterator[Part]:
    def table(sizes: Iterable[tuple[str, int]]) -> Table:
        rows = [Row((name or "(the model itself)", size(nbytes))) for name, nbytes in sizes]
        return Table((Column("largest modules", "code"), Column("at peak", "number")), rows)

    has_several_models = len({each.model for each in modules}) > 1
    by_name = {
        f"{each.model}.{each.name}".rstrip(".") if has_several_models else each.name: each.at_peak
        for each in modules
    }
    largest = fold_layers(by_name).most_common(MAX_MODULES_SHOWN)
    if len(largest) > 1:
        yield table(each for each in largest if worth_a_row(each[1], peak))
    if len(modules) > 1:
        yield Fold("Each module", [table(list(by_name.items())[:MAX_MODULES_FOLDED])])


def _moved(devices: Sequence[DeviceUsage], lines: Iterable[LineUsage] = ()) -> list[DeviceUsage]:
    allocated: Counter[str] = Counter()
    for line in lines:
        allocated[line.device] += line.allocated
    moved = [u for u in devices if u.rise or u.net or u.bound != "exact" or u.device in allocated]
    slight = negligible_host_devices(
        {usage.device: max(usage.rise, -usage.net, allocated[usage.device]) for usage in moved}
    )
    shown = [usage for usage in moved if usage.bound != "exact" or usage.device not in slight]
    return [usage for usage in devices if usage in shown or usage.notable_outside]


def _figures(usage: DeviceUsage) -> str:
    peak, rise = size(usage.peak, usage.bound), size(usage.rise, usage.bound)
    outside = f", outside pools {signed_size(usage.notable_outside)}" if usage.notable_outside else ""
    return f"peak {peak}, rise {rise}, net {signed_size(usage.net)}{outside}"


def describe_cells(cells: Cells) -> Iterator[Part]:
    if not cells:
        yield Note("No cell has finished since `%load_ext gpunb`.")
    rows = []
    for profile in cells[-MAX_CELLS_SHOWN:]:
        figures = [
            (
                usage.device,
                size(usage.rise, usage.bound),
                signed_size(usage.net),
                size(usage.peak, usage.bound),
                signed_size(usage.notable_outside) if usage.notable_outside else "",
            )
            for usage in _moved(profile.devices)
        ]
        figures += _highest_children(profile)
        first, *further = figures or [("", "-", "-", "", "")]
        rows.append(Row((f"In[{profile.execution_count}]", *first, shorten(profile.title, 60))))
        rows += [Row(("", *each, "")) for each in further]
    numbers = [Column(title, "number") for title in ("rise", "net", "peak", "outside pools")]
    yield Table((Column("cell"), Column("device"), *numbers, Column("first line", "code")), rows)
    if len(cells) > MAX_CELLS_SHOWN:
        yield Note(f"The last {MAX_CELLS_SHOWN} of {len(cells):,} cells; `gpunb.cells()` holds them all.")
    if cells.dropped:
        yield Note(f"{cells.dropped:,} older cells were dropped.")
    yield from _explain_bounds(usage for profile in cells[-MAX_CELLS_SHOWN:] for usage in profile.devices)


def _highest_children(profile: Profile) -> list[tuple[str, str, str, str, str]]:
    active = (each for each in profile.processes if each.has_changed)
    rows = []
    for child in heapq.nlargest(MAX_CHILDREN_OF_A_CELL, active, key=lambda each: each.peak()):
        device = max((each.device for each in child.devices), key=child.peak)
        rows.append((f"{shorten(child.name, 24)} {device}", "", "", size(child.peak(), child.bound()), ""))
    return rows


def describe_footer(footer: Footer) -> Iterator[Part]:
    yield Note("gpunb: " + "; ".join(f"{usage.device} {_figures(usage)}" for usage in footer.devices))
