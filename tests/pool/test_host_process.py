"""Under NumPy, every kind of pool asks no more of the process than NumPy's own allocator does."""

import contextlib
import ctypes
import functools
import mmap
import random
import resource
from pathlib import Path

import numpy
import psutil
import pytest
from pool.memories import MiB

import gpunb

KiB = 1024


@pytest.fixture(params=["paged", "binned", "none"])
def pool(request):
    yield gpunb.use_pool(request.param, device="host")
    gpunb.use_pool("off")


def memory():
    return psutil.Process().memory_info()


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


@contextlib.contextmanager
def room_for(nbytes, limit=resource.RLIMIT_AS):
    """Sets `ulimit -v` or `ulimit -d` to that much more than the process has."""
    before = resource.getrlimit(limit)
    taken = memory().vms if limit == resource.RLIMIT_AS else memory().data
    resource.setrlimit(limit, (taken + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


@pytest.mark.parametrize("size", [64 * KiB, 128 * KiB, 320 * KiB])
def test_scattered_frees_take_few_mappings(size):
    pool, before = gpunb.Pool("host"), mappings()
    tiles = [pool.allocate(size) for _ in range(8000)]
    del tiles[::2]
    assert pool.trim() == 4000 * size
    assert mappings() - before < 400


def test_small_holes_give_their_ram_back_and_serve_again():
    pool = gpunb.Pool("host")
    tiles = [numpy.asarray(pool.allocate(64 * KiB)) for _ in range(1024)]
    for tile in tiles:
        tile.fill(1)
    del tiles[::2], tile
    resident = memory().rss
    pool.trim()
    assert resident - memory().rss > 30 * MiB
    for _ in range(512):
        tiles.append(numpy.asarray(pool.allocate(64 * KiB)))
        tiles[-1].fill(2)
    assert [tile[-1] for tile in tiles] == [1] * 512 + [2] * 512


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["-v", "-d"])
def test_ever_larger_arrays_leave_the_process_room_under_ulimit(pool, limit):
    kept = []
    with room_for(3500 * MiB, limit):
        for size in range(500, 1300, 100):
            numpy.empty(size * MiB, "u1")
            kept.append(numpy.empty(MiB, "u1"))
            mmap.mmap(-1, 900 * MiB, mmap.MAP_PRIVATE).close()
        assert numpy.empty(3300 * MiB, "u1").size
        with pytest.raises(MemoryError):
            numpy.empty(3600 * MiB, "u1")


def test_the_pool_takes_no_addresses_beyond_what_it_holds(pool):
    before = memory().vms
    arrays = [numpy.empty(size, "u1") for size in (100, MiB, 900 * MiB, MiB, 50 * MiB)]
    del arrays[2]
    pool.trim()
    assert memory().vms - before < 128 * MiB


def test_the_pool_goes_round_addresses_that_something_else_has_mapped():
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t
    pool = gpunb.Pool("host")
    first = pool.allocate(MiB)
    place = ctypes.c_size_t(first.ptr + 2 * MiB), ctypes.c_size_t(4096)
    flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    assert libc.mmap(*place, *flags, -1, ctypes.c_size_t()) == place[0].value
    ctypes.memset(place[0].value, 7, 4096)
    with pool.allocate(8 * MiB) as second:
        numpy.asarray(second).fill(1)
        assert pool.usage().held == 9 * MiB
    first.free()
    pool.trim()
    assert (pool.usage().held, ctypes.string_at(place[0].value, 4096)) == (0, b"\7" * 4096)
    libc.munmap(*place)


@pytest.mark.parametrize("size", [200 * KiB, 3 * MiB, 5 * MiB + 8, 256 * MiB])
def test_zeros_take_no_ram_until_written_even_in_reused_memory(pool, size, request):
    if pool.kind != "paged":
        # The C library writes a header before each block, which takes a huge page if its heap has those.
        set_thp_disable = functools.partial(ctypes.CDLL(None).prctl, 41)
        set_thp_disable(1, 0, 0, 0)
        request.addfinalizer(lambda: set_thp_disable(0, 0, 0, 0))
    resident = memory().rss
    for _ in range(2):
        zeros = [numpy.zeros(size, "u1") for _ in range(256 * MiB // size)]
        assert memory().rss - resident < 32 * MiB
        del zeros


@pytest.mark.parametrize("size", [100, 70_001, MiB + 300, 9 * MiB + 5])
@pytest.mark.parametrize("written", [slice(None), slice(-1, None), slice(None, None, 50_000)], ids=str)
def test_zeros_are_zero_in_reused_memory(pool, size, written):
    neighbour = numpy.ones(size, "u1")
    numpy.empty(size, "u1")[written] = 1
    assert not numpy.zeros(size, "u1").any() and neighbour.all()


@pytest.mark.parametrize("arrays", [1, 3])
@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_resizing_row_by_row_copies_in_proportion_to_the_size(pool, arrays, order):
    lengths = range(1, 501)[::order]
    tables, copied = [numpy.ones((lengths[0], 512)) for _ in range(arrays)], 0
    for length in lengths:
        for table in tables:
            address = table.ctypes.data
            table.resize((length, 512), refcheck=False)
            table[-1] = 1
            copied += table.nbytes * (table.ctypes.data != address)
    assert all(table.all() for table in tables)
    assert pool.usage().used == sum(table.nbytes for table in tables)
    assert copied < 6 * arrays * 500 * 4096


def test_random_resizes_keep_contents_and_figures(pool):
    choose = random.Random(0)
    with gpunb.profile() as profile:
        arrays = [numpy.full(1, value, "u1") for value in range(1, 7)]
        for _ in range(400):
            index = choose.randrange(6)
            array, old = arrays[index], arrays[index].size
            size = choose.choice([old * choose.uniform(0.7, 1.3), 2 ** choose.uniform(0, 21)])
            array.resize(int(size) + 1, refcheck=False)
            array[old:] = index + 1
            assert array.min() == array.max() == index + 1
    assert pool.usage().used == profile.net("host") == sum(array.nbytes for array in arrays)
    del arrays, array
    pool.trim()
    assert pool.usage().held == 0


def test_a_large_array_that_moves_is_not_resident_twice(pool):
    array = numpy.ones(96 * MiB, "u1")
    neighbour, resident = numpy.ones(MiB, "u1"), memory().rss
    array.resize(97 * MiB, refcheck=False)
    assert memory().rss - resident < 16 * MiB
    assert array[: 96 * MiB].all() and neighbour.all()


def test_paged_resizes_in_place_and_so_needs_no_room_for_a_copy():
    pool = gpunb.use_pool(limit=16 * MiB, device="host")
    try:
        array = numpy.empty(12 * MiB, "u1")
        array.resize(15 * MiB, refcheck=False)
        array.resize(11 * MiB, refcheck=False)
        assert numpy.empty(4 * MiB, "u1").size and pool.usage().peak == 15 * MiB
    finally:
        gpunb.use_pool("off")
