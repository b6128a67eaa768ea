"""``%gpumem diff``."""

from collections.abc import Iterator

from gpunb._reports.devices import negligible_host_devices
from gpunb._reports.diff import Diff, LineChange, RiseChange
from gpunb._views.parts import Column, Fold, Heading, Note, Part, Row, Table
from gpunb._views.style import count, shorten, signed_size, size, worth_a_row

MAX_LINES_SHOWN = 12


def describe(diff: Diff) -> Iterator[Part]:
    first, second = diff.names
    lines = {
        each.device: [line for line in diff.lines if line.device == each.device] for each in diff.devices
    }
    changed = [each for each in diff.devices if each.change or lines[each.device]]
    hidden = negligible_host_devices({each.device: max(each.before, each.after) for each in changed})
    if not changed:
        yield Note(f"Nothing changed from {first} to {second}.", "plain")
    for each in (each for each in changed if each.device not in hidden):
        rises = (
            f"{size(each.before, each.bounds[0])} ({first}) to {size(each.after, each.bounds[1])} ({second})"
        )
        total = max(each.before, each.after)
        yield Heading(each.device, f"needs {_verdict(each.change, total, 'more', 'less')}: {rises}")
        if worth_a_row(abs(each.change), total) and each.start_change / each.change <= -0.25:
            yield Note(_describe_start(each, second), "plain")
        shown = [line for line in lines[each.device][:MAX_LINES_SHOWN] if worth_a_row(_extent(line), total)]
        yield _table(shown)
        if rest := [line for line in lines[each.device] if line not in shown]:
            yield Fold(count(len(rest), "smaller change"), [_table(rest)])


def _verdict(change: int, total: int, up: str, down: str) -> str:
    if not worth_a_row(abs(change), total):
        return "about the same"
    return f"{size(abs(change))} {up if change > 0 else down}"


def _describe_start(rise: RiseChange, name: str) -> str:
    """A smaller rise may only be what the first run made and kept, such as an optimiser's state."""
    verdict = _verdict(rise.change + rise.start_change, max(rise.before, rise.after), "higher", "lower")
    start = f"{size(abs(rise.start_change))} {'more' if rise.start_change > 0 else 'less'}"
    return f"But {name} began with {start} in use, so its peak is {verdict}."


def _extent(line: LineChange) -> int:
    return max(abs(line.change), abs(line.allocated_change))


def _table(lines: list[LineChange]) -> Table:
    numbers = [Column(title, "number") for title in ("at peak", "allocated")]
    rows = [
        Row(
            (
                *(
                    signed_size(change) if change else "same"
                    for change in (line.change, line.allocated_change)
                ),
                line.where + (", new" if line.before is None else ", gone" if line.after is None else ""),
                shorten(line.source, 70),
            )
        )
        for line in lines
    ]
    return Table((*numbers, Column("line"), Column("source", "code")), rows)
