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
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gpunb.streams import _arrays
from gpunb.streams._backend import Device, Lane, Mark

#: The host can queue work far faster than a GPU runs it. Past this much held for one stream, it waits.
BACKLOG_BYTES = 256 << 20
#: It never waits with this many pieces of work queued, or fewer, so that the stream does not run dry.
BACKLOG_FLOOR = 2

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02

#: Work on a device that a destructor may not do itself. It returns False to be tried again later.
Chore = tuple[Device, Callable[[], bool]]


class _Backlog:
    """What is held for one stream, oldest first."""

    def __init__(self, device: Device) -> None:
        self.device = device
        #: A mark, `bytes_added` as it stood with this hold, and what is held.
        self.holds: deque[tuple[Mark, int, object]] = deque()
        self.bytes_added = self.bytes_released = 0
        # Held while objects die, so that whoever gets it next knows that their memory is back.
        self._releasing = threading.RLock()

    def release(self) -> None:
        with self._releasing:
            while self.holds and self.holds[0][0].passed():
                self.bytes_released = self.holds.popleft()[1]

    def oldest_if_too_long(self) -> Mark | None:
        with self._releasing:
            too_long = self.bytes_added - self.bytes_released > BACKLOG_BYTES
            return self.holds[0][0] if too_long and len(self.holds) > BACKLOG_FLOOR else None


class _Keeper:
    def __init__(self) -> None:
        self.backlogs: dict[Hashable, _Backlog] = {}
        self.chores: deque[Chore] = deque()
        # The locks are reentrant because users' destructors can run under them.
        self.lock = threading.RLock()
        self.doing_chores = threading.RLock()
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
            if self.backlogs or self.chores:
                self.asleep = False
                with contextlib.suppress(queue.Empty):
                    self.bell.get(timeout=pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.bell.get()
                pause = _FIRST_PAUSE
                continue
            try:
                self.release(bind)
                self.do_chores(bind)
            except Exception:
                logging.getLogger("gpunb.streams").exception("Could not release finished work")

    def release(self, bind: Callable[[Device], None] | None = None) -> None:
        for key, backlog in self.backlogs.copy().items():
            if bind:
                bind(backlog.device)
            backlog.release()
            with self.lock:
                if not backlog.holds and self.backlogs.get(key) is backlog:
                    del self.backlogs[key]

    def do_chores(self, bind: Callable[[Device], None] | None = None) -> None:
        with self.doing_chores:
            postponed = []
            while self.chores:
                device, chore = self.chores.popleft()
                if bind:
                    bind(device)
                if not chore():
                    postponed.append((device, chore))
                del chore
            self.chores += postponed


_keeper = _Keeper()


def start() -> None:
    """Start the background thread, which must be running before ``defer`` is called."""
    if _keeper.thread is None:
        with _keeper.lock:
            if _keeper.thread is None:
                _keeper.thread = threading.Thread(target=_keeper.run, name="gpunb keeper", daemon=True)
                _keeper.thread.start()


def hold(lane: Lane, mark: Mark, objects: object, nbytes: int = 0) -> None:
    """Keep ``objects`` alive until ``mark``, which is at the end of ``lane``, has passed."""
    with _keeper.lock:
        backlog = _keeper.backlogs.get(lane.key)
        if backlog is None:
            backlog = _keeper.backlogs[lane.key] = _Backlog(lane.device)
        backlog.bytes_added += nbytes
        backlog.holds.append((mark, backlog.bytes_added, objects))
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
            hold(lane, lane.mark(), (objects, arrays), _arrays.total_bytes(arrays))
        raise
    hold(lane, lane.mark(), (objects, arrays), _arrays.total_bytes(arrays))


def make_room(lane: Lane) -> int:
    """Let go of what ``lane`` has finished with, wait while it holds too much, and count what is left."""
    backlog = _keeper.backlogs.get(lane.key)
    if backlog is None:
        return 0
    backlog.release()
    while len(backlog.holds) > BACKLOG_FLOOR and (oldest := backlog.oldest_if_too_long()):
        oldest.block()
        backlog.release()
    return len(backlog.holds)


def backlog_length(lane: Lane) -> int:
    """How many pieces of work were unfinished on ``lane`` when it was last looked at."""
    backlog = _keeper.backlogs.get(lane.key)
    return len(backlog.holds) if backlog else 0


def defer(device: Device, chore: Callable[[], bool]) -> None:
    """Have the background thread do ``chore``. Safe in destructors."""
    _keeper.chores.append((device, chore))
    _keeper.wake()


def collect() -> None:
    """Let go, now, of everything whose work has finished."""
    if _keeper.backlogs:
        _keeper.release()


def settle() -> None:
    """As ``collect``, and do the chores too. Those can wait for the whole device."""
    for _ in range(2):  # releasing makes chores, and chores make holds
        _keeper.release()
        _keeper.do_chores()


@atexit.register
def _stop() -> None:
    """CUDA calls from a daemon thread can crash a process that is unloading the driver."""
    _keeper.stopping = True
    _keeper.bell.put(None)
    if _keeper.thread:
        _keeper.thread.join(timeout=1)


def _forget_in_child() -> None:
    global _keeper
    inherited, _keeper = _keeper, _Keeper()
    # Freeing device memory needs CUDA, which does not work after a fork.
    _keeper.inherited = inherited  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_forget_in_child)
