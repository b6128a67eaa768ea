"""Finds the arrays inside arguments and results."""

import contextlib
import enum
import functools
import gc
import itertools
import logging
import threading
import types
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from typing import Any

import numpy

from gpunb.streams._stream import Event, Stream

#: Containers are searched to any depth. Other objects can lead to the whole heap, so only this many deep.
OBJECT_DEPTH = 4
#: A container longer than this that starts with a number, a string or the like is taken for plain data.
LONG = 256
#: Skimming looks at this many things at each depth. The rest stay alive through what holds them.
SKIM_LIMIT = 10_000

_INTERFACES = ("__cuda_array_interface__", "__array_interface__", "__dlpack__")
#: CuPy's kernels and streams hold no arrays, only long tables that would be walked for each task.
_KERNEL_MODULES = ("cupy._core.", "cupy.cuda.")
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_BARREN = (
    *(int, float, complex, str, bytes, range, types.NoneType, numpy.generic, numpy.dtype),
    *(type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType),
    *(Future, Executor, threading.Thread, logging.Logger, Stream, Event),
)


class _Kind(enum.Enum):
    BARREN = enum.auto()
    ARRAY = enum.auto()
    CONTAINER = enum.auto()
    FUNCTION = enum.auto()
    OBJECT = enum.auto()


_IS_BARREN, _IS_ARRAY, _IS_CONTAINER, _IS_FUNCTION, _IS_OBJECT = _Kind


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind:
    if issubclass(cls, _BARREN):
        return _IS_BARREN
    if any(hasattr(cls, name) for name in _INTERFACES):
        return _IS_ARRAY
    if cls is numpy.ufunc or str(cls.__module__).startswith(_KERNEL_MODULES):
        return _IS_BARREN
    if issubclass(cls, _CONTAINERS):
        return _IS_CONTAINER
    return _IS_FUNCTION if cls is types.FunctionType else _IS_OBJECT


_kind: Any = _kind_of  # mypy does not see that classes are hashable


def is_array(thing: object) -> bool:
    """Also true of an object that has an array interface only as an attribute of its own."""
    kind = _kind(type(thing))
    return kind is _IS_ARRAY or (kind is _IS_OBJECT and any(hasattr(thing, name) for name in _INTERFACES))


def find(roots: Iterable[object], *, skim: bool = True) -> list[Any]:
    """The arrays in containers, attributes, closures and the globals that a function names.

    ``skim`` passes over long containers of plain data, so that handing one list of a million numbers to
    each of a million tasks is not quadratic.
    """
    arrays = []
    seen = {}
    level = list(roots)
    for _ in range(OBJECT_DEPTH + 1):
        deeper: list[object] = []
        # The list grows as it is walked.
        for thing in itertools.islice(level, SKIM_LIMIT if skim else None):
            kind = _kind(type(thing))
            if kind is _IS_BARREN or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if kind is _IS_ARRAY:
                arrays.append(thing)
            elif kind is _IS_CONTAINER:
                if not (skim and _is_plain_data(thing)):
                    level += gc.get_referents(thing)
            elif kind is _IS_FUNCTION:
                level += _used_by(thing)
            else:
                deeper += gc.get_referents(thing)
        if not deeper:
            break
        level = deeper
    return arrays


def _is_plain_data(container: Any) -> bool:
    if type(container) not in _CONTAINERS or len(container) <= LONG:
        return False
    with contextlib.suppress(RuntimeError, StopIteration):  # another thread is changing it
        first = next(iter(container.values() if type(container) is dict else container))
        return first is not None and _kind(type(first)) is _IS_BARREN
    return False


def _used_by(function: Any) -> list[object]:
    """A function refers to variables, not values: rebinding one would free an array that is in use."""
    named = map(function.__globals__.get, function.__code__.co_names)
    used = [value for value in named if value is not None and _kind(type(value)) is _IS_ARRAY]
    if function.__closure__:
        used += gc.get_referents(*function.__closure__)
    if function.__defaults__:
        used += function.__defaults__
    if function.__kwdefaults__:
        used += function.__kwdefaults__.values()
    return used


def total_bytes(arrays: list[Any]) -> int:
    total = 0
    for array in arrays:
        if type(nbytes := getattr(array, "nbytes", 0)) is int:
            total += nbytes
    return total


def device_of(array: Any) -> str | None:
    """``"cuda:N"`` for an array that says that it is on a GPU."""
    kind, ordinal = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (0, 0)
    return f"cuda:{ordinal}" if kind == 2 else None  # DLPack's kDLCUDA
