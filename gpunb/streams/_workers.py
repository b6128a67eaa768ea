"""Worker threads, and the choice of which one gets a task.

``ThreadPoolExecutor`` gives a task to any thread that is free. A thread is free again as soon as it has
queued its kernels, so one thread would take nearly all the tasks, and its one stream would run them in turn.
Here a worker also counts as loaded with what its stream has yet to finish.
"""

import logging
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures.thread import BrokenThreadPool

from gpunb.streams import _keeper
from gpunb.streams._backend import Lane, Mark
from gpunb.streams._task import Task

#: A worker that has been at one task for longer than this is not expected back soon.
_SOON = 0.02
_PAUSE = 0.0001

_BROKEN = "a worker's initializer failed, so the executor cannot be used"


class _Worker:
    def __init__(self, crew: "Crew", name: str) -> None:
        #: Tasks given to this worker while it was idle. None tells it to end.
        self.mailbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, args=(crew,), name=name, daemon=False)
        self.busy_since = time.monotonic()
        self.running = True
        self._lane: Lane | None = None
        self._last: Mark | None = None

    def drained(self) -> bool:
        return self._last is None or self._last.passed()

    def load(self) -> int:
        lane = self._lane
        return self.running + (_keeper.backlog_length(lane) if lane else 0)

    def _note(self, lane: Lane, end: Mark) -> None:
        self._lane, self._last = lane, end

    def _work(self, crew: "Crew") -> None:
        crew.initialize()
        while task := self.mailbox.get():
            while task:
                self.busy_since, self.running = time.monotonic(), True
                if crew.broken:
                    task.failure = BrokenThreadPool(_BROKEN)
                task.run(self._note)
                del task
                self.running = False
                if self._lane and _keeper.make_room(self._lane) > 1:
                    self._give_way(crew, self._lane)
                task = crew.next_task(self)
        self._lane = self._last = None

    def _give_way(self, crew: "Crew", lane: Lane) -> None:
        """Leave the waiting tasks to workers with less on their streams, if those are about to be free."""
        while crew.pending:
            now = self.busy_since = time.monotonic()
            load = _keeper.make_room(lane)
            if not any(now - other.busy_since < _SOON and other.load() < load for other in crew.workers):
                return
            time.sleep(_PAUSE)


class Crew:
    """Up to ``size`` workers, started as they are needed. Tasks start in the order that they came."""

    def __init__(self, size: int, name: Callable[[], str], initializer: Callable[[], object] | None) -> None:
        self.workers: list[_Worker] = []
        #: Tasks wait here only while no worker is idle.
        self.pending: deque[Task] = deque()
        self.broken = False
        self._size = size
        self._name = name
        self._initializer = initializer
        #: A set that keeps its order: the longest idle comes first.
        self._idle: dict[_Worker, None] = {}
        self._closed = False
        # Reentrant, because a dropped executor closes its crews from a destructor.
        self._lock = threading.RLock()
        _crews.add(self)

    def add(self, task: Task) -> None:
        with self._lock:
            if self.broken:
                raise BrokenThreadPool(_BROKEN)
            if self._closed or _exiting:
                what = "this StreamExecutor was shut down" if self._closed else "Python is exiting"
                raise RuntimeError(f"cannot schedule new futures after shutdown: {what}")
            # The latest to go idle has the warmest cache of blocks.
            worker = next((idle for idle in reversed(self._idle) if idle.drained()), None)
            if worker is None and len(self.workers) < self._size:
                self._start_worker(task)
            elif worker or self._idle:
                worker = worker or min(self._idle, key=_Worker.load)
                worker.busy_since, worker.running = time.monotonic(), True
                # In this order, an interrupt between the two lines loses no worker.
                worker.mailbox.put(task)
                del self._idle[worker]
            else:
                self.pending.append(task)

    def _start_worker(self, task: Task) -> None:
        worker = _Worker(self, self._name())
        worker.mailbox.put(task)
        self.workers.append(worker)
        try:
            worker.thread.start()
        except RuntimeError:
            self.workers.remove(worker)
            raise

    def initialize(self) -> None:
        try:
            if self._initializer:
                self._initializer()
        except BaseException:
            logging.getLogger("gpunb.streams").critical("Exception in initializer:", exc_info=True)
            self.broken = True

    def next_task(self, worker: _Worker) -> Task | None:
        with self._lock:
            if self.pending:
                return self.pending.popleft()
            self._idle[worker] = None
            return None

    def close(self, cancel: bool = False) -> None:
        """Take no more tasks. The workers end when they have run those that are not cancelled."""
        with self._lock:
            if not self._closed:
                for worker in self.workers:
                    worker.mailbox.put(None)
                self._closed = True
            cancelled = []
            while cancel and self.pending:
                cancelled.append(self.pending.popleft().future)
        for future in cancelled:
            future.cancel()
            future.set_running_or_notify_cancel()

    def join(self) -> None:
        for worker in self.workers:
            worker.thread.join()


_crews: weakref.WeakSet[Crew] = weakref.WeakSet()
_exiting = False


def _close_all() -> None:
    global _exiting
    _exiting = True
    for crew in list(_crews):
        crew.close()


# `atexit` runs only after Python has joined the workers. The standard executors use this hook too.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
