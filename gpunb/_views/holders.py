"""``%gpumem who``."""

from collections.abc import Iterator, Sequence

import humanize

from gpunb._reports.devices import negligible_host_devices
from gpunb._reports.holders import GRAPHS, Coverage, Holder, Holders, MappedWeights, OtherProcess, SharedHold
from gpunb._reports.profile import OTHER
from gpunb._reports.recording import NOTABLE_SAMPLED_BYTES
from gpunb._views.advice import describe_advice
from gpunb._views.parts import Column, Fold, Heading, Note, Part, Row, Table
from gpunb._views.style import shorten, size

_CHILD = "child of this kernel"
MAX_ROWS_SHOWN = 20
MAX_ORPHANS_SHOWN = 3
MAX_PROCESSES_SHOWN = 5
MAX_NAMES_SHOWN = 6
#: Less than this is never worth a line.
FEW_BYTES = 4 << 10
#: Nor is less than this share of a device's memory, or of a row.
_NEGLIGIBLE, _NEGLIGIBLE_IN_A_ROW = 0.002, 0.02
#: A row lists its parts if those that have a name are this much of it.
_TELLING_SHARE = 0.1


def describe(holders: Holders) -> Iterator[Part]:
    yield from describe_advice(holders.advice)
    totals = {each.device: each.found + each.not_found + each.older for each in holders.coverage}
    shown = [each for each in holders.coverage if totals[each.device] >= FEW_BYTES]
    shown = [each for each in shown if each.device not in negligible_host_devices(totals)] or shown
    mapped = [each for each in holders.mapped if each.bytes >= FEW_BYTES]
    if not shown and not mapped:
        yield Note("Arrays hold only a few bytes." if any(totals.values()) else "No array is alive.")
    for coverage in shown:
        total = totals[coverage.device]
        least = max(total * _NEGLIGIBLE, FEW_BYTES)
        yield Heading(coverage.device, f"{size(total)} in use")
        rows = [row for row in holders if row.device == coverage.device and row.bytes >= FEW_BYTES]
        holds = [each for each in holders.shared if each.device == coverage.device and each.frees >= least]
        yield from describe_rows(rows, least, holds)
        if not rows and coverage.found >= least:
            yield Note("It is all in small arrays, which `gpunb.holders()` lists.")
        yield from (Note(_describe_shared(hold), "good") for hold in holds)
        yield from _describe_unfound(coverage, least)
    if mapped:
        yield from _describe_mapped(mapped)
    if holders.partial:
        yield Note(f"This list is partial: {holders.partial}.", "warning")
    children = [each for each in holders.processes if each.relation == _CHILD]
    if children := [each for each in children if each.bytes is None or each.bytes >= NOTABLE_SAMPLED_BYTES]:
        yield Heading("this kernel's children", "at least this much each")
        yield processes_table(children)
    others = [
        each for each in holders.processes if each.relation != _CHILD and each.device in holders.crowded
    ]
    if others:
        yield Heading("other processes")
        yield processes_table(others[:MAX_PROCESSES_SHOWN])
    if rest := others[MAX_PROCESSES_SHOWN:]:
        yield Fold(f"{len(rest):,} more", [processes_table(rest)])


def _describe_mapped(mapped: Sequence[MappedWeights]) -> Iterator[Part]:
    yield Heading("mapped from files", size(sum(each.bytes for each in mapped)))
    rows = [
        Row((size(each.bytes), shorten(each.name, 70), f"{each.type_name}; weights"))
        for each in mapped[:MAX_ROWS_SHOWN]
    ]
    yield Table((Column("size", "number"), Column("holder", "code"), Column("what")), rows)
    yield Note("These take RAM as they are used. Linux can take it back, unless training has changed them.")


def describe_rows(
    rows: Sequence[Holder], least: float = 0, holds: Sequence[SharedHold] = ()
) -> Iterator[Part]:
    """The largest in a table, and a word on the rest if they matter together."""
    count = min(sum(row.bytes >= least for row in rows) or len(rows), MAX_ROWS_SHOWN)
    yield holders_table(rows[:count], holds)
    if (rest := rows[count:]) and sum(row.bytes for row in rest) >= least:
        yield Note(f"{len(rest):,} more, of at most {size(rest[0].bytes)} each.")


def holders_table(holders: Sequence[Holder], holds: Sequence[SharedHold] = ()) -> Table:
    """A row says whom it shares with, unless one of ``holds`` is about to."""
    columns = (Column("size", "number"), Column("frees", "number"), Column("holder", "code"), Column("what"))
    return Table(
        columns, [Row((size(h.bytes), _frees(h), shorten(h.name, 70), _what(h, holds))) for h in holders]
    )


def _frees(holder: Holder) -> str:
    is_nothing = holder.frees < min(FEW_BYTES, holder.bytes)
    return ("shared" if holder.alias_bytes else "nothing") if is_nothing else size(holder.frees)


def _what(holder: Holder, holds: Sequence[SharedHold]) -> str:
    least = max(holder.bytes * _NEGLIGIBLE_IN_A_ROW, FEW_BYTES)
    note = holder.note.replace("`", "")
    origin = f"from {holder.origin.where}" if holder.origin else "from before recording" * holder.is_older
    thread = f"on {holder.thread}" if holder.thread else None
    remarks = [
        f"hidden: {note}".rstrip(": ") if holder.hidden else note,
        " ".join(filter(None, [_contents(holder, least), origin, thread])),
        f"added by {holder.filled_at.where}" if holder.filled_at else "",
    ]
    if holder.graph_bytes >= least:
        graphs = f"{holder.graphs:,} autograd graphs" if holder.graphs > 1 else "an autograd graph"
        remarks.append(f"keeps {graphs} of {size(holder.graph_bytes)}")
    if holder.pinned_bytes >= least:
        views = "views that use" if holder.arrays > 1 else "a view that uses"
        remarks.append(f"{views} {size(holder.view_bytes)} of {size(holder.pinned_bytes)}")
    if holder.alias_bytes >= least and all(hold.variables != holder.aliases for hold in holds):
        others = [name for name in holder.aliases if name != holder.variable]
        others += ["a hidden holder"] * (holder.needs_hidden and not holder.hidden)
        remarks.append(f"shared with {_some(others)}" if others else "")
    return "; ".join(filter(None, remarks))


def _contents(holder: Holder, least: float) -> str:
    if holder.adapters:
        return _some(holder.adapters)
    parts = [part for part in holder.parts if part.bytes >= least and part.name != GRAPHS]
    if sum(part.bytes for part in parts if part.name != OTHER) < holder.bytes * _TELLING_SHARE:
        count = holder.arrays or holder.count
        purposes = f"{count:,} arrays" if count > 1 and holder.shape is None else ""
    else:
        purposes = ", ".join(f"{size(part.bytes)} {part.name}" if parts[1:] else part.name for part in parts)
    array = f"{holder.shape} {shorten(holder.dtype or '', 30)}" if holder.shape is not None else ""
    return ", ".join(filter(None, [array, purposes]))


def _some(names: Sequence[str]) -> str:
    rest = len(names) - MAX_NAMES_SHOWN
    return ", ".join(shorten(name, 40) for name in names[:MAX_NAMES_SHOWN]) + f" and {rest:,} more" * (
        rest > 0
    )


def _describe_shared(hold: SharedHold) -> str:
    names = _some(hold.variables)
    action = (
        f"Deleting {names}" if len(hold.variables) > MAX_NAMES_SHOWN else f"`del {', '.join(hold.variables)}`"
    )
    action += " with `%gpumem gc --hidden`" * hold.needs_hidden
    return f"{action} frees {size(hold.frees)}; none of them frees it all alone."


def _describe_unfound(coverage: Coverage, least: float) -> Iterator[Part]:
    if coverage.not_found >= least:
        orphans = [each for each in coverage.orphans[:MAX_ORPHANS_SHOWN] if each.bytes >= least]
        sources = ", ".join(
            f"{size(each.bytes)} " * (coverage.not_found - each.bytes >= least)
            + f"from {each.origin.where}"
            + f" on {each.thread}" * bool(each.thread)
            for each in orphans
        )
        yield Note(f"{size(coverage.not_found)} has no Python variable{': ' * bool(sources)}{sources}.")
    if coverage.older >= least:
        yield Note(f"{size(coverage.older)} from before recording has no Python variable.")


def processes_table(processes: Sequence[OtherProcess]) -> Table:
    columns = [
        Column("size", "number"),
        Column("device"),
        Column("pid", "number"),
        *map(Column, ("user", "age", "what")),
    ]
    rows = []
    for process in processes[:MAX_ROWS_SHOWN]:
        age = "unknown" if process.seconds_old is None else humanize.naturaldelta(process.seconds_old)
        what = ": ".join(filter(None, [process.relation, process.command])) or "not visible from here"
        rows.append(
            Row((size(process.bytes), process.device, str(process.pid), process.user or "unknown", age, what))
        )
    return Table(columns, rows)
