"""What watching and recording children costs, and how long a large job's files take to open.

python benchmarks/children.py [start loader widget churn files]
"""

import contextlib
import dataclasses
import gc
import json
import multiprocessing
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from paired import alternate, compare

import gpunb
from gpunb._reports.processes import Identity
from gpunb._reports.profile import LineUsage
from gpunb._reports.status import PoolStatus
from gpunb._reports.timeline import Bucket, DeviceTimeline, Sample, Timeline

FORK = multiprocessing.get_context("fork")
CHILDREN, SECONDS, SHORT_LIVED, RANKS = 64, 8, 1000, 256


@contextlib.contextmanager
def watching(children):
    """As in a cell."""
    gpunb.start(children=children)
    with gpunb.profile():
        yield
    gpunb.stop()


def start():
    """In CPU time, which a busy machine moves less. Python's bytecode files must exist, as after pip."""

    def cost(children):
        with watching(children):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            # OpenBLAS's threads would spin on every core for as long as the child is importing.
            alone = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            subprocess.run([sys.executable, "-c", "import numpy"], check=True, env=alone)
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    result = alternate(lambda: cost(True), lambda: cost(False), rounds=15)
    more = (result.ratio - 1) * result.baseline_seconds
    print(f"a child that imports NumPy takes {result.baseline_seconds:.2f} s, and {more:.3f} s more recorded")


def loader():
    import torch

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 768

        def __getitem__(self, index):
            image = np.random.default_rng(index).random((3, 256, 256), "f4")
            return torch.from_numpy((image[:, 16:240, 16:240] - 0.45) / 0.22)

    torch.set_num_threads(1)
    batches = torch.utils.data.DataLoader(Images(), 32, num_workers=2, multiprocessing_context=FORK)
    settings = {"control": contextlib.nullcontext, "sampled": lambda: watching(False)}
    for name, setting in (settings | {"recorded": lambda: watching(True)}).items():
        result = compare(lambda: sum(map(len, batches)), setting, rounds=6)
        print(f"a DataLoader's epoch of {result.baseline_seconds:.2f} s, {name}: {result.ratio:.3f}x")


def _keep_busy(stop):
    """Every bucket has events, which is the most that a child can send."""
    os.nice(19)
    kept, rng = np.ones(64 << 20, "u1"), random.Random()
    while not stop.value:
        np.empty(rng.randrange(kept.size), "u1")
        time.sleep(0.02)


def widget():
    from gpunb._views.timeline.widget import Watch

    for children in (False, True):
        with watching(children):
            stop, sizes = FORK.RawValue("b"), []
            busy = [FORK.Process(target=_keep_busy, args=(stop,), daemon=True) for _ in range(CHILDREN)]
            for child in busy:
                child.start()
            view = Watch(feed := gpunb._api._feed(None, restart=False))
            view.send = lambda message, sizes=sizes: sizes.append(len(json.dumps(message)))
            view._sender.on_message(None, {"until": 0.0}, None)  # as a browser does once it has loaded
            time.sleep(4)
            before, skipped = time.process_time(), len(sizes)
            time.sleep(SECONDS)
            share, rate = (time.process_time() - before) / SECONDS, sum(sizes[skipped:]) / SECONDS / 1024
            panels = [each.label for each in feed.read().devices if each.process]
            view.close()
            stop.value = 1
            for child in busy:
                child.join()
        kind = "recorded" if children else "sampled"
        print(f"{CHILDREN} busy children, {kind}: {share:.1%} of a core, {rate:.1f} KiB/s, panels {panels}")


def churn():
    sizes = []
    with watching(True):
        for number in range(1, SHORT_LIVED + 1):
            child = FORK.Process(target=np.empty, args=(1 << 20,))
            child.start(), child.join()
            if number % (SHORT_LIVED // 3) == 0:
                gc.collect()
                sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.1f} MiB after {number}")
    print(f"short-lived children leave the parent with {', '.join(sizes)}")


def _long_run(rank):
    """A card's history as full as the ledger's gets, and a quarter of that for the host."""
    rng, devices = random.Random(rank), []
    for device, count in (("cuda:0", 3600), ("host", 900)):
        highs = [rng.randrange(1 << 34, 1 << 36) for _ in range(count)]
        times = (3600 * number / count for number in range(count))
        buckets = (
            Bucket(t, t + 0.9, n, (Sample(n // 3, n, n // 2, 0),)) for t, n in zip(times, highs, strict=True)
        )
        pool = PoolStatus(device, "torch", "native", 0, 0, max(highs))
        devices.append(DeviceTimeline(device, "", 1 << 37, 0, max(highs), "exact", (pool,), tuple(buckets)))
    lines = (LineUsage("train.py", n, "x = layer(x)", "step", None, "cuda:0", n, n) for n in range(100))
    timeline = Timeline(1.7e9 + rank / 100, 3601.0, tuple(devices), (), (), True)
    return gpunb.Recording(timeline, tuple(lines))


def files():
    with tempfile.TemporaryDirectory() as folder:
        paths, runs = (
            [Path(folder, f"run.rank{rank}.gpunb") for rank in range(RANKS)],
            list(map(_long_run, range(8))),
        )
        for rank, path in enumerate(paths):
            identity = Identity(f"rank {rank}", os.getpid(), rank, f"node{rank // 8:02}")
            dataclasses.replace(runs[rank % 8], identity=identity).export(path)
        started = time.process_time()
        job = gpunb.load(*paths)
        loaded = time.process_time()
        repr(job), job.watch()
        shown, size = time.process_time(), sum(path.stat().st_size for path in paths) >> 20
        for path in paths:
            list(map(json.loads, path.read_text().splitlines()))
        parsing = time.process_time() - shown
    print(f"{RANKS} ranks' files, {size} MiB: {loaded - started:.1f} s to load,", end=" ")
    print(f"{(loaded - started) / parsing:.1f}x json.loads alone, and {shown - loaded:.1f} s more to show")


if __name__ == "__main__":
    for benchmark in (start, loader, widget, churn, files):
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
