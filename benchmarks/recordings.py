"""Opening a PyTorch snapshot of a million events, drawing it, and what following a file costs.

python benchmarks/recordings.py
"""

import contextlib
import gc
import pickle
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from paired import compare

import gpunb

EVENTS, STACK_DEPTH = 1_000_000, 30

#: Each frame zooms in or out, so every one is a whole redraw. Gives the milliseconds that each took.
REDRAWS = """async () => {
  const [frame, times] = [requestAnimationFrame.bind(window), []];
  window.requestAnimationFrame = (draw) => frame(() => {
    const start = performance.now();
    draw();
    times.push(performance.now() - start);
  });
  const buttons = document.querySelectorAll(".gpunb-buttons button");
  for (let step = 0; step < 120; step++) {
    buttons[1 + (step % 12 < 6)].click();
    await new Promise(frame);
  }
  return times;
}"""


def write_snapshot(path):
    """As PyTorch writes one: frames are shared, and each block has its own list of them."""
    rng = random.Random(0)
    library = [{"filename": f"/site-packages/torch/{n}.py", "line": n, "name": "f"} for n in range(500)]
    own = [{"filename": "train.py", "line": n, "name": "step"} for n in range(200)]
    events, live = [], []

    def note(action, address, size, frames):
        event = {"action": action, "addr": address, "size": size, "stream": 0, "frames": frames}
        events.append(event | {"time_us": 1_700_000_000_000_000 + 50 * len(events)})

    while len(events) < EVENTS:
        for _ in range(rng.randrange(2000, 4000)):
            frames = [*rng.sample(library, STACK_DEPTH - 1), rng.choice(own)]
            live.append((len(events) << 9, rng.randrange(512, 8 << 20), frames))
            note("alloc", *live[-1])
        while live:
            note("free_requested", *live[-1])
            note("free_completed", *live.pop())
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    return len(events)


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def snapshot(folder):
    gc.disable()
    count = write_snapshot(path := folder / "snapshot.pickle")
    unpickling = timed(lambda: pickle.loads(path.read_bytes()))[0]
    gc.enable()
    opening, recording = timed(lambda: gpunb.load(path))
    print(f"{count:,} events, {path.stat().st_size >> 20} MiB: gpunb.load takes {opening:.1f} s,", end=" ")
    print(f"{opening / unpickling:.1f}x a bare pickle.loads with no garbage collection")
    if chromium := shutil.which("chromium"):
        from playwright.sync_api import sync_playwright

        recording.export(page_path := folder / "page.html")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            page.goto(page_path.as_uri())
            times = sorted(page.evaluate(REDRAWS))
        print(f"a redraw takes {statistics.median(times):.1f} ms (median),", end=" ")
        print(f"{times[len(times) * 95 // 100]:.1f} ms (95th percentile)")


def following(folder):
    array = np.ones(100)

    def batch():
        for _ in range(400_000):
            array + array

    @contextlib.contextmanager
    def recording(follow):
        gpunb.start()
        gpunb.save(folder / "run.gpunb", follow=follow)
        yield
        gpunb.stop()

    result = compare(batch, lambda: recording(True), lambda: recording(False), rounds=20)
    print(f"a loop of small allocations takes {result.ratio:.2f}x as long while a file is followed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        snapshot(Path(name))
        following(Path(name))
