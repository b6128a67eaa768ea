"""``%gpumem limit``."""

from collections.abc import Iterator

from gpunb._reports.limits import Limits
from gpunb._views.parts import Column, Note, Part, Row, Table
from gpunb._views.style import size


def describe(limits: Limits) -> Iterator[Part]:
    applied = [row for row in limits if row.device]
    rows = [Row((row.library, row.device or "", size(row.limit) if row.limit else "none")) for row in applied]
    yield Table((Column("library"), Column("device"), Column("limit", "number")), rows)
    for row in limits:
        if row.note:
            yield Note(f"{row.library}: {row.note}")
    if limits.setting is None:
        yield Note("The limits are lifted.")
    else:
        yield Note(f"Each library may hold {limits.setting} on each card, also those that you import later.")
