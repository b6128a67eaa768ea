"""Turns paths through the heap into expressions that the user could type, folding where there are many."""

import keyword
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpunb._core import native
from gpunb._explain.heap import frames
from gpunb._explain.heap.graph import HeapGraph, Reference

#: A container with more holders in it than this is one row; so is anything that would give more rows.
MAX_ITEMS, MAX_ROWS = 4, 10
MAX_DEPTH = 10
MAX_KEY_LENGTH = 60

_CLASS: Any = type.__dict__
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_BUILT_IN_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.CellType: ("cell_contents",),
}
_FRAME_ATTRIBUTES = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}


class Path(NamedTuple):
    name: str
    node: int
    #: What deleting ``name`` would drop.
    references: list[Reference]
    note: str = ""
    #: The name of the outermost list, dict or such that it is in.
    container: str | None = None


class Namer:
    """Names what can be reached from some starting points, each object by its shortest path."""

    def __init__(self, graph: HeapGraph, array_types: tuple[type, ...], starts: Iterable[int]) -> None:
        self._graph = graph
        self._array_types = array_types
        self.reached = graph.reach(starts)
        self._children: dict[int, list[int]] = {}
        self._bytes: dict[int, int] = {}
        for node, parent in reversed(self.reached.items()):
            blocks = graph.blocks_at.get(node, ())
            if blocks or node in self._bytes:
                size = self._bytes[node] = self._bytes.get(node, 0) + sum(block.size for block in blocks)
            elif self._is_array(node):  # a view, whose block was reached by another path
                size = self._bytes[node] = 0
            else:
                continue
            if parent is not None:
                self._bytes[parent] = self._bytes.get(parent, 0) + size
                self._children.setdefault(parent, []).append(node)

    def paths(self, name: str, node: int) -> list[Path]:
        return self._expand(Path(name, node, [Reference(None, node)]), 0) if node in self._bytes else []

    def _is_array(self, node: int) -> bool:
        return issubclass(type(self._graph.objects[node]), self._array_types)

    def _expand(self, path: Path, depth: int) -> list[Path]:
        value = self._graph.objects[path.node]
        if self._is_array(path.node) or path.node not in self._children:
            return [path]
        if depth == MAX_DEPTH or _is_library_object(value):
            return [path._replace(note=path.note or _CLASS["__name__"].__get__(type(value)))]
        members = self._members(path.node)
        is_container = issubclass(type(value), _CONTAINERS)
        # Items that share their arrays count too, although only one of them leads there first.
        has_many = (
            len(self._graph.successors[path.node]) > MAX_ITEMS if is_container else len(members) > MAX_ROWS
        )
        if not has_many:
            children = self._step(path, members)
            if children is None:
                return [path._replace(note=_explain_opaque(path.name, value))]
            rows = [row for child in children for row in self._expand(child, depth + 1)]
            if len(rows) <= MAX_ROWS:
                return rows
        # One that outweighs all the rest is still worth its own row.
        dominant = [
            each
            for each in members
            if len(members) > 1 and self._bytes[each.target] * 2 > self._bytes[path.node]
        ]
        return [self._fold(path), *(self._step(path, dominant) or ())]

    def _members(self, node: int) -> list[Reference]:
        """The references to a node's children, looking through its ``__dict__``."""
        attributes = self._graph.node_of(native.instance_dict(self._graph.objects[node]))
        members = []
        for child in reversed(self._children[node]):
            if child == attributes:
                members += [Reference(child, each) for each in reversed(self._children[child])]
            else:
                members.append(Reference(node, child))
        return members

    def _fold(self, path: Path) -> Path:
        if not issubclass(type(self._graph.objects[path.node]), list):
            return path
        items = [Reference(path.node, item) for item in self._graph.successors[path.node]]
        return Path(f"{path.name}[:]", path.node, items, path.note, path.container or path.name)

    def _step(self, path: Path, members: list[Reference]) -> list[Path] | None:
        """None if a member has no name."""
        value = self._graph.objects[path.node]
        wanted = {id(self._graph.objects[member.target]) for member in members}
        names: dict[int, str] = {}
        for child, name in _named_members(value, path.name, wanted) if wanted else ():
            names.setdefault(id(child), name)
        if not wanted <= names.keys():
            return None
        container = path.container or (path.name if issubclass(type(value), _CONTAINERS) else None)
        paths = []
        for member in members:
            child = self._graph.objects[member.target]
            paths.append(
                Path(names[id(child)], member.target, [member], _note(path, value, child), container)
            )
        return paths


def _note(path: Path, parent: Any, child: Any) -> str:
    if type(parent) is types.FunctionType and child is parent.__closure__:
        return f"captured by {parent.__name__}()"
    if type(parent) is types.FunctionType and (
        child is parent.__defaults__ or child is parent.__kwdefaults__
    ):
        return f"a default argument of {parent.__name__}()"
    return path.note


def _named_members(value: Any, name: str, wanted: set[int]) -> Iterator[tuple[Any, str]]:
    kind = type(value)
    for key, child in _attributes(value):
        if id(child) in wanted and type(key) is str:
            is_plain = key.isidentifier() and not keyword.iskeyword(key)
            yield child, f"{name}.{key}" if is_plain else f"getattr({name}, {key!r})"
    if type(kind) is type and kind in _FRAME_ATTRIBUTES:
        frame = getattr(value, _FRAME_ATTRIBUTES[kind])
        for key, child in frames.variables(frame).items() if frame else ():
            yield child, f"{name}.{_FRAME_ATTRIBUTES[kind]}.f_locals[{key!r}]"
    elif issubclass(kind, dict):
        for index, (key, child) in enumerate(list(dict.items(value))):
            if id(child) in wanted:
                literal = _literal(key)
                yield child, f"{name}[{literal}]" if literal else f"list({name}.values())[{index}]"
    elif base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        indexed = f"list({name})" if base in (set, frozenset) else name
        for index, child in enumerate(list(base.__iter__(value))):
            if id(child) in wanted:
                yield child, f"{indexed}[{index}]"


def _attributes(value: Any) -> Iterator[tuple[Any, Any]]:
    """Those that can be read without running any code: the ``__dict__``, slots and built-in fields."""
    yield from list((native.instance_dict(value) or {}).items())
    for kind in _CLASS["__mro__"].__get__(type(value)):
        for key, descriptor in list(_CLASS["__dict__"].__get__(kind).items()):
            is_built_in = type(kind) is type and key in _BUILT_IN_ATTRIBUTES.get(kind, ())
            if type(descriptor) is types.MemberDescriptorType or is_built_in:
                try:
                    yield key, descriptor.__get__(value)
                except (AttributeError, ValueError, TypeError):
                    continue


def _literal(key: Any, depth: int = 0) -> str | None:
    kind = type(key)
    if kind is tuple and depth < 2 and 0 < len(key) <= 8:
        items = [_literal(item, depth + 1) for item in key]
        return None if None in items else f"({', '.join(filter(None, items))}{',' * (len(key) == 1)})"
    if kind is str or kind is bytes:
        return repr(key) if len(key) <= MAX_KEY_LENGTH else None
    if kind is int or kind is float:
        return repr(key) if abs(key) < 1e30 else None
    return repr(key) if kind is bool or key is None else None


def _is_library_object(value: Any) -> bool:
    """A DataFrame or a Figure means more to its user than its insides do."""
    if issubclass(type(value), _CONTAINERS):
        return False
    # A model is its user's own class, built on the library's.
    modules = (_CLASS["__module__"].__get__(kind) for kind in _CLASS["__mro__"].__get__(type(value)))
    return issubclass(type(value), BaseException) or any(map(_is_installed, modules))


def _is_installed(module_name: object) -> bool:
    module = sys.modules.get(module_name) if type(module_name) is str else None
    file = (native.instance_dict(module) or {}).get("__file__") if module is not None else None
    return type(file) is str and "-packages/" in file


def _explain_opaque(name: str, value: Any) -> str:
    kind = _CLASS["__name__"].__get__(type(value))
    return f"its cache; `{name}.cache_clear()` empties it" if kind == "_lru_cache_wrapper" else kind
