"""Keeps gpunb away from CUDA and NVML while the process is parked.

A call to CUDA would then wait until the process is back, and a call to NVML would kill it.
"""

import os
import threading
from collections.abc import Mapping
from typing import NamedTuple

from gpunb._devices.nvml_client import NvmlClient
from gpunb._support import forks


class CudaDevice(NamedTuple):
    #: Without NVML's prefix. Under MIG, the slice's own.
    uuid: str
    name: str
    total: int


class ParkedCards(NamedTuple):
    """What answers in place of the driver and NVML."""

    #: By ordinal.
    devices: tuple[CudaDevice | None, ...]
    #: What was moved off each card, by the device's name.
    moved: Mapping[str, int]
    nvml: NvmlClient
    #: Whether NVML knew this process by its own pid.
    was_listed: bool


class _Gate:
    """There is one, because it is the whole process that is parked."""

    def __init__(self) -> None:
        self.parked: ParkedCards | None = None
        self._renew_locks()
        forks.reset_in_child(self._renew_locks)
        # A child forked in the middle of another thread's call would find NVML locked for good.
        os.register_at_fork(before=lambda: self.lock.acquire(), after_in_parent=lambda: self.lock.release())

    def refuse_if_parked(self) -> None:
        """For an action that needs the cards."""
        if self.parked:
            raise RuntimeError("this process is parked: call `gpunb.resume()` first")

    def _renew_locks(self) -> None:
        #: Held during each call to the driver or NVML, and while ``parked`` changes.
        self.lock = threading.RLock()
        #: Held while the process moves, and by background work that uses the cards through a library.
        self.moving = threading.RLock()


gate = _Gate()
