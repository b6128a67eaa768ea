"""What ``collect()`` gave back."""

from dataclasses import dataclass

from gpunb._reports.base import Record, Report
from gpunb._reports.devices import parse_device


@dataclass(frozen=True)
class Released(Record):
    device: str
    #: The fall in what the device's pools hold.
    freed: int
    #: The part of that which was in use until now, by garbage.
    garbage: int
    used: int
    cached: int
    #: Why the cache could not be released.
    error: str | None = None


@dataclass(frozen=True, repr=False)
class Collection(Report):
    devices: tuple[Released, ...]

    _view = "collection:describe"

    def freed(self, device: object = None) -> int:
        """The bytes that came back from ``device``, or from all of them."""
        name = None if device is None else parse_device(device)
        return sum(row.freed for row in self.devices if name in (None, row.device))
