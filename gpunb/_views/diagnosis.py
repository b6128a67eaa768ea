"""``%gpumem doctor``."""

from collections.abc import Iterator

from gpunb._reports.diagnosis import Diagnosis
from gpunb._views.parts import Column, Note, Part, Row, Table

_MARKS = {"ok": "✓", "absent": "-", "problem": "✗"}


def describe(diagnosis: Diagnosis) -> Iterator[Part]:
    yield Table(
        [Column("")] * 3, [Row((_MARKS[check.state], check.part, check.found)) for check in diagnosis]
    )
    for check in diagnosis:
        if check.advice:
            yield Note(f"{check.part}: {check.advice}", "warning" if check.state == "problem" else "muted")
