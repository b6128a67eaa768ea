"""``collect()``: collect garbage, release every cache, and measure what came back."""

import gc
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from gpunb._actions.cycles import break_cycles
from gpunb._devices.gate import gate
from gpunb._explain.heap.blocks import Blocks
from gpunb._explain.heap.census import find_blocks, find_hidden
from gpunb._explain.holders import Inventory, native_row
from gpunb._libraries.roles import BlockId
from gpunb._record import outside
from gpunb._record.recorder import Recorder
from gpunb._record.session import Session
from gpunb._reports.collection import Collection, Released
from gpunb._reports.devices import HOST, display_order
from gpunb._reports.outside import NOTABLE_BYTES


class _Totals(NamedTuple):
    used: Counter[str]
    cached: Counter[str]


def collect(session: Session, hidden: bool, dry_run: bool) -> Collection:
    if not dry_run:
        gate.refuse_if_parked()
    with session.borrowed() as recorder:
        census, references = find_hidden(recorder)
        inventory = Inventory(recorder, census)
        stuck = tuple(
            row for each in census.findings if not each.is_releasable for row in inventory.rows_of(each)
        )
        hidden_sizes = inventory.sizes(census.freed_by_hidden)
        going = inventory.freed_by_collect(hidden)

        before, outside_before = _totals(recorder), recorder.outside.read()
        errors: dict[str, str] = {}
        if dry_run:
            gone = going
        else:
            if hidden:
                references.drop()
            object_arrays = references.object_arrays
            del references
            gc.collect()
            break_cycles(object_arrays)
            errors = recorder.clear_library_caches() | recorder.release_caches()
            gone = going - _survivors(recorder, inventory, going)
        # Graphs that were garbage have gone by now.
        holdings = recorder.native_holdings()
        stuck += tuple(native_row(each) for each in holdings if each.obstacle)
        clearable: Counter[str] = Counter()
        in_graphs: Counter[str] = Counter()
        for holding in holdings:
            clearable[holding.device] += 0 if holding.obstacle else holding.size
            in_graphs[holding.device] += holding.cached
        recorder.reconcile()
        grown = outside.growth(outside_before, recorder.outside.read())
        # Memory that is in no pool's count, such as a borrowed buffer, is known to the census alone.
        uncounted = inventory.sizes(_uncounted(inventory, gone))
        after = (
            _Totals(before.used + uncounted - inventory.sizes(gone) - clearable, in_graphs.copy())
            if dry_run
            else _totals(recorder)
        )
        # Earlier tracebacks are garbage. They go in any case, and explain the rest of what was freed.
        listed = gone if hidden else gone | census.freed_by_hidden
        holders = tuple(
            row
            for row in inventory.rows(
                replace(each, frees=each.reaches & listed)
                for each in census.findings
                if each.kind not in ("cache", "frame") and each.is_releasable
            )
            if row.frees
        )
        kept: Counter[str] = Counter()
        for pool in recorder.ledger.pools:
            kept[pool.device] += 0 if pool.can_release else recorder.pool_status(pool).cached or 0
        if dry_run:
            after.cached.update(kept)
        devices = sorted({*recorder.ledger.devices, *uncounted}, key=display_order)

    def row(device: str) -> Released:
        # Another thread may have allocated meanwhile, so neither can go below zero.
        garbage = before.used[device] + uncounted[device] - after.used[device]
        freed = max(garbage + before.cached[device] - after.cached[device], 0)
        fall = -(grown[device].bytes or 0) - uncounted[device] if device in grown else 0
        return Released(
            device,
            freed=0 if dry_run else freed,
            garbage=max(garbage, 0),
            used=after.used[device],
            cached=after.cached[device],
            error=errors.get(device),
            hidden=hidden_sizes[device],
            preallocated=kept[device],
            in_graphs=in_graphs[device],
            would_free=freed if dry_run else None,
            outside=fall if fall >= NOTABLE_BYTES else 0,
        )

    return Collection(tuple(map(row, devices)), holders, stuck, includes_hidden=hidden, is_dry_run=dry_run)


def _survivors(recorder: Recorder, inventory: Inventory, going: Blocks) -> Blocks:
    """A destructor, or C code, can keep what the heap's references said would go."""
    table = inventory.census.table
    known = {index for index in going.indexes() if inventory.look_up(table[index])[1]}
    found = find_blocks(recorder) if len(known) < len(going) else set()
    return Blocks.of(
        table,
        (
            index
            for index in going.indexes()
            if (recorder.ledger.find_block(table[index].key) if index in known else table[index] in found)
        ),
    )


def _uncounted(inventory: Inventory, blocks: Blocks) -> dict[int, BlockId]:
    return {key: b for key, b in blocks.items() if b.device == HOST and inventory.look_up(b)[1] is None}


def _totals(recorder: Recorder) -> _Totals:
    recorder.reconcile()
    totals = _Totals(Counter(), Counter())
    for pool in map(recorder.pool_status, recorder.ledger.pools):
        totals.used[pool.device] += pool.used or 0
        totals.cached[pool.device] += pool.cached or 0
    return totals
