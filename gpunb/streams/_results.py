"""Keeps a task's result from being reused while those who fetched it still have work queued on it.

A result's block belongs to the worker's stream, and the caller of ``result()`` reads it on another. When the
array dies, its block is therefore kept until the readers' streams have got past what they had queued.
"""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from gpunb.streams import _arrays
from gpunb.streams._backend import WorkQueue
from gpunb.streams._holds import holds
from gpunb.streams._threads import ThreadQueues

#: Readers that have ended are forgotten once an array has had this many.
_MANY_READERS = 64


class ResultReaders:
    """The threads that fetched an array, and the streams that were current when they did."""

    __slots__ = ("_array", "_queues", "_threads")

    def __init__(self, array: object) -> None:
        self._array = weakref.ref(array)
        self._queues: dict[Hashable, WorkQueue] = {}
        self._threads: set[ThreadQueues] = set()

    def add(self, thread: ThreadQueues, queues: list[WorkQueue]) -> None:
        if len(self._threads) > _MANY_READERS:
            self._threads -= {known for known in self._threads.copy() if known.ended}
            for queue in self._queues.copy().values():
                if queue.retired:
                    self._queues.pop(queue.key, None)
        self._threads.add(thread)
        for queue in queues:
            self._queues[queue.key] = queue.begin_reading(self._array())

    def hold(self, block: object, nbytes: int) -> None:
        """Keep ``block`` alive for the work that the readers have queued."""
        queues = self._queues.copy()
        # A thread may have made its own stream only after it fetched the array.
        for thread in self._threads.copy():
            if thread.queues:
                queues.update({queue.key: queue for queue in thread.queues.copy().values()})
        for queue in queues.values():
            if not queue.retired:
                holds.hold_for_queued_work(queue, block, nbytes)


class _ResultGuard:
    """Takes over an array's block when the array dies, and holds it for as long as its readers need."""

    #: The guards of living arrays, by the array's id.
    by_array: ClassVar[dict[int, "_ResultGuard"]] = {}
    _producer: WorkQueue | None = None

    def __init__(self, array: Any, find_block: Callable[[], object], producer: WorkQueue | None) -> None:
        """It is of no use unless it has become the array's entry in ``by_array``."""
        self.readers = ResultReaders(array)
        self._block: Any = find_block
        self._nbytes = _arrays.nbytes(array)
        self._array_id = id(array)
        if self.by_array.setdefault(self._array_id, self) is self:  # two tasks can return one array
            self._reference = weakref.ref(array, self._array_died)
            self._producer = producer
            if producer:
                producer.results.add(id(self))

    def _array_died(self, _reference: object) -> None:
        if sys.is_finalizing():
            return
        del self.by_array[self._array_id], self._reference
        self._block = self._block()
        self.readers.hold(self, self._nbytes)

    def __del__(self) -> None:
        self._block = None
        if (producer := self._producer) and not sys.is_finalizing():
            producer.results.discard(id(self))
            # No thread will allocate on that stream again, so the blocks would stay cached for good.
            if producer.retired and not producer.results:
                holds.trim_soon(producer)


def guard(results: list[Any], arguments: list[Any], queue: WorkQueue) -> list[ResultReaders]:
    """Guard the arrays that a task on ``queue`` returned. Whoever fetches them joins their readers."""
    holds.start()
    readers = []
    for library in queue.device.array_libraries():
        base_of = library.base_of
        # These were allocated elsewhere, so they do not delay the trimming of this stream.
        borrowed = set(map(id, map(base_of, arguments)))
        for array in map(base_of, results):
            if array is not None:
                key = id(array)
                _ResultGuard(array, library.block_of(array), None if key in borrowed else queue)
                readers.append(_ResultGuard.by_array[key].readers)
    return readers
