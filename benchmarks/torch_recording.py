"""What recording costs PyTorch, beside its peers: `python benchmarks/torch_recording.py cuda` or `cpu`.

It needs transformers. Each timing is of a whole cell, with the work at its start and its end. The baseline
runs with gpunb stopped, and so with PyTorch's own functions back in their slots.
"""

import argparse
import contextlib
import functools
import time

import torch
import transformers
from paired import alternate
from tabulate import tabulate

import gpunb
from gpunb._api.current import session

try:
    from pytorch_memlab import LineProfiler
except ImportError:
    LineProfiler = None


@contextlib.contextmanager
def tap_alone():
    """Recording is on, but no cell starts or ends."""
    yield


@contextlib.contextmanager
def cell():
    running = session.live.begin_cell(1, "", "")
    yield
    session.live.end_cell(running)


@contextlib.contextmanager
def profiled_cell():
    """As the cell hooks do it."""
    scopes = contextlib.ExitStack()
    with session.live.outside.one_edge():
        scopes.enter_context(cell())
        scopes.enter_context(gpunb.profile())
    yield
    with session.live.outside.one_edge():
        scopes.close()


@contextlib.contextmanager
def own_history():
    torch.cuda.memory._record_memory_history(stacks="python")
    yield
    torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)


def own_profiler():
    return torch.profiler.profile(profile_memory=True, with_stack=True)


def ratio(device, work, setting, rounds):
    """As `paired.compare`, but the setting's start and end are timed too."""
    synchronize = torch.get_device_module(device).synchronize
    # In RAM nothing is waited for, and CPU time leaves out what else the machine does.
    clock = time.process_time if device == "cpu" else time.perf_counter

    def timed(context):
        if context in (tap_alone, cell, profiled_cell):
            gpunb.start()
        for _ in range(2):  # the first refills the caches after the switch
            synchronize()
            start = clock()
            with context():
                work()
            synchronize()
            seconds = clock() - start
        gpunb.stop()
        return seconds

    return alternate(lambda: timed(setting), lambda: timed(contextlib.nullcontext), rounds)


def additions(device):
    a = torch.ones(1024, device=device)

    def add():
        for _ in range(5000):
            a + a

    return add


def training(device, shape, **sizes):
    config = transformers.GPT2Config(**sizes)
    model = transformers.GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(config.vocab_size, shape, device=device)

    def step():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


#: Each job has the rounds for a small difference, and for a large one.
JOBS = {
    "cuda": {
        "5,000 times a + a": (additions, 30, 2),
        "GPT-2 step, 8 x 512 tokens": (functools.partial(training, shape=(8, 512)), 8, 2),
        # Here the GPU waits for Python, so none of the cost hides behind its work.
        "GPT-2 step, 1 x 64 tokens": (functools.partial(training, shape=(1, 64)), 30, 4),
    },
    "cpu": {
        "5,000 times a + a": (additions, 60, 2),
        "Step of a 4-layer GPT-2, 4 x 64 tokens": (
            functools.partial(training, shape=(4, 64), n_layer=4, n_embd=128, n_head=4, vocab_size=1000),
            60,
            4,
        ),
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=JOBS)
    device = parser.parse_args().device
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name() if device == 'cuda' else 'one core'}")
    for title, (make, many, few) in JOBS[device].items():
        work = make(device)
        settings = {"control": (contextlib.nullcontext, many), "the tap alone": (tap_alone, many)}
        settings |= {"gpunb": (cell, many), "%%gpumem": (profiled_cell, many)}
        if device == "cpu":
            settings["PyTorch's profiler"] = own_profiler, few
        else:
            settings["PyTorch's history, read out"] = own_history, few
            if LineProfiler and make is not additions:
                settings["pytorch_memlab"] = functools.partial(LineProfiler, work), 2
        results = {name: ratio(device, work, *setting) for name, setting in settings.items()}
        rows = [[name, f"{each:.3f}x"] for name, (each, _) in results.items()]
        print(tabulate(rows, [title, f"{results['control'][1] * 1000:.0f} ms"]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
