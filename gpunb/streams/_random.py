"""Random generators that threads and tasks do not share."""

import functools
import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy

from gpunb.streams import _devices
from gpunb.streams._backend import Device

#: A CuPy generator's state takes 4 MiB. One that is dropped is followed by a new sequence, not a repeat.
GENERATORS_KEPT = 16

_THREAD, _TASK = range(2)
_thread_numbers = itertools.count(1)

_Entropy = tuple[int, ...] | None


class Scope:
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

    def generator(self, entropy: _Entropy, device: Device) -> Any:
        generators, made = self._kept
        # Kernels on two streams would race for one generator's state.
        lane = device.active_lane()
        key = (entropy, device, lane and lane.key)
        if key in generators:
            generators.move_to_end(key)
        else:
            spawn_key = (len(self.path), *self.path, made[entropy])
            generator = device.generator(numpy.random.SeedSequence(entropy, spawn_key=spawn_key))
            generators[key] = (generator, lane)  # the lane, so that no new stream takes over its key
            made[entropy] += 1
            if len(generators) > GENERATORS_KEPT:
                generators.popitem(last=False)
        return generators[key][0]


class _Local(threading.local):
    task: Scope | None = None

    @functools.cached_property
    def thread(self) -> Scope:
        is_main = threading.current_thread() is threading.main_thread()
        return Scope((_THREAD, 0 if is_main else next(_thread_numbers)))


local = _Local()


def task_scope(submitted: "itertools.count[int]") -> Scope:
    """The scope of the task being submitted. Tasks submit in any order, so each numbers its own."""
    parent = local.task
    if parent is None:
        return Scope((_TASK, next(submitted)))
    parent.tasks_submitted += 1
    return Scope((*parent.path, parent.tasks_submitted))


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

    It is a ``cupy.random.Generator`` on a GPU, and a ``numpy.random.Generator`` on the host. Calling
    ``rng(seed)`` again continues the caller's sequence. The generator can be passed to other threads and
    tasks: each then draws from its own sequence.

    In a ``StreamExecutor``, a task's numbers depend only on the seed and on its place in the order of
    submission. Other threads are numbered as they first draw, so only the main thread's are repeatable.

    Args:
        seed: Anything that NumPy takes as a seed. ``None`` gives unpredictable numbers.
        device: By default, the device that is current at each draw. ``"host"`` gives NumPy's generator.
    """
    resolved = _devices.resolve(device)
    entropy = _entropy_of(seed)
    handles = (local.task or local.thread).handles
    key = (entropy, resolved, device is None)
    if key not in handles:
        handle_type = _handle_type(resolved.generator_type())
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
