"""Keeps arrays alive while queued work still uses them.

A pool takes a block back when its array dies, and hands it to the next allocation on the stream that it
came from. Work queued on any other stream is not considered. So a reference is held here, until a mark
behind that work has passed. A background thread lets go of what the threads at work have not.
"""

import atexit
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from gpunb._support.forks import reset_in_child
from gpunb.streams import _arrays
from gpunb.streams._backend import Mark, StreamDevice, WorkQueue

#: The host can queue work far faster than a GPU runs it. Past this much held for one stream, it waits.
BACKLOG_BYTES = 256 << 20
#: It never waits with this many pieces of work queued, or fewer, so that the stream does not run dry.
BACKLOG_FLOOR = 2

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02

#: The background thread is too slow for large arrays. After this many bytes, a thread at work sweeps too.
_SWEEP_BYTES = 32 << 20
_LARGE_BYTES = 1 << 20
_MANY_HOLDS = 16

_Bind = Callable[[StreamDevice], object]


class _Backlog:
    """What is held for one stream, oldest first."""

    def __init__(self, device: StreamDevice) -> None:
        self.device = device
        #: A mark, `bytes_added` as it stood with this hold, and what is held.
        self.holds: deque[tuple[Mark, int, object, object]] = deque()
        self.bytes_added = self.bytes_released = 0
        self._latest_ids: set[int] = set()
        # Held while objects die, so that whoever gets it next knows that their memory is back.
        self._releasing = threading.RLock()

    def add(self, mark: Mark, objects: object, arrays: Sequence[object]) -> int:
        # An array that one piece of work after another uses, such as a model, is counted once.
        counted = self._latest_ids if self.holds else ()
        ids = self._latest_ids = set()
        added = 0
        for array in arrays:
            key = id(array)
            if key not in counted and key not in ids:
                added += _arrays.nbytes(array)
            ids.add(key)
        self.bytes_added += added
        self.holds.append((mark, self.bytes_added, objects, arrays))
        return added

    def release(self) -> None:
        with self._releasing:
            while self.holds and self.holds[0][0].passed():
                self.bytes_released = self.holds.popleft()[1]

    def oldest_if_too_long(self) -> Mark | None:
        with self._releasing:
            too_long = self.bytes_added - self.bytes_released > BACKLOG_BYTES
            return self.holds[0][0] if too_long and len(self.holds) > BACKLOG_FLOOR else None


class ArrayHolds:
    """Everything that the process holds for queued work, and the thread that releases it."""

    def __init__(self) -> None:
        self._start_afresh()
        reset_in_child(self._forget_parents)
        atexit.register(self._stop)

    def _start_afresh(self) -> None:
        self._backlogs: dict[Hashable, _Backlog] = {}
        #: Left by destructors, which must neither block nor switch devices.
        self._unmarked: dict[Hashable, tuple[WorkQueue, list[object]]] = {}
        self._untrimmed: deque[WorkQueue] = deque()
        self._bytes_since_sweep = 0
        # The locks are reentrant because users' destructors can run under them.
        self._lock, self._trimming = threading.RLock(), threading.RLock()
        # Of all the ways to wake a thread, only this one is safe in a destructor.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._asleep = self._stopping = False
        self._thread: threading.Thread | None = None

    def _forget_parents(self) -> None:
        # What the parent held stays held: freeing it needs CUDA, which does not work after a fork.
        self._inherited = dict(vars(self))
        self._start_afresh()

    def start(self) -> None:
        """Start the background thread. Destructors rely on it, and cannot start it themselves."""
        if self._thread is None:
            # An exiting Python may refuse to start it, and then has no need of it.
            with self._lock, contextlib.suppress(RuntimeError):
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name="gpunb releaser", daemon=True)
                    thread.start()
                    self._thread = thread

    def hold(self, queue: WorkQueue, mark: Mark, objects: object, arrays: Sequence[object] = ()) -> None:
        """Keep ``objects`` and ``arrays`` alive until ``mark``, at the end of ``queue``, has passed."""
        with self._lock:
            backlog = self._backlogs.get(queue.key)
            if backlog is None:
                backlog = self._backlogs[queue.key] = _Backlog(queue.device)
            self._bytes_since_sweep += backlog.add(mark, objects, arrays)
        if self._thread is None:
            self.start()
        if self._asleep:
            self._wake()

    @contextlib.contextmanager
    def holding(self, queue: WorkQueue, objects: object, arrays: list[Any]) -> Iterator[None]:
        """Keep ``objects`` and ``arrays`` alive for all the work that the block queues on ``queue``."""
        self.make_room(queue)
        try:
            yield
        except BaseException:
            # The block may have failed because the device did. Its own error says more than a second one.
            with contextlib.suppress(RuntimeError):
                self.hold(queue, queue.mark(), objects, arrays)
            raise
        self.hold(queue, queue.mark(), objects, arrays)

    def has_room(self, queue: WorkQueue) -> bool:
        """Let go of what ``queue`` has finished with, and say whether it may hold more."""
        if backlog := self._backlogs.get(queue.key):
            held = backlog.bytes_added - backlog.bytes_released
            # Asking the device is worth its time only once there is much to let go of.
            if held >= _LARGE_BYTES or held > BACKLOG_BYTES or len(backlog.holds) >= _MANY_HOLDS:
                backlog.release()
                if held > BACKLOG_BYTES and backlog.oldest_if_too_long():
                    return False
        if self._bytes_since_sweep > _SWEEP_BYTES:
            self._sweep()
        return True

    def make_room(self, queue: WorkQueue) -> None:
        """As ``has_room``, but wait until it may."""
        while not self.has_room(queue):
            backlog = self._backlogs.get(queue.key)
            if oldest := backlog and backlog.oldest_if_too_long():
                oldest.block()

    def hold_for_queued_work(self, queue: WorkQueue, objects: object, nbytes: int) -> None:
        """Keep ``objects`` alive for the work now queued on ``queue``. Safe in destructors."""
        batch = self._unmarked.get(queue.key)
        if batch is None:
            # While tasks are in flight, asking is worth its time only for a large block.
            is_worth_asking = nbytes >= _LARGE_BYTES or not self._backlogs
            if queue.device.is_inherited or (is_worth_asking and _is_known_idle(queue)):
                return
            batch = self._unmarked.setdefault(queue.key, (queue, []))
        batch[1].append(objects)
        self._bytes_since_sweep += nbytes
        if self._asleep:
            self._wake()

    def trim_soon(self, queue: WorkQueue) -> None:
        """Have the background thread trim ``queue``. Safe in destructors."""
        if not queue.device.is_inherited:
            self._untrimmed.append(queue)
            self._wake()

    def collect(self) -> None:
        """Let go, now, of everything whose work has finished."""
        if self._backlogs or self._unmarked:
            self._sweep()
        if self._unmarked:  # results whose last reference has just gone
            self._sweep()

    def settle(self) -> None:
        """As ``collect``, and do the trimming too, which can wait for the whole device."""
        self.collect()
        self._trim()

    def drain(self, seconds: float = 2.0) -> bool:
        """Wait until nothing is held and the background thread sleeps. False if that took too long."""
        deadline = time.monotonic() + seconds
        while self._backlogs or self._unmarked or self._untrimmed or (self._thread and not self._asleep):
            if time.monotonic() > deadline:
                return False
            time.sleep(_FIRST_PAUSE)
        return True

    def _wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._wakeups.put(None)

    def _run(self) -> None:
        def bind(device: StreamDevice) -> None:
            device.bind()
            device.spare_captures()

        pause = _FIRST_PAUSE
        while not self._stopping:
            self._asleep = True
            if not (self._backlogs or self._unmarked or self._untrimmed):
                fell_asleep = time.monotonic()
                self._wakeups.get()
                # Each sweep takes the GIL from the threads at work, so a short lull does not quicken them.
                if time.monotonic() - fell_asleep > _LONGEST_PAUSE:
                    pause = _FIRST_PAUSE
                continue
            self._asleep = False
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                self._sweep(bind)
                self._trim(bind)
            except Exception:
                logging.getLogger("gpunb.streams").exception("Could not release finished work")

    def _sweep(self, bind: _Bind = lambda device: None) -> None:
        self._bytes_since_sweep = 0
        for queue in [batch[0] for batch in self._unmarked.copy().values()]:
            bind(queue.device)
            if not queue.capturing():
                self._mark(queue)
        for key, backlog in self._backlogs.copy().items():
            bind(backlog.device)
            backlog.release()
            with self._lock:
                if not backlog.holds and self._backlogs.get(key) is backlog:
                    del self._backlogs[key]

    def _mark(self, queue: WorkQueue) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # a failed device runs no more work
            # Whoever still adds to this batch found it before now, so the mark is behind their work too.
            batch = self._unmarked.pop(queue.key, None)
            if batch and not queue.idle():
                self.hold(queue, queue.mark(), batch)

    def _trim(self, bind: _Bind = lambda device: None) -> None:
        with self._trimming:
            while self._untrimmed:
                queue = self._untrimmed.popleft()
                bind(queue.device)
                queue.trim()

    def _stop(self) -> None:
        """CUDA calls from a daemon thread can crash a process that is unloading the driver."""
        self._stopping = True
        self._wakeups.put(None)
        if self._thread:
            self._thread.join(timeout=1)


def _is_known_idle(queue: WorkQueue) -> bool:
    try:
        return queue.device.peer() is queue.device and not queue.capturing() and queue.idle()
    except RuntimeError:  # a failed device runs no more work
        return True


holds = ArrayHolds()
