"""Keeps a task's result from being reused while those who fetched it still have work queued on it.

A result's block belongs to the worker's stream, and the caller of ``result()`` reads it on another. When the
array dies, its block is therefore kept until the readers' streams have got past what they had queued.
"""

import sys
import threading
import weakref
from collections.abc import Hashable
from typing import Any

from gpunb.streams import _keeper
from gpunb.streams._backend import Lane
from gpunb.streams._threads import OwnLanes

#: Readers that have ended are forgotten once an array has had this many.
_MANY_READERS = 64


class Readers:
    """The threads that fetched an array, and the streams that were current when they did."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, Lane] = {}
        self._threads: set[OwnLanes] = set()

    def add(self, thread: OwnLanes, lanes: list[Lane]) -> None:
        if len(self._threads) > _MANY_READERS:
            self._threads -= {known for known in self._threads.copy() if known.ended}
            for lane in self._lanes.copy().values():
                if lane.retired:
                    self._lanes.pop(lane.key, None)
        self._threads.add(thread)
        for lane in lanes:
            self._lanes[lane.key] = lane.for_any_thread()

    def lanes(self) -> list[Lane]:
        lanes = self._lanes.copy()
        # A thread may have made its own stream only after it fetched the array.
        for thread in self._threads.copy():
            lanes.update((lane.key, lane) for lane in thread.lanes.copy().values())
        return [lane for lane in lanes.values() if not lane.retired]


class _Watch:
    """Outlives an array, with its block."""

    def __init__(self, array: Any, block: object, producer: Lane | None) -> None:
        self.readers = Readers()
        self._block = block
        self._nbytes = array.nbytes
        self._producer = producer
        self._array_id = id(array)
        self._reference = weakref.ref(array, self._array_died)
        if producer:
            producer.results.add(id(self))

    def _array_died(self, _reference: object) -> None:
        if sys.is_finalizing():
            return
        del _watches[self._array_id], self._reference
        for lane in self.readers.lanes():
            _keeper.hold_for_queued_work(lane, self, self._nbytes)

    def __del__(self) -> None:
        self._block = None
        if (producer := self._producer) and not sys.is_finalizing():
            producer.results.discard(id(self))
            # No thread will allocate on that stream again, so the blocks would stay cached for good.
            if producer.retired and not producer.results:
                _keeper.trim_soon(producer)


_watches: dict[int, _Watch] = {}
_adding = threading.RLock()


def watch(results: list[Any], arguments: list[Any], lane: Lane) -> list[Readers]:
    """Watch the arrays that a task on ``lane`` returned. Whoever fetches them joins their readers."""
    _keeper.start()
    readers = []
    base_of = lane.device.base_of
    # These were allocated elsewhere, so they do not delay the trimming of this stream.
    borrowed = set(map(id, map(base_of, arguments)))
    with _adding:  # two tasks can return one array
        for array in map(base_of, results):
            if array is not None:
                key = id(array)
                if key not in _watches:
                    _watches[key] = _Watch(
                        array, lane.device.block_of(array), None if key in borrowed else lane
                    )
                readers.append(_watches[key].readers)
    return readers
