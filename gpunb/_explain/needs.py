"""Which of the user's variables a failed cell needs, as its source tells."""

import linecache
import symtable
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpunb._explain.source import SourceReader

_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")
#: Stands for the names of lambdas, which any call may lead to.
_UNNAMED = "lambda"


def read_by_functions(files: Iterable[str]) -> dict[str, set[str]]:
    """The globals that each function or class reads, by its name."""
    reads: dict[str, set[str]] = defaultdict(set)
    for file in files:
        try:
            table = symtable.symtable("".join(linecache.getlines(file)), file, "exec")
        except (SyntaxError, ValueError, RecursionError):
            continue
        for scope in _definitions(table):
            reads[scope.get_name()].update(_globals_of(scope))
    return reads


def _definitions(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    for scope in table.get_children():
        yield from _definitions(scope) if scope.get_name() in _COMPREHENSIONS else [scope]


def _globals_of(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced())
    for inner in scope.get_children():
        yield from _globals_of(inner)


def stale_names(reader: SourceReader, file: str, line: int, reads: dict[str, set[str]]) -> set[str]:
    """The variables that the cell has yet to assign, from ``line`` on, and does not read until it has."""
    failed = reader.statement_at(file, line)
    if failed is None or failed.function not in (None, "<lambda>"):
        return set()
    # What an earlier line assigned is in use, unless the failed line was about to replace it.
    needed: set[str] = set()
    current: set[str] = set()
    stale: set[str] = set()
    for each in reader.statements(file):
        if each.function not in (None, "<lambda>"):
            continue
        read = _with_callees({*each.read, _UNNAMED}, reads)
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
