"""What only a GPU can show: the pool's reuse of blocks, other libraries' streams, and CUDA's errors."""

import concurrent.futures
import gc
import time
import types

import numpy
import pytest
from streams import kinds
from streams.kinds import SLOW, in_threads, run_python
from support.waiting import eventually

from gpunb.streams import Event, Stream, StreamExecutor, current, handoff, rng, timeline

pytestmark = pytest.mark.gpu

ONES = [1] * 16


@pytest.fixture
def gpu():
    return kinds.make("cupy")


@pytest.fixture
def cupy(gpu):
    return gpu.xp


@pytest.fixture
def pool(cupy):
    """A pool of CuPy's that holds only this test's blocks, behind a wrapper as under gpunb's recorder."""
    previous, fresh = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(lambda size: fresh.malloc(size))
    yield fresh
    cupy.cuda.set_allocator(previous)
    cupy.cuda.Device().synchronize()


def test_streams_and_events_are_cupys(gpu, cupy):
    stream, array = current(), gpu.zeros()
    assert isinstance(stream, cupy.cuda.Stream) and stream.is_non_blocking
    assert stream.__cuda_stream__() == (0, stream.ptr)
    with stream:
        assert cupy.cuda.get_current_stream() is stream
        start = stream.record(cupy.cuda.Event())
        gpu.slow_fill(array, 1, 0.02)
    end = stream.record()
    cupy.cuda.Stream.null.wait_event(end)
    assert array.get(stream=stream).tolist() == ONES
    assert cupy.cuda.get_elapsed_time(start, end) > 19


def test_reuse_after_free_is_wrong_without_handoff_and_always_right_with_it(gpu, cupy, pool):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    copy = gpu.zeros(1 << 16)

    def is_right(safely):
        with first:
            array = cupy.full(copy.shape, 1.0)
            second.wait_event(first.record())
            with handoff(array, to=second) if safely else second:
                gpu.busy(0.001)
                gpu.copy(copy, array)
            del array
            cupy.full(copy.shape, 2.0)
        return (copy.get(stream=second) == 1).all()

    assert sum(is_right(safely=False) for _ in range(100)) < 10
    assert sum(is_right(safely=True) for _ in range(1000)) == 1000


@pytest.mark.parametrize("library", ["protocol", "torch", "cuda.core"])
def test_handoff_takes_any_stream_that_speaks_the_protocol(gpu, cupy, library):
    if library == "protocol":
        own = cupy.cuda.Stream(non_blocking=True)
        foreign = types.SimpleNamespace(__cuda_stream__=lambda: (0, own.ptr))
    elif library == "torch":
        foreign = pytest.importorskip("torch").cuda.Stream()
    else:
        device = pytest.importorskip("cuda.core").Device()
        device.set_current()
        foreign = device.create_stream()
    array = gpu.zeros()
    gpu.read(array + 1)  # compiling this later would outlast the busy kernel
    gpu.slow_fill(array, 1)
    with handoff(array, to=foreign) as done:
        assert cupy.cuda.get_current_stream().ptr == foreign.__cuda_stream__()[1]
        gpu.busy(0.02)
        result = array + 1
    assert not done.done
    with handoff(result, to=cupy.cuda.Stream.null, after=foreign):
        assert gpu.read(result) == [2] * 16


def test_host_and_gpu_do_not_mix(gpu):
    host, device, array = Stream("host"), Stream(), gpu.zeros()
    with pytest.raises(ValueError, match="is on cuda:0, but to= is a stream of host"):
        handoff(array, to=host).__enter__()
    with pytest.raises(ValueError, match="cannot wait for one of host"):
        handoff(array, to=device, after=host).__enter__()
    with pytest.raises(ValueError, match="an event of cuda:0 cannot be used on host"):
        host.wait_event(Event())
    with pytest.raises(ValueError, match="an event of host cannot be used on cuda:0"):
        device.wait_event(host.record())
    with pytest.raises(ValueError, match="cannot mix"):
        StreamExecutor(devices=[0, "host"])
    with pytest.raises(ValueError, match="there is no cuda:99"):
        Stream(99)


def test_neither_submit_nor_result_waits_for_the_gpu(gpu, cupy):
    array = gpu.zeros()
    with StreamExecutor(2) as executor:
        gpu.slow_fill(array, 1, 2 * SLOW)
        for _ in range(20):
            array = executor.submit(cupy.add, array, 1).result()
        assert not cupy.cuda.Stream.null.done
        assert gpu.read(array) == [21] * 16


def test_a_thread_that_has_never_used_cuda_is_ordered_both_ways(gpu, cupy):
    array = gpu.zeros()
    with StreamExecutor(1) as executor:
        gpu.slow_fill(array, 1)
        [future] = in_threads(lambda _: executor.submit(cupy.add, array, 1))
        [result] = in_threads(lambda _: future.result())
        assert not cupy.cuda.Stream.null.done and gpu.read(result) == [2] * 16


@pytest.mark.parametrize("passed_as", ["argument", "nested argument", "closure"])
def test_an_argument_is_not_reused_while_its_task_reads_it(gpu, cupy, pool, passed_as):
    def read_late(array):
        gpu.busy(SLOW)
        return array.copy()

    array = cupy.full(16, 1.0)
    with StreamExecutor(1) as executor:
        if passed_as == "argument":
            future = executor.submit(read_late, array)
        elif passed_as == "closure":
            future = executor.submit(lambda: read_late(array))
        else:
            future = executor.submit(lambda batch: read_late(batch["x"].pop()), batch={"x": [array]})
        concurrent.futures.wait([future])
        array = None
        cupy.full(16, 2.0)
        assert gpu.read(future.result()) == ONES


@pytest.mark.parametrize("reader", ["the default stream", "current()"])
def test_a_result_is_not_reused_while_its_caller_reads_it(gpu, cupy, pool, reader):
    def produce():
        return {"parts": [cupy.full(32, 1.0)[:16]]}

    def fetch(_):
        copy = gpu.zeros()
        view = executor.submit(produce).result()["parts"][0][:]
        with current() if reader == "current()" else cupy.cuda.Stream.null:
            time.sleep(0.05)  # the task's own hold has ended by now
            gpu.busy(SLOW)
            gpu.copy(copy, view)
            del view
            # From another thread, so that the task is not ordered after the reading.
            in_threads(lambda _: Stream().use() and executor.submit(cupy.full, 32, 2.0).result())
            return gpu.read(copy)

    with StreamExecutor(1) as executor:
        assert in_threads(fetch) == [ONES]


def test_futures_that_die_in_a_cycle_leave_their_events_usable(gpu):
    for value in range(5):
        arrays = [gpu.zeros() for _ in range(8)]
        with StreamExecutor(2) as executor:
            cycle = [executor.submit(gpu.slow_fill, array, value, 0.005) for array in arrays]
            for future, array in zip(cycle, arrays, strict=True):
                future.result()
                assert gpu.read(array) == [value] * 16
        cycle.append(cycle)
        del cycle, future
        gc.collect()


def test_a_chain_of_large_tasks_does_not_pile_up_memory(gpu, cupy, pool):
    def step(array):
        gpu.busy(0.002)
        return array + 1

    array = gpu.zeros(1 << 25)
    pool.set_limit(size=16 * array.nbytes)
    with StreamExecutor(2) as executor:
        for _ in range(100):
            array = executor.submit(step, array).result()
    assert gpu.read(array[:16]) == [100] * 16


def test_a_threads_fft_plans_and_cached_blocks_go_when_it_ends(cupy, pool):
    def transform(_):
        with current():
            cupy.fft.fft(cupy.ones(1_000_003, dtype="complex64"))
        return cupy.fft.config.get_plan_cache().get_curr_memsize()

    assert min(in_threads(transform, 3)) > 0
    assert (pool.used_bytes(), pool.total_bytes()) == (0, 0)


def test_results_that_outlive_the_executor_leave_no_cached_blocks(cupy, pool):
    with StreamExecutor(3) as executor:
        results = list(executor.map(cupy.ones, [1 << 20] * 9))
    assert pool.used_bytes() == 9 * results[0].nbytes
    del results
    assert eventually(lambda: pool.total_bytes() == 0)


def test_running_out_of_memory_fails_one_task(cupy, pool):
    pool.set_limit(size=1 << 20)
    with StreamExecutor(1) as executor:
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            executor.submit(cupy.empty, 1 << 20).result()
        assert executor.submit(cupy.ones, 16).result().tolist() == ONES


def test_a_graph_capture_is_refused_and_survives(gpu):
    stream, array = Stream(), gpu.zeros()
    with StreamExecutor(1) as executor, timeline(), stream:
        stream.begin_capture()
        array.fill(1)
        with pytest.raises(RuntimeError, match=r"submit\(\) cannot be used while .* CUDA graph"):
            executor.submit(int)
        with pytest.raises(RuntimeError, match=r"handoff\(\) cannot be used while .* CUDA graph"):
            handoff(array, to=Stream()).__enter__()
        stream.end_capture().launch()
        assert gpu.read(array) == ONES


def test_generators_get_more_than_32_bits_of_seed():
    assert max(int(rng(seed).bit_generator._seed) for seed in range(4)) >= 1 << 32


def test_a_failed_kernel_reaches_the_futures_and_hangs_nothing():
    source = """
        import cupy
        from gpunb.streams import StreamExecutor

        failing = cupy.RawKernel('extern "C" __global__ void failing() { assert(false); }', "failing")

        def task(array):
            failing((1,), (1,), ())
            return array.get()

        with StreamExecutor(2) as executor:
            print(executor.submit(task, cupy.ones(4)).exception(timeout=20))
            print(executor.submit(int).exception(timeout=20))
    """
    first, second = run_python(source, quiet=False).splitlines()[-2:]
    assert "cudaErrorAssert" in first and "CUDA_ERROR_ASSERT" in second


def test_per_thread_default_streams_work_and_python_exits_quietly_with_work_queued():
    source = """
        import cupy
        from gpunb.streams import StreamExecutor, current, handoff
        from streams import kinds

        gpu, executor = kinds.make("cupy"), StreamExecutor(2)
        array = gpu.zeros()
        gpu.slow_fill(array, 1, 0.05)
        result = executor.submit(cupy.add, array, 1).result()
        print(gpu.read(result)[0])
        with handoff(result, to=current()):
            gpu.busy(0.05)
        executor.submit(gpu.slow_fill, array, 3, 0.05)
    """
    assert run_python(source, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1") == "2.0\n"


def test_16_threads_run_100_000_dependent_tasks_with_every_value_right_and_nothing_left(gpu, cupy, pool):
    threads, steps, size = 16, 6_250, 1024
    count_right = cupy.ElementwiseKernel(
        "int64 value, int64 first", "raw uint64 right", "if (value == first + i) atomicAdd(&right[0], 1ULL)"
    )

    def step(array, number):
        if number % 50 == 0:
            gpu.busy(0.002)  # so that the GPU is often behind the threads
        return array + 1

    def chain(thread):
        with current():
            right = cupy.zeros(1, "uint64")
            first = thread * 1_000_000
            array = cupy.arange(first, first + size, dtype="int64")
            for number in range(1, steps + 1):
                array = executor.submit(step, array, number).result()
                if number % 50 == 25:
                    gpu.busy(0.002)
                count_right(array, numpy.int64(first + number), right)
            return int(right[0])

    gc.disable()
    try:
        with StreamExecutor(threads) as executor:
            assert sum(in_threads(chain, threads)) == 100_000 * size
        assert pool.used_bytes() == 0
        assert eventually(lambda: pool.total_bytes() == 0)
    finally:
        gc.enable()
