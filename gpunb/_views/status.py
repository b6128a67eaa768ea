"""``%gpumem``."""

from collections.abc import Iterator, Sequence

from gpunb._reports.devices import HOST, PINNED
from gpunb._reports.holders import OtherProcess
from gpunb._reports.status import DeviceStatus, PoolStatus, Status
from gpunb._views import outside
from gpunb._views.parts import Bar, Column, Heading, Note, Part, Row, Segment, Table
from gpunb._views.style import GREY, LIGHT_GREY, color, shorten, size

MAX_CHILDREN_SHOWN = 8

_COLUMNS = (Column("pool"), Column("used", "number"), Column("cached", "number"), Column("peak", "number"))


def describe(status: Status) -> Iterator[Part]:
    for device in status.devices:
        pools = [pool for pool in status.pools if pool.device == device.device]
        yield from describe_device(device, pools, [x for x in status.children if x.device == device.device])
        yield from outside.describe_changes([c for c in status.outside_changes if c.device == device.device])
    if any(device.outside_pools and device.device != HOST for device in status.devices):
        yield Note(outside.WHAT_CARDS_KEEP)
    for note in status.notes:
        yield Note(note, "warning")


def fullness(used: int | None, total: int | None) -> str:
    if used is None or not total:
        return size(total) if total else ""
    return f"{size(used)} of {size(total)} in use ({used / total:.0%})"


def describe_device(
    device: DeviceStatus, pools: Sequence[PoolStatus], children: Sequence[OtherProcess] = ()
) -> Iterator[Part]:
    yield Heading(device.device, "  ".join(filter(None, [device.name, fullness(device.used, device.total)])))
    if device.parked:
        yield Note(f"Parked: {size(device.parked)}, with these pools, is in RAM until it resumes.", "warning")
    if not pools and device.used == 0:
        return
    rows, segments = [], []
    for index, pool in enumerate(pools):
        label = pool.label + (f", limit {size(pool.limit)}" if pool.limit else "")
        rows.append(
            Row((label, size(pool.used), size(pool.cached), size(pool.peak, pool.bound)), (), color(index))
        )
        segments.append(Segment(f"{pool.label}: {size(pool.used)} used", pool.used or 0, color(index)))
        segments.append(
            Segment(f"{pool.label}: {size(pool.cached)} cached", pool.cached or 0, color(index), True)
        )
    if device.parked:
        segments.clear()
    if children:
        theirs, shade = sum(child.bytes or 0 for child in children), color(len(pools))
        label = f"{len(children):,} {'child' if len(children) == 1 else 'children'} of this kernel"
        rows.append(Row((label, size(theirs, "lower"), "", ""), (), shade))
        for child in children[:MAX_CHILDREN_SHOWN]:
            name = f"{shorten(child.command or '', 40)}, pid {child.pid}"
            rows.append(Row((name, size(child.bytes, "lower"), "", ""), (), "transparent"))
        segments.append(Segment(f"{label}: {size(theirs, 'lower')}", theirs, shade))
    if device.device != PINNED:
        for label, nbytes, grey in (
            ("outside pools", device.outside_pools, GREY),
            ("other processes", device.other_processes, LIGHT_GREY),
        ):
            rows.append(Row((label, size(nbytes), "", ""), (), grey))
            segments.append(Segment(f"{label}: {size(nbytes)}", nbytes or 0, grey))
    if device.device == HOST:
        rows.append(Row(("this process in all", size(device.process), "", ""), (), "transparent"))
    if total := max(device.total or 0, sum(segment.size for segment in segments)):
        yield Bar(segments, total)
    yield Table(_COLUMNS, rows)
    if device.reason:
        yield Note(f"Unknown because {device.reason}.")
