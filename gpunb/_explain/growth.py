"""Finds the lines whose surviving bytes keep growing, over re-runs of a cell or through a loop."""

import bisect
import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from gpunb._explain.advice.facts import LEAST_BYTES, Holding
from gpunb._explain.source import SourceReader
from gpunb._record import places
from gpunb._record.recorder import Recorder
from gpunb._reports.holders import Leak
from gpunb._reports.place import Place
from gpunb._reports.profile import GRADIENTS, KV_CACHE, OPTIMISER_STATE, OTHER, WEIGHTS, DeviceUsage

#: A cell must have run this often, leaving more behind each time.
MIN_RUNS = 3
#: In a loop, the least that a line holds must have reached this many new highs, over at least this long.
MIN_STEPS, MIN_SECONDS = 5, 0.2
#: A quicker loop must have added this many arrays to a list.
MIN_QUICK_TURNS = 20

_Way = Literal["re-runs", "loop"]


class _Line(NamedTuple):
    """A line by its text, so that it stays the same when the rest of its cell is edited."""

    device: str
    function: str
    source: str


class _Growth(NamedTuple):
    line: _Line
    sites: frozenset[int]
    grows_with: _Way
    #: What it held before the growth, and after.
    first: int
    last: int
    #: Both None for a loop, whose turns cannot be seen.
    per_run: int | None = None
    runs: int | None = None


def with_growth(recorder: Recorder, holdings: list[Holding]) -> list[Holding]:
    """Marks the holders that the user's code keeps adding to."""
    found = reversed(find_growth(recorder, holdings))
    growths = {id(holding): leak for leak, holding in found if holding and is_added_to(leak, holding)}
    return [replace(each, growth=growths.get(id(each))) for each in holdings]


def is_added_to(leak: Leak, holding: Holding) -> bool:
    return leak.grows_with == "re-runs" or holding.is_in_loop or holding.is_in_function


def is_meant(leak: Leak, holding: Holding | None) -> bool:
    """Whether the code shows that it wants what grew: it caps it, or uses what its loop has built."""
    if holding is None or holding.holder.graphs > 1 or holding.holder.pinned_bytes * 2 > holding.holder.bytes:
        return False
    return leak.grows_with == "loop" and (holding.is_capped or holding.is_steady or holding.is_used_later)


def find_growth(recorder: Recorder, holdings: list[Holding]) -> list[tuple[Leak, Holding | None]]:
    """Largest first, each with its holder."""
    live: dict[tuple[str, int], list[int]] = defaultdict(lambda: [0, 0])
    for group in recorder.ledger.block_groups():
        totals = live[group.pool.device, places.users_site(group.site)]
        totals[:] = totals[0] + group.size, totals[1] + group.blocks

    found: list[tuple[Leak, Holding | None]] = []
    taken: set[tuple[str, int]] = set()
    reader = SourceReader()
    for growth in (*_over_reruns(recorder), *_through_loops(recorder)):
        device, keys = growth.line.device, _keys(growth)
        size, count = (sum(live[key][column] for key in keys) for column in (0, 1))
        # One that has since been cleaned up is no longer a leak.
        if size * 2 <= growth.first + growth.last or keys & taken:
            continue
        place, holding = places.place_of(max(growth.sites)), _holder(holdings, growth)
        if growth.grows_with == "re-runs" or (
            count >= MIN_RUNS and not _is_being_built(reader, place, holding)
        ):
            taken |= keys
            # A turn that leaves a graph behind leaves many blocks.
            graphs = sum(each.holder.graphs for each in _parts_of(holding, holdings))
            runs = growth.runs or (graphs if graphs >= MIN_RUNS else count)
            per_run = growth.per_run or size // runs
            found.append((_leak(place, device, per_run, size, runs, growth.grows_with, holding), holding))
    for leak, holding in _in_quick_loops(holdings):
        if taken.isdisjoint(keys := {(leak.device, site) for site in holding.sites}):
            taken |= keys
            found.append((leak, holding))
    explained = {leak.device for leak, _ in found if leak.grows_with == "re-runs"}
    for leak in _in_pools_without_lines(recorder):
        if leak.device not in explained:
            holding = _lineless_holder(holdings, leak)
            found.append((replace(leak, holder=holding.container if holding else None), holding))
    return sorted(found, key=lambda each: -each[0].bytes)


def _parts_of(holding: Holding | None, holdings: list[Holding]) -> list[Holding]:
    """A container of a few items has a row for each."""
    if holding is None or holding.holder.graphs >= MIN_RUNS:
        return [holding] if holding else []
    place = holding.container, holding.holder.device
    return [each for each in holdings if (each.container, each.holder.device) == place]


def _leak(
    place: Place, device: str, per_run: int, size: int, runs: int, way: _Way, holding: Holding | None
) -> Leak:
    name = holding.container if holding else None
    return Leak(
        **vars(place),
        device=device,
        bytes_per_run=per_run,
        bytes=size,
        runs=runs,
        grows_with=way,
        holder=name,
    )


def _is_being_built(reader: SourceReader, place: Place, holding: Holding | None) -> bool:
    """Whether the line took a while to make one thing: an import, a model, a data set, or what it assigns."""
    statement = reader.statement_at(place.file, place.line)
    holder = holding.holder if holding else None
    if holder and holder.role in (WEIGHTS, GRADIENTS, OPTIMISER_STATE, KV_CACHE):
        return True
    if _reads_files(place) and (holder is None or holder.role == OTHER):
        return True
    if statement is None or statement.is_import:
        return statement is not None
    store = holding.kept_at if holding and not (holding.is_in_loop or holding.is_in_function) else None
    if store and statement.function and re.search(rf"=.*\b{re.escape(statement.function)}\(", store.source):
        return True  # what a function returns
    is_one_call = holder is None or holder.kind == "result" or holder.graphs == 1
    is_result = not statement.is_in_loop and (
        is_one_call or (holder and holder.variable in statement.assigned)
    )
    return statement.function is None and (
        bool(is_result) or (holder is not None and holder.kind == "module")
    )


def _reads_files(place: Place | None) -> bool:
    return bool(place and re.search(r"\b(load\w*|(im)?read(_\w+)?|open|fromfile)\(", place.source))


def _in_quick_loops(holdings: list[Holding]) -> Iterator[tuple[Leak, Holding]]:
    """A loop can be over before the ledger has seen a trend. What it left behind still shows one."""
    for holding in sorted(holdings, key=lambda each: each.holder.inside is None):
        holder, place = holding.holder, holding.kept_at
        is_pile = holding.is_in_loop and holder.type_name == "list"
        # Slices of one array add no block.
        is_pile = is_pile and min(holder.arrays, holder.count) >= MIN_QUICK_TURNS
        is_pile = is_pile and holder.role == OTHER and holder.bytes >= LEAST_BYTES
        is_pile = is_pile and not _reads_files(holder.origin)
        if (
            place
            and holder.kind in ("variable", "frame")
            and (is_pile or (holder.graphs >= MIN_RUNS and holder.graph_bytes))
        ):
            turns = holder.graphs if holder.graphs >= MIN_RUNS else holder.arrays
            yield (
                _leak(place, holder.device, holder.bytes // turns, holder.bytes, turns, "loop", holding),
                holding,
            )


def _keys(growth: _Growth) -> set[tuple[str, int]]:
    return {(growth.line.device, site) for site in growth.sites}


def _line(device: str, site: int) -> _Line:
    place = places.place_of(site)
    # A name or a path is often all that changes from run to run.
    source = re.sub(r"'[^']*'|\"[^\"]*\"", "''", place.source)
    return _Line(device, place.function, source or f"{place.file}:{place.line}")


def _over_reruns(recorder: Recorder) -> Iterator[_Growth]:
    """Runs are of the same cell if they start with the same line."""
    lines: dict[tuple[int, int], _Line] = {}
    sites: dict[tuple[str, _Line], set[int]] = defaultdict(set)
    history: dict[tuple[str, _Line], list[int]] = defaultdict(list)
    for run in list(recorder.cells.finished):
        held = {(usage.device, usage.site): usage.held for usage in run.sites()}
        ran: dict[_Line, int] = {}
        for usage in run.sites():
            if usage.allocated and usage.site:
                if (usage.device, usage.site) not in lines:
                    lines[usage.device, usage.site] = _line(recorder.ledger.devices[usage.device], usage.site)
                line = lines[usage.device, usage.site]
                sites[run.cell.title, line].add(usage.site)
                ran[line] = usage.device
        for line, device in ran.items():
            known = sites[run.cell.title, line]
            history[run.cell.title, line].append(
                sum(size for (d, s), size in held.items() if d == device and s in known)
            )
    for (title, line), sizes in history.items():
        steps = [later - earlier for earlier, later in itertools.pairwise(sizes)]
        rising = list(itertools.takewhile(lambda step: step > 0, reversed(steps)))
        if len(rising) + 1 >= MIN_RUNS:
            per_run = int(statistics.median_low(rising))
            first = sizes[-1] - sum(rising)
            yield _Growth(
                line, frozenset(sites[title, line]), "re-runs", first, sizes[-1], per_run, len(rising) + 1
            )


def _in_pools_without_lines(recorder: Recorder) -> Iterator[Leak]:
    """JAX's, say. Its growth can be put down only to a cell, which stands under its first line."""
    ledger = recorder.ledger
    for device in {pool.device for pool in ledger.pools if pool.is_polled}:
        used = ledger.used_on(device)
        by_title: dict[str, list[tuple[int, DeviceUsage]]] = defaultdict(list)
        for run in list(recorder.cells.finished):
            by_title[run.cell.title] += [
                (run.cell.execution_count, u) for u in run.devices if u.device == device
            ]
        for title, runs in by_title.items():
            rising = list(itertools.takewhile(lambda run: run[1].net > 0, reversed(runs)))
            nets = [usage.net for _, usage in rising]
            if len(rising) >= MIN_RUNS and used * 2 > rising[0][1].end + rising[-1][1].start:
                yield Leak(
                    **vars(Place(file="", line=1, source=title, function="<module>", cell=rising[0][0])),
                    device=device,
                    bytes_per_run=int(statistics.median_low(nets)),
                    bytes=sum(nets),
                    runs=len(nets),
                    grows_with="re-runs",
                    holder=None,
                )


def _lineless_holder(holdings: list[Holding], leak: Leak) -> Holding | None:
    """Of the containers that have a block for each run, the one nearest in size to the growth."""
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    suspects = [each for each in holdings if each.holder.device == leak.device and not each.sites]
    for each in suspects:
        sizes[each.container] += each.holder.bytes
        counts[each.container] += each.holder.count
    suspects = [each for each in suspects if counts[each.container] >= leak.runs]
    return min(suspects, key=lambda each: abs(sizes[each.container] - leak.bytes), default=None)


def _through_loops(recorder: Recorder) -> Iterator[_Growth]:
    runs = list(recorder.cells.finished)
    ends = [run.end for run in runs]
    for number, device in enumerate(list(recorder.ledger.devices)):
        # By the cell's place in `runs` and the site: when the line's floor reached a new high, and which.
        highs: dict[tuple[int, int], list[tuple[float, int]]] = defaultdict(list)
        last_seen: dict[int, float] = {}
        for time, lines in recorder.ledger.line_floors(device):
            run = bisect.bisect_left(ends, time)
            last_seen[run] = time
            floors: Counter[int] = Counter()
            for site, size in lines:
                floors[places.users_site(site)] += size
            for site, size in floors.items():
                if site and (not highs[run, site] or size > highs[run, site][-1][1]):
                    highs[run, site].append((time, size))
        for (run, site), steps in highs.items():
            (start, first), (end, last) = steps[0], steps[-1]
            if len(steps) <= MIN_STEPS or end - start < MIN_SECONDS:
                continue
            # A bounded cache fills and levels off, while its line goes on allocating and freeing.
            levelled_off = last_seen[run] - end > (end - start) / 3
            usages = (
                [u for u in runs[run].sites() if (u.device, u.site) == (number, site)]
                if run < len(runs)
                else []
            )
            if not levelled_off or any(usage.allocated <= usage.held for usage in usages):
                yield _Growth(_line(device, site), frozenset([site]), "loop", first, last)


def _holder(holdings: list[Holding], growth: _Growth) -> Holding | None:
    """The smallest that reaches most of the line's blocks. Cells' results count as one."""
    on_device = [each for each in holdings if each.holder.device == growth.line.device]
    shares = [sum(each.sites[site] for site in growth.sites) for each in on_device]
    in_results = sum(share for each, share in zip(on_device, shares, strict=True) if each.container == "Out")
    shares = [
        in_results if share and each.container == "Out" else share
        for each, share in zip(on_device, shares, strict=True)
    ]
    reaching = [each for each, share in zip(on_device, shares, strict=True) if 3 * share > 2 * max(shares)]
    return min(reaching, key=lambda each: (each.holder.bytes, len(each.container)), default=None)
