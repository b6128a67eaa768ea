"""Turns paths through the heap into expressions that the user could type, folding where there are many."""

import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpunb._core import native
from gpunb._explain.heap.bytecode import filling_line
from gpunb._explain.heap.classes import CONTAINERS, class_name, is_library_object, members_of
from gpunb._explain.heap.graph import EVERYTHING, OUTSIDE, HeapGraph, Reference
from gpunb._libraries.roles import Attachment, ModelContents
from gpunb._reports.place import Place

#: A container with more holders in it than this is one row; so is anything that would give more rows.
MAX_ITEMS, MAX_ROWS = 4, 10
MAX_DEPTH = 10
#: Of a library's object, only so many members are searched for what it hides.
MAX_MEMBERS = 20


class Path(NamedTuple):
    name: str
    nodes: tuple[int, ...]
    #: What ``deletion`` would drop.
    references: tuple[Reference, ...]
    expression: str
    deletion: str | None
    note: str = ""
    #: The name of the outermost list, dict or such that it is in.
    container: str | None = None
    inside: str | None = None
    #: Whether it was found by opening a library's object.
    is_concealed: bool = False
    members: tuple[str, ...] = ()
    filled_at: Place | None = None
    adapters: tuple[str, ...] = ()


class Namer:
    """Names what can be reached from some starting points, each object by its shortest path."""

    def __init__(self, graph: HeapGraph) -> None:
        self._graph = graph
        self._index = graph.index
        self._array_types = tuple(kind for inspector in graph.inspectors for kind in inspector.array_types)
        self._models: dict[int, ModelContents | None] = {}

    def start_from(self, starts: Sequence[int], avoided: Sequence[int] = ()) -> None:
        self._graph.check_steps()
        self._index.grow_tree(starts, avoided)

    def paths(self, name: str, node: int) -> list[Path]:
        """``node`` is one of the starting points."""
        path = Path(name, (node,), (Reference(OUTSIDE, node),), name, f"del {name}")
        return self._expand(path, 0) if self._index.tree_bytes(node) >= 0 else []

    def _value(self, path: Path) -> Any:
        return self._graph.objects[path.nodes[0]]

    def _expand(self, path: Path, depth: int) -> list[Path]:
        (node,), value = path.nodes, self._value(path)
        if issubclass(type(value), self._array_types):
            return [path]
        if class_name(value) == "_lru_cache_wrapper" and (cache := self._cache_of(path)):
            return [cache]
        members = self._members(node, MAX_ROWS + 1)
        if not members or depth >= MAX_DEPTH or is_library_object(value):
            concealed = self._open(path._replace(inside=path.inside or path.name, is_concealed=True), depth)
            return [path._replace(note=path.note or class_name(value)), *concealed]
        if not self._has_many(node, members):
            children = self._step(path, members)
            if children is None:
                return [path._replace(note=class_name(value))]
            rows = [row for child in children for row in self._expand(child, depth + 1)]
            if sum(row.is_concealed == path.is_concealed for row in rows) <= MAX_ROWS:
                return rows
        # One that outweighs all the rest is still worth its own row.
        total = self._index.tree_bytes(node)
        dominant = [each for each in members if total < self._index.tree_bytes(each.target) * 2]
        whole = self._fold(path)
        within = path._replace(inside=path.inside or whole.name)
        rows = [whole, *(self._step(within, dominant if len(members) > 1 else []) or ())]
        if not issubclass(type(value), CONTAINERS):
            rows += self._open(within._replace(is_concealed=True), depth)
        return rows

    def _cache_of(self, path: Path) -> Path | None:
        """Deleting a cached function would take the function too, and free nothing while a class has it."""
        (node,), attributes = path.nodes, native.instance_dict(self._value(path)) or {}
        kept = {self._graph.node_of(each) for each in (attributes, attributes.get("__wrapped__"))}
        references = tuple(Reference(node, each) for each in self._graph.successors[node] if each not in kept)
        if not references:
            return None
        deletion = f"{path.name}.cache_clear()"
        return path._replace(
            references=references, deletion=deletion, note=f"its cache; `{deletion}` empties it"
        )

    def _has_many(self, node: int, members: list[Reference]) -> bool:
        # Items that share their arrays count too, although only one of them leads there first.
        if issubclass(type(self._graph.objects[node]), CONTAINERS):
            return len(self._graph.successors[node]) > MAX_ITEMS
        return len(members) > MAX_ROWS

    def _open(self, path: Path, depth: int) -> Iterator[Path]:
        """What a model has besides its weights, and the long containers among an object's public members."""
        (node,), value = path.nodes, self._value(path)
        if depth >= MAX_DEPTH or issubclass(type(value), self._array_types):
            return
        if contents := self._model_contents(node):
            yield from self._open_model(path, contents, depth)
            return
        for member in self._members(node, MAX_MEMBERS):
            for child in self._step(path, [member]) or ():
                if child.name.startswith(f"{path.name}._"):
                    continue
                item = self._value(child)
                is_plain = issubclass(type(item), CONTAINERS) and not is_library_object(item)
                if is_plain and self._has_many(member.target, []):
                    yield self._fold(child)
                else:
                    yield from self._open(child, depth + 1)

    def _model_contents(self, node: int) -> ModelContents | None:
        if node not in self._models:
            found = (inspector.open_model(self._graph.objects[node]) for inspector in self._graph.inspectors)
            self._models[node] = next(filter(None, found), None)
        return self._models[node]

    def _open_model(self, model: Path, contents: ModelContents, depth: int) -> Iterator[Path]:
        by_attribute: dict[str, list[tuple[Attachment, Path]]] = defaultdict(list)
        for attachment in contents.attachments:
            reference = self._reference(attachment.holder, attachment.value)
            if reference and self._index.tree_bytes(reference.target) >= 0 and self._is_child(reference):
                name = model.name + attachment.path
                path = Path(name, (reference.target,), (reference,), name, f"del {name}", inside=model.inside)
                by_attribute[attachment.attribute].append((attachment, path._replace(is_concealed=True)))
        for attribute, found in by_attribute.items():
            line = filling_line({code for attachment, _ in found for code in attachment.code}, attribute)
            paths = [path._replace(filled_at=line) for _, path in found]
            yield from (
                self._expand(paths[0], depth + 1)
                if len(paths) == 1
                else [self._join(model, attribute, paths)]
            )
        pairs = (self._reference(holder, value) for holder, value in contents.adapter_references)
        if references := tuple(filter(None, pairs)):
            owner = model.name + contents.adapter_owner
            yield model._replace(
                name=f"{owner}: unused adapters",
                nodes=tuple(reference.target for reference in references),
                references=references,
                expression=owner,
                deletion=None,
                note="",
                adapters=contents.unused_adapters,
            )

    def _join(self, model: Path, attribute: str, paths: list[Path]) -> Path:
        """One row for an attribute that several layers have."""
        members, nodes = tuple(path.name for path in paths), tuple(path.nodes[0] for path in paths)
        name = f"{model.name}.*.{attribute}"
        expression = f"[vars(m)[{attribute!r}] for m in {model.name}.modules() if {attribute!r} in vars(m)]"
        joined = paths[0]._replace(name=name, nodes=nodes, expression=expression, members=members)
        # A layer needs its list, or its table of hooks, for the next pass.
        if all(issubclass(type(self._value(path)), list | dict) for path in paths):
            references = tuple(Reference(node, EVERYTHING) for node in nodes)
            deletion = f"[each.clear() for each in ({', '.join(members)})];"
            return joined._replace(references=references, deletion=deletion, container=name)
        references = tuple(path.references[0] for path in paths)
        return joined._replace(references=references, deletion=f"del {', '.join(members)}")

    def _reference(self, holder: Any, value: Any) -> Reference | None:
        start, target = self._graph.node_of(holder), self._graph.node_of(value)
        return None if start is None or target is None else Reference(start, target)

    def _is_child(self, reference: Reference) -> bool:
        most = len(self._graph.successors[reference.holder])
        return reference.target in self._index.branches(reference.holder, most)

    def _members(self, node: int, most: int) -> list[Reference]:
        """The references to a node's heaviest children, looking through its ``__dict__``."""
        attributes = self._graph.node_of(native.instance_dict(self._graph.objects[node]))
        members = []
        for child in self._index.branches(node, most):
            if child == attributes:
                members += [Reference(child, each) for each in self._index.branches(child, most)]
            else:
                members.append(Reference(node, child))
        return members

    def _fold(self, path: Path) -> Path:
        value, container = self._value(path), path.container or path.name
        if not issubclass(type(value), list):
            return path._replace(container=container) if issubclass(type(value), CONTAINERS) else path
        return path._replace(
            name=f"{path.name}[:]",
            references=(Reference(path.nodes[0], EVERYTHING),),
            deletion=f"del {path.name}[:]",
            container=container,
        )

    def _step(self, path: Path, references: list[Reference]) -> list[Path] | None:
        """None if a member has no name."""
        value = self._value(path)
        wanted = {id(self._graph.objects[reference.target]) for reference in references}
        members = {
            id(each.value): each
            for each in reversed(list(members_of(value, path.name, wanted) if wanted else ()))
        }
        if not wanted <= members.keys():
            return None
        container = path.container or (path.name if issubclass(type(value), CONTAINERS) else None)
        paths = []
        for reference in references:
            child, name, is_deletable = members[id(self._graph.objects[reference.target])]
            paths.append(
                path._replace(
                    name=name,
                    nodes=(reference.target,),
                    references=(reference,),
                    expression=name,
                    deletion=f"del {name}" if is_deletable else None,
                    note=_note(path, value, child),
                    container=container,
                )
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
