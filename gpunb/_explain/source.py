"""What the user's source says about a line or a variable. Nothing in it is run."""

import ast
import itertools
import linecache
import re
from functools import cached_property

from gpunb._explain.statements import Statement, parse
from gpunb._record import places

#: No more than so many of the latest cells are searched.
MAX_CELLS = 100


class SourceReader:
    """Parses each file once."""

    def __init__(self) -> None:
        self._statements: dict[str, list[Statement]] = {}

    @cached_property
    def cell_files(self) -> dict[int, str]:
        return places.cell_files()

    def statements(self, file: str) -> list[Statement]:
        if file not in self._statements:
            self._statements[file] = parse("".join(linecache.getlines(file)))
        return self._statements[file]

    def statement_at(self, file: str, line: int) -> Statement | None:
        return next((each for each in self.statements(file) if each.line <= line <= each.last_line), None)

    def store_into(self, name: str, file: str, near: int) -> Statement | None:
        """The statement that adds to the variable or else assigns it: the nearest from line ``near`` on."""
        candidates = (each for each in self.statements(file) if name in each.mentions)
        found = [each for each in candidates if each.adds_to(name) or name in each.assigned]
        return min(
            found,
            key=lambda each: (
                not each.adds_to(name),
                not each.is_in_loop and not each.function,
                each.last_line < near,
                abs(each.line - near),
            ),
            default=None,
        )

    def since_reset(self, name: str, file: str, store: Statement) -> Statement:
        """The store, without those of its loops in which each turn starts the variable afresh."""
        resets = (
            each
            for each in self.statements(file)
            if name in each.replaced
            and each.line < store.line
            and each.loops == store.loops[: len(each.loops)]
            and each.conditions == store.conditions[: len(each.conditions)]
        )
        return store._replace(loops=store.loops[max((len(each.loops) for each in resets), default=0) :])

    def caller_in_loop(self, function: str, file: str) -> Statement | None:
        calls = (each for each in self.statements(file) if each.is_in_loop and each.arguments_of(function))
        return next(calls, None)

    def leaves_graphs_in_gradients(self, file: str) -> bool:
        """Whether it calls ``backward(create_graph=True)``, and never drops the gradients."""
        statements = self.statements(file)
        sources = (ast.unparse(each.node) for each in statements if "backward" in each.mentions)
        is_dropped = any({"zero_grad", "grad"} & each.mentions for each in statements)
        return not is_dropped and any(re.search(r"backward\(.*create_graph=True", each) for each in sources)

    def caps(self, name: str, file: str, store: Statement) -> bool:
        """Whether the code around a store drops items as it goes, or stores only below some length."""
        statements = self.statements(file)
        tests = (
            each
            for each in statements
            if each.line in store.conditions and isinstance(each.node, ast.Compare)
        )
        if any({name, "len"} <= each.mentions for each in tests):
            return True
        around = (each for each in statements if (each.loop, each.function) == (store.loop, store.function))
        return bool(store.loop or store.function) and any(each.drops_from(name) for each in around)

    def is_used_after(self, name: str, file: str, line: int) -> bool:
        """By a later line of that file, or by a cell that ran later."""
        cell = places.cell_of(file)
        files = (each for count, each in self.cell_files.items() if cell is not None and count > cell)
        later = itertools.chain(
            (each for each in self.statements(file) if each.line > line),
            itertools.chain.from_iterable(map(self.statements, itertools.islice(files, MAX_CELLS))),
        )
        return any(each.uses(name) for each in later)

    def backpropagated(self, file: str) -> set[str]:
        """The variables and attributes that go into something on which ``backward`` is called."""
        statements = self.statements(file)
        names = {name for each in statements if "backward" in each.mentions for name in each.values}
        for statement in reversed(statements if names else []):
            if names & statement.assigned:
                names |= statement.values
        return names

    def names_read(self, file: str) -> set[str]:
        return set[str]().union(*(each.read | each.attributes for each in self.statements(file)))
