"""Small things that all of the interpreter uses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: One value for each thread of a group, or a single value that they all share. Never changed in place.
Array = NDArray[Any]

#: By size in bytes.
UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def bits_of(values: Array) -> Array:
    return values.view(UNSIGNED[values.itemsize])


def pick(values: Array, chosen: Array | None) -> Array:
    """The values of some of the threads; ``None`` means all."""
    return values if chosen is None or values.size == 1 else values[chosen]


def spread(values: Array, count: int) -> Array:
    """One value for each of ``count`` threads."""
    return values if values.size == count else values.repeat(count)


def collapse(values: Array) -> Array:
    """As a single value if all threads have the same, which is cheaper to compute with."""
    if values.item(0) != values.item(-1):
        return values
    data = values.tobytes()
    return values[:1].copy() if data == data[: values.itemsize] * values.size else values
