"""States what a step had in use, from the ledger's blocks at the moment of its failure or its peak."""

from collections import Counter, defaultdict
from typing import NamedTuple

from gpunb._explain.advice.facts import MODEL_PARTS, Pile, Pressure, Request
from gpunb._explain.holders import Inventory
from gpunb._explain.incidents import Incident
from gpunb._explain.room import Room
from gpunb._explain.source import SourceReader
from gpunb._ledger.blocks import GRAD_ENABLED, LiveBlock
from gpunb._ledger.ledger import FailedRequest
from gpunb._libraries.roles import BlockUse, ModelRun
from gpunb._record import places
from gpunb._record.peak_uses import find_uses
from gpunb._record.recorder import Recorder
from gpunb._reports.devices import HOST
from gpunb._reports.holders import Holder
from gpunb._reports.profile import (
    ACTIVATIONS,
    BACKWARD_TEMPORARIES,
    KEPT_RESULTS,
    OTHER,
    WEIGHTS,
    DeviceUsage,
)

#: A line's temporaries are a pile from this many blocks.
_LEAST_PILE = 5
#: Pools round a request up to this.
_ROUNDING = 512
_UNKNOWN_USE = BlockUse(OTHER, None)


class _Uses(NamedTuple):
    by_key: dict[int, BlockUse]
    parts: Counter[str]
    #: The activations alone.
    modules: Counter[str]
    caches: Counter[str]


def _sort(recorder: Recorder, device: str, blocks: list[LiveBlock]) -> _Uses:
    by_key, older = find_uses(recorder, device, blocks)
    uses = _Uses(by_key, Counter(), Counter(), Counter())
    for size, use in older:
        uses.parts[use.part] += size
    for block in blocks:
        use = uses.by_key.setdefault(block.key, _UNKNOWN_USE)
        uses.parts[use.part] += block.size
        uses.caches[use.cache or ""] += block.size
        if use.part == ACTIVATIONS and use.module:
            uses.modules[use.module] += block.size
    return uses


def pressure_of_peak(
    recorder: Recorder, usage: DeviceUsage, blocks: list[LiveBlock], capacity: int, is_limited: bool
) -> Pressure:
    """For a scope that did not fail. ``blocks`` are PyTorch's at its peak."""
    _, parts, modules, caches = _sort(recorder, usage.device, blocks)
    run = recorder.read_run([]) if parts[ACTIVATIONS] or parts[BACKWARD_TEMPORARIES] else None
    if run:
        had_backward = any(block.fate == "freed in backward" for block in blocks)
        run = run._replace(is_training=had_backward, phase="backward" if had_backward else "forward")
        run = _completed(run, usage.device, blocks, parts, had_backward)
    return Pressure(
        capacity,
        is_limited,
        parts=parts,
        modules=modules,
        caches=caches,
        temporaries=usage.peak - usage.end,
        run=run,
    )


def pressure_of_failure(
    recorder: Recorder,
    inventory: Inventory,
    incident: Incident,
    failure: FailedRequest,
    room: Room,
) -> Pressure:
    blocks = failure.blocks
    uses, parts, modules, caches = _sort(recorder, failure.device, blocks)
    cell = recorder.cells.count_at(failure.time)
    own_parts = (ACTIVATIONS, BACKWARD_TEMPORARIES, KEPT_RESULTS, OTHER)
    fresh = [each for each in blocks if each.cell == cell and uses[each.key].part in own_parts]
    lasting = {
        key
        for each in inventory.census.findings
        if each.kind not in ("traceback", "frame")
        for key in each.reaches
    }
    temporaries = [block for block in fresh if block.fate != "alive" or block.key not in lasting]
    run = incident.run and _completed(
        incident.run, failure.device, fresh, parts, "backward" in incident.read_names
    )
    requested = failure.requested or incident.shortage.requested
    others = {pool: usage.cached for pool, usage in failure.pools.items() if pool is not failure.pool}
    other_caches: Counter[str] = Counter()
    preallocated: Counter[str] = Counter()
    for pool, cached in others.items() if room.cached_elsewhere else ():
        other_caches[pool.library] += cached
        preallocated[pool.library] += 0 if pool.can_release else cached
    stranded = room.cached - room.in_graphs if requested and room.is_fragmented(requested) else 0
    return Pressure(
        room.capacity,
        room.is_limited,
        incident.origin,
        _request(requested, incident, run, fresh, failure.module) if requested else None,
        deficit=max((requested or 0) - (room.free or 0) - room.cached, 0) if room.free is not None else 0,
        parts=parts,
        modules=modules,
        caches=caches,
        temporaries=sum(block.size for block in temporaries),
        gone_models=sum(b.size for b in blocks if b.fate != "alive" and uses[b.key].part in MODEL_PARTS),
        new_weights=sum(b.size for b in blocks if b.cell == cell and b.phase == "construction"),
        pile=_pile(
            [b for b in temporaries if b.phase in (None, "other") or uses[b.key].part == KEPT_RESULTS]
        ),
        run=run,
        progress=_progress(run, fresh) if run else 1,
        passes=_passes([b for b in fresh if b.module and uses[b.key].part == ACTIVATIONS]),
        inputs=_inputs(run, fresh if run.is_training else temporaries, uses) if run else 0,
        calls=incident.calls,
        read_names=incident.read_names,
        assigned_names=incident.assigned_names,
        joined_names=incident.joined_names,
        functions_names=incident.functions_names,
        stale_names=incident.stale_names,
        lines=incident.lines,
        is_in_loop=incident.is_in_loop,
        has_graphs_in_gradients=incident.has_graphs_in_gradients,
        merged_rows=incident.merged_rows,
        pool=(failure.pool.library, failure.pool.name) if failure.pool else ("", ""),
        stranded=stranded,
        pinning=_pinning(inventory, failure) if stranded else (),
        other_caches=other_caches,
        preallocated=preallocated,
        other_processes=room.other_processes,
    )


def _completed(
    run: ModelRun, device: str, blocks: list[LiveBlock], parts: Counter[str], calls_backward: bool
) -> ModelRun:
    """Adds what the frames cannot tell: whether a graph is being kept, and a backward pass is to follow."""
    if run.phase not in ("loading", "copying"):
        # Weights on another device, or mapped from a file, take none of this room.
        absent = max(run.weight_bytes - parts[WEIGHTS], 0)
        run = run._replace(weight_bytes=run.weight_bytes - absent, uncounted_bytes=absent * (device == HOST))
    made = (each for each in blocks if each.phase in ("forward", "generation"))
    with_graph = sum(block.size * (1 if block.flags & GRAD_ENABLED else -1) for block in made)
    has_graph = run.phase in ("backward", "optimiser") or (with_graph >= 0 and run.trainable_bytes > 0)
    is_trained = run.is_training or (calls_backward and not run.is_bystander)
    is_training = has_graph and run.phase not in ("loading", "copying") and is_trained
    return run._replace(has_graph=has_graph, is_training=is_training)


def _progress(run: ModelRun, blocks: list[LiveBlock]) -> float:
    """By the furthest layer that was running, or that had made something in the model's last pass."""
    order = {tag: at for at, tag in enumerate(run.layers, 1)}
    made = [each for each in blocks if each.module in order and each.phase == "forward"]
    latest = max((each.forward_pass for each in made), default=0)
    tags = {*run.active, *(each.module for each in made if each.forward_pass == latest)}
    furthest = max((order.get(tag, 0) for tag in tags), default=0)
    return furthest / len(order) if furthest and run.phase == "forward" else 1


def _passes(activations: list[LiveBlock]) -> int:
    """How often the modules with most of the bytes were called. A step may call several models once each."""
    by_module: dict[int, list[LiveBlock]] = defaultdict(list)
    for block in activations:
        by_module[block.module].append(block)
    by_calls: Counter[int] = Counter()
    for blocks in by_module.values():
        by_calls[len({block.forward_pass for block in blocks})] += sum(block.size for block in blocks)
    left = by_calls.total() / 2
    return next((calls for calls in sorted(by_calls) if (left := left - by_calls[calls]) <= 0), 1)


def _inputs(run: ModelRun, blocks: list[LiveBlock], uses: dict[int, BlockUse]) -> int:
    sizes = (block.size for block in blocks if uses[block.key].part == OTHER)
    return next((size for size in sizes if 0 <= size - run.input_bytes < _ROUNDING), 0)


def _request(
    size: int, incident: Incident, run: ModelRun | None, fresh: list[LiveBlock], module: int
) -> Request:
    # A copy in another precision, or one that lacks a row, is alike.
    alike = [block for block in fresh if 0.45 * size <= block.size <= 2.2 * size]
    like_bytes = sum(block.size for block in alike)
    request = Request(size, incident.shortage.shape, incident.shortage.dtype, len(alike), like_bytes)
    if run is None:
        return request
    is_like_layers = any(block.module not in (0, module) for block in alike)
    request = request._replace(is_activation=run.is_in_layer or is_like_layers)
    if known := next((each for each in run.shapes if 0 <= size - each.size < _ROUNDING), None):
        request = request._replace(shape=known.shape, dtype=known.dtype)
    if run.vocabulary and request.shape:
        return request._replace(is_logits=request.shape[-1] == run.vocabulary)
    return request._replace(is_logits=bool(run.vocabulary and size % (2 * run.vocabulary) < _ROUNDING))


def _pile(blocks: list[LiveBlock]) -> Pile | None:
    """The line of a loop or a comprehension that has most of them, if it has the bulk."""
    by_site: dict[int, list[int]] = defaultdict(list)
    for block in blocks:
        by_site[places.users_site(block.site)].append(block.size)
    site, sizes = max(by_site.items(), key=lambda each: sum(each[1]), default=(0, []))
    if not site or sum(size * 10 >= max(sizes) for size in sizes) < _LEAST_PILE:
        return None
    origin = places.place_of(site)
    statement = SourceReader().statement_at(origin.file, origin.line)
    is_repeated = statement and (statement.has_comprehension or statement.is_in_loop)
    return Pile(origin, len(sizes), sum(sizes)) if is_repeated else None


def _pinning(inventory: Inventory, failure: FailedRequest) -> tuple[Holder, ...]:
    """The holders of the blocks in segments that are mostly free, by how much cache those keep."""
    kept: dict[int, int] = {}
    for segment in (failure.pool.segments() if failure.pool else None) or ():
        free = sum(extent.size for extent in segment.extents if extent.key is None)
        if 2 * free >= segment.size:
            kept |= {extent.address: free for extent in segment.extents if extent.key is not None}
    found = []
    for finding in inventory.census.findings:
        weight = max((kept.get(block.address, 0) for block in finding.reaches.values()), default=0)
        if weight * 20 > max(kept.values(), default=0) and finding.kind == "variable":
            found += [(weight, row) for row in inventory.rows_of(finding) if row.device == failure.device]
    return tuple(row for _, row in sorted(found, key=lambda each: -each[0]))
