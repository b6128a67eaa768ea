"""Takes a picture of one block at each of its barriers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.machine.log import Party
from gpunb._kernels.machine.regions import Region, padded
from gpunb._kernels.shape import coordinates
from gpunb._reports.kernel import SharedArray, Step, Trace

if TYPE_CHECKING:
    from gpunb._kernels.machine.machine import Machine

MAX_STEPS = 64
MAX_ARRAYS = 8
MAX_ELEMENTS = 1100


class Tracer:
    def __init__(self, machine: "Machine", block: int) -> None:
        self._machine = machine
        self._block = block
        self._steps: list[Step] = []
        self._skipped = 0
        self._since = 0
        self._findings_seen = 0

    def barrier(self, passing: Array, waiters: Callable[[int], list[Party]]) -> None:
        blocks = self._machine.threads.blocks
        if self._block not in blocks or not passing[self._block - blocks.start]:
            return
        if len(self._steps) < MAX_STEPS:
            self._take(f"Barrier {len(self._steps) + 1}", waiters(self._block - blocks.start))
        else:
            self._skipped += 1
            self._since = self._machine.order.now

    def end_batch(self) -> None:
        if self._block in self._machine.threads.blocks:
            self._take("End", [])

    def trace(self) -> Trace | None:
        block = coordinates(self._block, self._machine.shape.grid)
        return Trace(block, tuple(self._steps), self._skipped) if self._steps else None

    def _take(self, title: str, parties: list[Party]) -> None:
        machine, threads = self._machine, self._machine.threads
        lanes = threads.lanes_of(self._block - threads.blocks.start)
        if (gone := lanes[threads.exited[lanes]]).size:
            parties = [
                *parties,
                Party(gone, "have finished" if gone.size > 1 else "has finished", (), absent=True),
            ]
        found = list(machine.log.entries.values())
        here = [
            f for f in found[self._findings_seen :] if f.block == coordinates(self._block, machine.shape.grid)
        ]
        arrays = [self._picture(region) for region in machine.memory.shared if not region.is_internal]
        self._steps.append(Step(title, machine.log.groups(parties), tuple(arrays[:MAX_ARRAYS]), tuple(here)))
        self._since, self._findings_seen = machine.order.now, len(found)

    def _picture(self, region: Region) -> SharedArray:
        threads, buffer, element = self._machine.threads, region.buffer, region.element
        assert buffer.history and buffer.written is not None
        # Structs and vectors that hold one type of number are shown number by number.
        dtypes = element.numbers()
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype("u4" if element.size % 4 == 0 else "u1")
        per_element = max(element.size // dtype.itemsize, 1)
        start = (self._block - threads.blocks.start) * padded(region.size)
        count = min(region.size // dtype.itemsize, MAX_ELEMENTS)
        index = start + np.arange(count) * dtype.itemsize
        numbers = buffer.data[start : start + count * dtype.itemsize].view(dtype).tolist()
        layout = "%.4g" if dtype.kind == "f" else "%d"
        values = [
            layout % n if known else None
            for n, known in zip(numbers, buffer.written[index].tolist(), strict=True)
        ]
        writers = [
            None if n < 0 else n % threads.per_block
            for n in buffer.history.writers(index, self._since).tolist()
        ]
        shape = (*region.shape, per_element) if per_element > 1 else region.shape
        return SharedArray(region.name, shape, tuple(values), tuple(writers))
