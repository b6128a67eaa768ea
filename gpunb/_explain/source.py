"""What the user's source says about a line or a variable. Nothing in it is run."""

import ast
import linecache
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gpunb._record import places

_ADDERS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put"}
_JOINERS = {
    "cat",
    "concat",
    "concatenate",
    "stack",
    "vstack",
    "hstack",
    "append",
    "row_stack",
    "column_stack",
}
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Statement(NamedTuple):
    """A simple statement, or the first line of a compound one."""

    node: ast.AST
    line: int
    last_line: int
    #: The outermost loop that it is in, within its function.
    loop: ast.stmt | None
    #: The function that it is in, if any.
    function: str | None
    #: The variables and attributes in it.
    mentions: set[str]
    #: The first lines of the ``if`` and ``match`` statements that it is in, outermost first.
    conditions: tuple[int, ...]

    @property
    def is_in_loop(self) -> bool:
        return self.loop is not None

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def has_comprehension(self) -> bool:
        return any(isinstance(each, _COMPREHENSIONS) for each in ast.walk(self.node))

    @property
    def assigned(self) -> set[str]:
        return _names(self.node, ast.Store)

    @property
    def read(self) -> set[str]:
        updated = self.assigned if isinstance(self.node, ast.AugAssign) else set()
        return _names(self.node, ast.Load) | updated

    @property
    def replaced(self) -> set[str]:
        """The variables that it assigns without reading them."""
        return self.assigned - self.read

    def arguments_of(self, function: str) -> list[str]:
        """The source of each positional argument that it passes to a function or method of that name."""
        calls = (each for each in ast.walk(self.node) if isinstance(each, ast.Call))
        return [
            ast.unparse(each) for call in calls if _last_name(call.func) == function for each in call.args
        ]

    def carries(self, name: str) -> bool:
        """Whether it assigns the variable from a call that takes it, as ``out, state = rnn(x, state)``."""
        match self.node:
            case ast.Assign(targets=[target], value=ast.Call(args=arguments, keywords=keywords)):
                given = (each for argument in (*arguments, *keywords) for each in _mentions(argument))
                return name in _mentions(target) and name in given and not self.joins(name)
        return False

    def joins(self, name: str) -> bool:
        """Whether it passes the variable to the likes of ``concatenate``."""
        calls = (each for each in ast.walk(self.node) if isinstance(each, ast.Call))
        return any(
            _last_name(call.func) in _JOINERS and any(name in _mentions(each) for each in call.args)
            for call in calls
        )

    def adds_to(self, name: str) -> bool:
        """Whether it puts more into the variable or attribute, and keeps what was there."""
        for node in ast.walk(self.node):
            match node:
                case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDERS:
                    pass
                case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript(value=target)]):
                    pass
                case ast.Assign(targets=[target], value=value) if name in _mentions(value):
                    pass
                case _:
                    continue
            if name in _mentions(target):
                return True
        return self.carries(name)


class SourceReader:
    """Parses each file once."""

    def __init__(self) -> None:
        self._statements: dict[str, list[Statement]] = {}

    @cached_property
    def cell_files(self) -> dict[int, str]:
        return places.cell_files()

    def statements(self, file: str) -> list[Statement]:
        if file not in self._statements:
            try:
                self._statements[file] = list(
                    _walk(ast.parse("".join(linecache.getlines(file))), None, None, ())
                )
            except (SyntaxError, ValueError, RecursionError):
                self._statements[file] = []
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

    def backpropagated(self, file: str) -> set[str]:
        """The variables and attributes that go into something on which ``backward`` is called."""
        statements = self.statements(file)
        names = {name for each in statements if "backward" in each.mentions for name in _values(each.node)}
        for statement in reversed(statements if names else []):
            if names & statement.assigned:
                names |= _values(statement.node)
        return names

    def names_read(self, file: str) -> set[str]:
        statements = self.statements(file)
        updated = (each.node.target for each in statements if isinstance(each.node, ast.AugAssign))
        read = {name for each in statements for name in _names(each.node, ast.Load)}
        attributes = (
            node for each in statements for node in ast.walk(each.node) if isinstance(node, ast.Attribute)
        )
        return read.union(*map(_mentions, updated), (node.attr for node in attributes))


def _walk(
    parent: ast.AST, loop: ast.stmt | None, function: str | None, conditions: tuple[int, ...]
) -> Iterator[Statement]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _walk(node, None, node.name, ())
        elif isinstance(node, ast.If | ast.Match):
            yield from _walk(node, loop, function, (*conditions, node.lineno))
        elif isinstance(node, _LOOPS):
            yield from _walk(node, loop or node, function, conditions)
        elif isinstance(node, ast.withitem) or (hasattr(node, "body") and not isinstance(node, ast.expr)):
            yield from _walk(node, loop, function, conditions)
        elif isinstance(node, ast.stmt | ast.expr):
            has_lambda = any(isinstance(each, ast.Lambda) for each in ast.walk(node))
            owner = function or ("<lambda>" if has_lambda else None)
            last_line = node.end_lineno or node.lineno
            yield Statement(node, node.lineno, last_line, loop, owner, _mentions(node), conditions)


def _names(node: ast.AST, context: type) -> set[str]:
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }


def _mentions(node: ast.AST) -> set[str]:
    return set(filter(None, map(_last_name, ast.walk(node))))


def _values(node: ast.AST) -> set[str]:
    """What it mentions, other than to call it."""
    called = {id(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)}
    return set(filter(None, (_last_name(each) for each in ast.walk(node) if id(each) not in called)))


def _last_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
