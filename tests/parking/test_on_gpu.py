"""Parking on a real card. Nothing here may make a move fail: that can wedge the card."""

import os

import pytest

import gpunb
from gpunb._support import faults

pytestmark = pytest.mark.gpu

ROUND_TRIPS = int(os.environ.get("GPUNB_ROUND_TRIPS", "3"))


def test_round_trips_amid_training_change_no_loss(isolated, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import cupy
    import torch
    from jax import numpy as jnp

    gpunb.start()
    gpunb.use_pool("paged")
    pooled, in_jax, square = cupy.arange(1 << 20), jnp.arange(1 << 10), torch.ones(64, 64, device="cuda")
    square @ square
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product = square @ square

    def train(between_steps):
        torch.manual_seed(0)
        layers = torch.nn.Linear(256, 256), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1)
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(ROUND_TRIPS):
            loss = model(torch.randn(64, 256, device="cuda")).square().mean()
            between_steps()
            loss.backward()
            optimizer.step()
            square.fill_(step)
            graph.replay()
            yield loss.item(), product.sum().item(), int((pooled + step).sum()), int((in_jax + step).sum())

    def round_trip():
        before = gpunb.status().devices[0].process
        assert gpunb.park().freed(0) == pytest.approx(before, abs=4 << 20)
        assert gpunb.status().devices[0].process == 0
        gpunb.resume()

    assert list(train(lambda: None)) == list(train(round_trip))
    assert not faults.switched_off


def test_a_real_kernel_with_the_widget_open(new_kernel):
    kernel = new_kernel(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    kernel.run(
        "%load_ext gpunb\n%gpumem watch\n%gpumem limit 4GiB\nimport cupy, gpunb, torch, jax.numpy as jnp"
    )
    kernel.run("t, c, j = torch.arange(1 << 24, device='cuda'), cupy.arange(1 << 24), jnp.arange(1 << 10)")
    kernel.run(
        "from gpunb.streams import StreamExecutor\nstream, executor = cupy.cuda.Stream(), StreamExecutor(2)"
    )
    kernel.run("int(executor.submit(cupy.sum, c).result()), abs(cupy.fft.fft(c[:1024])).sum()")
    assert "Parked in" in kernel.run("%gpumem park").text
    commands = "", "who", "map", "leaks", "cells", "doctor", "plot", "save r.gpunb", "gc --dry-run"
    text = kernel.run("\n".join(f"%gpumem {command}" for command in commands)).text
    assert all(each in text for each in ("Parked: ", "MiB  t ", "MiB  c "))
    kernel.complete("t.T.")
    kernel.client.inspect("t", reply=True, timeout=30)
    kernel.listen(6)  # JAX looks at its streams every 5 s
    text = kernel.run("print(int(t[-1]), int(executor.submit(cupy.max, c).result()), int(j[-1]))").text
    assert text.endswith("16777215 16777215 1023\n")
    assert kernel.value("gpunb.status().notes") == []
    kernel.run("%gpumem park")
    kernel.client.shutdown()
    assert kernel.manager.provisioner.process.wait(15) == 0


@pytest.mark.parametrize(
    "obstacle", ["managed memory", "IPC", "another process", "NCCL", "profiler", "captured"]
)
def test_the_signs_of_what_cannot_be_moved_are_seen(isolated, monkeypatch, tmp_path, obstacle):
    import cupy
    import torch

    gpunb.start()
    monkeypatch.setattr("gpunb._devices.checkpoint.move_out", lambda: pytest.fail("it was not refused"))
    tensor, stream = torch.ones(8, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    if obstacle == "managed memory":
        cupy.cuda.runtime.mallocManaged(1 << 20)
    elif obstacle == "IPC":
        cupy.cuda.runtime.ipcGetMemHandle(cupy.cuda.runtime.malloc(1 << 21))
    elif obstacle == "another process":
        torch.multiprocessing.reductions.reduce_tensor(tensor)
    elif obstacle == "NCCL":
        torch.cuda.nccl.all_reduce([tensor])
    elif obstacle == "profiler":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            tensor.add_(1)
    else:
        stream.begin_capture()
    with pytest.raises(gpunb.ParkingError, match=obstacle):
        gpunb.park()
