"""Run by test_pretend_devices.py in a process of its own, because it replaces CuPy's runtime."""

import collections
import concurrent.futures
import gc
import os
import sys
import threading
import time
import types
import weakref

import pytest
from streams import pretend_cuda, pretend_torch
from streams.kinds import in_threads
from support.waiting import eventually

from gpunb.streams import Event, Stream, StreamExecutor, current, handoff, timeline
from gpunb.streams._cuda import gpus

cuda = pretend_cuda.install()
EARLY_STREAM = Stream(0)
assert "cupy" not in sys.modules
cupy = pytest.importorskip("cupy")
Device = cupy.cuda.Device


@pytest.fixture(autouse=True)
def pool():
    fresh = cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(lambda size: fresh.malloc(size))
    yield fresh
    assert cuda.misuses == []
    assert Device().id == 0 and cupy.cuda.get_current_stream().ptr == 0


@pytest.fixture
def unimport_torch(monkeypatch):
    """Afterwards, gpunb forgets the pretend PyTorch that it found."""
    gpus.libraries.find()
    for name in ("torch", "_found", "_awaited"):
        monkeypatch.setattr(gpus.libraries, name, getattr(gpus.libraries, name))


@pytest.fixture
def torch(monkeypatch, unimport_torch):
    module = pretend_torch.make(cuda)
    monkeypatch.setitem(sys.modules, "torch", module)
    yield module
    assert module.cuda.current_stream().cuda_stream == 0


def where():
    assert cupy.cuda.get_current_stream() is current()
    return Device().id, current().device, cupy.empty(1).device.id


def test_a_thread_has_a_stream_for_each_device():
    def work(_):
        first = current()
        with Device(1):
            assert current() is current("CUDA: 1") is current(Device(1)) is not first
            return first.device, current().device

    assert in_threads(work) == [("cuda:0", "cuda:1")]


def test_a_task_runs_on_its_submitters_device_whatever_the_last_task_did():
    with StreamExecutor(1) as executor:
        with Device(1):
            assert executor.submit(where).result() == (1, "cuda:1", 1)
        executor.submit(Device(1).use).result()
        assert executor.submit(where).result() == (0, "cuda:0", 0)


def test_tasks_go_to_the_devices_in_turn():
    with StreamExecutor(devices=[1, "cuda:0"]) as executor, timeline() as picture:
        assert [executor.submit(where).result()[0] for _ in range(5)] == [1, 0, 1, 0, 1]
    assert [span.device for span in picture.spans] == ["cuda:1", "cuda:0", "cuda:1", "cuda:0", "cuda:1"]


def test_gpunbs_threads_enter_no_device_that_is_not_used():
    cuda.entered.clear()
    with StreamExecutor(2, devices=[1], initializer=where) as executor:
        list(executor.map(cupy.empty, [8] * 6))
    assert {device for thread, device in cuda.entered if thread != threading.get_native_id()} == {1}


@pytest.mark.parametrize("device", [0, 1])
def test_a_task_on_another_device_is_ordered_against_both_devices_streams(device):
    with StreamExecutor(1, devices=[1]) as executor:
        with Device(device):
            before = cuda.shut_gate(cupy.cuda.Stream.null)
        worker = executor.submit(current).result()
        assert not worker.done
        before.set()
        assert worker.done
        during = executor.submit(lambda: cuda.shut_gate(current())).result()
        with Device(device):
            assert not cupy.cuda.Stream.null.done
            during.set()
            assert cupy.cuda.Stream.null.done


def test_handoff_switches_to_its_streams_device_and_refuses_arrays_of_another():
    other, producer = Stream(1), Stream(0)
    gate = cuda.shut_gate(producer)
    with Device(1):
        array = cupy.empty(4)
    with handoff(array, to=other, after=producer) as done:
        assert Device().id == 1 and cupy.cuda.get_current_stream() is other
    assert not done.done
    gate.set()
    with pytest.raises(ValueError, match=r"argument 2 .* is on cuda:0, but to= is a stream of cuda:1"):
        handoff(array, [cupy.empty(4)], to=other).__enter__()
    with pytest.raises(ValueError, match="an event of cuda:0 cannot be used on cuda:1"):
        other.record(Event(0))


def test_handoff_keeps_a_block_from_the_pool_until_its_event_has_passed(pool):
    consumer = cupy.cuda.Stream()
    array = cupy.empty(4)
    address = array.data.ptr
    with handoff(array[1:], to=consumer):
        gate = cuda.shut_gate(consumer)
    del array
    assert cupy.empty(4).data.ptr != address
    gate.set()
    assert eventually(lambda: pool.used_bytes() == 0)


@pytest.mark.parametrize("reader", ["the default stream", "current()"])
def test_a_dropped_result_is_kept_until_its_readers_work_is_done(pool, reader):
    def fetch(_):
        result = executor.submit(lambda: types.SimpleNamespace(parts=[cupy.empty(4)[1:]])).result()
        view = result.parts[0][1:]
        gate = cuda.shut_gate(current() if reader == "current()" else cupy.cuda.Stream.null)
        del result, view
        assert not eventually(lambda: pool.used_bytes() == 0, 0.1)
        gate.set()
        assert eventually(lambda: pool.used_bytes() == 0)

    with StreamExecutor(1) as executor:
        in_threads(fetch)


def test_a_result_dropped_with_no_work_queued_is_freed_at_once_and_its_block_soon(pool):
    with StreamExecutor(2) as executor:
        results = list(executor.map(cupy.empty, [1024] * 4))
    assert pool.used_bytes() == pool.total_bytes() == 4 * 8192
    del results
    assert pool.used_bytes() == 0
    assert eventually(lambda: pool.total_bytes() == 0)


def test_a_threads_fft_plans_and_cached_blocks_go_when_it_ends(pool):
    def work(_):
        with current():
            plan = types.SimpleNamespace(work_area=cupy.cuda.alloc(4096), gpus=None)
            cupy.fft.config.get_plan_cache()["key",] = plan
        return pool.used_bytes()

    assert in_threads(work) == [4096]
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("pause", [0, 0.003])
def test_tasks_are_shared_out_evenly_although_each_returns_at_once(pause, monkeypatch):
    def task():
        gates.append(cuda.shut_gate(current()))
        return current().name

    monkeypatch.setattr("gpunb.streams._workers._STUCK_AFTER", 10)
    gates, futures = [], []
    with StreamExecutor(4) as executor:
        for _ in range(24):
            futures.append(executor.submit(task))
            time.sleep(pause)
        concurrent.futures.wait(futures)
        for gate in gates:
            gate.set()
    counts = collections.Counter(future.result() for future in futures)
    assert len(counts) == 4 and max(counts.values()) <= 7


def test_turns_go_round_the_streams_and_leave_no_task_tied_to_a_core(monkeypatch):
    def task(_):
        time.sleep(0.0001)  # gives up the GIL, as a CUDA call does
        return current().name, os.sched_getaffinity(0) == cores

    for name, seconds in {"TURN": 0, "BRIEF": 5}.items():
        monkeypatch.setattr(f"gpunb.streams._turns.{name}", seconds)
    gate, cores = cuda.shut_gate(cupy.cuda.Stream.null), os.sched_getaffinity(0)
    with StreamExecutor(4) as executor:
        list(executor.map(threading.Barrier(4).wait, [10] * 4))
        names, are_free = zip(*executor.map(task, range(400)), strict=True)
        gate.set()
    assert all(are_free) and len(set(names[20:60])) == 4


def test_no_share_is_kept_for_a_worker_that_is_stuck():
    gate = cuda.shut_gate(cupy.cuda.Stream.null)
    with StreamExecutor(2) as executor:
        executor.submit(gate.wait, 10)
        assert list(executor.map(abs, range(20), timeout=5)) == list(range(20))
        gate.set()


def test_tasks_that_need_each_other_running_get_a_worker_each_however_uneven_the_streams():
    gate = cuda.shut_gate(cupy.cuda.Stream.null)
    with StreamExecutor(4) as executor:
        for turn in range(12):
            for _ in range(turn % 5):
                executor.submit(int).result()
            together = threading.Barrier(4)
            assert sorted(executor.map(together.wait, [5] * 4)) == [0, 1, 2, 3]
        gate.set()


def test_a_chain_of_tasks_stays_on_one_stream():
    gate, names = cuda.shut_gate(cupy.cuda.Stream.null), set()
    with StreamExecutor(4) as executor:
        for _ in range(4):
            names.add(executor.submit(current).result().name)
            time.sleep(0.01)
        gate.set()
    assert names == {"worker 0"}


def test_an_array_that_every_task_uses_does_not_make_a_worker_wait(monkeypatch):
    monkeypatch.setattr("gpunb.streams._holds.BACKLOG_BYTES", 4 * 8192)
    gate, model = cuda.shut_gate(cupy.cuda.Stream.null), cupy.empty(1024)
    with StreamExecutor(1) as executor:
        assert list(executor.map(len, [model] * 20, timeout=5)) == [1024] * 20
        gate.set()


def test_a_worker_waits_once_its_stream_holds_too_much(monkeypatch):
    monkeypatch.setattr("gpunb.streams._holds.BACKLOG_BYTES", 4 * 8192)
    gate = cuda.shut_gate(cupy.cuda.Stream.null)
    with StreamExecutor(1) as executor:
        futures = [executor.submit(cupy.empty, 1024) for _ in range(9)]
        futures[4].exception(timeout=10)
        assert len(concurrent.futures.wait(futures, timeout=0.1).done) == 5
        gate.set()
    assert all(future.done() for future in futures)


@pytest.mark.parametrize("futures", [3, 1500])
def test_futures_that_die_in_a_cycle_leave_their_events_usable_and_few(futures):
    for _ in range(2):
        with StreamExecutor(1) as executor:
            gate = cuda.shut_gate(cupy.cuda.Stream.null)
            cycle = [executor.submit(int) for _ in range(futures)]
            assert [future.result() for future in cycle] == [0] * futures
            gate.set()
        cycle.append(cycle)
        del cycle
        gc.collect()
    assert cuda.live_handles() < 1200


def test_a_stream_from_before_cupy_was_imported_becomes_one_of_cupys():
    assert not EARLY_STREAM.is_capturing()
    assert isinstance(EARLY_STREAM, cupy.cuda.Stream) and isinstance(EARLY_STREAM, Stream)
    with EARLY_STREAM:
        assert cupy.cuda.get_current_stream() is EARLY_STREAM


def test_a_dropped_streams_handle_serves_again_once_it_has_drained():
    dropped = Stream()
    handle, gate = dropped.ptr, cuda.shut_gate(dropped)
    del dropped
    assert (other := Stream()).ptr != handle
    gate.set()
    assert Stream().ptr == handle != other.ptr


def test_a_library_that_a_block_imports_is_ordered_before_the_blocks_end(monkeypatch, unimport_torch):
    with Stream() as stream:
        monkeypatch.setitem(sys.modules, "torch", pretend_torch.make(cuda))
        gate = cuda.shut_gate(cupy.cuda.Stream.null)
    assert not stream.done
    gate.set()


@pytest.mark.parametrize("maker", ["gpunb", "cupy", "torch"])
def test_handoff_sets_both_libraries_streams_and_puts_each_back(torch, maker):
    target = {"gpunb": Stream, "cupy": cupy.cuda.Stream, "torch": torch.cuda.Stream}[maker]()
    outer = torch.cuda.Stream()
    gate = cuda.shut_gate(outer)
    with torch.cuda.stream(outer):
        with handoff(torch.Tensor(), to=target) as done:
            assert cupy.cuda.get_current_stream().ptr == target.__cuda_stream__()[1]
            assert torch.cuda.current_stream().cuda_stream == target.__cuda_stream__()[1]
        assert torch.cuda.current_stream().cuda_stream == outer.cuda_stream
    assert not done.done
    gate.set()


def test_a_task_is_ordered_against_pytorchs_current_stream_both_ways(torch):
    mine = torch.cuda.Stream()
    with StreamExecutor(1) as executor, torch.cuda.stream(mine):
        before = cuda.shut_gate(mine)
        worker, seen = executor.submit(lambda: (current(), torch.cuda.current_stream())).result()
        assert seen.cuda_stream == worker.ptr and not worker.done
        before.set()
        during = executor.submit(cuda.shut_gate, worker).result()
        assert cuda.streamQuery(mine.cuda_stream)
        during.set()


def test_a_dropped_tensor_keeps_its_storage_for_its_reader_and_a_living_one_does_not(torch):
    reader = torch.cuda.Stream()
    with StreamExecutor(1) as executor, torch.cuda.stream(reader):
        tensor, moved = executor.submit(lambda: (torch.Tensor(), torch.Tensor())).result()
        assert tensor.used_on == {0, reader.cuda_stream}
        storage, left = weakref.ref(tensor.storage), weakref.ref(moved.storage)
        gate = cuda.shut_gate(reader)
        del tensor
        moved.storage = None
        assert left() is None and not eventually(lambda: storage() is None, 0.05)
        gate.set()
        assert eventually(lambda: storage() is None)


def test_a_span_and_an_event_follow_the_library_that_changed_its_stream(torch):
    inner, event = torch.cuda.Stream(), Event()
    with timeline() as picture, Stream(name="outer"):
        with picture.span("both"):
            pass
        with torch.cuda.stream(inner), picture.span("torch"):
            gate = cuda.shut_gate(inner)
            event.record()
        assert not event.done
        gate.set()
    assert [span.stream for span in picture.spans[1:]] == ["outer", f"stream {inner.cuda_stream:#x}"]
