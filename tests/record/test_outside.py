"""Memory outside pools: in RAM for real, and on the pretend card."""

import mmap

import numpy as np
import pytest
from support.figures import GiB, MiB, device
from support.pretend import CONTEXT_BYTES, THREADS

import gpunb
from gpunb._reports.outside import OutsideSample, add_sample

#: What the interpreter itself may take or give back meanwhile.
NOISE = 12 * MiB


def written(size):
    """RAM that is in no pool."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def test_ram_taken_past_every_pool_is_measured_and_shown(isolated, recording):
    with gpunb.profile() as taking:
        memory, array = written(100 * MiB), np.ones(40 * MiB, "u1")
    with gpunb.profile() as giving:
        memory.close()
    assert taking.outside("host") == taking.outside() == pytest.approx(100 * MiB, abs=NOISE)
    assert taking.net("host") == array.nbytes
    assert giving.outside("host") == pytest.approx(-100 * MiB, abs=NOISE)
    assert "outside pools -" in repr(giving)
    assert "No pool's memory changed" not in repr(giving)
    assert (taking.outside("cuda:7"), taking.outside("pinned")) == (0, None)


def test_freed_memory_that_the_c_heap_keeps_is_named_and_gc_gives_it_back(isolated, recording):
    # Blocks of this size come from the heap, and those that stay keep it from shrinking.
    arrays = [np.ones(100_000, "u1") for _ in range(2000)]
    with gpunb.profile() as p:
        arrays = arrays[::100]
    assert p.outside("host") == pytest.approx(-p.net("host"), abs=NOISE)
    assert "went to freed memory that the C heap keeps" in repr(p)
    before = device("host").process
    assert "came back on host from outside pools" in repr(gpunb.collect())
    assert before - device("host").process > 170 * MiB


def test_the_pages_of_a_mapped_file_are_named(isolated, recording, tmp_path):
    with open(tmp_path / "weights", "wb") as file:
        file.truncate(GiB)
    weights = np.memmap(tmp_path / "weights", mode="c")
    with gpunb.profile() as p:
        weights[: 100 * MiB] += 1
    assert p.outside("host") == pytest.approx(100 * MiB, abs=NOISE)
    assert "went to mapped files" in repr(p)


@pytest.mark.parametrize("pool", ["off", "paged"])
def test_filling_an_empty_array_later_is_no_growth_outside_pools(recording, pool):
    gpunb.use_pool(pool, device="host")
    try:
        with gpunb.profile() as making:
            array, memory = np.empty(200 * MiB, "u1"), written(60 * MiB)
        with gpunb.profile() as filling:
            array[:] = 1
    finally:
        gpunb.use_pool("off")
    assert making.outside("host") == pytest.approx(len(memory), abs=NOISE)
    assert filling.outside("host") == pytest.approx(0, abs=NOISE)


def test_a_cell_and_its_profile_agree_while_memory_moves(kernel):
    kernel.run(
        "from gpunb._devices import host\nimport itertools\n"
        "host.resident_bytes = itertools.count(2**32, 64 * MiB).__next__"
    )
    text = kernel.run("%%gpumem\npass").text
    grown = kernel.value("gpunb.cells()[-1].outside('host')")
    assert f"outside pools +{grown / MiB:.1f} MiB" in text


def test_the_status_the_cells_and_a_saved_recording_name_the_cell(kernel):
    kernel.run("%gpumem auto on")
    assert "outside pools +1" in kernel.run("text = b'x' * (150 * MiB)").text
    kernel.run("x = 1")
    row = next(line for line in kernel.run("%gpumem").text.splitlines() if "In[3]" in line)
    assert "+1" in row
    assert "text = b'x'" in row
    kernel.run("gpunb.save('r.gpunb'); loaded = gpunb.load('r.gpunb')")
    for cells in ("gpunb.cells()", "loaded.cells"):
        grown = kernel.value(f"[cell.outside('host') for cell in {cells} if cell.execution_count in (3, 4)]")
        assert grown == pytest.approx([150 * MiB, 0], abs=NOISE)
    levels = kernel.value("[sample.outside for sample in loaded.devices[-1].outside]")
    assert levels[-1] - levels[0] > 140 * MiB


def test_the_context_and_a_kernels_local_array_are_named(machine):
    import cupy

    gpunb.start()
    with gpunb.profile() as first:
        array = cupy.empty(GiB, "u1")
    with gpunb.profile() as launch:
        machine.cards[0].stack = 5 * 1024
    with gpunb.profile() as unnamed:
        machine.cards[0].allocated += 64 * MiB
    assert (first.outside(0), first.net(0), first.outside(1)) == (CONTEXT_BYTES, array.nbytes, 0)
    assert (launch.outside(0), unnamed.outside(0)) == (4096 * THREADS, 64 * MiB)
    assert "went to CUDA's context" in repr(first)
    assert "went to kernels' local arrays" in repr(launch)
    assert "went to" not in repr(unnamed)
    assert device("cuda:0").outside_pools == sum(each.outside(0) for each in (first, launch, unnamed))
    assert not machine.cards[1].has_context


def test_a_share_that_nvml_will_not_tell_is_unknown(machine):
    import cupy

    machine.cards[0].reports_own_process = False
    with gpunb.profile() as p:
        cupy.empty(MiB, "u1")
    assert (p.outside("cuda:0"), p.rise("cuda:0")) == (None, MiB)


def test_the_timeline_has_the_other_processes_share(machine, tmp_path):
    import cupy

    gpunb.start()
    machine.cards[0].others[1] = 2 * GiB
    cupy.empty(MiB, "u1")
    card = gpunb.save(tmp_path / "r.gpunb").devices[0]
    assert card.outside[-1][1:] == (CONTEXT_BYTES, 2 * GiB, False)


def test_a_long_history_keeps_its_large_steps():
    history = []
    for time in range(1000):
        add_sample(history, OutsideSample(time, time % 2 + GiB * (300 <= time < 310), None), 50)
    assert len(history) <= 50
    assert {0, 300, 310, 999} <= {sample.time for sample in history}


@pytest.mark.gpu
def test_a_local_array_on_a_real_card(isolated):
    import cupy

    source = """extern "C" __global__ void pick(int* at, float* out) {
        float scratch[1024];
        for (int i = 0; i < 1024; i++) scratch[(i * at[0]) % 1024] = i;
        out[0] = scratch[at[1]];
    }"""
    at, out = cupy.array([3, 5], "i4"), cupy.zeros(1, "f4")
    gpunb.start()
    before = device("cuda:0").process
    with gpunb.profile() as p:
        cupy.RawKernel(source, "pick")((1,), (1,), (at, out))
        out.get()
    assert p.outside(0) == pytest.approx(device("cuda:0").process - before, abs=4 * MiB)
    card = cupy.cuda.Device().attributes
    threads = card["MultiProcessorCount"] * card["MaxThreadsPerMultiProcessor"]
    assert p.outside(0) == pytest.approx(3072 * threads, rel=0.05)
    assert "went to kernels' local arrays" in repr(p)
