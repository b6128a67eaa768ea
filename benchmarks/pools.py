"""gpunb's pool beside its peers: `python benchmarks/pools.py [host] [traces] [stranding] [small] [programs]`.

All but `host` need a GPU, and `traces` and `stranding` one with 40 GiB.
RMM and PyTorch are measured if they are installed.
"""

import argparse
import contextlib
import csv
import functools
import gc
import gzip
import itertools
import time
from pathlib import Path

from paired import compare
from pool_peers import OurPool, memory_peers, timing_peers
from pool_programs import PROGRAMS
from tabulate import tabulate

MiB, GiB = 1 << 20, 1 << 30
BATCH = 100


def show(rows, headers):
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), end="\n\n", flush=True)


def traces():
    for path in sorted(Path(__file__).with_name("traces").glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            events = [(row["op"] == "a", row["id"], int(row["bytes"])) for row in csv.DictReader(file)]
        peak = max(itertools.accumulate(size if takes else -size for takes, _, size in events))
        yield path.name.split(".")[0], events, peak


def replay(peer, events):
    """The most that the pool held."""
    live, most = {}, 0
    for takes, key, size in events:
        if takes:
            live[key] = peer.allocate(size)
            most = max(most, peer.held())
        else:
            del live[key]
    return most


def afresh(make, measure, *arguments):
    """Measures a new pool, then empties it. Left to pile up, the caches would fill the card, and a pool
    that is refused drops its own and so looks tighter than it is.
    """
    peer = make()
    try:
        return measure(peer, *arguments)
    finally:
        gc.collect()
        peer.trim()


def tightest_limit(device, events, peak):
    for share in (1.01, 1.015, 1.02):
        with contextlib.suppress(MemoryError):
            afresh(functools.partial(OurPool, device, limit=int(share * peak)), replay, events)
            return f"{share}x"
    return "over 1.02x"


def measure_traces(device):
    peers = {"gpunb": functools.partial(OurPool, device)} if device == "host" else memory_peers()
    rows = []
    for name, events, peak in traces():
        held = [f"{afresh(make, replay, events) / peak:.3f}x" for make in peers.values()]
        rows.append([name, *held, tightest_limit(device, events, peak)])
    show(rows, [f"Held over used, {device}", *peers, "gpunb completes under"])


def measure_stranding():
    import cupy

    # PyTorch cannot release a cache whose streams have gone.
    streams = [cupy.cuda.Stream() for _ in range(8)]

    def new_streams(peer):
        for stream in streams:
            with stream:
                peer.allocate(GiB)
        return f"{peer.held() / GiB:.2f}x"

    def growing(peer):
        for step in range(1, 41):
            peer.allocate(step * 32 * MiB)
        return f"{peer.held() / (40 * 32 * MiB):.2f}x"

    def small_survivor(peer):
        peer.allocate(4 * GiB)
        _survivor = peer.allocate(MiB)
        peer.trim()
        return f"{peer.held() // MiB} MiB"

    cases = {
        "1 GiB on each of 8 streams in turn": new_streams,
        "40 ever larger arrays, one at a time": growing,
        "drop 4 GiB, take 1 MiB, trim": small_survivor,
    }
    peers = memory_peers()
    rows = [[name, *(afresh(make, case) for make in peers.values())] for name, case in cases.items()]
    show(rows, ["Held", *peers])


def measure_small():
    import cupy
    import numpy

    a, on_host, stream = cupy.ones(1024, "f4"), numpy.ones(1024, "f4"), cupy.cuda.Stream(non_blocking=True)

    def empty():
        for _ in range(BATCH):
            cupy.empty(1024, "f4")

    def add():
        for _ in range(BATCH):
            a + a

    def add_on_a_stream():
        with stream:
            add()

    def upload():
        for _ in range(BATCH):
            cupy.asarray(on_host)

    batches = {"empty": empty, "a + a": add, "a + a on a stream": add_on_a_stream, "asarray": upload}
    synchronize = cupy.cuda.runtime.deviceSynchronize
    results = {
        name: [compare(batch, peer.installed, rounds=100, settle=synchronize) for batch in batches.values()]
        for name, peer in timing_peers().items()
    }
    rows = [[name, *(f"{each.ratio:.3f}x" for each in row)] for name, row in results.items()]
    rows.append(
        ["(default pool)", *(f"{each.baseline_seconds / BATCH * 1e6:.2f} µs" for each in results["control"])]
    )
    show(rows, ["Time, 1,024 floats", *batches])


def measure_programs():
    import cupy

    peers = timing_peers()
    ours, rows = peers["gpunb, recording"], []

    def release_caches():
        for peer in peers.values():
            peer.trim()

    for name, program in PROGRAMS.items():
        # The solver waits on the host, whose speed drifts the most.
        rounds = 20 if name == "sparse solver" else 10
        with ours.installed():
            result = program()
        same = all(abs(a - b) <= 1e-6 * abs(b) for a, b in zip(result, program(), strict=True))
        control = compare(program, contextlib.nullcontext, rounds=rounds // 2 - 1)
        warm = compare(program, ours.installed, rounds=rounds)
        waits = ours.waits()
        with ours.installed():
            program()
        waits = ours.waits() - waits
        drivers = compare(program, peers["MemoryAsyncPool"].installed, rounds=4)
        held = f"{ours.held() / MiB:.0f} / {cupy.get_default_memory_pool().total_bytes() / MiB:.0f} MiB"
        cold = compare(program, ours.installed, rounds=rounds, settle=release_caches)
        ratios = (f"{each.ratio:.3f}x" for each in (control, warm, drivers, cold))
        rows.append(
            [name, f"{control.baseline_seconds * 1e3:.0f} ms", *ratios, held, waits, "yes" if same else "NO"]
        )
        release_caches()
    show(
        rows,
        [
            "Time",
            "default",
            "control",
            "gpunb",
            "MemoryAsyncPool",
            "gpunb, both emptied first",
            "held, gpunb / default",
            "waits in a run",
            "same results",
        ],
    )


if __name__ == "__main__":
    parts = {
        "host": functools.partial(measure_traces, "host"),
        "traces": functools.partial(measure_traces, "cuda:0"),
        "stranding": measure_stranding,
        "small": measure_small,
        "programs": measure_programs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["host"])
    for part in parser.parse_args().parts:
        started = time.perf_counter()
        parts[part]()
        print(f"({part} took {time.perf_counter() - started:.0f} s)\n")
