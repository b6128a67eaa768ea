"""What only a real card can show: that work in flight, and graphs, keep their memory."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.figures import MiB

from gpunb import Pool, use_pool

pytestmark = pytest.mark.gpu

COUNT = 32 * MiB  # floats


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    use_pool("off")


@pytest.fixture(params=["paged", "binned", "cuda", "none"])
def pool(request, cupy):
    return use_pool(request.param)


def stall(cupy):
    """Keeps the current stream busy for up to 0.2 s."""
    source = 'extern "C" __global__ void stall() { for (int i = 0; i < 100; ++i) __nanosleep(1000000); }'
    cupy.RawKernel(source, "stall")((1,), (1,), ())


@pytest.mark.parametrize("owner", ["kept", "dropped", "per-thread"])
def test_a_block_reaches_another_stream_only_after_its_work(cupy, pool, owner):
    copy = cupy.zeros(COUNT, "f4")
    copy[...] = cupy.full(COUNT, 0, "f4")
    cupy.cuda.Device().synchronize()
    pool.trim()
    streams = [cupy.cuda.Stream.ptds if owner == "per-thread" else cupy.cuda.Stream(non_blocking=True)]

    def read_late():
        with streams[0] if owner == "kept" else streams.pop():
            source = cupy.full(COUNT, 1, "f4")
            stall(cupy)
            copy[...] = source
            return source.data.ptr

    with ThreadPoolExecutor(1) as thread:
        address = thread.submit(read_late).result()
        with cupy.cuda.Stream(non_blocking=True):
            successor = cupy.full(COUNT, 2, "f4")
        # Before the thread ends: this call can hang while a per-thread stream with work queued is going away.
        cupy.cuda.Device().synchronize()
    assert (float(copy.min()), float(copy.max())) == (1, 1)
    assert pool.kind != "paged" or successor.data.ptr == address


def test_pages_are_not_unmapped_under_another_streams_work(cupy):
    pool, other = use_pool(), cupy.cuda.Stream(non_blocking=True)
    source, copy = cupy.ones(COUNT, "f4"), cupy.zeros(COUNT, "f4")
    cupy.cuda.Device().synchronize()
    with other:
        stall(cupy)
        copy[...] = source
    del source
    assert pool.trim() >= 4 * COUNT and float(copy.min()) == 1


def scatter_and_gather(cupy, pool):
    """Leaves work queued on two blocks whose pages have moved to a third, and gives the results."""
    pool.limit = 3 * 4 * COUNT + 8 * MiB
    first, between, last = (cupy.full(COUNT, value, "f4") for value in (1, 2, 3))
    stall(cupy)
    sums = [first.sum(dtype="f8"), last.sum(dtype="f8")]
    del first, last
    sums.append(cupy.full(2 * COUNT, 4, "f4").sum(dtype="f8"))
    return [*sums, between.sum(dtype="f8")]


def test_pages_move_while_the_work_at_their_old_addresses_is_queued(cupy):
    pool = use_pool()
    for _ in range(2):  # loading a kernel waits for the device
        cupy.cuda.Device().synchronize()
        pool.trim()
        sums = scatter_and_gather(cupy, pool)
        is_done = cupy.cuda.get_current_stream().done
        assert [float(each) / COUNT for each in sums] == [1, 3, 8, 2]
        del sums
    assert not is_done


def test_a_capture_can_use_the_addresses_that_pages_have_left(cupy):
    pool, stream = use_pool(), cupy.cuda.Stream(non_blocking=True)
    scatter_and_gather(cupy, pool)
    pool.limit = None
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        arrays = [cupy.full(COUNT, value, "f4") for value in range(5)]
        stream.end_capture().launch()
        assert [float(each.max()) for each in arrays] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["Relaxed", "Global"])
def test_a_graph_keeps_its_temporaries(cupy, pool, mode):
    stream, x, y = cupy.cuda.Stream(non_blocking=True), cupy.ones(COUNT, "f4"), cupy.empty(COUNT, "f4")
    y[...] = (x * 2 + 1) * 3
    cupy.cuda.Device().synchronize()
    pool.trim()
    held = pool.usage().held
    with stream:
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        y[...] = (x * 2 + 1) * 3
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lambda: (cupy.empty(MiB).size, pool.trim())).result() == (MiB, 0)
        graph = stream.end_capture()
    pool.trim()
    with stream:
        bystanders = [cupy.full(COUNT, 5, "f4") for _ in range(3)]
        x.fill(2)
        graph.launch()
        assert [float(each.max()) for each in (y, *bystanders)] == [15, 5, 5, 5]
    del graph, bystanders
    # The driver reports a graph's end from a thread of its own.
    for _ in range(100):
        pool.trim()
        if pool.usage().held <= held:
            break
        threading.Event().wait(0.02)
    assert pool.usage().held <= held


def test_a_capture_that_allocates_nothing_is_not_broken(cupy, pool):
    x, stream = cupy.zeros(8), cupy.cuda.Stream(non_blocking=True)
    x += 1
    doomed = cupy.empty(COUNT)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        x += 1
        del doomed
        pool.trim()
        stream.end_capture().launch()
        assert float(x.max()) == 2


def test_a_host_function_may_free_while_the_pool_waits_for_it(cupy):
    pool, stream = use_pool(), cupy.cuda.Stream(non_blocking=True)
    arrays = [cupy.empty(COUNT, "f4")]
    with stream:
        stall(cupy)
    stream.launch_host_func(list.clear, arrays)
    pool.trim()
    assert not arrays and pool.usage().used == 0


def test_streams_are_let_go(cupy, pool):
    stream = cupy.cuda.Stream()
    with stream:
        cupy.empty(MiB)
    reference = weakref.ref(stream)
    del stream
    pool.trim()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("managed", [False, True])
def test_libraries_give_the_same_results(cupy, managed):
    from cupyx.scipy import ndimage

    def work():
        x = cupy.asarray(cupy.arange(96**3, dtype="f4").get()).reshape(96, 96, 96) % 17
        return [
            each.get()
            for each in (ndimage.uniform_filter(x), cupy.fft.rfftn(x), x[0] @ x[1], cupy.sort(x.ravel()))
        ]

    expected = work()
    cupy.fft.config.get_plan_cache().clear()
    use_pool(managed=managed, poison=True)
    assert all((a == b).all() for a, b in zip(work(), expected, strict=True))
    cupy.fft.config.get_plan_cache().clear()


def test_cupy_views_a_buffer_and_poison_reads_as_nan(cupy):
    pool = Pool(0, poison=True)
    with pool.allocate(4096) as buffer:
        view = cupy.asarray(buffer).view("f4")
        view.fill(1)
    assert view.data.ptr == buffer.ptr and cupy.isnan(view).all()
