"""Finds the arrays inside arguments and results."""

import enum
import functools
import gc
import logging
import math
import threading
import types
from collections import deque
from concurrent.futures import Executor, Future
from typing import Any

import numpy

from gpunb.streams._interface import EventBase, StreamBase

#: Containers are searched to any depth. Other objects can lead to the whole heap, so only this many deep.
OBJECT_DEPTH = 4
#: One long list may be given to each of many tasks, so a call's search is bounded. What the arguments and the
#: function hold is looked into until this many items are reached, and after that only copied.
ARGUMENT_ITEMS = 512
FUNCTION_ITEMS = 64
#: A container longer than this is not even copied. It keeps its items alive unless somebody removes them.
LONGEST_COPIED = 10_000

_INTERFACES = ("__cuda_array_interface__", "__array_interface__", "__dlpack__")
#: CuPy's kernels and streams hold no arrays, only long tables that would be walked for each task.
_KERNEL_MODULES = ("cupy._core.", "cupy.cuda.")
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_BARREN = (
    *(int, float, complex, str, bytes, range, types.NoneType, numpy.generic, numpy.dtype),
    *(type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType),
    *(Future, Executor, threading.Thread, logging.Logger, StreamBase, EventBase),
)


class _Category(enum.Enum):
    BARREN = enum.auto()
    ARRAY = enum.auto()
    CONTAINER = enum.auto()
    FUNCTION = enum.auto()
    OBJECT = enum.auto()


_IS_BARREN, _IS_ARRAY, _IS_CONTAINER, _IS_FUNCTION, _IS_OBJECT = _Category


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Category:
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


def find(thing: object) -> list[Any]:
    """All the arrays in ``thing``: in containers, attributes and closures, and named by functions."""
    return [thing] if _kind(type(thing)) is _IS_ARRAY else _walk([thing], math.inf)


def in_call(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What to hold so that a call's arrays outlive any change to the containers and variables they are in."""
    given = (*args, *kwargs.values()) if kwargs else args
    # Most calls have nothing to look into, and walking them would cost more than a brief task.
    found = []
    for thing in (*given, *_used_by(fn)) if type(fn) is types.FunctionType else (*given, fn):
        kind = _kind(type(thing))
        if kind is _IS_ARRAY:
            found.append(thing)
        elif kind is not _IS_BARREN:
            return _walk([*given], ARGUMENT_ITEMS) + _walk([fn], FUNCTION_ITEMS)
    return found


def _walk(level: list[Any], budget: float) -> list[Any]:
    """The arrays reached, and a list of the contents of each thing that the budget does not stretch to."""
    found = []
    seen = {}
    for _ in range(OBJECT_DEPTH + 1):
        deeper: list[object] = []
        for thing in level:  # which grows as it is walked
            kind = _kind(type(thing))
            if kind is _IS_BARREN or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if kind is _IS_ARRAY:
                found.append(thing)
            elif type(thing) not in _CONTAINERS or len(thing) <= max(budget, LONGEST_COPIED):
                contents = _used_by(thing) if kind is _IS_FUNCTION else gc.get_referents(thing)
                if len(contents) > budget:
                    found.append(contents)
                elif contents:
                    budget -= len(contents)
                    (deeper if kind is _IS_OBJECT else level).extend(contents)
        if not deeper:
            break
        level = deeper
    return found


def _used_by(function: Any) -> list[object]:
    """A function refers to variables, not values: rebinding one would free an array that is in use."""
    used = []
    for value in map(function.__globals__.get, function.__code__.co_names):
        if value is not None and _kind(type(value)) is _IS_ARRAY:
            used.append(value)
    if function.__closure__:
        used += gc.get_referents(*function.__closure__)
    if function.__defaults__:
        used += function.__defaults__
    if function.__kwdefaults__:
        used += function.__kwdefaults__.values()
    return used


def nbytes(thing: object) -> int:
    """An array's size, or 0 if it has none to give."""
    try:
        size = getattr(thing, "nbytes", 0)
    except RuntimeError:  # a sparse tensor
        return 0
    return size if type(size) is int else 0


def device_of(array: Any) -> str | None:
    """``"cuda:N"`` for an array that says that it is on a GPU."""
    try:
        kind, ordinal = array.__dlpack_device__()
    except (AttributeError, ValueError):  # PyTorch's word for a device that DLPack lacks, such as "meta"
        return None
    return f"cuda:{ordinal}" if kind == 2 else None  # DLPack's kDLCUDA
