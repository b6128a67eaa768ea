"""Applies many threads' atomic operations as if they had come one after another."""

from collections.abc import Callable

import numpy as np

from gpunb._kernels.arrays import Array

#: Takes the memory, each thread's index in it and its operands; returns the old values.
Update = Callable[..., Array]


def in_turn(operation: Callable[[Array, Array], Array]) -> Update:
    def update(memory: Array, index: Array, operand: Array) -> Array:
        old = np.empty_like(operand)
        by_cell = np.argsort(index, kind="stable")
        starts = np.flatnonzero(np.diff(index[by_cell], prepend=-1))
        lengths = np.diff(starts, append=index.size)
        if isinstance(operation, np.ufunc) and starts.size < lengths.max():
            for queue in np.split(by_cell, starts[1:]):
                cell = index[queue[0]]
                running = operation.accumulate(np.append(memory[cell], operand[queue]), dtype=memory.dtype)
                old[queue], memory[cell] = running[:-1], running[-1]
            return old
        while starts.size:
            turn = by_cell[starts]
            old[turn] = memory[index[turn]]
            memory[index[turn]] = operation(old[turn], operand[turn]).view(memory.dtype)
            starts, lengths = starts[lengths > 1] + 1, lengths[lengths > 1] - 1
        return old

    return update


def compare_and_swap(memory: Array, index: Array, expected: Array, new: Array) -> Array:
    """Threads that would change nothing go first, so a thousand that fight for a lock take two rounds."""
    old = np.empty_like(new)
    waiting = np.arange(index.size)
    while waiting.size:
        old[waiting] = memory[index[waiting]]
        waiting = waiting[(old[waiting] == expected[waiting]) & (new[waiting] != expected[waiting])]
        cells, first = np.unique(index[waiting], return_index=True)
        memory[cells] = new[waiting[first]]
        waiting = np.delete(waiting, first)
    return old
