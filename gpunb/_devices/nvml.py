"""The cards as NVML sees them: all of them, in PCI order, whatever CUDA has been told to hide."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from gpunb._devices.gate import gate
from gpunb._devices.nvml_client import NotReported as NotReported


@dataclass(frozen=True)
class Card:
    """A whole card or a MIG slice."""

    #: With its ``GPU-`` or ``MIG-`` prefix.
    uuid: str
    name: str
    compute_capability: tuple[int, int]
    handle: Any
    slices: tuple["Card", ...] = ()
    #: Names a slice's GPU instance, whose memory it may share with other slices.
    instance: str | None = None


class HasNoMemory(NotReported):
    """The card has none of its own, as a GB10 or a Jetson has not."""


@functools.cache
def problem() -> str | None:
    """Why NVML cannot be used, or None if it can."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return f"NVML is not available ({error})"
    return None


@functools.cache
def cards() -> tuple[Card, ...]:
    found = []
    with contextlib.suppress(pynvml.NVMLError):
        for index in range(0 if problem() else pynvml.nvmlDeviceGetCount()):
            # A card that this process may not use is invisible to CUDA too.
            with contextlib.suppress(pynvml.NVMLError):
                found.append(_whole_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
    return tuple(found)


def _whole_card(handle: Any) -> Card:
    card = _card(handle, tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)))
    slices = (
        _card(each, card.compute_capability, f"{card.uuid}/{pynvml.nvmlDeviceGetGpuInstanceId(each)}")
        for each in _slice_handles(handle)
    )
    return replace(card, slices=tuple(slices))


def _card(handle: Any, capability: tuple[int, int], instance: str | None = None) -> Card:
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Card(uuid, name, capability, handle, instance=instance)


def _slice_handles(handle: Any) -> list[Any]:
    handles = []
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):
                    handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return handles


def memory(card: Card) -> tuple[int, int]:
    """Total and used. What the driver reserves for itself is in neither, as CUDA counts it."""
    try:
        with gate.lock:
            if gate.parked:
                return gate.parked.nvml.read(card.uuid)[:2]
            info = pynvml.nvmlDeviceGetMemoryInfo(card.handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise HasNoMemory from None
        raise NotReported(f"NVML does not report this card's memory ({error})") from None
    return info.total - info.reserved, info.used


def processes(card: Card) -> dict[int, int | None]:
    """The bytes that each process holds on the card, by pid."""
    try:
        with gate.lock:
            if gate.parked:
                return gate.parked.nvml.read(card.uuid).processes
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(card.handle)
    except pynvml.NVMLError as error:
        raise NotReported(f"NVML does not list this card's processes ({error})") from None
    # A process with a context never holds nothing: zero means that the driver will not say.
    return {process.pid: process.usedGpuMemory or None for process in running}


def driver_release() -> int:
    """The first number of the driver's version, such as 580."""
    return int(driver_versions()[0].partition(".")[0])


@functools.cache
def driver_versions() -> tuple[str, str]:
    """The driver's version, and the newest CUDA that it supports."""
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return pynvml.nvmlSystemGetDriverVersion(), f"{cuda // 1000}.{cuda % 1000 // 10}"
