import io
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support.figures import MiB
from support.figures import pool as row

import gpunb
from gpunb import use_pool
from gpunb._api.current import session


@pytest.fixture(autouse=True)
def pool_off_afterwards():
    yield
    use_pool("off")


@pytest.fixture(params=["paged", "binned", "none"])
def pool(request):
    return use_pool(request.param, device="host")


def test_arrays_stay_valid_across_each_switch(recording):
    before = numpy.arange(1000)
    pool = use_pool(device="host")
    during = numpy.arange(1000)
    before.resize(2000, refcheck=False)
    assert (row("host", "paged").used, row("host").used) == (8000, 16000)
    assert use_pool("off") is None
    after = numpy.arange(1000)
    assert (before[:1000] == during).all() and (during == after).all()
    assert pool.usage().used == 8000
    del during
    assert pool.usage().held == 0
    assert "gpunb" not in [each.library for each in gpunb.status().pools]


def test_it_reaches_threads_that_already_run():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        pool = use_pool(device="host")
        assert thread.submit(numpy.ones, MiB, "u1").result().nbytes <= pool.usage().peak


def test_arrays_that_grow_without_the_gil(pool):
    numbers = list(range(30_000))
    with ThreadPoolExecutor(4) as threads:
        read = list(
            threads.map(lambda text: numpy.fromstring(text, int, sep=" "), [" ".join(map(str, numbers))] * 8)
        )
    assert all(array.tolist() == numbers for array in read)
    assert numpy.loadtxt(io.StringIO("1 2\n" * 5000)).sum() == 15_000
    assert pool.usage().used == sum(array.nbytes for array in read)


def test_a_profile_counts_each_byte_once(pool):
    with gpunb.profile() as profile:
        kept = numpy.empty(MiB, "u1")
        numpy.empty(2 * MiB, "u1")
    assert (profile.rise("host"), profile.net("host"), profile.bound("host")) == (
        3 * MiB,
        kept.nbytes,
        "exact",
    )


def test_the_limit_fails_an_array_and_is_noted(recording):
    pool = use_pool(limit="16 MiB", device="host")
    kept = numpy.ones(8 * MiB, "u1")
    with pytest.raises(MemoryError):
        numpy.empty(12 * MiB, "u1")
    with pytest.raises(MemoryError):
        kept.resize(20 * MiB, refcheck=False)
    assert kept.all() and (row("host", "paged").used, row("host").used) == (8 * MiB, 0)
    assert session.latest.ledger.failures[0].requested == 12 * MiB

    assert use_pool(limit="32 MiB", device="host") is pool
    assert numpy.empty(12 * MiB, "u1").nbytes


def test_a_bad_call_changes_nothing():
    pool = use_pool(limit="1GiB", device="host")
    for arguments in ({"kind": "cuda"}, {"limit": "lots"}, {"kind": "off", "poison": True}):
        with pytest.raises(ValueError):
            use_pool(device="host", **arguments)
    assert numpy.empty(MiB, "u1").nbytes == pool.usage().peak and pool.limit == 1 << 30


def test_segments_tile_what_is_held_and_name_the_arrays(recording):
    pool = use_pool(device="host")
    arrays = [numpy.empty(size, "u1") for size in (100, 5 * MiB, 7 * MiB, MiB)]
    del arrays[2]
    ledger = session.latest.ledger
    (probe,) = [probe for probe in ledger.pools if probe.library == "gpunb" and probe.held()]
    spans = [span for segment in probe.segments() for span in segment.extents]
    assert sum(span.size for span in spans) == pool.usage().held
    assert sorted(ledger.core.find_block(span.key)[1] for span in spans if span.key) == [100, MiB, 5 * MiB]
    assert probe.largest_free_block() == 7 * MiB


def test_the_magic(kernel):
    reply = kernel.run("%gpumem pool BINNED --limit 1 GiB --poison --device cpu")
    assert "NumPy allocates from `gpunb (binned, poison)` on host, up to 1.0 GiB" in reply.text
    status = " ".join(kernel.run("a = np.ones(MiB)\n%gpumem").text.split())
    assert "gpunb (binned, poison), limit 1.0 GiB 8.0 MiB" in status
    assert "'lots' is not a size" in kernel.run("%gpumem pool --limit lots", fails=True).text
    assert "is off" in kernel.run("%gpumem pool off").text
    assert kernel.value("a.sum()") == MiB


def test_who_map_and_why_read_the_pool(kernel):
    kernel.run("pool = gpunb.use_pool(limit='64MiB', device='host')")
    kernel.run("a = np.ones(4 * MiB)\nraw = pool.allocate(8 * MiB)")
    holders = kernel.value("{row.name: row.bytes for row in gpunb.holders()}")
    assert (holders["a"], holders["raw"]) == (32 * MiB, 8 * MiB)
    assert "a (32.0 MiB, from In[3] line 1), raw (8.0 MiB" in kernel.run("%gpumem map").text
    for request in ("np.ones(4 * MiB)", "pool.allocate(32 * MiB)"):
        kernel.run(request, fails=True)
        assert kernel.value("[(o := gpunb.last_oom()).cause, o.requested]") == ["limit", 32 * MiB]


@pytest.mark.parametrize("lift", ["%unload_ext gpunb", "%gpumem limit none", "%gpumem pool off"])
def test_a_limit_goes_when_told(kernel, lift):
    kernel.run("%gpumem pool --limit 64MiB\nkept = np.ones(MiB, 'u1')")
    kernel.run("np.empty(100 * MiB, 'u1');", fails=True)
    kernel.run(lift)
    kernel.run("np.empty(100 * MiB, 'u1');")
    assert kernel.value("[pool.limit for pool in gpunb.status().pools if pool.limit]") == []
    assert kernel.value("int(kept.sum())") == MiB


@pytest.mark.parametrize("kind", [None, "paged"])
def test_what_an_earlier_pool_holds_counts_against_a_new_limit(kind):
    use_pool("binned", "100MiB", "host")
    kept = numpy.empty(90 * MiB, "u1")
    use_pool(kind, "120MiB", "host")
    with pytest.raises(MemoryError):
        numpy.empty(100 * MiB, "u1")
    assert numpy.empty(20 * MiB, "u1").size
    del kept
    assert numpy.empty(100 * MiB, "u1").size


def test_gpunbs_own_arrays_never_count_against_the_limit(kernel):
    kernel.run("%gpumem pool --limit 32MiB\nkept = []")
    kernel.run("while True: kept.append(np.empty(MiB, 'u1'))", fails=True)
    assert "image/png" in str(kernel.run("%gpumem plot").messages)
    kernel.run("gpunb.plot().savefig('plot.png')\ngpunb.plot()")
    kernel.run("%gpumem export page.html\n%gpumem map\n%gpumem who\n%gpumem leaks")
    source = "__global__ void k() { __shared__ float s[64]; s[threadIdx.x] = 1; __syncthreads(); }"
    kernel.run(f"gpunb.check_kernel({source!r}, 1, 64)")
    kernel.run(f"%%gpukernel --grid 1 --block 64\n{source}")
    assert "kept.append" in kernel.run("%gpumem why").text


def test_the_map_does_not_call_pinned_what_gc_releases(recording):
    use_pool("paged", device="host")
    numpy.empty(64 * MiB, "u1")
    pin = numpy.empty(8 * MiB, "u1")
    assert "56.0 MiB of 64.0 MiB is cached, in pages that can go back" in repr(gpunb.memory_map())
    assert gpunb.collect().freed("host") >= 64 * MiB - pin.nbytes
