"""What ``park()`` and ``resume()`` did."""

from dataclasses import dataclass
from typing import Literal

from gpunb._reports.base import Record, Report
from gpunb._reports.devices import HOST, parse_device


@dataclass(frozen=True)
class MovedCard(Record):
    device: str
    #: What went to RAM, or came back from it.
    moved: int
    #: What the card got back, which includes the released caches. It is 0 for a resume.
    freed: int = 0


@dataclass(frozen=True, repr=False)
class MoveUnderWay(Report):
    verb: str
    bytes: int
    #: How long it should take.
    seconds: float

    _view = "parking:describe_move"


@dataclass(frozen=True, repr=False)
class Parking(Report):
    outcome: Literal["parked", "resumed", "nothing to park", "already parked", "not parked"]
    cards: tuple[MovedCard, ...] = ()
    #: The change in this process's RAM.
    ram: int = 0
    seconds: float = 0.0

    _view = "parking:describe"

    def freed(self, device: object = None) -> int:
        """The bytes that came back on ``device``, or on all cards. After a resume, ``host`` has them."""
        name = None if device is None else parse_device(device)
        if name == HOST:
            return max(-self.ram, 0)
        return sum(card.freed for card in self.cards if name in (None, card.device))
