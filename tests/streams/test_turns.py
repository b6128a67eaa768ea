"""Workers take turns at brief tasks, and no task or caller is held up for long by that."""

import itertools
import threading
import time

import pytest
from streams.kinds import in_threads

from gpunb._core import native
from gpunb.streams import StreamExecutor


@pytest.fixture
def pool():
    with StreamExecutor(4, devices=["host"]) as executor:
        list(executor.map(threading.Barrier(4).wait, [10] * 4))  # so that all four have started
        yield executor


def company(pool, seconds, count):
    """For each of a burst of sleeping tasks, how many were running as it began."""

    def task(number):
        running.add(number)
        others = len(running)
        time.sleep(seconds)
        running.remove(number)
        return others

    running = set()
    return list(pool.map(task, range(count)))


def test_brief_tasks_run_one_at_a_time(pool, monkeypatch):
    for name in ("BRIEF", "PATIENCE"):
        monkeypatch.setattr(f"gpunb.streams._turns.{name}", 5)
    assert set(company(pool, 0.0005, 200)[100:]) == {1}


def test_longer_tasks_run_side_by_side(pool):
    assert company(pool, 0.001, 200).count(4) > 20


def test_a_task_that_blocks_in_a_burst_holds_up_neither_the_rest_nor_their_caller(pool):
    gate = threading.Event()
    futures = [pool.submit(gate.wait, 10) if number == 50 else pool.submit(int) for number in range(100)]
    blocked = futures.pop(50)
    assert [future.result() for future in futures] == [0] * 99 and not blocked.done()
    gate.set()


def test_tasks_that_need_each_other_get_a_worker_each_after_shutdown_has_begun(pool):
    together = threading.Barrier(4)
    futures = [pool.submit(int) for _ in range(200)] + [pool.submit(together.wait, 10) for _ in range(4)]
    pool.shutdown()
    assert sorted(future.result() for future in futures[-4:]) == [0, 1, 2, 3]


def test_no_wakeup_is_lost_among_many_callers_and_tasks_of_every_length(pool):
    def caller(_):
        for burst, seconds in zip([1, 2, 5, 30] * 10, itertools.cycle([0, 0, 0.0003]), strict=False):
            assert list(pool.map(time.sleep, [seconds] * burst, timeout=20)) == [None] * burst

    in_threads(caller, 6)


def test_every_waiter_of_one_future_is_woken(pool):
    future = pool.submit(time.sleep, 0.05)
    assert in_threads(lambda _: future.result(), 5) == [None] * 5


def test_a_spin_gives_up_the_gil_and_can_be_stopped():
    spinner, start = native.Spinner(), time.monotonic()
    stopper = threading.Timer(0.05, spinner.stop)
    stopper.start()
    spinner.spin(20, 0)
    assert 0.04 < time.monotonic() - start < 10


def test_spins_in_vain_become_rare():
    spinner, start = native.Spinner(), time.thread_time()
    for _ in range(1000):
        spinner.spin(0.002, 0)
    assert time.thread_time() - start < 0.1
