"""``%gpumem --dask`` and ``%gpumem gc --dask``."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpunb._reports.cluster import ClusterCollection, ClusterStatus, Worker, WorkerPool, WorkerReleased
from gpunb._reports.devices import kind_of
from gpunb._views.parts import Column, Heading, Note, Part, Row, Table
from gpunb._views.status import fullness
from gpunb._views.style import shorten, size
from gpunb._views.timeline.tasks import describe_tasks

#: With more, rows are folded by host.
MAX_ROWS_SHOWN = 24
_HIGHEST_SHOWN = 5

_FIGURES = tuple(Column(title, "number") for title in ("used", "cached", "peak"))


def describe_status(status: ClusterStatus) -> Iterator[Part]:
    yield _heading(status.workers)
    pools = [pool for pool in status.pools if pool.peak or pool.held] or list(status.pools)
    if len(pools) > MAX_ROWS_SHOWN:
        yield from _describe_hosts(pools, status.workers)
        yield Heading("workers", f"the {_HIGHEST_SHOWN} highest pools of {len(pools):,}; `.pools` has all")
        pools = heapq.nlargest(_HIGHEST_SHOWN, pools, key=lambda pool: pool.peak or 0)
    states = {worker.name: worker.state for worker in status.workers if worker.state != "running"}
    rooms = {(each.worker, each.device): fullness(each.used, each.total) for each in status.devices}
    rows = [
        Row(
            (
                shorten(pool.worker, 40),
                pool.device,
                pool.label + (f", limit {size(pool.limit)}" if pool.limit else ""),
                size(pool.used),
                size(pool.cached),
                size(pool.peak, pool.bound),
                states.get(pool.worker) or rooms.get((pool.worker, pool.device), ""),
            )
        )
        for pool in pools
    ]
    yield Table((Column("worker"), Column("device"), Column("pool"), *_FIGURES, Column("whole device")), rows)
    yield from _describe_trouble(status.workers, "Their figures are the last that they gave.")
    for note in status.notes:
        yield Note(note)
    yield from describe_tasks(status.tasks)


def _heading(workers: Sequence[Worker]) -> Heading:
    present = [worker for worker in workers if worker.state != "gone"]
    hosts, gone = len({worker.host for worker in present}), len(workers) - len(present)
    detail = f"{len(present):,} worker{'s' * (len(present) != 1)} on {hosts:,} host{'s' * (hosts != 1)}"
    return Heading("Dask", detail + f", and {gone:,} gone" * bool(gone))


def _describe_hosts(pools: Sequence[WorkerPool], workers: Sequence[Worker]) -> Iterator[Part]:
    hosts = {worker.name: worker.host for worker in workers}
    groups: dict[tuple[str, str], list[WorkerPool]] = defaultdict(list)
    for pool in pools:
        groups[hosts[pool.worker], kind_of(pool.device)].append(pool)
    fullest = sorted(groups, key=lambda key: -sum(pool.used or 0 for pool in groups[key]))
    rows = []
    for host, kind in sorted(fullest[:MAX_ROWS_SHOWN]):
        group = groups[host, kind]
        highest = max(group, key=lambda pool: pool.peak or 0)
        used, cached = sum(pool.used or 0 for pool in group), sum(pool.cached or 0 for pool in group)
        count = f"{len({pool.worker for pool in group}):,}"
        rows.append(Row((host, kind, count, size(used), size(cached), size(highest.peak, highest.bound))))
    figures = (Column("workers", "number"), *_FIGURES[:2], Column("highest peak", "number"))
    yield Table((Column("host"), Column("device"), *figures), rows)
    if len(groups) > MAX_ROWS_SHOWN:
        yield Note(f"The {MAX_ROWS_SHOWN} fullest of {len(groups):,} rows.")


def _describe_trouble(workers: Sequence[Worker], if_silent: str) -> Iterator[Part]:
    troubles: dict[str, list[str]] = defaultdict(list)
    for worker in workers:
        if worker.state in ("not answering", "failed"):
            troubles[worker.reason or ""].append(worker.name)
    for reason, names in list(troubles.items())[:_HIGHEST_SHOWN]:
        listed = shorten(", ".join(names), 200)
        yield Note(f"{listed}: {reason}" if reason else f"Not answering: {listed}. {if_silent}", "warning")


def describe_collection(collection: ClusterCollection) -> Iterator[Part]:
    is_dry = collection.is_dry_run

    def freed(row: WorkerReleased) -> int:
        return (row.would_free or 0) if is_dry else row.freed

    bound = "upper" if is_dry else "exact"
    total = size(sum(map(freed, collection.devices)), bound)
    yield Heading("Dask", f"{'would free' if is_dry else 'freed'} {total}")
    largest = set(heapq.nlargest(MAX_ROWS_SHOWN, collection.devices, key=freed))
    rows = [
        Row((shorten(row.worker, 40), row.device, size(freed(row), bound), size(row.used), size(row.cached)))
        for row in collection.devices
        if row in largest
    ]
    titles = ("would free" if is_dry else "freed", "still used", "still cached")
    yield Table((Column("worker"), Column("device"), *(Column(title, "number") for title in titles)), rows)
    if len(collection.devices) > len(rows):
        yield Note(f"The {len(rows)} largest of {len(collection.devices):,} rows; `.devices` has all.")
    for row in [row for row in collection.devices if row.error][:_HIGHEST_SHOWN]:
        yield Note(f"The cache of {row.worker} {row.device} could not be released: {row.error}", "bad")
    yield from _describe_trouble(collection.workers, "They may still do it later.")
