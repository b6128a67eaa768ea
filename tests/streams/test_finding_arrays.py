import collections
import dataclasses
import functools
import types

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunb.streams._arrays import LONG, OBJECT_DEPTH, find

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
    assert same(find([thing]), [array])


def test_a_function_brings_the_global_arrays_that_it_names():
    assert same(find([lambda: GLOBAL + 1]), [GLOBAL])
    assert find([lambda: numpy.zeros(1)]) == []


def test_cycles_and_deep_nesting_end():
    thing = innermost = [GLOBAL]
    for _ in range(20_000):
        thing = [thing]
    innermost.append(thing)
    assert same(find([thing], skim=False), [GLOBAL])


@pytest.mark.parametrize(("depth", "found"), [(OBJECT_DEPTH, 1), (OBJECT_DEPTH + 1, 0)])
def test_objects_are_searched_to_a_stated_depth(depth, found):
    thing = GLOBAL
    for _ in range(depth):
        thing = Slotted(thing)
    assert len(find([thing])) == found


def test_skimming_passes_over_long_plain_data_but_not_long_lists_of_arrays():
    numbers, arrays = [*range(LONG), GLOBAL], [numpy.zeros(1) for _ in range(2 * LONG)]
    assert find([numbers]) == []
    assert same(find([numbers], skim=False), [GLOBAL])
    assert same(find([arrays]), arrays)
