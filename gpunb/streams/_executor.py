"""The executor that users see."""

import functools
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from gpunb.streams import _devices, _random, _threads
from gpunb.streams._backend import StreamDevice
from gpunb.streams._future import StreamFuture
from gpunb.streams._holds import holds
from gpunb.streams._task import Prerequisites, Task
from gpunb.streams._workers import WorkerGroup

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: Enough to copy in, compute and copy out at once, with one more to queue the next.
WORKERS_PER_DEVICE = 4


class StreamExecutor(Executor):
    """An executor whose workers each own a stream, which is current while they run a task.

    A task's work comes after what its submitter had queued. Its future is done once the function has
    returned, which may be before the GPU has finished; ``result()`` then orders the caller's stream after
    that work. Arguments and results stay alive for as long as the GPU needs them. ``shutdown()``, or the
    end of a ``with`` block, waits for the GPU too.

    Args:
        max_workers: The most threads, and so streams. By default, four for each device.
        devices: Tasks go to these in turn. By default, each runs on its submitter's current device.
        thread_name_prefix: Names the workers and their streams.
        initializer: Called with ``initargs`` in each new worker, with its stream current.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        devices: Iterable[_devices.DeviceLike] | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        places: list[StreamDevice | None] = [None] if devices is None else list(_resolve_all(devices))
        workers = WORKERS_PER_DEVICE * len(places) if max_workers is None else operator.index(max_workers)
        if workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if workers < len(places):
            raise ValueError(f"max_workers={workers} is too few to give each of {len(places)} devices one")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")

        self._max_workers = workers  # Dask reads this from any executor
        self._submitted = itertools.count()
        numbers = itertools.count()
        initargs = tuple(initargs)
        self._groups = []
        for index, device in enumerate(places):
            setup = initializer and functools.partial(
                _initialize, device or _devices.resolve(), initializer, initargs
            )
            size = len(range(index, workers, len(places)))
            self._groups.append(
                WorkerGroup(size, lambda: f"{thread_name_prefix or 'worker'} {next(numbers)}", setup)
            )
        self._places = itertools.cycle(list(zip(self._groups, places, strict=True)))
        for group in self._groups:
            weakref.finalize(self, group.close)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Run ``fn(*args, **kwargs)`` in a worker, after the work that this thread has queued."""
        group, device = next(self._places)
        after = Prerequisites(device or _devices.resolve())
        future: StreamFuture[_T] = StreamFuture(group.turns)
        group.add(Task((fn, args, kwargs), after, _random.task_path(self._submitted), future))
        return future

    def map(self, fn: Callable[..., _T], *iterables: Iterable[Any], **options: Any) -> Iterator[_T]:
        """As for any executor. Over lists, tuples and ranges, the tasks are submitted all at once."""
        # Any other iterable may queue work, or take its time, between one item and the next.
        is_at_hand = all(type(each) in (list, tuple, range) for each in iterables)
        if not is_at_hand or "buffersize" in options or type(self).submit is not StreamExecutor.submit:
            return super().map(fn, *iterables, **options)
        batch = _Batch(self._places, self._submitted)
        results = batch.map(fn, *iterables, **options)
        for group, tasks in batch.tasks.items():
            group.add_all(tasks)
        return results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. Waiting includes the tasks' work on the GPU, and releasing the streams."""
        for group in self._groups:
            group.close(cancel_futures)
        if wait:
            for group in self._groups:
                group.join()
            holds.settle()


class _Batch(Executor):
    """Gathers tasks between which the caller queues nothing, so that they share their prerequisites."""

    def __init__(
        self, places: Iterator[tuple[WorkerGroup, StreamDevice | None]], submitted: "itertools.count[int]"
    ) -> None:
        self.tasks: defaultdict[WorkerGroup, list[Task]] = defaultdict(list)
        self._places, self._submitted = places, submitted

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        group, device = next(self._places)
        tasks = self.tasks[group]
        after = tasks[0].after if tasks else Prerequisites(device or _devices.resolve())
        future: StreamFuture[_T] = StreamFuture(group.turns)
        tasks.append(Task((fn, args, kwargs), after, _random.task_path(self._submitted), future))
        return future


def _resolve_all(devices: Iterable[_devices.DeviceLike]) -> list[StreamDevice]:
    if isinstance(devices, str):
        devices = devices.split(",")
    elif not isinstance(devices, Iterable):
        raise TypeError(f"devices= takes a list, such as [0, 1] or ['host'], not {devices!r}")
    resolved = [_devices.resolve(device) for device in devices]
    if not resolved:
        raise ValueError("devices= is empty")
    if len({type(device) for device in resolved}) > 1:
        raise ValueError(
            "devices= cannot mix 'host' with GPUs, because their streams cannot wait for each other"
        )
    return resolved


def _initialize(device: StreamDevice, initializer: Callable[..., object], args: tuple[Any, ...]) -> None:
    device.bind()
    with _threads.own().on(device).activated():
        initializer(*args)
