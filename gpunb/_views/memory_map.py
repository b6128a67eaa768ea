"""``%gpumem map``."""

import itertools
from collections.abc import Iterator

from gpunb._reports.memory_map import MappedBlock, MappedSegment, MemoryMap
from gpunb._views.parts import Bar, Column, Figure, Heading, Note, Part, Row, Segment, Table
from gpunb._views.style import color, shorten, size

MAX_SEGMENTS_SHOWN = 12
#: Wholly used or wholly cached.
MAX_PLAIN_SEGMENTS_SHOWN = 5
MAX_STREAMS_SHOWN = 10
#: Beyond this, neighbouring blocks are drawn as one.
MAX_BLOCKS_DRAWN = 200
_STRIP_WIDTH = 30


def describe(report: MemoryMap) -> Iterator[Part]:
    if not report.segments:
        yield Note("No pool holds a segment.")
    for device, group in itertools.groupby(report.segments, lambda segment: segment.device):
        segments = list(group)
        used, cached = sum(each.used for each in segments), sum(each.cached for each in segments)
        count = "1 segment" if len(segments) == 1 else f"{len(segments):,} segments"
        yield Heading(device, f"{count}: {size(used)} used (solid), {size(cached)} cached")
        pinned = sum(bool(each.used and each.cached) for each in segments)
        shown = segments[: min(pinned + MAX_PLAIN_SEGMENTS_SHOWN, MAX_SEGMENTS_SHOWN)]
        for segment in shown:
            yield Bar(
                list(_spans(segment)), max(each.size for each in shown), _caption(segment), has_track=False
            )
            yield Figure("", f"{_strip(segment)}  {_caption(segment)}")
        if rest := segments[len(shown) :]:
            yield Note(f"{len(rest):,} more segments hold {size(sum(each.size for each in rest))}.")
        streams = [each for each in report.streams if each.device == device]
        if len(streams) > 1 or any(each.stream for each in streams):
            yield Note("Only the stream that freed a block can reuse it:")
            rows = [
                Row((_stream_name(each.stream), size(each.cached))) for each in streams[:MAX_STREAMS_SHOWN]
            ]
            if others := streams[MAX_STREAMS_SHOWN:]:
                rows.append(Row((f"{len(others):,} more", size(sum(each.cached for each in others)))))
            yield Table((Column("stream"), Column("cached", "number")), rows)
    for note in report.notes:
        yield Note(note)


def _stream_name(handle: int) -> str:
    return "default" if handle == 0 else "a thread's default" if handle < 0 else hex(handle)


def _name(block: MappedBlock) -> str:
    where = f", from {block.origin.where}" if block.origin else ""
    return f"{shorten(block.holder or 'a block', 50)} ({size(block.size)}{where})"


def _caption(segment: MappedSegment) -> str:
    if not segment.blocks:
        return f"{size(segment.size)}, all cached"
    largest = sorted(segment.blocks, key=lambda block: -block.size)
    names = ", ".join(map(_name, largest[:2])) + (
        f" and {len(largest) - 2:,} more" if len(largest) > 2 else ""
    )
    state = "is cached, in pages that can go back, beside" if segment.is_paged else "is pinned by"
    return f"{size(segment.cached)} of {size(segment.size)} {state} {names}" if segment.cached else names


def _spans(segment: MappedSegment) -> Iterator[Segment]:
    if len(segment.blocks) > MAX_BLOCKS_DRAWN:
        for is_used, run in itertools.groupby(_occupancy(segment, MAX_BLOCKS_DRAWN)):
            width = len(list(run)) * segment.size / MAX_BLOCKS_DRAWN
            yield Segment("live blocks" if is_used else "cached", width, color(0), not is_used)
        return
    reached = 0
    for index, block in enumerate(segment.blocks):
        yield Segment(f"{size(block.offset - reached)} cached", block.offset - reached, color(0), True)
        yield Segment(
            _name(block), block.size, color((1, 5)[index % 2] if segment.cached else (0, 4)[index % 2])
        )
        reached = block.offset + block.size
    yield Segment(f"{size(segment.size - reached)} cached", segment.size - reached, color(0), True)


def _occupancy(segment: MappedSegment, cells: int) -> list[bool]:
    used = [False] * cells
    for block in segment.blocks:
        first, last = (
            offset * cells // segment.size for offset in (block.offset, block.offset + block.size - 1)
        )
        used[first : last + 1] = [True] * (last + 1 - first)
    return used


def _strip(segment: MappedSegment) -> str:
    return "".join("█" if used else "·" for used in _occupancy(segment, _STRIP_WIDTH))
