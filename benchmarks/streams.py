"""StreamExecutor beside hand-written streams, the default stream and ThreadPoolExecutor.

Run ``python benchmarks/streams.py``. With no GPU, only the cost of a task is measured, on host streams.
Contenders run back to back in a rotating order, and each figure is a median over the rounds.
"""

import argparse
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
from tabulate import tabulate

from gpunb.streams import Stream, StreamExecutor

WORKERS = 4
TASKS = 300
PINNED_BYTES = 1 << 30
#: Each run streams the pinned data this many times over, without a pause.
PASSES = 4

KERNEL = """
float value = x;
for (int step = 0; step < steps; ++step) value = fmaf(value, scale, 1.0f);
x = value;
"""


def race(contenders, rounds):
    """The seconds that each contender took in each round, after one round to warm up."""
    names = list(contenders)
    seconds = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in numpy.roll(names, turn):
            start = time.perf_counter()
            contenders[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: numpy.array(times[1:]) for name, times in seconds.items()}


def task_cost(xp, finish, rounds):
    array = xp.ones(1024, "float32")

    def nothing(_):
        pass

    def add(array):
        return array + array

    def one_by_one(executor, task):
        for _ in range(TASKS):
            executor.submit(task, array).result()
        finish()

    def all_at_once(executor, task):
        for _ in executor.map(task, [array] * TASKS):
            pass
        finish()

    rows = []
    for task, what in ((nothing, "nothing"), (add, "a + a")):
        for pattern, how in ((one_by_one, "one by one"), (all_at_once, "map")):
            with ThreadPoolExecutor(WORKERS) as plain, StreamExecutor(WORKERS) as ours:
                seconds = race(
                    {
                        name: functools.partial(pattern, executor, task)
                        for name, executor in (("plain", plain), ("control", plain), ("ours", ours))
                    },
                    3 * rounds,
                )
            base, control, mine = (seconds[name] * 1e6 / TASKS for name in ("plain", "control", "ours"))
            rows.append([what, how, *map(statistics.median, (base, mine, mine - base, control - base))])
    headers = ["task", "submitted", "ThreadPoolExecutor", "StreamExecutor", "more (target 25)", "control"]
    print("\nMicroseconds for each task\n" + tabulate(rows, headers, floatfmt=".1f"))


class Pipeline:
    """Copies pinned chunks in, adds ``steps`` to each element one step at a time, and copies them out."""

    def __init__(self, cupy, sources, targets, chunk_bytes):
        self.cupy = cupy
        self.sources = list(sources.reshape(-1, chunk_bytes // 4)) * PASSES
        self.targets = list(targets.reshape(-1, chunk_bytes // 4)) * PASSES
        self.streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(WORKERS)]
        self.buffers = [cupy.zeros(chunk_bytes // 4, "float32") for _ in range(WORKERS)]
        self.events = [[cupy.cuda.Event(disable_timing=True) for _ in range(3)] for _ in range(WORKERS)]
        self.kernel = cupy.ElementwiseKernel("int32 steps, float32 scale", "float32 x", KERNEL)
        self.steps = 1000
        self.balance()

    def balance(self):
        """Make the kernel take as long as a copy: there is then most to gain, and to lose."""
        buffer, wait = self.buffers[0], self.cupy.cuda.Device().synchronize
        seconds = race(
            {
                "copy": lambda: (buffer.set(self.sources[0]), wait()),
                "kernel": lambda: (self.compute(buffer), wait()),
            },
            rounds=9,
        )
        self.steps = int(self.steps * statistics.median(seconds["copy"] / seconds["kernel"]))

    def compute(self, buffer):
        self.kernel(numpy.int32(self.steps), numpy.float32(1), buffer)

    def process(self, source, target, buffer):
        buffer.set(source)
        self.compute(buffer)
        buffer.get(out=target, blocking=False)

    def default_stream(self):
        for source, target in zip(self.sources, self.targets, strict=True):
            self.process(source, target, self.buffers[0])
        self.cupy.cuda.Stream.null.synchronize()

    def stream_for_each_stage(self):
        copy_in, compute, copy_out = self.streams[:3]
        for index, (source, target) in enumerate(zip(self.sources, self.targets, strict=True)):
            buffer = self.buffers[index % WORKERS]
            filled, computed, emptied = self.events[index % WORKERS]
            copy_in.wait_event(emptied)
            buffer.set(source, copy_in)
            compute.wait_event(copy_in.record(filled))
            with compute:
                self.compute(buffer)
            copy_out.wait_event(compute.record(computed))
            buffer.get(copy_out, out=target, blocking=False)
            copy_out.record(emptied)
        copy_out.synchronize()

    def streams_in_turn(self):
        for index, (source, target) in enumerate(zip(self.sources, self.targets, strict=True)):
            with self.streams[index % WORKERS]:
                self.process(source, target, self.buffers[index % WORKERS])
        for stream in self.streams:
            stream.synchronize()

    def through(self, executor):
        cupy, kernel, steps, scale = self.cupy, self.kernel, numpy.int32(self.steps), numpy.float32(1)

        def process(source, target):
            chunk = cupy.empty(source.shape, source.dtype)
            chunk.set(source)
            kernel(steps, scale, chunk)
            chunk.get(out=target, blocking=False)

        for _ in executor.map(process, self.sources, self.targets):
            pass
        cupy.cuda.Device().synchronize()


def pipeline_throughput(cupy, cupyx, rounds):
    sources, targets = (cupyx.empty_pinned(PINNED_BYTES // 4, "float32") for _ in range(2))
    sources.reshape(1024, -1)[:] = numpy.arange(1024)[:, None]
    rows = []
    for mebibytes in (64, 16, 4):
        pipeline = Pipeline(cupy, sources, targets, mebibytes << 20)
        plain = ThreadPoolExecutor(WORKERS, initializer=lambda: cupy.cuda.Stream(non_blocking=True).use())
        with plain, StreamExecutor(WORKERS) as ours:
            contenders = {
                "default stream": pipeline.default_stream,
                "by hand: stages": pipeline.stream_for_each_stage,
                "by hand: in turn": pipeline.streams_in_turn,
                "plain threads": functools.partial(pipeline.through, plain),
                "StreamExecutor": functools.partial(pipeline.through, ours),
            }
            for name, run in contenders.items():
                targets[::4099] = -1
                run()
                assert (targets[::4099] == sources[::4099] + pipeline.steps).all(), name
            seconds = race(contenders, rounds)
        by_hand = min(seconds["by hand: stages"], seconds["by hand: in turn"], key=statistics.median)
        rates = [PASSES * PINNED_BYTES / 2**30 / statistics.median(times) for times in seconds.values()]
        share = statistics.median(by_hand / seconds["StreamExecutor"])
        rows.append([f"{mebibytes} MiB", *rates, f"{share:.1%}"])
    print("\nGiB/s through copy, compute, copy")
    print(tabulate(rows, ["chunk", *contenders, "of the best by hand"], floatfmt=".1f"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    if Stream().device == "host":
        print("Host streams. The pipeline needs a GPU.")
        task_cost(numpy, lambda: None, rounds)
        return
    import cupy
    import cupyx

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "with CuPy", cupy.__version__)
    task_cost(cupy, cupy.cuda.Stream.null.synchronize, rounds)
    pipeline_throughput(cupy, cupyx, rounds)


if __name__ == "__main__":
    main()
