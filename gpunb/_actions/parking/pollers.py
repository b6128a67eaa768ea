"""Pauses the threads that GPU libraries start in C++ to look at the card now and then.

JAX has one that queries each of its streams every 5 s. The driver does not reliably make such a call wait
until a parked process is back, and the thread can crash it.
"""

import bisect
import contextlib
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpunb._core import native
from gpunb._devices.mappings import NamedMapping

#: The numbers of `futex`, whose fourth argument is a timeout, and of the two calls that only sleep.
_FUTEX, *_SLEEPS = ("98", "101", "115") if platform.machine() == "aarch64" else ("202", "35", "230")
#: Parts of libraries' file names. The driver's threads do the move, and Python's may be waiting for the GIL.
_GPU_LIBRARIES, _SPARED = ("cuda", "tensorflow"), ("libcuda.so", "libnvidia-", "python")
#: A thread that is awake at one look is asleep at the next, since a poll takes microseconds.
_LOOKS, _SECONDS_APART = 3, 0.002
_PAUSE_TRIES = 500

#: The threads outside Python that will wake by themselves, each with the libraries that are on its stack.
Sleepers = dict[int, set[str]]


@contextlib.contextmanager
def pollers_paused(sleepers: Sleepers) -> Iterator[None]:
    with contextlib.ExitStack() as pauses:
        for thread, libraries in sleepers.items():
            if _any_of(_GPU_LIBRARIES, libraries) and not _any_of(_SPARED, libraries):
                pauses.callback(_pause(thread))
        yield


def find_sleepers(mappings: list[NamedMapping]) -> Sleepers:
    found: Sleepers = {}
    pythons = {thread.native_id for thread in threading.enumerate()}
    starts = [mapping.addresses.start for mapping in mappings]

    def library_at(address: int) -> str:
        addresses, path = mappings[bisect.bisect(starts, address) - 1]
        return os.path.basename(path) if address in addresses else ""

    for _ in range(_LOOKS):
        for thread in set(map(int, os.listdir("/proc/self/task"))).difference(pythons, found):
            if (address := _asleep_at(thread)) and (stack := native.stack_of_sleeper(thread, address)):
                found[thread] = set(map(library_at, stack))
        time.sleep(_SECONDS_APART)
    return found


def _any_of(parts: tuple[str, ...], libraries: set[str]) -> bool:
    return any(part in library for part in parts for library in libraries)


def _pause(thread: int) -> Callable[[], None]:
    """Returns the function that lets it go on."""
    for _ in range(_PAUSE_TRIES):
        if (address := _asleep_at(thread)) and (resume := native.pause_sleeper(thread, address)):
            return resume
        if not os.path.exists(f"/proc/self/task/{thread}"):
            return lambda: None
        time.sleep(_SECONDS_APART)
    raise RuntimeError(f"thread {thread} is busy")


def _asleep_at(thread: int) -> int | None:
    """Where its sleep returns to. None unless the sleep has an end, and a signal can break it."""
    task = Path(f"/proc/self/task/{thread}")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
        call, *words = (task / "syscall").read_text().split()
        if call in _SLEEPS or (call == _FUTEX and int(words[3], 16)):
            blocked = int((task / "status").read_text().partition("SigBlk:")[2].split()[0], 16)
            return None if blocked >> (native.sleeper_signal() - 1) & 1 else int(words[-1], 16)
    return None
