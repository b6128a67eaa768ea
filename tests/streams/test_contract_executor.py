"""What holds for ``StreamExecutor``, over every kind of stream and array."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import gc
import signal
import threading
import time
import weakref

import pytest
from streams.kinds import SLOW, in_threads
from support.waiting import eventually

from gpunb.streams import current

ONES = [1] * 16


@pytest.fixture
def gate():
    """Holds a worker in ``gate.wait(10)``."""
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("queued_on", ["the current stream", "current()"])
def test_a_task_comes_after_what_its_submitter_had_queued(kind, stream, executor, queued_on):
    source = kind.zeros()

    def submit(_):
        producer = current(kind.device) if queued_on == "current()" else stream().use()
        producer.launch(kind.slow_fill, source, 1)
        future = pool.submit(kind.clone, source)
        assert not producer.done
        return kind.read(future.result())

    with executor(2) as pool:
        assert in_threads(submit) == [ONES]


@pytest.mark.parametrize("gather", [list, iter])
def test_mapped_tasks_come_after_the_work_that_made_their_items(kind, stream, executor, gather):
    def produce(arrays):
        for array in arrays:
            producer.launch(kind.slow_fill, array, 1, SLOW / 5)
            yield array

    arrays = [kind.zeros() for _ in range(3)]
    with executor(3) as pool, stream() as producer:
        assert list(pool.map(kind.read, gather(produce(arrays)))) == [ONES] * 3


def test_a_task_does_not_wait_for_other_streams(kind, stream, executor):
    with executor(1) as pool:
        pool.submit(kind.zeros).result()
        unrelated = stream()
        unrelated.launch(kind.busy, 2 * SLOW)
        assert kind.read(pool.submit(kind.zeros).result()) == [0] * 16
        assert not unrelated.done


@pytest.mark.parametrize("fails", [False, True])
def test_fetching_the_outcome_orders_the_caller_after_the_task(kind, stream, executor, fails):
    array, copy = kind.zeros(), kind.zeros()

    def task():
        current().launch(kind.slow_fill, array, 1)
        if fails:
            raise KeyError

    with executor(1) as pool, stream() as reader:
        future = pool.submit(task)
        assert isinstance(future.exception(), KeyError) if fails else future.result() is None
        reader.launch(kind.copy, copy, array)
        reader.synchronize()
        assert kind.read(copy) == ONES


def test_a_task_can_depend_on_another_through_its_future(kind, executor):
    def produce():
        array = kind.zeros()
        current().launch(kind.slow_fill, array, 1)
        return array

    with executor(2) as pool:
        first = pool.submit(produce)
        assert kind.read(pool.submit(lambda: first.result() + 1).result()) == [2] * 16


def test_a_burst_of_tasks_is_spread_over_the_workers_streams(kind, executor):
    def task(_):
        kind.busy(0.05)
        return current().name

    with executor(4, thread_name_prefix="team") as pool:
        list(pool.map(threading.Barrier(4).wait, [10] * 4))  # so that all four have started
        counts = collections.Counter(pool.map(task, range(12)))
    assert sorted(counts) == ["team 0", "team 1", "team 2", "team 3"]
    assert max(counts.values()) <= 4


def test_tasks_that_need_each_other_running_get_a_worker_each(executor):
    together = threading.Barrier(4)
    with executor(4) as pool:
        for _ in range(20):
            assert sorted(pool.map(together.wait, [10] * 4)) == [0, 1, 2, 3]


def test_tasks_go_round_a_worker_that_is_stuck_in_the_order_that_they_came(kind, executor, gate):
    def task(number):
        kind.busy(0.005)
        started.append(number)

    started = []
    with executor(2) as pool:
        pool.submit(gate.wait, 10)
        list(pool.map(task, range(10), timeout=5))
        gate.set()
    assert started == list(range(10))


def test_shutdown_waits_for_queued_work_and_leaves_nothing(kind, executor):
    array = kind.zeros()

    def task(array):
        current().launch(kind.slow_fill, array, 1)
        return weakref.ref(current()), threading.current_thread()

    with executor(1) as pool:
        future = pool.submit(task, array)
    assert kind.read(array) == ONES
    own_stream, thread = future.result()
    reference = weakref.ref(array)
    del array
    assert not thread.is_alive()
    assert eventually(lambda: reference() is None and own_stream() is None)


def test_an_exception_reaches_the_future_with_its_traceback_and_the_worker_goes_on(executor):
    def failing_task():
        raise SystemExit("stop")

    with executor(1) as pool:
        with pytest.raises(SystemExit, match="stop") as caught:
            pool.submit(failing_task).result()
        assert caught.traceback[-1].name == "failing_task"
        assert pool.submit(pow, base=2, exp=5).result() == 32


def test_a_failed_task_keeps_its_arrays_in_no_cycle(kind, executor):
    @dataclasses.dataclass
    class Holder:
        array: object

    def task(holder):
        raise KeyError

    holder = Holder(kind.zeros())
    reference = weakref.ref(holder.array)
    gc.disable()
    try:
        with executor(1) as pool:
            try:
                pool.submit(task, holder).result()
            except KeyError:
                del holder
        assert reference() is None
    finally:
        gc.enable()


def test_cancelling_and_timeouts(executor, gate):
    ran = []
    with executor(1) as pool:
        running, waiting = pool.submit(gate.wait, 10), pool.submit(ran.append, 1)
        assert eventually(running.running)
        assert waiting.cancel() and not running.cancel()
        with pytest.raises(TimeoutError):
            running.result(timeout=0.01)
        with pytest.raises(concurrent.futures.CancelledError):
            waiting.result()
        gate.set()
        assert running.result(timeout=10)
    assert not ran


def test_shutdown_can_cancel_and_need_not_wait(executor, gate):
    pool = executor(1)
    running, *waiting = [pool.submit(gate.wait, 10) for _ in range(4)]
    assert eventually(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    assert concurrent.futures.wait(waiting, timeout=10).done == set(waiting)
    assert all(future.cancelled() for future in waiting) and not running.done()
    gate.set()
    pool.shutdown()
    assert running.result(timeout=0)


def test_a_closed_executor_refuses_tasks(executor):
    with executor(1) as pool:
        pass
    with pytest.raises(RuntimeError, match="after shutdown: this StreamExecutor was shut down"):
        pool.submit(print)


def test_map_keeps_order_and_as_completed_does_not(executor, gate):
    with executor(3) as pool:
        assert list(pool.map(divmod, range(50), [7] * 50)) == [divmod(n, 7) for n in range(50)]
        with pytest.raises(TimeoutError):
            next(pool.map(gate.wait, [10], timeout=0.01))
        slow, quick = pool.submit(gate.wait, 10), pool.submit(int)
        finishing = concurrent.futures.as_completed([slow, quick], timeout=10)
        assert next(finishing) is quick
        gate.set()
        assert next(finishing) is slow


def test_awaiting_a_task_orders_the_event_loops_stream(kind, executor):
    def task():
        array = kind.zeros()
        current().launch(kind.slow_fill, array, 1)
        return array

    async def main():
        loop = asyncio.get_running_loop()
        with pytest.raises(ZeroDivisionError):
            await loop.run_in_executor(pool, divmod, 1, 0)
        return kind.read(await loop.run_in_executor(pool, task))

    with executor(2) as pool:
        assert asyncio.run(main()) == ONES


def test_an_interrupt_reaches_a_waiting_caller_and_loses_nothing(executor, gate):
    with executor(1) as pool:
        future = pool.submit(gate.wait, 10)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
                future.result()
        finally:
            signal.signal(signal.SIGINT, previous)
        assert not future.done()
        gate.set()
        assert future.result() and pool.submit(int, "7").result() == 7


def test_a_dropped_executor_finishes_its_tasks_and_ends_its_workers(executor):
    pool = executor(1)
    pool.submit(time.sleep, 0.02)
    future = pool.submit(threading.current_thread)
    del pool
    assert eventually(lambda: not future.result().is_alive())


def test_the_initializer_runs_with_the_workers_stream_and_its_failure_breaks_the_executor(executor):
    seen = []
    with executor(1, initializer=lambda into: into.append(current()), initargs=[seen]) as pool:
        assert [pool.submit(current).result()] == seen
    with executor(1, initializer=divmod, initargs=(1, 0)) as pool:
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(int).result()
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(int)


def test_many_threads_can_run_chains_of_dependent_tasks(kind, executor):
    def chain(start):
        with current(kind.device):
            array = kind.zeros() + start
            for _ in range(100):
                array = pool.submit(kind.xp.add, array, 1).result()
            return kind.read(array)

    with executor(4) as pool:
        assert in_threads(chain, 8) == [[start + 100] * 16 for start in range(8)]
