"""The pool under CuPy, as far as no kernel has to run. Each test has a process of its own."""

import sys

import pytest
from support.figures import GiB, MiB
from support.figures import pool as row

import gpunb
from gpunb import use_pool


def empty(nbytes):
    import cupy

    return cupy.empty(nbytes, "u1")


def test_placing_the_pool_before_cupy_is_imported_still_records_it(card):
    gpunb.start()
    assert "cupy" not in sys.modules
    use_pool(device="cuda:0")
    use_pool("off")
    array = empty(MiB)
    assert (gpunb.status().notes, row("cuda:0").used) == ((), array.nbytes)


def test_switching_in_mid_notebook_and_back(card):
    import cupy

    gpunb.start()
    default = cupy.get_default_memory_pool()
    old, _ = empty(MiB), empty(64 * MiB).size
    pool = use_pool()
    assert (pool.device, pool.kind, default.free_bytes()) == ("cuda:0", "paged", 0)
    with gpunb.profile() as profile:
        new = empty(1000)
        empty(8 * MiB), empty(0)
    assert (profile.rise(0), profile.net(0), profile.bound(0)) == (8 * MiB + 1024, 1024, "exact")
    assert (new.data.mem.size, new.data.mem.ptr, new.device.id) == (1024, new.data.ptr, 0)
    assert isinstance(new.data.mem, cupy.cuda.BaseMemory) and (new.data + 8).ptr == new.data.ptr + 8
    assert (row("cuda:0").used, row("cuda:0", "paged").used) == (old.nbytes, 1024)

    use_pool("off")
    assert cupy.cuda.get_allocator() == default.malloc and pool.usage().held == 2 * MiB
    assert empty(MiB).data.mem.pool() is not None
    del pool, new
    assert [each.library for each in gpunb.status().pools if each.device == "cuda:0"] == ["cupy"]


def test_it_works_with_recording_off_and_survives_its_start_and_stop(card):
    pool = use_pool("binned")
    early = empty(MiB)
    gpunb.start()
    assert row("cuda:0", "binned").used == early.nbytes
    del early
    assert row("cuda:0", "binned").used == 0
    gpunb.stop()
    assert empty(4 * MiB).nbytes == pool.usage().peak


def test_a_users_wrapper_does_not_count_it_twice(card):
    import cupy

    gpunb.start()
    use_pool()
    ours = cupy.cuda.get_allocator()
    with cupy.cuda.using_allocator(lambda size: ours(size)):
        with gpunb.profile() as profile:
            empty(MiB)
        with pytest.raises(ValueError, match="using_allocator"):
            use_pool("off")
    assert (profile.rise(0), profile.net(0)) == (MiB, 0)


def test_out_of_memory_is_cupys_error(card):
    import cupy

    pool = use_pool(limit="64MiB")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"under a limit of 64\.0 MiB"):
        empty(65 * MiB)
    assert use_pool() is pool and pool.limit is None
    with pytest.raises(
        cupy.cuda.memory.OutOfMemoryError, match=r"cuMemCreate: CUDA_ERROR_OUT_OF_MEMORY \(2\)"
    ):
        empty(2**45)
    with pytest.raises(ValueError, match="negative"):
        cupy.cuda.alloc(-1)
    assert empty(65 * MiB).data.ptr


def test_the_shared_limit_covers_it_before_and_after(card):
    gpunb.set_limit("1GiB")
    pool = use_pool()
    assert pool.limit == GiB
    rows = [(each.device, each.limit) for each in gpunb.set_limit("2GiB") if each.library == "gpunb"]
    assert rows == [("cuda:0", 2 * GiB)] and use_pool(limit="none").limit is None


def test_what_fragments_the_default_pool_fits(card):
    import cupy

    def work():
        empty(GiB)
        result = empty(256 * MiB)
        return result, empty(GiB)

    cupy.get_default_memory_pool().set_limit(1536 * MiB)
    with pytest.raises(MemoryError):
        work()
    use_pool(limit=1536 * MiB)
    assert len(work()) == 2


def test_pinned_memory(card):
    import cupy

    gpunb.start()
    use_pool()
    block = cupy.cuda.alloc_pinned_memory(3 * MiB)
    memoryview(block)[-1] = 5
    assert (block.size(), row("pinned", "binned").used, cupy.cuda.alloc_pinned_memory(0).ptr) == (
        3 * MiB,
        3 * MiB,
        0,
    )
    del block
    assert gpunb.collect().freed("pinned") == 3 * MiB
    use_pool(limit=MiB, device="pinned")
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        cupy.cuda.alloc_pinned_memory(3 * MiB)
    use_pool("off")
    assert type(cupy.cuda.alloc_pinned_memory(3 * MiB).mem).__name__ == "PooledPinnedMemory"


def test_each_card_has_its_own_pool_and_can_be_left_out(machine, driver):
    import cupy

    def used_by_library():
        with cupy.cuda.Device(1):
            arrays = [empty(2 * MiB)]
        arrays.append(empty(MiB))
        return {(each.device, each.library): each.used // MiB for each in gpunb.status().pools if each.used}

    gpunb.start()
    use_pool(device=1)
    assert used_by_library() == {("cuda:0", "cupy"): 1, ("cuda:1", "gpunb"): 2}
    use_pool()
    assert used_by_library() == {("cuda:0", "gpunb"): 1, ("cuda:1", "gpunb"): 2}
    assert gpunb.collect().freed(1) == 2 * MiB
    use_pool("off", device=1)
    assert used_by_library() == {("cuda:0", "gpunb"): 1, ("cuda:1", "cupy"): 2}
