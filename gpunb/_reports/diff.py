"""What changed between two cells, profiles or recordings."""

from dataclasses import dataclass

from gpunb._reports.base import Record, Report
from gpunb._reports.devices import Bound, parse_device


@dataclass(frozen=True)
class LineChange(Record):
    source: str
    device: str
    #: In the bytes of the line that were alive at the peak.
    change: int
    #: Those bytes on each side. None where no line with this text allocated.
    before: int | None
    after: int | None
    #: In all the bytes that the line asked for.
    allocated_change: int
    where: str


@dataclass(frozen=True)
class RiseChange(Record):
    device: str
    before: int
    after: int
    bounds: tuple[Bound, Bound]
    #: How much more was in use as the second began.
    start_change: int

    @property
    def change(self) -> int:
        return self.after - self.before


@dataclass(frozen=True, repr=False)
class Diff(Report):
    #: What was compared, such as ``("In[3]", "In[5]")``.
    names: tuple[str, str]
    devices: tuple[RiseChange, ...]
    #: Largest change first, up or down.
    lines: tuple[LineChange, ...]

    _view = "diff:describe"

    def rise(self, device: object = None) -> int:
        """The change in the rise. ``device`` defaults to the one that changed most."""
        name = None if device is None else parse_device(device)
        return max((each.change for each in self.devices if name in (None, each.device)), key=abs, default=0)
