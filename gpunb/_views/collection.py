"""``%gpumem gc``."""

from collections.abc import Iterator

from gpunb._reports.collection import Collection
from gpunb._views.parts import Column, Note, Part, Row, Table
from gpunb._views.style import size

_COLUMNS = (
    Column("device"),
    *(Column(t, "number") for t in ("freed", "garbage", "still used", "still cached")),
)


def describe(collection: Collection) -> Iterator[Part]:
    if not collection.devices:
        yield Note("No pool has been used yet, so there was nothing to release.")
    yield Table(
        _COLUMNS,
        [
            Row((row.device, *map(size, (row.freed, row.garbage, row.used, row.cached))))
            for row in collection.devices
        ],
    )
    for row in collection.devices:
        if row.error:
            yield Note(f"The cache of {row.device} could not be released: {row.error}", "bad")
        elif row.cached:
            yield Note(f"{size(row.cached)} stays cached on {row.device}: live blocks share its segments.")
