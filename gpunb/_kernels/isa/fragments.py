"""How a warp holds a matrix for the tensor cores.

A matrix is cut into tiles of eight rows, taken down the rows first. Four threads share each row of a tile,
with adjacent elements each. PTX promises that for ``mma``, and leaves ``wmma`` free to do the same.
"""

import functools
import re
from dataclasses import dataclass

import numpy as np

from gpunb._kernels.arrays import UNSIGNED, Array
from gpunb._kernels.code.ptx import Instruction, element_size
from gpunb._kernels.isa.operands import DTYPES, unsupported
from gpunb._kernels.isa.rounding import FORMATS
from gpunb._kernels.shape import WARP_SIZE

_TF32_BITS = 0xFFFFE000
_WIDEST_ACCESS = 16


@dataclass(frozen=True)
class Fragment:
    """Operand ``b`` is held transposed, so that its columns too run along k."""

    type_name: str
    #: The row and column of each element of each thread of the warp.
    rows: Array
    columns: Array

    @functools.cached_property
    def size(self) -> int:
        """Bytes in an element."""
        return element_size(self.type_name)

    @property
    def register_type(self) -> str:
        return "b64" if self.size == 8 else "b32"

    @property
    def register_count(self) -> int:
        return int(self.rows.shape[1]) * self.size // DTYPES[self.register_type].itemsize

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return int(self.rows.max()) + 1, int(self.columns.max()) + 1

    @functools.cached_property
    def _cells(self) -> Array:
        """Where in the flat matrix each element of each thread lies."""
        return np.ravel(self.rows * self.shape[1] + self.columns)

    @functools.cached_property
    def _holders(self) -> Array:
        return np.argsort(self._cells)

    def decode(self, elements: Array) -> Array:
        if self.type_name not in FORMATS:
            return elements.view(DTYPES[self.type_name]).astype(np.float64)
        exact = elements & _TF32_BITS if self.type_name == "tf32" else elements
        return FORMATS[self.type_name].decode(exact).astype(np.float64)

    def encode(self, values: Array, saturates: bool) -> Array:
        if self.type_name == "s32":
            values = (values.clip(-(2**31), 2**31 - 1) if saturates else values).astype(np.int64)
        return values.astype(DTYPES[self.type_name]).view(UNSIGNED[self.size])

    def assemble(self, elements: Array) -> Array:
        """A matrix for each warp, from a row of elements for each thread of whole warps."""
        return elements.reshape(-1, self._cells.size).take(self._holders, 1).reshape(-1, *self.shape)

    def share_out(self, matrices: Array) -> Array:
        return matrices.reshape(len(matrices), -1).take(self._cells, 1).reshape(-1, self.rows.shape[1])


def in_rows(held: Fragment, by_rows: bool) -> tuple[Fragment, int]:
    """The same matrix dealt out in runs that are adjacent in memory, and the elements in a run."""
    count, width = held.rows.shape[1], held.shape[by_rows]
    run = min(count, width, _WIDEST_ACCESS // held.size)
    turn, within = np.divmod(np.arange(count), run)
    major, minor = np.divmod((turn * WARP_SIZE + np.arange(WARP_SIZE)[:, None]) * run + within, width)
    return Fragment(held.type_name, *((major, minor) if by_rows else (minor, major))), run


def fragment(instruction: Instruction, operand: str, type_name: str) -> Fragment:
    """``operand`` is a, b, c or d."""
    shape = re.search(r"m(\d+)n(\d+)k(\d+)", instruction.mnemonic)
    if not shape:
        raise unsupported(instruction)
    m, n, k = map(int, shape.groups())
    height, width = {"a": (m, k), "b": (n, k)}.get(operand, (m, n))
    adjacent = max(4 // element_size(type_name), 1) if operand in "ab" else 2
    if height % 8 or width % (4 * adjacent) or not 0 < height * width <= 1024:
        raise unsupported(instruction)
    tile, within = np.divmod(np.arange(height * width // WARP_SIZE), adjacent)
    row, quarter = np.divmod(np.arange(WARP_SIZE)[:, None], 4)
    across, down = np.divmod(tile, height // 8)
    return Fragment(type_name, 8 * down + row, (4 * across + quarter) * adjacent + within)
