"""Keeps arrays alive while queued work still uses them.

CuPy's pool takes a block back when its array dies, and hands it to the next allocation on the stream that it
came from. Work queued on any other stream is not considered. So a reference is held here, until a mark
behind that work has passed. A background thread lets go of what the threads at work have not.
"""

import atexit
import contextlib
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from gpunb.streams import _arrays
from gpunb.streams._backend import Device, Lane, Mark

#: The host can queue work far faster than a GPU runs it. Past this much held for one stream, it waits.
BACKLOG_BYTES = 256 << 20
#: It never waits with this many pieces of work queued, or fewer, so that the stream does not run dry.
BACKLOG_FLOOR = 2

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02

#: The background thread is too slow for large arrays. After this many bytes, a thread at work sweeps too.
_SWEEP_BYTES = 32 << 20
_LARGE_BYTES = 1 << 20


class _Backlog:
    """What is held for one stream, oldest first."""

    def __init__(self, device: Device) -> None:
        self.device = device
        #: A mark, `bytes_added` as it stood with this hold, and what is held.
        self.holds: deque[tuple[Mark, int, object]] = deque()
        self.bytes_added = self.bytes_released = 0
        self._latest_sizes: dict[int, int] = {}
        # Held while objects die, so that whoever gets it next knows that their memory is back.
        self._releasing = threading.RLock()

    def add(self, mark: Mark, objects: object, sizes: dict[int, int]) -> int:
        # An array that one piece of work after another uses, such as a model, is counted once.
        counted = self._latest_sizes if self.holds else ()
        added = 0
        for key, size in sizes.items():
            if key not in counted:
                added += size
        self._latest_sizes = sizes
        self.bytes_added += added
        self.holds.append((mark, self.bytes_added, objects))
        return added

    def release(self) -> None:
        with self._releasing:
            while self.holds and self.holds[0][0].passed():
                self.bytes_released = self.holds.popleft()[1]

    def oldest_if_too_long(self) -> Mark | None:
        with self._releasing:
            too_long = self.bytes_added - self.bytes_released > BACKLOG_BYTES
            return self.holds[0][0] if too_long and len(self.holds) > BACKLOG_FLOOR else None


class _Keeper:
    def __init__(self, inherited: object = None) -> None:
        self._inherited = inherited
        self.backlogs: dict[Hashable, _Backlog] = {}
        #: Left by destructors, which must neither block nor switch devices.
        self.unmarked: dict[Hashable, tuple[Lane, list[object]]] = {}
        self.untrimmed: deque[Lane] = deque()
        self.bytes_since_sweep = 0
        # The locks are reentrant because users' destructors can run under them.
        self.lock = threading.RLock()
        self.trimming = threading.RLock()
        # Of all the ways to wake a thread, only this one is safe in a destructor.
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.asleep = False
        self.stopping = False
        self.thread: threading.Thread | None = None

    def wake(self) -> None:
        if self.asleep:
            self.asleep = False
            self.bell.put(None)

    def run(self) -> None:
        known: set[Device] = set()

        def bind(device: Device) -> None:
            device.bind()
            if device not in known:
                known.add(device)
                device.stand_aside()

        pause = _FIRST_PAUSE
        while not self.stopping:
            self.asleep = True
            if not (self.backlogs or self.unmarked or self.untrimmed):
                self.bell.get()
                pause = _FIRST_PAUSE
                continue
            self.asleep = False
            with contextlib.suppress(queue.Empty):
                self.bell.get(timeout=pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                self.sweep(bind)
                self.trim(bind)
            except Exception:
                logging.getLogger("gpunb.streams").exception("Could not release finished work")

    def sweep(self, bind: Callable[[Device], None] | None = None) -> None:
        self.bytes_since_sweep = 0
        for lane in [batch[0] for batch in self.unmarked.copy().values()]:
            if bind:
                bind(lane.device)
            if not lane.capturing():
                self._mark(lane)
        for key, backlog in self.backlogs.copy().items():
            if bind:
                bind(backlog.device)
            backlog.release()
            with self.lock:
                if not backlog.holds and self.backlogs.get(key) is backlog:
                    del self.backlogs[key]

    def _mark(self, lane: Lane) -> None:
        with self.lock, contextlib.suppress(RuntimeError):  # a failed device runs no more work
            # Whoever still adds to this batch found it before now, so the mark is behind their work too.
            batch = self.unmarked.pop(lane.key, None)
            if batch and not lane.idle():
                hold(lane, lane.mark(), batch)

    def trim(self, bind: Callable[[Device], None] | None = None) -> None:
        with self.trimming:
            while self.untrimmed:
                lane = self.untrimmed.popleft()
                if bind:
                    bind(lane.device)
                lane.trim()


_keeper = _Keeper()


def start() -> None:
    """Start the background thread. Destructors rely on it, and cannot start it themselves."""
    if _keeper.thread is None:
        # An exiting Python may refuse to start it, and then has no need of it.
        with _keeper.lock, contextlib.suppress(RuntimeError):
            if _keeper.thread is None:
                thread = threading.Thread(target=_keeper.run, name="gpunb keeper", daemon=True)
                thread.start()
                _keeper.thread = thread


def hold(lane: Lane, mark: Mark, objects: object, arrays: Sequence[object] = ()) -> None:
    """Keep ``objects`` and ``arrays`` alive until ``mark``, which is at the end of ``lane``, has passed."""
    sizes = _arrays.bytes_by_id(arrays)
    with _keeper.lock:
        backlog = _keeper.backlogs.get(lane.key)
        if backlog is None:
            backlog = _keeper.backlogs[lane.key] = _Backlog(lane.device)
        _keeper.bytes_since_sweep += backlog.add(mark, (objects, arrays), sizes)
    start()
    _keeper.wake()


@contextlib.contextmanager
def holding(lane: Lane, objects: object, arrays: list[Any]) -> Iterator[None]:
    """Keep ``objects`` and ``arrays`` alive for all the work that the block queues on ``lane``."""
    make_room(lane)
    try:
        yield
    except BaseException:
        # The block may have failed because the device did. Its own error says more than a second one.
        with contextlib.suppress(RuntimeError):
            hold(lane, lane.mark(), objects, arrays)
        raise
    hold(lane, lane.mark(), objects, arrays)


def make_room(lane: Lane) -> None:
    """Let go of what ``lane`` has finished with, and wait while it holds too much."""
    if backlog := _keeper.backlogs.get(lane.key):
        backlog.release()
        while len(backlog.holds) > BACKLOG_FLOOR and (oldest := backlog.oldest_if_too_long()):
            oldest.block()
            backlog.release()
    if _keeper.bytes_since_sweep > _SWEEP_BYTES:
        _keeper.sweep()


def hold_for_queued_work(lane: Lane, objects: object, nbytes: int) -> None:
    """Keep ``objects`` alive for the work now queued on ``lane``. Safe in destructors."""
    batch = _keeper.unmarked.get(lane.key)
    if batch is None:
        # Asking gives up the GIL. While tasks are in flight, that is worth it only for a large block.
        if (nbytes >= _LARGE_BYTES or not _keeper.backlogs) and _is_known_idle(lane):
            return
        batch = _keeper.unmarked.setdefault(lane.key, (lane, []))
    batch[1].append(objects)
    _keeper.bytes_since_sweep += nbytes
    _keeper.wake()


def _is_known_idle(lane: Lane) -> bool:
    try:
        return lane.device.peer() is lane.device and not lane.capturing() and lane.idle()
    except RuntimeError:  # CUDA is gone, as in a forked child
        return True


def trim_soon(lane: Lane) -> None:
    """Have the background thread trim ``lane``. Safe in destructors."""
    _keeper.untrimmed.append(lane)
    _keeper.wake()


def collect() -> None:
    """Let go, now, of everything whose work has finished."""
    if _keeper.backlogs or _keeper.unmarked:
        _keeper.sweep()
    if _keeper.unmarked:  # results whose last reference has just gone
        _keeper.sweep()


def settle() -> None:
    """As ``collect``, and do the trimming too, which can wait for the whole device."""
    collect()
    _keeper.trim()


@atexit.register
def _stop() -> None:
    """CUDA calls from a daemon thread can crash a process that is unloading the driver."""
    _keeper.stopping = True
    _keeper.bell.put(None)
    if _keeper.thread:
        _keeper.thread.join(timeout=1)


def _forget_in_child() -> None:
    global _keeper
    # What the parent held stays held: freeing it needs CUDA, which does not work after a fork.
    _keeper = _Keeper(inherited=_keeper)


os.register_at_fork(after_in_child=_forget_in_child)
