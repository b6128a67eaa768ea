"""How full each device is, and how much of that is this process's."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from gpunb._devices import driver, host, nvml, visible
from gpunb._devices.gate import gate
from gpunb._reports import devices
from gpunb._reports.status import DeviceStatus


def read_devices(with_pools: Iterable[str]) -> list[DeviceStatus]:
    """Every visible card, the host, and the devices in ``with_pools`` whether they can be seen or not."""
    found = [_read_gpu(ordinal, gpu) for ordinal, gpu in enumerate(visible.gpus())]
    found.append(_read_host())
    for device in set(with_pools) - {status.device for status in found}:
        if device == devices.PINNED:
            found.append(DeviceStatus(device, "page-locked RAM"))
        else:
            found.append(DeviceStatus(device, "", reason=_why_no_card()))
    return sorted(found, key=lambda status: devices.display_order(status.device))


def read_room_for(device: str) -> DeviceStatus:
    """The card or the RAM that ``device`` takes from. Pinned memory is a part of the RAM."""
    owner = devices.HOST if device == devices.PINNED else device
    if (ordinal := devices.ordinal(owner)) is None:
        return _read_host()
    if ordinal < len(gpus := visible.gpus()):
        return _read_gpu(ordinal, gpus[ordinal])
    return DeviceStatus(owner, "", reason=_why_no_card())


class ShareReader:
    """This process's bytes in RAM, and on each card where it has a context. Each cell asks for them twice.

    NVML's list of processes is slow, so it is read only if the card's use or this process's pools have moved.
    """

    def __init__(self, held_on: Callable[[str], int | None]) -> None:
        self._held_on = held_on
        #: By ordinal: the card's use and what the pools held, and the share then.
        self._last: dict[int, tuple[tuple[int, int | None], int | None]] = {}

    def read(self) -> dict[str, int | None]:
        shares: dict[str, int | None] = {devices.HOST: host.resident_bytes()}
        for ordinal in driver.devices_with_context():
            shares[devices.cuda(ordinal)] = None
            with contextlib.suppress(nvml.NotReported):
                if card := visible.gpu(ordinal).card:
                    shares[devices.cuda(ordinal)] = self._share_of(ordinal, card)
        return shares

    def _share_of(self, ordinal: int, card: nvml.Card) -> int | None:
        try:
            state = nvml.memory(card)[1], self._held_on(devices.cuda(ordinal))
        except nvml.NotReported:
            return nvml.processes(card).get(os.getpid())
        if ordinal not in self._last or self._last[ordinal][0] != state:
            self._last[ordinal] = state, nvml.processes(card).get(os.getpid())
        return self._last[ordinal][1]


def _why_no_card() -> str:
    return nvml.problem() or "NVML does not list this card"


def _read_host() -> DeviceStatus:
    ram = host.ram()
    process = host.resident_bytes()
    name = "RAM, up to the container's limit" if ram.is_container else "RAM"
    others = max(ram.used - process, 0)
    return DeviceStatus(devices.HOST, name, ram.total, ram.used, process, other_processes=others)


def _read_gpu(ordinal: int, gpu: visible.Gpu) -> DeviceStatus:
    status = DeviceStatus(devices.cuda(ordinal), gpu.name, gpu.total)
    if gpu.card is None:
        return replace(status, reason=_why_no_card())
    parked = gate.parked
    status = replace(status, uuid=gpu.card.uuid, parked=parked.moved.get(status.device) if parked else None)
    try:
        try:
            total, used = nvml.memory(gpu.card)
        except nvml.HasNoMemory:
            total, used, _ = host.ram()
            status = replace(status, name=f"{gpu.name}, shared with the host's RAM", shares_host_ram=True)
        status = replace(status, total=total, used=used)
        process, alone = _own_share(ordinal, gpu.card)
    except nvml.NotReported as reason:
        return replace(status, reason=str(reason))
    # The driver charges a few MiB of each context to no process.
    if alone and used - process < 64 << 20:
        return replace(status, process=process, other_processes=0)
    return replace(status, process=process, other_processes=max(used - process, 0))


def _own_share(ordinal: int, card: nvml.Card) -> tuple[int, bool]:
    """This process's bytes, and whether it is the only one listed."""
    processes = nvml.processes(card)
    alone = processes.keys() <= {os.getpid()}
    if own := processes.get(os.getpid()):
        return own, alone
    if driver.has_context(ordinal):
        raise nvml.NotReported(
            "NVML does not report this process's share, as in some containers and under WSL2"
        )
    return 0, alone
