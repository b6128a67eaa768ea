"""``diff()``: two runs side by side, with their lines matched by their text."""

import os
import re
from collections import Counter
from typing import NamedTuple

from gpunb._files import reader
from gpunb._record.session import Session
from gpunb._reports.devices import Bound, display_order
from gpunb._reports.diff import Diff, LineChange, RiseChange
from gpunb._reports.profile import LineUsage, Profile
from gpunb._reports.recording import Recording

Comparable = Profile | Recording | int | str | os.PathLike[str]

_TOKEN = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[^\s#])|#.*""")


class _Rise(NamedTuple):
    bytes: int = 0
    bound: Bound = "exact"
    start: int = 0


class _Side(NamedTuple):
    name: str
    rises: dict[str, _Rise]
    lines: tuple[LineUsage, ...]


def compare(session: Session, before: Comparable | None, after: Comparable | None) -> Diff:
    if before is None and after is None:
        before, after = _latest_pair(session)
    old, new = _read(session, before, "before"), _read(session, after, "after")
    devices = []
    for device in sorted(old.rises | new.rises, key=display_order):
        first, last = (side.rises.get(device, _Rise()) for side in (old, new))
        bounds = first.bound, last.bound
        devices.append(RiseChange(device, first.bytes, last.bytes, bounds, last.start - first.start))
    return Diff((old.name, new.name), tuple(devices), _compare_lines(old.lines, new.lines))


def _compare_lines(old: tuple[LineUsage, ...], new: tuple[LineUsage, ...]) -> tuple[LineChange, ...]:
    shown: dict[object, LineUsage] = {}
    at_peak: tuple[Counter[object], ...] = Counter(), Counter()
    allocated: Counter[object] = Counter()
    for side, lines in enumerate((old, new)):
        for line in lines:
            # Spaces and comments are no change.
            key = line.device, tuple(filter(None, _TOKEN.findall(line.source))) or line.where
            shown[key] = line
            # More than it allocated is left from the line's earlier runs, and is no part of the rise.
            at_peak[side][key] += min(line.at_peak, line.allocated)
            allocated[key] += line.allocated if side else -line.allocated
    before, after = at_peak
    changes = [
        LineChange(
            line.source,
            line.device,
            after[key] - before[key],
            before.get(key),
            after.get(key),
            allocated[key],
            line.where,
        )
        for key, line in shown.items()
        if after[key] != before[key] or allocated[key]
    ]
    return tuple(sorted(changes, key=lambda each: (-abs(each.change), -abs(each.allocated_change))))


def _read(session: Session, run: Comparable | None, name: str) -> _Side:
    if isinstance(run, str | os.PathLike):
        name, run = os.path.basename(run), reader.load(run)
    elif isinstance(run, int) and not isinstance(run, bool):
        run = _cell(session, run)
    if isinstance(run, Recording):
        return _Side(name, {each.device: _Rise(each.peak, each.bound) for each in run.devices}, run.lines)
    if not isinstance(run, Profile):
        raise TypeError(
            f"{name} must be a profile, a recording, a cell's number or a path, not {type(run).__name__}"
        )
    name = name if run.execution_count is None else f"In[{run.execution_count}]"
    rises = {each.device: _Rise(each.rise, each.bound, each.start) for each in run.devices}
    return _Side(name, rises, run.lines)


def _cell(session: Session, number: int) -> Profile:
    cells = session.require_latest().cells
    for run in reversed(list(cells.finished)):
        if run.cell.execution_count == number:
            return cells.profile_of(run)
    raise ValueError(f"In[{number}] is not among the finished cells that `%gpumem cells` lists")


def _latest_pair(session: Session) -> tuple[Profile, Profile]:
    """The last cell that allocated, after its previous run or else the cell that allocated before it."""
    cells = session.require_latest().cells
    runs = [run for run in list(cells.finished) if any(usage.rise for usage in run.devices)]
    if len(runs) < 2:
        raise ValueError("there is nothing to compare until two cells have allocated memory")
    *earlier, last = runs
    previous = next((run for run in reversed(earlier) if run.cell.title == last.cell.title), earlier[-1])
    return cells.profile_of(previous), cells.profile_of(last)
