"""Joins each holder with the line that stores into it, as the user's source gives it."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any

from gpunb._explain.advice.facts import MODEL_PARTS, Holding, Pressure, Situation, stored_name
from gpunb._explain.heap.findings import HolderFinding
from gpunb._explain.holders import Inventory, native_row
from gpunb._explain.source import MAX_CELLS, SourceReader
from gpunb._explain.statements import Statement
from gpunb._ledger.blocks import LiveBlock
from gpunb._record import places
from gpunb._record.recorder import Recorder
from gpunb._reports.holders import Holder
from gpunb._reports.place import Place
from gpunb._reports.profile import OTHER

#: Of each device, only the largest holders are looked into, each by a sample of its blocks.
MAX_HOLDINGS = 200
_SAMPLE = 200


def read_holdings(recorder: Recorder, inventory: Inventory, cell: int | None = None) -> list[Holding]:
    """Largest first. What ``cell`` made counts as fresh."""
    reader, taken, holdings = SourceReader(), Counter[str](), []
    findings: dict[int, HolderFinding] = {}
    samples: dict[bytes, list[LiveBlock]] = {}
    described = inventory.described if cell is None else _with_models_joined(inventory)
    for holder, finding in sorted(described, key=lambda pair: -pair[0].bytes):
        taken[holder.device] += 1
        if taken[holder.device] > MAX_HOLDINGS:
            continue
        if (same := finding.reaches.to_bytes()) not in samples:
            indexes = finding.reaches.indexes()
            keys = (inventory.census.table[index].key for index in indexes[:: len(indexes) // _SAMPLE + 1])
            samples[same] = list(filter(None, map(recorder.ledger.find_block, keys)))
        blocks = [block for block in samples[same] if block.pool.device == holder.device]
        container = "Out" if finding.kind == "result" else finding.container or finding.name
        container = holder.expression if holder.adapters and holder.expression else container
        holdings.append(_holding(holder, finding, container, blocks, reader, cell))
        findings[id(holder)] = finding
    return [
        *(_joined(items, inventory, findings) for items in _group_items(holdings)),
        *(Holding(native_row(each), each.name) for each in inventory.native_holdings),
    ]


def _with_models_joined(inventory: Inventory) -> list[tuple[Holder, HolderFinding]]:
    """One row for a container of models. Its items overlap, as an optimiser reaches its model's weights."""
    groups: dict[str, list[HolderFinding]] = defaultdict(list)
    for holder, finding in inventory.described:
        name = finding.container
        if holder.role in MODEL_PARTS and name and name.isidentifier() and finding.inside is None:
            groups[name].append(finding)
    rows, joined = [], set[int]()
    for name, items in groups.items():
        if any(not re.fullmatch(rf"{name}\[[^\[\]]+\]", each.name) for each in items):
            joined.update(map(id, items))
            reaches = reduce(or_, (each.reaches for each in items))
            frees = reduce(or_, (each.frees for each in items))
            arrays = dict(sum((Counter(each.arrays) for each in items), Counter[str]()))
            whole = HolderFinding(name, items[0].kind, reaches, frees, variable=name, arrays=arrays)
            rows += [(row, whole) for row in inventory.rows_of(whole)]
    return rows + [pair for pair in inventory.described if id(pair[1]) not in joined]


def _group_items(holdings: list[Holding]) -> list[list[Holding]]:
    """A short container has a row for each item. Those that one line made are one holding."""
    groups: dict[object, list[Holding]] = defaultdict(list)
    for each in holdings:
        parent = re.fullmatch(r"(.+)\[[^\[\]:]+\]", each.holder.name.removesuffix("[:]"))
        origin = each.holder.origin if each.holder.kind == "variable" else None
        key = (parent[1], origin.source) if parent and origin else id(each)
        groups[each.holder.device, key].append(each)
    return list(groups.values())


def _joined(items: list[Holding], inventory: Inventory, findings: dict[int, HolderFinding]) -> Holding:
    if len(items) == 1:
        return items[0]
    holders = [each.holder for each in items]
    name = holders[0].name.removesuffix("[:]").rpartition("[")[0]
    summed = ("bytes", "frees", "count", "arrays", "graph_bytes", "graphs", "pinned_bytes", "view_bytes")
    totals: dict[str, Any] = {field: sum(getattr(each, field) for each in holders) for field in summed}
    if totals["graphs"]:
        # Items can share a graph, as an LSTM's two states do.
        reaches = reduce(or_, (findings[id(each)].reaches for each in holders))
        rows = inventory.rows_of(replace(findings[id(holders[0])], reaches=reaches))
        whole = next(row for row in rows if row.device == holders[0].device)
        graphs = max(round(totals["graphs"] * whole.graph_bytes / totals["graph_bytes"]), 1)
        totals |= {"bytes": whole.bytes, "graph_bytes": whole.graph_bytes, "graphs": graphs}
    # From the back, as each deletion moves the items after it.
    names = sorted((each.name for each in holders), key=lambda name: (len(name), name), reverse=True)
    deletion = f"del {', '.join(names)}" if all(each.deletion for each in holders) else None
    holder = replace(
        holders[0], name=name, expression=name, deletion=deletion, shape=None, alias_bytes=0, **totals
    )
    sites = sum((each.sites for each in items), Counter[int]())
    passes = frozenset[int]().union(*(each.passes for each in items))
    return replace(
        items[0], holder=holder, sites=sites, passes=passes, is_fresh=any(each.is_fresh for each in items)
    )


def _holding(
    holder: Holder,
    finding: HolderFinding,
    container: str,
    blocks: list[LiveBlock],
    reader: SourceReader,
    cell: int | None,
) -> Holding:
    if not blocks:
        return Holding(
            holder, container, copy_method=finding.copy_method, is_list_of_arrays=finding.is_list_of_arrays
        )
    name, weight = stored_name(holder), holder.count // _SAMPLE + 1
    sites = Counter(places.users_site(block.site) for block in blocks)
    stores = list(_stores(name, holder, blocks, reader))
    place, statement = next(
        (each for each in stores if each[1].adds_to(name)), stores[0] if stores else (None, None)
    )
    holding = Holding(
        holder,
        container,
        library=max(blocks, key=lambda block: block.size).pool.library,
        kept_at=holder.filled_at or place,
        is_capped=finding.has_max_length,
        loaded_at=_loaded_at(holder, reader),
        is_fresh=sum(block.size * (1 if block.cell == cell else -1) for block in blocks) > 0,
        sites=Counter({site: count * weight for site, count in sites.items()}),
        passes=frozenset(each.forward_pass if each.phase == "forward" else -each.serial for each in blocks),
        length=finding.length,
        copy_method=finding.copy_method,
        is_list_of_arrays=finding.is_list_of_arrays,
    )
    cell_file = reader.cell_files.get(max(block.cell for block in blocks), "")
    return _with_store(holding, place.file, statement, cell_file, reader) if place and statement else holding


def _with_store(
    holding: Holding, file: str, store: Statement, cell_file: str, reader: SourceReader
) -> Holding:
    """``cell_file`` is that of the last cell that added to it."""
    name = stored_name(holding.holder)
    is_added_to = store.adds_to(name)
    filling, loop_file, names = reader.since_reset(name, file, store), file, {name}
    is_reset = filling.loops != store.loops
    if (
        store.function
        and not store.is_in_loop
        and (caller := reader.caller_in_loop(store.function, cell_file))
    ):
        filling, loop_file, names = caller, cell_file, {name, holding.holder.variable or name}
    is_product = is_added_to and filling.is_in_building_loop
    return replace(
        holding,
        is_in_loop=is_added_to and store.is_in_loop,
        is_in_function=is_added_to and store.function not in (None, "forward"),
        loop_file=loop_file,
        loop_lines=filling.loop_lines,
        is_loop_variable=store.is_in_loop and isinstance(store.node, ast.Name | ast.Tuple),
        is_product=is_product,
        is_used_later=is_product
        and (
            is_reset or any(reader.is_used_after(each, loop_file, filling.loop_lines[-1]) for each in names)
        ),
        is_capped=holding.is_capped or (is_added_to and reader.caps(name, file, store)),
        is_overwritten=store.overwrites_item_of(name) or (is_reset and not filling.loops),
        is_keyed=bool(store.function) and isinstance(store.node, ast.Assign) and not store.is_in_loop,
        is_rejoined=name in store.assigned and store.joins(name) and store.is_in_loop,
        is_carried=store.carries(name),
        is_backpropagated=name in reader.backpropagated(file),
    )


def _loaded_at(holder: Holder, reader: SourceReader) -> Place | None:
    origin, variable = holder.origin, holder.variable
    if not (origin and variable and holder.role == OTHER and re.search(r"\bload(_file)?\(", origin.source)):
        return None
    loads = [
        (file, each)
        for cell, file in reversed(reader.cell_files.items())
        if cell >= (origin.cell or 0)
        for each in reader.statements(file)
        if "load_state_dict" in each.mentions and variable in each.read
    ]
    if not loads or any(each.is_in_loop or each.function for _, each in loads):
        return None
    # Of a checkpoint's parts, only those that were loaded are copies.
    paths = (path for _, each in loads for path in each.arguments_of("load_state_dict"))
    if not any(holder.name == path or holder.name.startswith(f"{path}[") for path in paths):
        return None
    return places.place(loads[-1][0], loads[-1][1].line, "<module>")


def _stores(
    name: str, holder: Holder, blocks: list[LiveBlock], reader: SourceReader
) -> Iterator[tuple[Place, Statement]]:
    """One for each file that made some of the blocks, and for the cell that ran last among them."""
    newest = max(blocks, key=lambda block: block.serial)
    sites = [places.site(places.users_site(block.site)) for block in (newest, *blocks) if block.site]
    starts = {site.file: site.line for site in reversed(sites)}
    starts.setdefault(reader.cell_files.get(newest.cell, ""), 1)
    for file, line in starts.items():
        if statement := reader.store_into(name, file, line):
            yield places.place(file, statement.line, statement.function or "<module>"), statement
            if name in statement.assigned and statement.line <= line <= statement.last_line:
                return  # that line made it whole, so another cell's variable only shares the name
    # A hook or a callback makes nothing itself, so no block leads to its cell.
    for file in islice(reader.cell_files.values(), MAX_CELLS) if holder.arrays > 1 else ():
        statement = reader.store_into(name, file, 1)
        if statement and statement.function and statement.adds_to(name):
            yield places.place(file, statement.line, statement.function), statement


def situation_on(
    device: str, used: int, inventory: Inventory, holdings: list[Holding], pressure: Pressure | None = None
) -> Situation:
    collectable = inventory.freed_by_collect(hidden=True)
    # What the failed code itself held is no waste: running it again needs that again.
    working = {key for each in inventory.census.findings if each.kind == "traceback" for key in each.frees}
    caches = {key for each in inventory.census.findings if each.kind == "cache" for key in each.frees}
    sizes = {key: inventory.look_up(block)[0] for key, block in collectable.items() if block.device == device}
    return Situation(
        device,
        used,
        tuple(each for each in holdings if each.holder.device == device),
        hidden=sum(sizes.values()),
        hidden_names=tuple(inventory.census.hidden_names),
        hidden_in_use=sum(size for key, size in sizes.items() if pressure and key in working),
        hidden_in_caches=sum(size for key, size in sizes.items() if key in caches),
        pressure=pressure,
    )
