"""Memory outside pools, as the status and the profiles speak of it."""

from collections.abc import Iterable, Iterator, Sequence

from gpunb._reports.devices import HOST
from gpunb._reports.outside import OutsideCause, OutsideChange
from gpunb._reports.profile import DeviceUsage
from gpunb._views.parts import Column, Note, Part, Row, Table
from gpunb._views.style import shorten, signed_size, size

_ON_A_CARD = "the CUDA context, loaded kernels and libraries' workspaces"
_IN_RAM = "Python's objects, imported code, freed memory, and the allocators of libraries such as polars"
WHAT_CARDS_KEEP = f"Outside pools is {_ON_A_CARD}. Most of it stays until the kernel restarts."


def describe_growth(usage: DeviceUsage) -> Iterator[Part]:
    """What one scope's growth on one device was for."""
    if (change := usage.notable_outside) <= 0:
        return
    if usage.outside_cause:
        yield Note(f"The {size(change)} outside pools went to {usage.outside_cause.name}.", "plain")
        yield from _cures([usage.outside_cause])
    else:
        yield Note(f"Outside pools is {_IN_RAM if usage.device == HOST else _ON_A_CARD}.")


def describe_changes(changes: Sequence[OutsideChange]) -> Iterator[Part]:
    """The cells that changed one device."""
    if not changes:
        return
    columns = Column("outside pools, by cell"), Column("change", "number"), Column("first line", "code")
    rows = [
        Row(
            (
                f"In[{change.execution_count}]" + (f": {change.cause.name}" if change.cause else ""),
                signed_size(change.bytes),
                shorten(change.title, 50),
            )
        )
        for change in changes
    ]
    yield Table(columns, rows)
    yield from _cures(change.cause for change in changes)


def _cures(causes: Iterable[OutsideCause | None]) -> Iterator[Part]:
    return (Note(cause.cure, "good") for cause in dict.fromkeys(causes) if cause and cause.cure)
