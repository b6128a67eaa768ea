"""``holders()``: a census of the heap, joined with what the ledger knows of each block."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from gpunb._devices.processes import other_processes
from gpunb._explain.heap.blocks import Blocks, Tally, Total
from gpunb._explain.heap.census import take_census
from gpunb._explain.heap.findings import Census, HolderFinding
from gpunb._libraries.roles import BlockId, NativeHolding
from gpunb._record import places
from gpunb._record.recorder import Recorder
from gpunb._reports.devices import display_order
from gpunb._reports.holders import GRAPHS, Coverage, Holder, Holders, Orphan, SharedHold
from gpunb._reports.place import Place
from gpunb._reports.profile import LIBRARY_CACHES, PeakPart

MAX_ORPHANS = 10


class Birth(NamedTuple):
    """Where a block came from."""

    #: The user's line.
    site: int
    cell: int
    thread: int


class _Traits(NamedTuple):
    """What a row tells of a block."""

    device: str
    birth: Birth | None
    purpose: str
    is_pinned_by_views: bool
    has_lines: bool


class Inventory:
    def __init__(self, recorder: Recorder, census: Census | None = None) -> None:
        recorder.reconcile()
        self._recorder = recorder
        self._thread_names = {thread.native_id: thread.name for thread in threading.enumerate()}
        self._births: dict[int, tuple[int, Birth | None]] = {}
        self._places: dict[Birth, Place] = {}
        self.census = census or take_census(recorder)

    def look_up(self, block: BlockId) -> tuple[int, Birth | None]:
        """Its size as the pool counts it, and its birth unless that was before recording."""
        if block.key not in self._births:
            self._births[block.key] = block.size, None
            if entry := self._recorder.ledger.find_block(block.key):
                birth = Birth(places.users_site(entry.site), entry.cell, entry.thread)
                self._births[block.key] = entry.size, birth
        return self._births[block.key]

    @cached_property
    def native_holdings(self) -> list[NativeHolding]:
        return self._recorder.native_holdings()

    @cached_property
    def _traits(self) -> list[_Traits]:
        census = self.census
        return [
            _Traits(
                block.device, self.look_up(block)[1], purpose, index in census.used_by_views, block.has_lines
            )
            for index, (block, purpose) in enumerate(zip(census.table, census.purposes, strict=True))
        ]

    @cached_property
    def _tally(self) -> Tally[_Traits]:
        return Tally(self._traits, (self.look_up(block)[0] for block in self.census.table))

    @cached_property
    def _tally_of_views(self) -> Tally[str]:
        used, table = self.census.used_by_views, self.census.table
        return Tally((block.device for block in table), (used.get(index, 0) for index in range(len(table))))

    def sizes(self, blocks: Mapping[int, BlockId]) -> Counter[str]:
        """By device."""
        sizes: Counter[str] = Counter()
        if isinstance(blocks, Blocks):
            for traits, total in self._tally(blocks).items():
                sizes[traits.device] += total.bytes
        else:
            for block in blocks.values():
                sizes[block.device] += self.look_up(block)[0]
        return sizes

    def parts(self, device: str) -> Counter[str]:
        """The bytes that have a holder, by what they are for. Each block counts once."""
        parts: Counter[str] = Counter()
        for traits, total in self._tally(self.census.found).items():
            parts[traits.purpose] += total.bytes * (traits.device == device)
        return +parts

    def place(self, birth: Birth) -> Place:
        if birth not in self._places:
            self._places[birth] = places.place_in_cell(birth.site, birth.cell)
        return self._places[birth]

    def rows(self, findings: Iterable[HolderFinding] | None = None) -> list[Holder]:
        """Those of the whole census, unless ``findings`` are given. Largest first."""
        if findings is None:
            rows = [*map(native_row, self.native_holdings), *(row for row, _ in self.described)]
        else:
            rows = [row for finding in findings for row in self.rows_of(finding)]
        return sorted(rows, key=lambda row: (-row.bytes, -row.frees, row.hidden, len(row.name)))

    @cached_property
    def described(self) -> list[tuple[Holder, HolderFinding]]:
        """Each row of the whole census, with its finding."""
        return [(row, finding) for finding in self.census.findings for row in self.rows_of(finding)]

    def rows_of(self, finding: HolderFinding) -> Iterator[Holder]:
        """One for each device."""
        by_device: dict[str, dict[_Traits, Total]] = defaultdict(dict)
        for traits, total in self._tally(finding.reaches).items():
            by_device[traits.device][traits] = total
        return (self._row(finding, device, totals) for device, totals in by_device.items())

    def _row(self, finding: HolderFinding, device: str, totals: dict[_Traits, Total]) -> Holder:
        births: Counter[Birth | None] = Counter()
        pinned: Counter[Birth | None] = Counter()
        parts: Counter[str] = Counter()
        for traits, total in totals.items():
            births[traits.birth] += total.bytes
            parts[traits.purpose] += total.bytes
            if traits.is_pinned_by_views:
                pinned[traits.birth] += total.bytes
        birth = _largest(births)
        sharing = finding.sharings.get(device)
        shared = self.sizes((sharing.frees & finding.reaches) - finding.frees)[device] if sharing else 0
        return Holder(
            finding.name,
            device,
            births.total(),
            self.sizes(finding.frees)[device],
            finding.kind,
            sum(total.blocks for total in totals.values()),
            finding.shape,
            finding.dtype,
            self._origin(birth),
            self._thread_name(birth.thread) if birth else None,
            finding.note,
            is_older=birth is None and all(traits.has_lines for traits in totals if traits.birth is None),
            expression=finding.expression,
            deletion=finding.deletion,
            variable=finding.variable,
            type_name=finding.type_name,
            inside=finding.inside,
            members=finding.members,
            filled_at=finding.filled_at,
            arrays=finding.arrays.get(device, 0),
            parts=tuple(PeakPart(device, *part) for part in parts.most_common()),
            role=parts.most_common(1)[0][0],
            adapters=finding.adapters,
            graph_bytes=parts[GRAPHS],
            graphs=finding.graphs if parts[GRAPHS] else 0,
            pinned_bytes=pinned.total(),
            view_bytes=self._tally_of_views(finding.reaches)[device].bytes if pinned else 0,
            pinned_origin=self._origin(_largest(pinned)),
            aliases=sharing.variables if sharing and shared else (),
            alias_bytes=shared,
            needs_hidden=bool(sharing and shared and sharing.needs_hidden),
        )

    def _origin(self, birth: Birth | None) -> Place | None:
        return self.place(birth) if birth and birth.site else None

    def freed_by_collect(self, hidden: bool) -> Blocks:
        freed = self.census.freed_by_hidden if hidden else Blocks(self.census.table)
        for finding in self.census.findings:
            if finding.kind in ("garbage", "cache") and finding.is_releasable:
                freed |= finding.frees
        return freed

    def shared(self) -> Iterator[SharedHold]:
        for variables, needs_hidden, frees in self.census.sharings:
            for device, size in self.sizes(frees).items():
                yield SharedHold(variables, needs_hidden, device, size)

    def coverage(self) -> Iterator[Coverage]:
        ledger = self._recorder.ledger
        unclaimed: dict[str, Counter[Birth]] = defaultdict(Counter)
        for group in ledger.block_groups():
            birth = Birth(places.users_site(group.site), group.cell, group.thread)
            unclaimed[group.pool.device][birth] += group.size
        # In use, but in none of the ledger's blocks: older memory, and that of libraries without events.
        older: Counter[str] = Counter()
        lineless: Counter[str] = Counter()
        for probe in ledger.pools:
            (lineless if probe.is_polled else older)[probe.device] += ledger.usage(probe).used
        older.subtract({device: births.total() for device, births in unclaimed.items()})
        for block in self.census.found.values():
            size, known = self.look_up(block)
            if known:
                unclaimed[block.device][known] -= size
            elif not block.has_lines:
                lineless[block.device] -= size
            elif block.is_counted:
                older[block.device] -= size
        found = self.sizes(self.census.found)
        for holding in self.native_holdings:
            found[holding.device] += holding.cached
            for key in holding.blocks.keys() - self.census.found.keys():
                size, known = self.look_up(BlockId(key, holding.device, key, holding.blocks[key], True))
                found[holding.device] += size
                if known:
                    unclaimed[holding.device][known] -= size
                else:
                    older[holding.device] -= size
        for device in sorted({*found, *older, *lineless}, key=display_order):
            orphans = +unclaimed[device]
            largest = tuple(
                Orphan(self.place(birth), self._thread_name(birth.thread), size)
                for birth, size in orphans.most_common(MAX_ORPHANS)
            )
            not_found = orphans.total() + max(lineless[device], 0)
            if found[device] or not_found or older[device] > 0:
                yield Coverage(device, found[device], not_found, max(older[device], 0), largest)

    def _thread_name(self, native_id: int) -> str | None:
        if native_id == os.getpid():
            return None
        return self._thread_names.get(native_id) or f"thread {native_id}, which has ended"

    def report(self) -> Holders:
        rows, shared, coverage = self.rows(), tuple(self.shared()), tuple(self.coverage())
        processes, mapped = tuple(other_processes()), tuple(self.census.mapped)
        return Holders(tuple(rows), shared, coverage, processes, self.census.partial, mapped=mapped)


def native_row(holding: NativeHolding) -> Holder:
    return Holder(
        holding.name,
        holding.device,
        holding.size,
        holding.size,
        "cache",
        len(holding.blocks),
        note=holding.obstacle or "`%gpumem gc` frees them",
        deletion=holding.cure,
        parts=(PeakPart(holding.device, LIBRARY_CACHES, holding.size),),
        role=LIBRARY_CACHES,
    )


def _largest(births: Counter[Birth | None]) -> Birth | None:
    return max(births, key=births.__getitem__, default=None)
