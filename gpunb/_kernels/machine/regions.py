"""The arrays and variables that a kernel can point to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array, collapse
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.errors import CannotContinue
from gpunb._kernels.isa import addresses
from gpunb._kernels.machine.history import AccessHistory
from gpunb._reports.kernel import MemoryCell

#: The widest access. Buffers are padded to it.
ALIGNMENT = 32
#: CUDA's default for ``malloc`` in a kernel, and as much again for the gaps between blocks.
HEAP_BYTES = 16 << 20
WORKSPACE = CType("char", "opaque", 1)


def padded(size: int) -> int:
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Storage:
    """Bytes.

    Arguments that overlap share one; a shared variable's holds a copy for each block of the batch.
    """

    data: Array
    history: AccessHistory | None = None
    #: For shared memory: a flag for each byte that has been written.
    written: Array | None = None
    modified: bool = False
    #: The value of the first exchange whose result was dropped.
    exchanged: int | None = None
    #: A taint for each byte, once one has been stored, and the offsets in a region that can have any.
    taints: Array | None = None
    tainted: range = range(0)

    def taint_at(self, offsets: Array, index: Array) -> Array | None:
        """The taint of the values that start at ``index``."""
        if self.taints is None or (offsets.size == 1 and int(offsets[0]) not in self.tainted):
            return None
        return self.taints[index]

    def set_taint(self, offsets: Array, index: Array, size: int, taint: Array | None) -> None:
        if taint is not None and taint.any():
            self.make_room_for_taints(int(offsets.min()), int(offsets.max()))
        if taint is not None and self.taints is not None:
            self.taints[index[:, None] + np.arange(size)] = taint[:, None]
        elif self.taints is not None and (offsets.size > 1 or int(offsets[0]) in self.tainted):
            self.taints[index[:, None] + np.arange(size)] = 0

    def make_room_for_taints(self, first: int, last: int) -> None:
        low, high = first // ALIGNMENT * ALIGNMENT, padded(last + 1)
        if self.taints is None:
            self.taints, self.tainted = np.zeros(self.data.size, np.int64), range(low, high)
        self.tainted = range(min(low, self.tainted.start), max(high, self.tainted.stop))


class StackCell(NamedTuple):
    """One place on the stack, in all threads. ``-G`` keeps many variables there, so this is a short cut."""

    stack: Storage
    offset: int
    #: A view, with a value for each lane.
    values: Array

    def load(self, lanes: Array) -> tuple[Array, Array | None]:
        stack, offset, values = self
        loaded = collapse(values.copy() if values.size == lanes.size else values[lanes])
        return loaded, None if stack.taints is None or offset not in stack.tainted else self._taints()[
            lanes, 0
        ]

    def store(self, lanes: Array, stored: Array, taint: Array | None) -> None:
        stack, offset, values = self
        chosen = slice(None) if values.size == lanes.size else lanes
        values[chosen] = stored
        if taint is not None and np.count_nonzero(taint):
            stack.make_room_for_taints(offset, offset)
        if stack.taints is not None and offset in stack.tainted:
            self._taints()[chosen] = 0 if taint is None else taint[:, None]

    def _taints(self) -> Array:
        assert self.stack.taints is not None
        row, byte = divmod(self.offset, 8)
        return self.stack.taints.reshape(-1, self.values.size, 8)[row, :, byte : byte + self.values.itemsize]


@dataclass(eq=False)
class Region:
    name: str
    ctype: CType
    space: str
    window: int
    buffer: Storage
    #: Where it lies in the buffer, or for local memory in a thread's stack.
    start: int
    size: int
    #: For the heap: a flag for each byte that is allocated.
    usable: Array | None = None

    @property
    def address(self) -> int:
        return addresses.start_of(self.window) + self.start

    @property
    def is_internal(self) -> bool:
        """Whether the driver set it up, for cooperative groups."""
        return self.ctype is WORKSPACE

    @property
    def element(self) -> CType:
        return self.ctype.element if self.ctype.kind == "array" and self.ctype.element else self.ctype

    @property
    def length(self) -> int:
        return self.size // max(self.element.size, 1)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.ctype.kind != "array":
            return ()
        inner = self.ctype.shape[1:]
        return (self.length // max(math.prod(inner), 1), *inner)

    def cell(self, offset: int) -> MemoryCell:
        """The element at ``offset`` in the buffer, which may lie outside the array."""
        index = rest = (offset - self.start) // max(self.element.size, 1)
        subscripts = ""
        for extent in reversed(self.shape[1:]):
            rest, subscript = divmod(rest, max(extent, 1))
            subscripts = f"[{subscript}]{subscripts}"
        name = f"{self.name}[{rest}]{subscripts}" if self.shape or index else self.name
        return MemoryCell(self.space, self.name, name, index, self.length)


def array_of(element: CType) -> CType:
    if element.kind == "array" and element.element:
        return CType(element.name, "array", 0, element=element.element, shape=(0, *element.shape))
    return CType(f"{element.name}[]", "array", 0, element=element, shape=(0,))


BYTES = array_of(CType("char", "number", 1, np.dtype(np.uint8)))


class Heap:
    """Never reuses a block, so that use after ``free`` and overruns land on unusable bytes."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._usable = region.usable = np.zeros(region.size, bool)
        self._top = 0
        self._sizes: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        start = self._top + ALIGNMENT
        if size > HEAP_BYTES // 2:
            return 0
        if start + size > self._region.size:
            raise CannotContinue(
                f"The kernel allocates more than {HEAP_BYTES >> 20} MiB in all with `malloc`."
            )
        self._top = start + padded(size)
        self._usable[start : start + size] = True
        self._sizes[start] = size
        return self._region.address + start

    def free(self, address: int) -> None:
        start = address - self._region.address
        if start in self._sizes:
            self._usable[start : start + self._sizes.pop(start)] = False
