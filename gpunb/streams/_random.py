"""Random generators that threads and tasks do not share."""

import functools
import itertools
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy

from gpunb.streams import _devices, _host
from gpunb.streams._backend import StreamDevice
from gpunb.streams._cuda import GpuDevice

#: A CuPy generator's state takes 4 MiB. One that is dropped is followed by a new sequence, not a repeat.
GENERATORS_KEPT = 16
#: CuPy sizes a generator by the GPU's multiprocessors, which would tie the numbers to the model of GPU.
_GENERATOR_STATES = 1 << 16

_THREAD, _TASK = range(2)

_Entropy = tuple[int, ...] | None


class _WideSeed(numpy.random.SeedSequence):
    """A seed of 64 bits, as cuRAND takes. CuPy asks for 32, and so two of 80,000 tasks would draw alike."""

    def generate_state(self, n_words: int, dtype: Any = None) -> Any:
        return super().generate_state(n_words, numpy.uint64) >> numpy.uint64(1)


def _library_for(device: StreamDevice) -> Any:
    if device is _host.HOST:
        return numpy
    import cupy

    return cupy


def _new_generator(device: StreamDevice, entropy: _Entropy, spawn_key: tuple[int, ...]) -> Any:
    if not isinstance(device, GpuDevice):
        return numpy.random.default_rng(numpy.random.SeedSequence(entropy, spawn_key=spawn_key))
    # Philox starts in microseconds; the default, XORWOW, has to skip ahead for each of its states.
    random, seed = _library_for(device).random, _WideSeed(entropy, spawn_key=spawn_key)
    return random.Generator(device.call(lambda: random.Philox4x3210(seed, size=_GENERATOR_STATES)))


def _identity(entropy: _Entropy) -> Hashable:
    """What tells sequences apart. An unseeded one belongs to its process, so a forked child starts anew."""
    return entropy or os.getpid()


class RandomScope:
    """A thread or a task. ``path`` says which, and with the seed it decides the numbers drawn."""

    def __init__(self, path: tuple[int, ...]) -> None:
        self.path = path
        self.tasks_submitted = 0

    @functools.cached_property
    def handles(self) -> dict[Hashable, Any]:
        return {}

    @functools.cached_property
    def _kept(self) -> tuple[OrderedDict[Hashable, Any], Counter[_Entropy]]:
        return OrderedDict(), Counter()

    def generator(self, entropy: _Entropy, device: StreamDevice) -> Any:
        generators, made = self._kept
        # Kernels on two streams would race for one generator's state.
        queue = next(iter(device.active_queues()), None)
        key = (_identity(entropy), device, queue and queue.key)
        if key in generators:
            generators.move_to_end(key)
        else:
            spawn_key = (len(self.path), *self.path, made[entropy])
            generator = _new_generator(device, entropy, spawn_key)
            generators[key] = (generator, queue)  # the queue, so that no new stream takes over its key
            made[entropy] += 1
            if len(generators) > GENERATORS_KEPT:
                generators.popitem(last=False)
        return generators[key][0]


class _CallerScopes(threading.local):
    _numbers = itertools.count(1)
    task: RandomScope | None = None

    @functools.cached_property
    def thread(self) -> RandomScope:
        is_main = threading.current_thread() is threading.main_thread()
        return RandomScope((_THREAD, 0 if is_main else next(self._numbers)))


local = _CallerScopes()


def task_path(submitted: "itertools.count[int]") -> tuple[int, ...]:
    """The path of the task being submitted. Tasks submit in any order, so each numbers its own."""
    parent = local.task
    if parent is None:
        return (_TASK, next(submitted))
    parent.tasks_submitted += 1
    return (*parent.path, parent.tasks_submitted)


@functools.cache
def _handle_type(base: Any) -> Any:
    """A kind of ``base`` that has no state: it draws from the generator of whoever calls it."""

    def callers(handle: Any) -> Any:
        return (local.task or local.thread).generator(handle._entropy, handle._locate())

    def forward(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(callers(self), name)(*args, **kwargs)

        return method

    members: dict[str, Any] = {name: forward(name) for name in dir(base) if not name.startswith("_")}
    members["bit_generator"] = property(lambda self: callers(self).bit_generator)
    members["__reduce__"] = lambda self: callers(self).__reduce__()
    members["__repr__"] = members["__str__"] = lambda self: "<Generator for each thread and task>"
    return type("Generator", (base,), members)


def rng(
    seed: int | Sequence[int] | numpy.random.SeedSequence | None = None, device: _devices.DeviceLike = None
) -> Any:
    """A random generator with a sequence of its own for each thread and task.

    It is a ``cupy.random.Generator`` on a GPU, and a ``numpy.random.Generator`` on the host or without CuPy.
    Calling ``rng(seed)`` again continues the caller's sequence. The generator can be passed to other
    threads and tasks: each then draws from its own sequence.

    In a ``StreamExecutor``, a task's numbers depend only on the seed and on its place in the order of
    submission. Other threads are numbered as they first draw, so only the main thread's are repeatable.

    Args:
        seed: Anything that NumPy takes as a seed. ``None`` gives unpredictable numbers, which differ in
            each forked process too.
        device: By default, the device that is current at each draw. ``"host"`` gives NumPy's generator.
    """
    resolved = _devices.resolve(device) if device is not None or _devices.has_cupy() else _host.HOST
    if resolved is not _host.HOST and not _devices.has_cupy():
        raise ValueError(f"a generator on {resolved.name} needs CuPy, which is not installed")
    entropy = _entropy_of(seed)
    handles = (local.task or local.thread).handles
    key = (_identity(entropy), resolved, device is None)
    if key not in handles:
        handle_type = _handle_type(_library_for(resolved).random.Generator)
        handle = handles[key] = handle_type.__new__(handle_type)
        if isinstance(handle, numpy.random.Generator):
            # Compiled code that bypasses the methods must still find a state.
            numpy.random.Generator.__init__(handle, numpy.random.PCG64(entropy))
        handle._entropy = entropy
        handle._locate = resolved.peer if device is None else lambda: resolved
    return handles[key]


def _entropy_of(seed: Any) -> _Entropy:
    if seed is None:
        return None
    try:
        sequence = seed if isinstance(seed, numpy.random.SeedSequence) else numpy.random.SeedSequence(seed)
    except (TypeError, ValueError) as error:
        message = f"a seed is a whole number that is not negative, or a sequence of them, not {seed!r}"
        raise type(error)(message) from None
    return tuple(sequence.generate_state(4).tolist())
