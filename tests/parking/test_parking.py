"""Parking in a script, on the pretend driver and NVML."""

import ctypes
import gc
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.figures import GiB, MiB, device
from support.machine import child_environment
from support.pretend import CONTEXT_BYTES

import gpunb


@pytest.fixture
def driver(machine):
    """The checkpoint calls. There is 64 MiB in use on the first card, and 32 MiB cached."""
    if machine is None:
        yield None
        return
    import cupy
    from support.pretend_parking import Checkpoints

    gpunb.start()
    machine.array = cupy.empty(64 * MiB, "u1")
    cupy.empty(32 * MiB, "u1")
    yield (checkpoints := Checkpoints(machine))
    assert checkpoints.touches == []


def refusal():
    with pytest.raises(gpunb.ParkingError, match="Not parked") as error:
        gpunb.park()
    return str(error.value)


def test_with_no_gpu_there_is_nothing_to_park(isolated, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "nothing to park" in repr(report := gpunb.park())
    assert (report.freed(), gpunb.resume().outcome) == (0, "not parked")


def test_every_card_comes_back_and_the_reports_keep_off_it_meanwhile(driver, machine, tmp_path):
    import cupy
    import pynvml

    with cupy.cuda.Device(1):
        other = cupy.empty(MiB, "u1")
    cupy.cuda.set_allocator(None)
    unpooled = [cupy.empty(MiB, "u1"), cupy.empty(MiB, "u1")]
    cycle = [unpooled.pop()]
    cycle.append(cycle)
    gc.collect()
    del cycle
    parked = gpunb.park()
    assert (parked.freed(0), parked.freed("cuda:1")) == (CONTEXT_BYTES + 98 * MiB, CONTEXT_BYTES + MiB)
    assert (driver.state, gpunb.park().outcome) == ("parked", "already parked")
    assert "Risk:" in repr(parked)

    unpooled.clear()
    gc.collect()
    driver.set_others({1: GiB})
    card = device("cuda:0")
    assert (card.process, card.used, card.parked) == (0, GiB, CONTEXT_BYTES + 66 * MiB)
    assert {row.name: row.frees for row in gpunb.holders()}["other"] == other.nbytes
    reports = gpunb.status, gpunb.leaks, gpunb.memory_map, gpunb.doctor, gpunb.watch, gpunb.last_oom
    assert "Parked: 366.0 MiB" in "".join(repr(report()) for report in reports)
    gpunb.collect(dry_run=True)
    with pytest.raises(RuntimeError, match="resume"):
        gpunb.collect()
    with pytest.raises(pynvml.NVMLError, match="Uninitialized"):
        pynvml.nvmlDeviceGetTemperature(None, 0)

    assert [card.moved for card in gpunb.resume().cards] == [CONTEXT_BYTES + 66 * MiB, CONTEXT_BYTES + MiB]
    assert (driver.steps, gc.isenabled()) == (["lock", "checkpoint", "restore", "unlock"], True)
    gc.collect()
    assert device("cuda:0").process == CONTEXT_BYTES + 64 * MiB
    spans = [sample.is_parked for sample in gpunb.save(tmp_path / "r.gpunb").devices[0].outside]
    assert (True in spans, spans[-1]) == (True, False)


def test_each_refusal_names_its_cause_and_changes_nothing(driver, machine, monkeypatch):
    import cupy

    from gpunb._actions.parking import parker
    from gpunb._devices import host, nvml
    from gpunb._devices.mappings import NamedMapping

    def refusal_with(owner, name, value):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            return refusal()

    def refusal_with_mapping(path):
        return refusal_with(parker, "named_mappings", lambda: [NamedMapping(range(1), path)])

    assert "too old: it is 560" in refusal_with(nvml, "driver_release", lambda: 560)
    full = [host.Ram(4 * GiB, 4 * GiB - 600 * MiB, True)]
    assert "container's limit has only 600.0 MiB" in refusal_with(host, "_container_limits", lambda _: full)
    assert "NCCL" in refusal_with_mapping("/dev/shm/nccl-x (deleted)")
    assert "IPC" in refusal_with_mapping("/dev/shm/cuda.shm.0.1f.1")
    assert "being captured" in refusal_with(machine, "capturing", {2})
    assert "ruined" in refusal_with(machine, "is_lost", True)
    managed = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed)
    with cupy.cuda.using_allocator(managed.malloc):
        array = cupy.empty(MiB, "u1")
    assert "managed memory" in refusal()
    assert (driver.steps, cupy.get_default_memory_pool().free_bytes(), gc.isenabled()) == ([], 32 * MiB, True)
    array = cupy.empty(32 * MiB, "u1")
    cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr)
    assert "IPC" in refusal()
    del array
    gpunb.collect()

    driver.during["lock"] = lambda: 600
    assert "still at work" in refusal()
    driver.during = {"checkpoint": lambda: 801}
    assert "checkpoint step failed" in refusal()
    (driver.folder / "pynvml.py").write_text("raise OSError('no library')")
    assert "no library" in refusal()
    assert (driver.state, device("cuda:0").parked, gc.isenabled()) == ("running", None, True)


def test_only_threads_that_use_the_card_are_an_obstacle(driver, machine):
    import cupy

    def start(name, work, *arguments):
        thread = threading.Thread(target=work, args=arguments, name=name)
        thread.start()
        began.acquire()
        return thread

    def wait(stop, _argument=None):
        began.release()
        stop.wait()

    def allocate():
        cupy.empty(1)

    def allocate_and_wait(stop):
        allocate()
        wait(stop)

    began, stops = threading.Semaphore(0), [threading.Event(), threading.Event()]
    busy = [start("allocator", allocate_and_wait, stops[0]), start("in place", wait, stops[0], machine.array)]
    start("heartbeat", wait, stops[1])
    with ThreadPoolExecutor(1) as idle:
        idle.submit(allocate).result()
        try:
            message = refusal()
            stops[0].set()
            for thread in busy:
                thread.join()
            assert gpunb.park().outcome == "parked"
        finally:
            for stop in stops:
                stop.set()
        gpunb.resume()
    assert [name in message for name in ("'allocator'", "'in place'", "heartbeat")] == [True, True, False]


POLLER = """
#include <pthread.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>
volatile long polls[2];
static void* sleep_between(void* _) { for (;; ++polls[0]) usleep(20000); }
static void* wait_between(void* _) {
  sem_t stop; struct timespec end;
  for (sem_init(&stop, 0, 0);; ++polls[1]) {
    clock_gettime(CLOCK_REALTIME, &end);
    if ((end.tv_nsec += 20000000) > 999999999) end.tv_nsec = 0, ++end.tv_sec;
    sem_timedwait(&stop, &end);
  }
}
pthread_t t;
void start(void) { pthread_create(&t, 0, sleep_between, 0); pthread_create(&t, 0, wait_between, 0); }
"""


def test_a_gpu_librarys_own_threads_stand_still_while_parked_and_others_run(driver, tmp_path):
    def start(name):
        command = ["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=POLLER, text=True, check=True)
        (library := ctypes.CDLL(tmp_path / name)).start()
        return (ctypes.c_long * 2).in_dll(library, "polls")

    def are_polling():
        before = [list(each) for each in counters]
        time.sleep(0.3)
        return [{a != b for a, b in zip(*each, strict=True)} for each in zip(counters, before, strict=True)]

    counters = [start(name) for name in ("xla_cuda_plugin.so", "libzmq.so", "libcuda.so.580")]
    assert are_polling() == [{True}] * 3
    driver.during["lock"] = lambda: 600
    refusal()
    assert are_polling() == [{True}] * 3
    driver.during = {}
    for _ in range(2):
        gpunb.park()
        assert are_polling() == [{False}, {True}, {True}]
        gpunb.resume()
        assert are_polling() == [{True}] * 3
    start("libcupti.so.13")
    assert "profiler" in refusal()


@pytest.mark.parametrize("nvml", ["tells all", "has other pids"])
def test_with_too_little_room_it_stays_parked_and_can_wait(driver, machine, monkeypatch, capsys, nvml):
    monkeypatch.setattr("gpunb._actions.parking.parker.POLL_SECONDS", 0.01)
    machine.cards[0].reports_own_process = nvml == "tells all"
    gpunb.park()
    driver.set_others({os.getppid(): 8 * GiB - 100 * MiB})
    for child in psutil.Process().children():
        child.kill()  # the helper, which is started again
        child.wait()
    with pytest.raises(gpunb.ParkingError, match=rf"520\.0 MiB short.* {os.getppid()}.* has 7\.9 GiB"):
        gpunb.resume()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        gpunb.resume(wait=True)
    driver.compute_mode = 3
    driver.set_others({1: MiB})
    with pytest.raises(gpunb.ParkingError, match="one process at a time"):
        gpunb.resume()
    assert driver.steps == ["lock", "checkpoint"]
    threading.Timer(0.1, driver.set_others, ({},)).start()
    assert (gpunb.resume(wait=True).outcome, driver.state) == ("resumed", "running")
    assert "Waiting" in capsys.readouterr().err


def test_a_card_that_was_full_needs_no_more_than_it_had(driver, machine):
    import cupy

    gpunb.collect()
    driver.set_others({1: 8 * GiB - machine.cards[0].own - MiB})
    cupy.get_default_memory_pool().free_all_blocks()
    gpunb.park()
    assert gpunb.resume().outcome == "resumed"


def test_interrupts_wait_for_a_long_move_which_is_announced(driver, monkeypatch, capsys):
    monkeypatch.setattr("gpunb._actions.parking.move.ANNOUNCED_BYTES", 0)

    def interrupt_thrice():
        for _ in range(3):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

    driver.during = {"checkpoint": interrupt_thrice, "restore": interrupt_thrice}
    for move, state in ((gpunb.park, "parked"), (gpunb.resume, "running")):
        with pytest.raises(KeyboardInterrupt):
            move()
        assert (driver.state, bool(device("cuda:0").parked)) == (state, state == "parked")
    shown = capsys.readouterr().err
    assert [line.partition(",")[0] for line in shown.splitlines()] == [
        "Parking 364.0 MiB",
        "Resuming 364.0 MiB",
    ]


def test_what_the_driver_vacates_is_kept_free_for_the_restore(driver):
    libc = ctypes.PyDLL(None)
    libc.mmap.restype = size_t = ctypes.c_size_t

    def take(size, hint=0):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x100000 * bool(hint)  # MAP_FIXED_NOREPLACE
        return libc.mmap(size_t(hint), size_t(size), 0, flags, -1, size_t(0))

    def vacate():
        for address in holes:
            libc.munmap(size_t(address), size_t(16 * MiB))
        os.close(file)

    def return_to_them():
        found.extend(take(16 * MiB, hint) == hint for hint in holes)
        found.append(not os.path.lexists(f"/proc/self/fd/{file}"))

    # The holes are parts of one mapping, as neighbouring ones merge.
    whole, file, found = take(80 * MiB), os.open(os.devnull, os.O_RDONLY), []
    holes = [whole, whole + 32 * MiB]
    driver.during = {"checkpoint": vacate, "restore": return_to_them}
    gpunb.park()
    assert not {take(MiB, hint) for hint in holes} & set(holes)
    assert file not in [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]
    gpunb.resume()
    assert found == [True, True, True]


def test_a_restore_that_fails_is_not_tried_again(driver):
    gpunb.park()
    driver.during["restore"] = lambda: 2
    for _ in range(2):
        with pytest.raises(gpunb.ParkingError, match=r"GPU state is lost.*RAM is intact"):
            gpunb.resume()
    assert driver.steps.count("restore") == 1


def test_a_script_that_ends_parked_keeps_its_status_and_files_and_runs_no_finaliser(tmp_path):
    script = """
import atexit, os, weakref
from support import pretend, pretend_parking
machine = pretend.install()
import cupy, gpunb
cupy.cuda.set_allocator(None)
array, unclosed = cupy.empty(100), open("unclosed", "w")
weakref.finalize(array, os.abort)
atexit.register(unclosed.write, "kept")
atexit.register(cupy.empty, 1)
pretend_parking.Checkpoints(machine)
gpunb.park()
machine.free = machine.allocate = lambda *_, abort=os.abort: abort()
raise SystemExit(7)
"""
    finished = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=child_environment())
    assert (finished.returncode, (tmp_path / "unclosed").read_text()) == (7, "kept")
