"""What one instruction does to memory."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array


class AccessKind(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    VOLATILE_WRITE = enum.auto()
    #: A volatile write after a fence, which sets a flag or frees a lock.
    SIGNAL = enum.auto()
    #: The write that ``cp.async`` starts, and its read.
    COPY = enum.auto()
    COPY_READ = enum.auto()
    #: An ordinary read that only decides whether to try an atomic on the same cell.
    EARLY_LOOK = enum.auto()
    ATOMIC_READ = enum.auto()
    ATOMIC = enum.auto()
    #: An exchange whose result is dropped, of the one value that all such put into their array.
    ATOMIC_STORE = enum.auto()
    #: Atomic only towards the threads of its own block.
    BLOCK_ATOMIC = enum.auto()

    __hash__ = object.__hash__  # An enum's own is written in Python, and these are looked up at every access.

    @property
    def only_reads(self) -> bool:
        return self in _READS

    @property
    def is_plain_write(self) -> bool:
        return self in _PLAIN_WRITES

    @property
    def overwrites(self) -> bool:
        """Whether it writes with no regard to what was there."""
        return self in _PLAIN_WRITES or self is AccessKind.ATOMIC_STORE

    @property
    def verb(self) -> str:
        if self in (AccessKind.COPY, AccessKind.COPY_READ):
            return f"starts a copy {'from' if self.only_reads else 'into'}"
        return "reads" if self.only_reads else "writes" if self.is_plain_write else "atomically updates"


_READS = (AccessKind.READ, AccessKind.ATOMIC_READ, AccessKind.COPY_READ, AccessKind.EARLY_LOOK)
_PLAIN_WRITES = (AccessKind.WRITE, AccessKind.VOLATILE_WRITE, AccessKind.SIGNAL, AccessKind.COPY)


@dataclass(frozen=True)
class Access:
    use: AccessKind
    dtype: np.dtype[Any]
    #: Elements, for a vector access.
    count: int
    line: int
    releases: bool = False
    block_scope: bool = False
    #: A swap that does not itself acquire.
    may_lock: bool = False
    may_be_padding: bool = False
    #: For a vector: whether no element can be padding, so that each must have been written.
    has_numbers_only: bool = False
    #: Whether it shows in the traffic counts.
    counted: bool = True
    #: For a store to a fixed cell: whether the value comes from each "thread"'s own data, or each "block"'s.
    own_data: frozenset[str] = frozenset()

    @functools.cached_property
    def width(self) -> int:
        return self.dtype.itemsize * self.count


class Accessor(NamedTuple):
    """The threads that make an access."""

    lanes: Array
    #: The call that code from a library is put down to.
    call_line: int


@dataclass
class AccessEvent:
    """An access as some threads made it, all within one array."""

    use: AccessKind
    line: int
    time: int
    lanes: Array
    #: Of each thread's first byte in the buffer.
    index: Array
    width: int
    own_data: frozenset[str] = frozenset()
