import collections
import dataclasses
import functools
import types
import weakref

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.streams._arrays import ARGUMENT_ITEMS, LONGEST_COPIED, OBJECT_DEPTH, find, in_call

GLOBAL = numpy.zeros(1)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object

    def method(self):
        pass


Pair = collections.namedtuple("Pair", "first second")
CONTAINERS = [
    lambda thing: [1, thing],
    lambda thing: Pair("x", thing),
    lambda thing: {"key": thing},
    lambda thing: collections.OrderedDict(key=thing),
    lambda thing: collections.deque([thing]),
]
OBJECTS = [
    Slotted,
    lambda thing: types.SimpleNamespace(value=thing),
    lambda thing: functools.partial(print, thing),
    lambda thing: Slotted(thing).method,
    lambda thing: lambda: thing,
    lambda thing: lambda value=thing: None,
    lambda thing: lambda *, value=thing: None,
]


def same(found, arrays):
    return sorted(map(id, found)) == sorted(map(id, arrays))


@given(st.lists(st.sampled_from(CONTAINERS), max_size=6), st.lists(st.sampled_from(OBJECTS), max_size=2))
def test_an_array_is_found_however_it_is_wrapped(containers, objects):
    thing = array = numpy.zeros(1)
    for wrap in containers + objects + containers:
        thing = wrap(thing)
    assert same(find(thing), [array])
    assert same(in_call(print, (), {"x": thing}), [array])


def test_a_function_brings_the_global_arrays_that_it_names():
    assert same(find(lambda: GLOBAL + 1), [GLOBAL])
    assert find(lambda: numpy.zeros(1)) == []


def test_cycles_and_deep_nesting_end():
    thing = innermost = [GLOBAL]
    for _ in range(20_000):
        thing = [thing]
    innermost.append(thing)
    assert same(find(thing), [GLOBAL])


@pytest.mark.parametrize(("depth", "found"), [(OBJECT_DEPTH, 1), (OBJECT_DEPTH + 1, 0)])
def test_objects_are_searched_to_a_stated_depth(depth, found):
    thing = GLOBAL
    for _ in range(depth):
        thing = Slotted(thing)
    assert len(find(thing)) == found


@pytest.mark.parametrize("length", [1, ARGUMENT_ITEMS, ARGUMENT_ITEMS + 1, LONGEST_COPIED])
@pytest.mark.parametrize("through", ["argument", "closure"])
def test_what_is_held_for_a_call_outlives_emptying_its_list(length, through):
    batch = [numpy.zeros(1) for _ in range(length)]
    reference = weakref.ref(batch[-1])
    held = in_call(print, (batch,), {}) if through == "argument" else in_call(lambda: batch, (), {})
    batch.clear()
    assert reference() is not None
    held.clear()
    assert reference() is None


def test_a_call_does_not_walk_a_huge_list_but_a_result_is_searched_in_full():
    huge = [*range(LONGEST_COPIED), GLOBAL]
    assert in_call(print, (huge,), {}) == []
    assert same(find(huge), [GLOBAL])
