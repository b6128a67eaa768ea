"""``%gpumem pool``."""

from collections.abc import Iterator

from gpunb._reports.devices import HOST
from gpunb._reports.pool import Placement
from gpunb._views.parts import Note, Part
from gpunb._views.style import size


def describe(placement: Placement) -> Iterator[Part]:
    for pool in placement.pools:
        library = "NumPy" if pool.device == HOST else "CuPy"
        limit = f", up to {size(pool.limit)}" if pool.limit else ""
        yield Note(f"{library} allocates from `{pool.label}` on {pool.device}{limit}.", "plain")
    if placement.on_every_card:
        yield Note("Each other card gets a pool like it when it is first used.")
    if placement.pools:
        yield Note("Older arrays stay where they are. `%gpumem pool off` goes back.")
    else:
        yield Note("gpunb's pool is off. Arrays made in it stay valid.", "plain")
