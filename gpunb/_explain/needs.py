"""Which of the user's variables a failed cell needs, as its code tells."""

import gc
from collections import defaultdict
from types import FunctionType
from typing import Any

from gpunb._explain.heap.bytecode import globals_read
from gpunb._explain.statements import LAMBDA, Statement


def read_by_functions(namespace: dict[str, Any]) -> dict[str, set[str]]:
    """The variables that the namespace's living functions read, by the outermost function or class."""
    reads: dict[str, set[str]] = defaultdict(set)
    for each in gc.get_referrers(namespace):
        if type(each) is FunctionType and each.__globals__ is namespace:
            reads[each.__code__.co_qualname.partition(".")[0]].update(globals_read(each.__code__))
    return reads


def stale_names(statements: list[Statement], failed: Statement, reads: dict[str, set[str]]) -> set[str]:
    """The variables that the cell has yet to assign, from ``failed`` on, and does not read until it has."""
    if failed.is_in_def:
        return set()
    # What an earlier line assigned is in use, unless the failed line was about to replace it.
    needed: set[str] = set()
    current: set[str] = set()
    stale: set[str] = set()
    for each in statements:
        if each.is_in_def:
            continue
        read = _with_callees({*each.read, LAMBDA}, reads)  # any call may lead to a lambda
        if each.line < failed.line or (each.line == failed.line and each is not failed):
            needed |= read - current
            current |= each.assigned
            continue
        needed |= read - stale
        if each.conditions == failed.conditions[: len(each.conditions)]:
            stale |= each.assigned - needed - (set() if each is failed else current)
    return stale - needed


def _with_callees(names: set[str], reads: dict[str, set[str]]) -> set[str]:
    waiting = list(names)
    for name in waiting:
        waiting += (fresh := reads.get(name, set()) - names)
        names |= fresh
    return names
