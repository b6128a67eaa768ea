"""What ``doctor()`` found."""

from dataclasses import dataclass
from typing import Literal

from gpunb._reports.base import Record, RowsReport


@dataclass(frozen=True)
class Check(Record):
    part: str
    state: Literal["ok", "absent", "problem"]
    found: str
    advice: str = ""


@dataclass(frozen=True, repr=False)
class Diagnosis(RowsReport[Check]):
    rows: tuple[Check, ...]

    _view = "diagnosis:describe"
