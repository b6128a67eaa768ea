"""The driver's calls that move all of this process's CUDA state to RAM and back. They pass the gate."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from gpunb._core import native
from gpunb._devices import driver

OLDEST_DRIVER = 570
#: How long the driver waits for work that is still running.
LOCK_SECONDS = 10

_STATES = ("running", "locked", "parked", "failed")
_NOT_READY = 600


class CheckpointError(Exception):
    def __init__(self, step: str, status: int) -> None:
        super().__init__(f"the driver's {step} step failed with CUDA error {status}")
        self.is_timeout = status == _NOT_READY


def state() -> str | None:
    """One of ``_STATES``, or None if the driver cannot move this process."""
    value = ctypes.c_int()
    ask = getattr(_library(ctypes.CDLL), "cuCheckpointProcessGetState", None)
    if ask is None or ask(os.getpid(), ctypes.byref(value)):
        return None
    return _STATES[min(value.value, len(_STATES) - 1)]


def move_out() -> native.Vacancies:
    """No Python runs during the copy. The result keeps the driver's addresses free for ``move_back``."""
    vacancies = native.Vacancies()
    # The lock waits for the card's work, which may need the GIL. It takes a timeout, and then zeros.
    _check("lock", _step("Lock", ctypes.CDLL, (ctypes.c_uint * 16)(LOCK_SECONDS * 1000))())
    try:
        files = list(map(int, os.listdir("/proc/self/fd")))
        _check("checkpoint", vacancies.fill_after(_step("Checkpoint"), files))
    except Exception:
        if state() == "locked":
            with contextlib.suppress(CheckpointError):
                vacancies.vacate_before(unlock)
        raise
    return vacancies


def move_back(vacancies: native.Vacancies, prove_room: Callable[[], None]) -> None:
    """``prove_room`` is called at the last moment, and can still stop the move by raising."""
    restore = _step("Restore")
    prove_room()
    _check("restore", vacancies.vacate_before(restore))
    unlock()


def unlock() -> None:
    _check("unlock", _step("Unlock")())


def _library(loader: type[ctypes.CDLL]) -> Any:
    return loader(driver.LIBRARY, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)


def _step(name: str, loader: type[ctypes.CDLL] = ctypes.PyDLL, arguments: object = None) -> Callable[[], int]:
    """Calling it runs no bytecode and, through ``PyDLL``, keeps the GIL. So no other thread gets to run."""
    return functools.partial(getattr(_library(loader), f"cuCheckpointProcess{name}"), os.getpid(), arguments)


def _check(step: str, status: int) -> None:
    if status:
        raise CheckpointError(step, status)
