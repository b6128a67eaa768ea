"""Worker threads, and the choice of which one gets a task.

``ThreadPoolExecutor`` gives a task to any thread that is free. A thread is free again as soon as it has
queued its kernels, so one thread would take nearly all the tasks, and its one stream would run them in turn.
Here a worker's load includes what its stream has yet to finish, and no worker takes more than its share.
"""

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures.thread import BrokenThreadPool
from queue import Empty, SimpleQueue
from typing import Any, ClassVar

from gpunb._support.forks import reset_in_child
from gpunb.streams import _spinning, _threads, _turns
from gpunb.streams._backend import Mark, WorkQueue
from gpunb.streams._cores import CoreLoan
from gpunb.streams._future import StreamFuture
from gpunb.streams._holds import holds
from gpunb.streams._task import Task

#: A worker that has been at one task for longer than this is stuck, and no share is kept for it.
_STUCK_AFTER = 0.1
#: How often a worker that has its share looks again while tasks are waiting.
_LOOK_AGAIN = 0.001
#: A worker that nobody asks for its load drops its finished marks once in this many tasks.
_TIDY_EVERY = 32

_BROKEN = "a worker's initializer failed, so the executor cannot be used"


class _WorkerThread:
    """One worker: its thread, and what its stream has yet to finish."""

    def __init__(self, group: "WorkerGroup", name: str) -> None:
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self.thread = threading.Thread(target=self._work, args=(group,), name=name, daemon=False)
        self.assigned: Task | None = None
        #: The future of the task that it is running.
        self.running: StreamFuture[Any] | None = None
        #: When it got the task that it has, or None if it has none.
        self.busy_since: float | None = None
        self.asleep = False
        self.core_loan = CoreLoan()
        #: How long it sleeps, or None for until it is woken.
        self.patience: float | None = None
        #: The mark behind its latest task, unless the stream had already drained.
        self.last: Mark | None = None
        self._queue: WorkQueue | None = None
        self._spinner: _spinning.Spinner | None = None
        self._unfinished: deque[Mark] = deque()
        self._lock = group.lock

    def load(self) -> int:
        """Its unfinished tasks, on the thread and on the stream. The caller holds the group's lock."""
        unfinished = self._unfinished
        while unfinished and unfinished[0].passed():
            unfinished.popleft()
        return len(unfinished) + (self.busy_since is not None)

    def most_load(self) -> int:
        """A bound on ``load`` that asks nothing of the device."""
        return len(self._unfinished) + 1

    def wake(self) -> None:
        if self.asleep:
            self.wakeups.put(None)
            self.asleep = False
            if self._spinner:
                self._spinner.stop()

    def _note(self, queue: WorkQueue, end: Mark | None) -> None:
        self._queue, self.last = queue, end
        if end:
            with self._lock:
                self._unfinished.append(end)
                if not len(self._unfinished) % _TIDY_EVERY:
                    self.load()

    def _work(self, group: "WorkerGroup") -> None:
        group.initialize()
        own = _threads.own()
        while True:
            # Read first: if it is set, no task can arrive after the look below.
            closed = group.closed
            if task := group.next_task(self):
                if group.broken:
                    task.failure = BrokenThreadPool(_BROKEN)
                task.run(self._note)
                if (began := self.busy_since) and began < group.turns.resumes_at:
                    group.turns.end_free_task(began, time.monotonic())
                self.busy_since = self.running = None
                del task
                if self not in group.workers:  # the task has forked, and this is the child
                    return
                if self._queue and not holds.has_room(self._queue):
                    group.give_up_turn(self)
                    holds.make_room(self._queue)
            elif closed and not group.pending and not self.assigned:
                with self._lock:
                    self._queue = self.last = None
                    self._unfinished.clear()
                    for other in group.workers:
                        other.wake()
                return
            else:
                self._spinner = own.spinner
                if self._spinner and self.asleep and not group.pending:
                    self._spinner.spin(_spinning.SECONDS, _spinning.GRACE)
                try:
                    self.wakeups.get(timeout=self.patience)
                except Empty:
                    continue


class WorkerGroup:
    """Up to ``size`` workers, started as they are needed. Tasks start in the order that they came."""

    _everyone: ClassVar[weakref.WeakSet["WorkerGroup"]] = weakref.WeakSet()
    _is_exiting: ClassVar[bool] = False

    def __init__(self, size: int, name: Callable[[], str], initializer: Callable[[], object] | None) -> None:
        self.workers: list[_WorkerThread] = []
        self.pending: deque[Task] = deque()
        self.turns = _turns.Turns()
        self.broken = False
        self._size = size
        self._name = name
        self._initializer = initializer
        self.closed = False
        # Reentrant, because a dropped executor closes its groups from a destructor.
        self.lock = threading.RLock()
        self._everyone.add(self)
        reset_in_child(self._drop_parents_workers)

    def _drop_parents_workers(self) -> None:
        """A forked child starts workers of its own, and none of the parent's tasks."""
        workers, self.workers, self.lock = self.workers, [], threading.RLock()
        tasks = [*self.pending, *(worker.assigned for worker in workers if worker.assigned)]
        self.pending, self.turns = deque(), _turns.Turns()
        for task in tasks:
            task.future.fail_in_child()
        for worker in workers:
            if worker.running and worker.thread is not threading.current_thread():
                worker.running.fail_in_child()

    def add(self, task: Task) -> None:
        with self.lock:
            if self.broken:
                raise BrokenThreadPool(_BROKEN)
            if self.closed or self._is_exiting:
                what = "this StreamExecutor was shut down" if self.closed else "Python is exiting"
                raise RuntimeError(f"cannot schedule new futures after shutdown: {what}")
            if self.pending and time.monotonic() >= self.turns.resumes_at:
                self.pending.append(task)  # whoever has the next turn sees it
            elif worker := self._free_worker(task):
                # The worker needs the lock to look. Woken first, it is not lost to an interrupt here.
                worker.wake()
                self.pending.append(task)
                worker.assigned, worker.busy_since = self.pending[0], time.monotonic()
                self.pending.popleft()
            elif len(self.workers) < self._size:
                self._start_worker(task)
            else:
                self.pending.append(task)
                if sleepers := [worker for worker in self.workers if worker.asleep]:
                    min(sleepers, key=_WorkerThread.load).wake()

    def add_all(self, tasks: list[Task]) -> None:
        """The first few wake or start every worker that can help, so the rest need only join the queue."""
        with self.lock:
            for task in tasks[: self._size]:
                self.add(task)
            self.pending.extend(tasks[self._size :])

    def _free_worker(self, task: Task) -> _WorkerThread | None:
        """One whose stream has drained, or has only work that the task must wait for in any case."""
        if (follows := task.after.last_fetched) and not self.pending:
            for worker in self.workers:
                if worker.last is follows and worker.busy_since is None:
                    return worker
        for worker in self.workers:
            if worker.busy_since is None and not worker.load():
                return worker
        return None

    def _start_worker(self, task: Task) -> None:
        worker = _WorkerThread(self, self._name())
        worker.assigned, worker.busy_since = task, time.monotonic()
        self.workers.append(worker)
        try:
            worker.thread.start()
        except RuntimeError:
            self.workers.pop()
            raise

    def initialize(self) -> None:
        try:
            if self._initializer:
                self._initializer()
        except BaseException:
            logging.getLogger("gpunb.streams").critical("Exception in initializer:", exc_info=True)
            self.broken = True

    def next_task(self, worker: _WorkerThread) -> Task | None:
        with self.lock:
            now, turns, task = time.monotonic(), self.turns, worker.assigned
            if worker.core_loan.own_cores:
                worker.core_loan.end()
            if turns.holder is worker:
                turns.end_task(now, len(self.pending))
            if task is None and self.pending and self._may_take(worker, now):
                task = self.pending[0]
            elif turns.holder is worker:
                turns.end()
            # In this order, so that a forked child always finds the task somewhere.
            worker.running = task.future if task else None
            if task is not worker.assigned:
                self.pending.popleft()
            worker.assigned = None
            worker.asleep = task is None
            worker.busy_since = None if task is None else now
            worker.patience = None
            if self.pending:
                self._keep_watch(worker, now)
            return task

    def _keep_watch(self, worker: _WorkerThread, now: float) -> None:
        """A running task may block until a waiting one has run, so some sleeper must keep looking."""
        if worker.asleep and now < self.turns.resumes_at:
            worker.patience = _LOOK_AGAIN
            return
        sleeper = None
        for other in self.workers:
            if other.asleep:
                if other.patience:
                    return
                sleeper = other
        if worker.asleep:
            worker.patience = _turns.PATIENCE
        elif sleeper:
            sleeper.wake()

    def _may_take(self, worker: _WorkerThread, now: float) -> bool:
        """Whether ``worker`` is to take a waiting task. If workers take turns, the turn is then its own."""
        turns = self.turns
        if turns.holder is not worker and turns.holder is not None:
            if not turns.is_stuck(now):
                return False
            turns.end_task(now, len(self.pending))
            turns.end()
        if not self._has_room(worker):
            return False
        if now < turns.resumes_at:
            turns.end()
            return True
        if turns.holder is None:
            turns.begin(worker, now)
        elif now > turns.ends_at:
            # Another stream helps only if this one is behind.
            if worker.load() > 1 and (successor := self._pass_turn()):
                successor.core_loan.lend(successor.thread.native_id or 0)
                successor.wake()
                return False
            turns.begin(worker, now)
        turns.begin_task(now, len(self.pending))
        return True

    def _pass_turn(self) -> _WorkerThread | None:
        """End the turn. Returns who is to have the next: the sleeper whose stream has least to do."""
        self.turns.end()
        sleepers = [worker for worker in self.workers if worker.asleep]
        return min(sleepers, key=_WorkerThread.load, default=None) if self.pending else None

    def give_up_turn(self, worker: _WorkerThread) -> None:
        """``worker`` is about to wait for its stream. The driver spins in that wait, so it keeps its core."""
        with self.lock:
            if self.turns.holder is worker and (successor := self._pass_turn()):
                successor.wake()

    def _has_room(self, worker: _WorkerThread) -> bool:
        """Whether ``worker`` has less than its share of the unfinished tasks. If not, wakes one that has."""
        least_share = len(self.pending) / len(self.workers)
        if worker.most_load() < least_share or worker.load() < least_share:
            return True
        stuck = time.monotonic() - _STUCK_AFTER
        loads = {other: other.load() for other in self.workers if (other.busy_since or math.inf) > stuck}
        share = (sum(loads.values()) + len(self.pending)) / len(loads)
        if loads[worker] < share:
            return True
        for other, load in loads.items():
            if load < share:
                other.wake()
        return False

    def close(self, cancel: bool = False) -> None:
        """Take no more tasks. The workers end when they have run those that are not cancelled."""
        with self.lock:
            self.closed = True
            for worker in self.workers:
                worker.wakeups.put(None)
            cancelled = []
            while cancel and self.pending:
                cancelled.append(self.pending.popleft().future)
        for future in cancelled:
            future.cancel()
            future.set_running_or_notify_cancel()

    def join(self) -> None:
        for worker in self.workers:
            worker.thread.join()

    @classmethod
    def close_all(cls) -> None:
        cls._is_exiting = True
        for group in list(cls._everyone):
            group.close()


# `atexit` runs only after Python has joined the workers. The standard executors use this hook too.
threading._register_atexit(WorkerGroup.close_all)  # type: ignore[attr-defined]
