"""Whether there is room: in RAM before parking, and on the cards before a restore."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpunb._actions.parking.errors import NoRoomError, ParkingError
from gpunb._devices import host
from gpunb._devices.nvml_client import NotReported, NvmlClient
from gpunb._devices.processes import other_processes
from gpunb._reports.sizes import format_size as size

#: A restore asks for this much beyond what was moved, unless the card had less to spare before parking.
CARD_MARGIN = 256 << 20
#: Parking leaves at least this much RAM free.
RAM_MARGIN = 512 << 20
_PROCESSES_NAMED = 3


class CardNeed(NamedTuple):
    device: str
    uuid: str
    #: What was moved off the card.
    moved: int
    #: What was free beside it then.
    spare: int

    @property
    def bytes(self) -> int:
        return self.moved + min(CARD_MARGIN, self.spare)


def lack_of_ram(to_move: int) -> Iterator[str]:
    free, wall = host.room()
    if to_move + RAM_MARGIN > free:
        needed = f"{size(to_move)} would move to RAM, with {size(RAM_MARGIN)} to spare"
        yield f"{needed}, and {wall} has only {size(max(free, 0))} free"


def prove_room(needs: Iterable[CardNeed], nvml: NvmlClient) -> None:
    """Raises unless each card has room just now."""
    for need in needs:
        try:
            card = nvml.read(need.uuid)
        except NotReported as error:
            raise ParkingError(f"Still parked: the room cannot be checked, as {error}. Try again.") from None
        if card.is_exclusive and card.processes:
            problem = f"{need.device} admits one process at a time"
        elif card.free < need.bytes:
            figures = f"it needs {size(need.bytes)}, and has {size(card.free)} free"
            problem = f"{need.device} is {size(need.bytes - card.free)} short: {figures}"
        else:
            continue
        raise NoRoomError(f"Still parked, with nothing lost. {problem}. {_who_has(need.device)}")


def _who_has(device: str) -> str:
    holders = [process for process in other_processes() if process.device == device]
    names = [
        f"pid {each.pid}"
        + (f" ({each.user}, {each.command})" if each.user else "")
        + (f" has {size(each.bytes)}" if each.bytes else " is using it")
        for each in holders[:_PROCESSES_NAMED]
    ]
    names += [f"{len(holders) - len(names)} more have the rest"] * (len(holders) > len(names))
    return "; ".join(names).replace("pid", "Process", 1) + "." if names else "NVML does not say who has it."
