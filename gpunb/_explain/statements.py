"""What one statement of the user's does with a variable, as its syntax tells."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

#: Python's name for any lambda.
LAMBDA = "<lambda>"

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
_REMOVERS = {"pop", "popleft", "popitem"}
#: A loop takes steps if it calls one of the first, or counts in one of the second.
_STEP_CALL = re.compile(r"^(backward|(partial_)?fit|train|train_\w*(epoch|batch|model|loop)|(\w+_)?step)$")
_STEP_COUNTER = re.compile(r"(^|_)(epoch|step|episode|iteration)(_|$)")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Statement(NamedTuple):
    """A simple statement, or the first line of a compound one."""

    node: ast.AST
    line: int
    last_line: int
    #: The loops that it is in, within its function, outermost first.
    loops: tuple[ast.stmt, ...]
    #: The function that it is in, if any.
    function: str | None
    #: The variables and attributes in it.
    mentions: set[str]
    #: The first lines of the ``if`` and ``match`` statements that it is in, outermost first.
    conditions: tuple[int, ...]

    @property
    def loop(self) -> ast.stmt | None:
        return self.loops[0] if self.loops else None

    @property
    def is_in_def(self) -> bool:
        return self.function not in (None, LAMBDA)

    @property
    def is_in_loop(self) -> bool:
        return self.loop is not None

    @property
    def loop_lines(self) -> range:
        return range(self.loop.lineno, (self.loop.end_lineno or 0) + 1) if self.loop else range(0)

    @property
    def is_in_building_loop(self) -> bool:
        """Whether its loop is a ``for`` that takes no steps, of a training or the like."""
        if not isinstance(self.loop, ast.For) or any(map(_STEP_COUNTER.search, _mentions(self.loop.target))):
            return False
        called = (_last_name(each.func) for each in ast.walk(self.loop) if isinstance(each, ast.Call))
        return not any(map(_STEP_CALL.search, filter(None, called)))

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
    def attributes(self) -> set[str]:
        return {each.attr for each in ast.walk(self.node) if isinstance(each, ast.Attribute)}

    @property
    def values(self) -> set[str]:
        """What it mentions, other than to call it."""
        called = {id(each.func) for each in ast.walk(self.node) if isinstance(each, ast.Call)}
        return set(filter(None, (_last_name(each) for each in ast.walk(self.node) if id(each) not in called)))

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
        for node in ast.walk(self.node):
            match node:
                case ast.Call(func=function, args=arguments) if _last_name(function) in _JOINERS:
                    pass
                case ast.Subscript(value=ast.Attribute(attr="r_" | "c_"), slice=ast.Tuple(elts=arguments)):
                    pass
                case _:
                    continue
            if any(name in _mentions(each) for each in arguments):
                return True
        return False

    def drops_from(self, name: str) -> bool:
        """Whether it takes items out of the variable or attribute, and leaves the rest."""
        for node in ast.walk(self.node):
            match node:
                case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _REMOVERS:
                    pass
                case ast.Subscript(value=target, ctx=ast.Del()):
                    pass
                case ast.Assign(targets=[left], value=ast.Subscript(value=target, slice=ast.Slice())) if (
                    name in _mentions(left)
                ):
                    pass
                case _:
                    continue
            if _last_name(target) == name:
                return True
        return False

    def overwrites_item_of(self, name: str) -> bool:
        """Whether it works an item out from that item's old value, or stores it round a ring."""
        match self.node:
            case ast.Assign(targets=[ast.Subscript(slice=ast.BinOp(op=ast.Mod(), left=left))]):
                return not isinstance(left, ast.Constant)  # which is a format
            case ast.Assign(targets=[ast.Subscript() as item], value=ast.BinOp() as value):
                # Adding a list to a list makes it longer.
                is_list = any(isinstance(each, ast.List) for each in (value.left, value.right))
                return ast.unparse(item) in ast.unparse(value) and not (is_list or self.joins(name))
        return False

    def uses(self, name: str) -> bool:
        """Whether it reads the variable or attribute for more than to add to it, or to ask its length."""
        if name not in self.mentions or self.adds_to(name):
            return False
        reads = (each for each in ast.walk(self.node) if isinstance(getattr(each, "ctx", None), ast.Load))
        lengths = sum(each.rpartition(".")[2] == name for each in self.arguments_of("len"))
        return sum(_last_name(each) == name for each in reads) > lengths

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


def parse(source: str) -> list[Statement]:
    try:
        return list(_walk(ast.parse(source), (), None, ()))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _walk(
    parent: ast.AST, loops: tuple[ast.stmt, ...], function: str | None, conditions: tuple[int, ...]
) -> Iterator[Statement]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _walk(node, (), node.name, ())
        elif isinstance(node, ast.If | ast.Match):
            yield from _walk(node, loops, function, (*conditions, node.lineno))
        elif isinstance(node, _LOOPS):
            yield from _walk(node, (*loops, node), function, conditions)
        elif isinstance(node, ast.withitem) or (hasattr(node, "body") and not isinstance(node, ast.expr)):
            yield from _walk(node, loops, function, conditions)
        elif isinstance(node, ast.stmt | ast.expr):
            has_lambda = any(isinstance(each, ast.Lambda) for each in ast.walk(node))
            owner = function or (LAMBDA if has_lambda else None)
            last_line = node.end_lineno or node.lineno
            yield Statement(node, node.lineno, last_line, loops, owner, _mentions(node), conditions)


def _names(node: ast.AST, context: type) -> set[str]:
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }


def _mentions(node: ast.AST) -> set[str]:
    return set(filter(None, map(_last_name, ast.walk(node))))


def _last_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
