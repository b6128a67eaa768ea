"""The shape of a launch."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from gpunb._reports.kernel import Dim3

WARP_SIZE = 32
MAX_BLOCK_THREADS = 1024
#: An H100's, the most that any current card gives to one block.
MAX_SHARED_BYTES = 227 * 1024
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)


@dataclass(frozen=True)
class LaunchShape:
    grid: Dim3
    block: Dim3
    shared_mem: int

    @classmethod
    def parse(cls, grid: Any, block: Any, shared_mem: Any) -> "LaunchShape":
        try:
            nbytes = operator.index(0 if shared_mem is None else shared_mem)
        except TypeError:
            raise TypeError(f"shared_mem must be a whole number of bytes, not {shared_mem!r}.") from None
        if not 0 <= nbytes <= MAX_SHARED_BYTES:
            raise ValueError(f"shared_mem must be from 0 to {MAX_SHARED_BYTES:,} bytes, not {nbytes:,}.")
        shape = cls(_dimensions("grid", grid, _MAX_GRID), _dimensions("block", block, _MAX_BLOCK), nbytes)
        if shape.block_threads > MAX_BLOCK_THREADS:
            raise ValueError(
                f"A block has at most {MAX_BLOCK_THREADS} threads, and {shape.block} makes"
                f" {shape.block_threads}."
            )
        return shape

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def block_threads(self) -> int:
        return math.prod(self.block)


def coordinates(number: Any, extents: Dim3) -> tuple[Any, Any, Any]:
    """The x, y and z of a thread or block, or of an array of them."""
    return number % extents[0], number // extents[0] % extents[1], number // (extents[0] * extents[1])


def _dimensions(name: str, value: Any, limits: Dim3) -> Dim3:
    try:
        sizes = [
            operator.index(size)
            for size in (value if getattr(value, "ndim", 0) or isinstance(value, tuple | list) else [value])
        ]
    except TypeError:
        raise TypeError(f"{name} must be an integer or up to three integers, not {value!r}.") from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} has one to three dimensions, not {len(sizes)}.")
    for axis, size, limit in zip("xyz", sizes, limits, strict=False):
        if not 1 <= size <= limit:
            raise ValueError(f"{name}.{axis} must be from 1 to {limit:,}, not {size:,}.")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z
