"""What recording costs PyTorch, beside its peers: `python benchmarks/torch_recording.py`.

It needs a GPU and transformers. Each timing is of a whole cell, with the work at its start and its end.
"""

import contextlib
import statistics
import time

import torch
import transformers
from tabulate import tabulate

import gpunb
from gpunb._record import recorder


@contextlib.contextmanager
def cell():
    recording = recorder.live()
    running = recording.begin_cell(1, "", "")
    yield
    recording.end_cell(running)


@contextlib.contextmanager
def profiled_cell():
    with cell(), gpunb.profile():
        yield


@contextlib.contextmanager
def own_history():
    torch.cuda.memory._record_memory_history(stacks="python")
    yield
    torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)


def ratio(work, setting, rounds):
    """As in `paired`, but the setting's start and end are timed too."""

    def timed(context):
        torch.cuda.synchronize()
        start = time.perf_counter()
        with context():
            work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    timed(setting)
    pairs = []
    for round_ in range(rounds):
        order = (setting, contextlib.nullcontext) if round_ % 2 else (contextlib.nullcontext, setting)
        first, second = map(timed, order)
        pairs.append((first, second) if round_ % 2 else (second, first))
    return statistics.median(a / b for a, b in pairs), statistics.median(b for _, b in pairs)


def main():
    gpunb.start()
    a = torch.ones(1024, device="cuda")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def add():
        for _ in range(10_000):
            a + a

    def step_on(shape):
        tokens = torch.randint(50257, shape, device="cuda")

        def step():
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()

        return step

    jobs = {"10,000 times a + a": (add, 20), "GPT-2, 8 x 512": (step_on((8, 512)), 8)}
    jobs["GPT-2, 1 x 128"] = step_on((1, 128)), 10
    settings = {
        "control": contextlib.nullcontext,
        "gpunb": cell,
        "%%gpumem": profiled_cell,
        "own history": own_history,
    }
    results = {
        name: [ratio(work, setting, rounds) for work, rounds in jobs.values()]
        for name, setting in settings.items()
    }
    with contextlib.suppress(ImportError):
        from pytorch_memlab import LineProfiler

        results["pytorch_memlab"] = [
            None if work is add else ratio(work, lambda work=work: LineProfiler(work), 3)
            for work, _ in jobs.values()
        ]
    rows = [[name, *(each and f"{each[0]:.3f}x" for each in row)] for name, row in results.items()]
    rows.append(["(unrecorded)", *(f"{seconds * 1000:.0f} ms" for _, seconds in results["control"])])
    print(tabulate(rows, [f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}", *jobs]))


if __name__ == "__main__":
    main()
