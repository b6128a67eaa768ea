"""The other processes on each card."""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

from gpunb._devices import children, driver, nvml, visible
from gpunb._devices.gate import gate
from gpunb._reports.devices import HOST, cuda
from gpunb._reports.holders import OtherProcess

MAX_COMMAND_LENGTH = 200


def other_processes() -> list[OtherProcess]:
    """Largest first. On the host, this process's children and, with no card, the user's other kernels."""
    gpus = visible.gpus()
    found = [each for ordinal, gpu in enumerate(gpus) if gpu.card for each in _on_card(ordinal, gpu.card)]
    return sorted(
        [*found, *_related_on_host(with_kernels=not gpus)], key=lambda process: -(process.bytes or 0)
    )


def _on_card(ordinal: int, card: nvml.Card) -> Iterator[OtherProcess]:
    try:
        sizes = nvml.processes(card)
    except nvml.NotReported:
        return
    # If this process is there under another number, so are the rest, and looking them up would mislead.
    parked = gate.parked
    pids_are_local = parked.was_listed if parked else os.getpid() in sizes or not driver.has_context(ordinal)
    for pid, size in sizes.items():
        if pid != os.getpid():
            yield (
                _describe(cuda(ordinal), pid, size)
                if pids_are_local
                else OtherProcess(cuda(ordinal), pid, size)
            )


def _related_on_host(with_kernels: bool) -> Iterator[OtherProcess]:
    descendants = children.DescendantScanner().find()
    yield from (_describe(HOST, pid, children.private_bytes(pid)) for pid in descendants)
    for pid in _own_kernels() - descendants.keys() if with_kernels else ():
        with contextlib.suppress(psutil.Error):
            yield _describe(HOST, pid, psutil.Process(pid).memory_info().rss)


def _own_kernels() -> set[int]:
    return {p.pid for p in psutil.process_iter() if p.pid != os.getpid() and _is_own_kernel(p)}


def _is_own_kernel(process: psutil.Process) -> bool:
    try:
        is_kernel = {"ipykernel", "ipykernel_launcher", "colab_kernel_launcher"} & set(process.cmdline())
        return bool(is_kernel) and process.uids().real == os.getuid()
    except psutil.Error:
        return False


def _describe(device: str, pid: int, size: int | None) -> OtherProcess:
    try:
        process = psutil.Process(pid)
        user, age = process.username(), time.time() - process.create_time()
        if any(parent.pid == os.getpid() for parent in process.parents()):
            return OtherProcess(
                device, pid, size, user, age, children.program_name(pid), "child of this kernel"
            )
        if _is_own_kernel(process):
            # Jupyter tells each kernel which notebook it serves.
            notebook = process.environ().get("JPY_SESSION_NAME", process.name())[-MAX_COMMAND_LENGTH:]
            return OtherProcess(device, pid, size, user, age, notebook, "your kernel")
        # Not the arguments, which may hold secrets and would be saved with the notebook.
        return OtherProcess(device, pid, size, user, age, process.name())
    except psutil.Error:
        return OtherProcess(device, pid, size)
