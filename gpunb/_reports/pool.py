"""Which of gpunb's pools are under a library."""

from dataclasses import dataclass

from gpunb._reports.base import Report
from gpunb._reports.status import PoolStatus


@dataclass(frozen=True, repr=False)
class Placement(Report):
    pools: tuple[PoolStatus, ...]
    #: True if there are further cards, each of which gets a pool when it is first used.
    on_every_card: bool = False

    _view = "pool:describe"
