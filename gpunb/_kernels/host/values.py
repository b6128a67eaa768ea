"""What host variables hold, as far as reading the code can tell."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpunb._kernels.host.formulas import Formula, Number, Term, Unknown, apply, arithmetic, unknowns
from gpunb._kernels.host.outline import Declaration, Outline, words_in
from gpunb._kernels.host.syntax import (
    child,
    children,
    declarator_chain,
    descendants,
    plain_name,
    template_arguments,
    text_of,
)

if TYPE_CHECKING:
    from tree_sitter import Node

_SIZES = {
    name: size
    for size, names in {
        1: "char bool int8_t uint8_t uchar",
        2: "short ushort int16_t uint16_t half __half __nv_bfloat16",
        4: "int uint unsigned float int32_t uint32_t half2",
        8: "long ulong double longlong size_t int64_t uint64_t",
    }.items()
    for name in names.split()
}
_TYPE_WORDS = re.compile(rf"({'|'.join(_SIZES)})[1-4]?|signed|const|volatile|std")
_FUNCTIONS = re.compile(r"f?(min|max|abs|ceil|floor|sqrt|log2|pow)f?", re.I)
_CEILING_DIVISION = re.compile(r"c(eil)?_?div|i?div_?(round_?)?up|div_?ceil", re.I)
_ALLOCATORS = {"cudaMalloc", "cudaMallocManaged", "cudaMallocAsync"}
#: The size of a template's type where the file does not say which it is.
SIZE_OF_GUESSED_TYPE = Unknown("sizeof(T)")


@dataclass(frozen=True)
class Allocation:
    """A pointer to the start of an array, as ``cudaMalloc`` gives."""

    nbytes: Term


#: A struct or a ``dim3`` is a dict.
Value = Term | Allocation | dict[str, "Value"]


def as_term(value: Value) -> Term:
    return Unknown("&") if isinstance(value, Allocation | dict) else value


def extents(value: Value) -> tuple[Term, ...]:
    if isinstance(value, dict):
        return tuple(as_term(value.get(axis, 1)) for axis in "xyz")
    if isinstance(value, Unknown):  # It may be a `dim3`, whose x then goes by its own name.
        return value, Unknown(f"{value.name}.y"), Unknown(f"{value.name}.z")
    return apply("int", as_term(value)) if _may_be_fractional(as_term(value)) else as_term(value), 1, 1


def _may_be_fractional(term: Term) -> bool:
    if isinstance(term, Formula):
        is_real = term.operation in ("float", "ceil", "floor", "sqrt", "log2", "pow")
        return is_real or (term.operation != "int" and any(map(_may_be_fractional, term.operands)))
    return isinstance(term, float)


class HostScope:
    """The variables of one call. What is declared at file scope is read when it is first used."""

    def __init__(
        self,
        outline: Outline,
        value_of: Callable[[Node | None, HostScope], Value],
        file_scope: HostScope | None = None,
    ) -> None:
        self.values: dict[str, Value] = {}
        self._outline = outline
        self._value_of = value_of
        self._file: HostScope = file_scope or self
        self._numbers: Iterator[int] = file_scope._numbers if file_scope else itertools.count()
        self._prefix = next(self._numbers)
        #: Template parameters and typedefs. ``None`` is a type that is not known.
        self._aliases: dict[str, str | None] = {}
        self._types: dict[str, str | None] = {}
        self._unset: set[Unknown] = set()
        self._declarations_read: set[Declaration] = set()

    def fresh(self) -> Unknown:
        return Unknown(f"#{next(self._numbers)}")

    def named_unknown(self, node: Node) -> Unknown:
        """Two uses of ``x.size(0)`` in one function are taken to be equal."""
        return Unknown(f"{self._prefix}:{text_of(node)[:200]}")

    def term(self, node: Node | None) -> Term:
        return as_term(self._value_of(node, self))

    def evaluate(self, node: Node) -> Value | None:
        """Any expression but a call. ``None`` if it is not known."""
        match node.type:
            case "identifier" | "type_identifier" | "qualified_identifier":
                return self._variable(plain_name(node))
            case "field_expression":
                record = self._value_of(child(node, "argument"), self)
                member = text_of(child(node, "field"))
                if isinstance(record, Unknown):
                    return record if member == "x" else Unknown(f"{record.name}.{member}")
                return record.get(member) if isinstance(record, dict) else None
            case "parenthesized_expression" if children(node):
                return self._value_of(children(node)[-1], self)
            case "cast_expression":
                return self._converted(
                    self._value_of(child(node, "value"), self), text_of(child(node, "type"))
                )
            case "sizeof_expression":
                written = text_of(node).removeprefix("sizeof").strip("( )")
                return (
                    SIZE_OF_GUESSED_TYPE if self._aliases.get(written, "") is None else self._size_of(written)
                )
            case "compound_literal_expression":
                return self._constructed(text_of(child(node, "type")), children(child(node, "value")))
            case "assignment_expression":
                target, value = child(node, "left"), self._value_of(child(node, "right"), self)
                if sign := text_of(child(node, "operator"))[:-1]:
                    value = apply(sign, self.term(target), as_term(value))
                self._assign(target, value)
                return value
            case "update_expression":
                target = child(node, "argument")
                self._assign(target, apply(text_of(child(node, "operator"))[0], self.term(target), 1))
                return None
        if (result := arithmetic(node, self.term)) is None:
            for each in children(node):  # A launch can hide anywhere, as in the argument of a macro.
                self._value_of(each, self)
        return result

    def library_call(self, target: Node | None, values: list[Value]) -> Value | None:
        name = plain_name(target) or text_of(target).strip("( )")
        terms = [as_term(value) for value in values]
        if text_of(child(target, "field")).startswith("data_ptr"):  # A tensor's start.
            return Allocation(self.fresh())
        if name == "dim3":
            return dict(
                zip("xyz", [*(self._converted(term, "int") for term in terms), 1, 1, 1], strict=False)
            )
        if function := _FUNCTIONS.fullmatch(name):
            return apply(function[1].lower(), *terms)
        if _CEILING_DIVISION.fullmatch(name):
            return apply("ceildiv", *terms)
        if len(values) == 1 and name.endswith("_cast") and (types := template_arguments(target)):
            return self._converted(values[0], text_of(types[0]))
        return self._converted(values[0], name) if len(values) == 1 and self._size_of(name) else None

    def read_declaration(self, node: Node) -> None:
        if node.type == "alias_declaration":
            self._aliases[text_of(child(node, "name"))] = self._resolved(text_of(child(node, "type")))
        written = text_of(child(node, "type"))
        for declarator in node.children_by_field_name("declarator"):
            if node.type == "type_definition":
                is_plain = declarator.type in ("type_identifier", "primitive_type")
                self._aliases[plain_name(declarator)] = self._resolved(written) if is_plain else None
                continue
            # `dim3 block(a, b);` parses as a function.
            initial = child(declarator, "value") or child(declarator, "parameters")
            if initial and initial.type.endswith("_list"):
                parts = [child(each, "type") or each for each in children(initial)]
                is_misread = initial.type == "parameter_list" and any(
                    len(children(p)) > 1 for p in children(initial)
                )
                value = None if is_misread else self._constructed(written, parts)
            else:
                value = self._value_of(initial, self) if initial else None
            self.declare(
                node, declarator, {"x": 1, "y": 1, "z": 1} if written == "dim3" and not initial else value
            )

    def declare(self, node: Node, declarator: Node | None, value: Value | None) -> None:
        name, written = plain_name(declarator), text_of(child(node, "type"))
        self._types[name] = self._resolved(written)
        if value is None:
            value = self.fresh()
            self._unset.update([value] * (node.type == "declaration"))
        is_pointer = any(
            each.type in ("pointer_declarator", "array_declarator") for each in declarator_chain(declarator)
        )
        self.values[name] = value if is_pointer else self._converted(value, written)

    def bind_template(self, parameters: list[Node], arguments: list[Term | str | None]) -> None:
        for parameter, argument in itertools.zip_longest(parameters, arguments[: len(parameters)]):
            if (declarator := child(parameter, "declarator")) and isinstance(argument, str):
                self._aliases[plain_name(declarator)] = argument  # A function, or an enumerator.
            elif declarator:
                self.values[plain_name(declarator)] = argument if isinstance(argument, Term) else self.fresh()
            elif children(parameter):
                self._aliases[text_of(children(parameter)[0])] = (
                    argument if isinstance(argument, str) else None
                )

    def template_argument(self, node: Node) -> Term | str | None:
        written = text_of(node)
        if node.type == "type_descriptor" and self._variable(written) is None:
            return self._resolved(written)
        if any(
            each.node and each.node.type == "enum_specifier" for each in self._outline.named.get(written, [])
        ):
            return written
        return as_term(self._variable(written) or 0) if node.type == "type_descriptor" else self.term(node)

    def type_of(self, node: Node) -> str | None:
        if node.type in ("call_expression", "compound_literal_expression", "cast_expression"):
            named = child(node, "function") or child(node, "type")
            if member := child(named, "field"):  # As in `x.data_ptr<float>()`.
                named = next(iter(template_arguments(member)), None)
            is_function = any(each.function for each in self._outline.named.get(plain_name(named), []))
            return (
                None if is_function else self._resolved(re.sub(r"\bconst\b|\*", "", text_of(named)).strip())
            )
        return self._types.get(text_of(node))

    def merge(self, test: Term, taken: dict[str, Value], other: dict[str, Value]) -> None:
        """After an ``if``. Where the test is about something else, such as a flag, one branch is followed."""

        def merged(a: Value, b: Value) -> Value:
            if isinstance(test, Number):
                return a if test else b
            if isinstance(a, dict) and isinstance(b, dict):
                return {name: merged(a.get(name, each), each) for name, each in b.items()}
            if isinstance(b, Unknown) and b in self._unset:
                return a
            if (
                a != b
                and isinstance(a, Term)
                and isinstance(b, Term)
                and {*unknowns(test)} <= {*unknowns(a, b)}
            ):
                return apply("?", test, a, b)
            return a if isinstance(a, Allocation) else b

        self.values = {name: merged(taken.get(name, value), value) for name, value in other.items()}

    def leave_block(self, block: Node, outer: dict[str, Value]) -> None:
        for statement in children(block):
            for declarator in statement.children_by_field_name("declarator"):
                if (name := plain_name(declarator)) in outer:
                    self.values[name] = outer[name]

    def forget_assigned_in(self, node: Node) -> None:
        for each in descendants(node):
            if each.type in ("assignment_expression", "update_expression"):
                self._assign(child(each, "left") or child(each, "argument"), self.fresh())

    def forget_outputs(
        self, name: str, nodes: list[Node], values: list[Value], function: Declaration | None
    ) -> None:
        """A call may set what it is given the address of, or a reference to."""
        for index, node in enumerate(nodes):
            taken = next(
                (n for n in descendants(node) if n.type in ("pointer_expression", "call_expression")), None
            )
            if (
                taken
                and taken.type == "call_expression"
                and plain_name(child(taken, "function")).endswith("_cast")
            ):
                taken = next(iter(children(child(taken, "arguments"))), None)
            if taken and text_of(child(taken, "operator")) == "&":
                is_allocated = name in _ALLOCATORS and not index and len(values) > 1
                value = Allocation(as_term(values[1])) if is_allocated else self.fresh()
                self._assign(child(taken, "argument"), value)
            elif function:
                parameter = text_of(function.parameters[index])
                if "&" in parameter and "const" not in parameter:
                    self._assign(node, self.fresh())
            elif values[index] == 0 and not name.endswith("printf"):
                self._assign(node, self.fresh())

    def _variable(self, name: str) -> Value | None:
        file = self._file
        if name not in self.values:
            file._read_from_file(name)
        return self.values.get(name, file.values.get(name))

    def _read_from_file(self, name: str) -> None:
        for declaration in self._outline.named.get(name, []):
            if declaration in self._declarations_read or declaration.function or not declaration.node:
                continue
            self._declarations_read.add(declaration)
            if declaration.node.type == "enum_specifier":
                value: Term = -1
                for each in children(child(declaration.node, "body")):
                    value = self.term(child(each, "value")) if child(each, "value") else apply("+", value, 1)
                    self.values[text_of(child(each, "name"))] = value
            elif not declaration.template_parameters:
                self.read_declaration(declaration.node)
                if declaration.side != "common" and self.values.get(name) == 0:  # It is set elsewhere.
                    self.values[name] = self.fresh()

    def _assign(self, target: Node | None, value: Value) -> None:
        if target and target.type == "identifier":
            self.values[text_of(target)] = self._converted(value, self._types.get(text_of(target)) or "")
        elif target and target.type == "field_expression":
            record = self._value_of(owner := child(target, "argument"), self)
            if isinstance(record, Unknown) and self._types.get(text_of(owner)) == "dim3":
                record = dict(zip("xyz", extents(record), strict=True))
            fields = record if isinstance(record, dict) else {}
            self._assign(owner, {**fields, text_of(child(target, "field")): value})

    def _constructed(self, written: str, parts: list[Node]) -> Value | None:
        values = [self._value_of(each, self) for each in parts]
        if len(values) == 1 and (written == "dim3" or self._size_of(written)):
            return self._converted(values[0], written)
        if written == "dim3":
            return dict(
                zip("xyz", [*(self._converted(value, "int") for value in values), 1, 1, 1], strict=False)
            )
        return None

    def _converted(self, value: Value, written: str) -> Value:
        if not isinstance(value, Term) or "*" in written:
            return value
        if written == "dim3":
            return dict(zip("xyz", (self._converted(each, "int") for each in extents(value)), strict=True))
        if not self._size_of(written):
            return value
        if re.search("float|double|half", self._expanded(written)):
            return apply("float", value)
        return apply("int", value) if _may_be_fractional(value) else value

    def _resolved(self, written: str) -> str | None:
        """A type as code at file scope would write it."""
        written = re.sub(r"\w+", lambda word: self._aliases.get(word[0], word[0]) or "?", written)
        is_known = all(
            _TYPE_WORDS.fullmatch(w) or self._outline.named.get(w) or w == "dim3" for w in words_in(written)
        )
        return written if written and is_known and "?" not in written else None

    def _expanded(self, written: str) -> str:
        written = self._resolved(written) or ""
        self._file._read_from_file(written)
        return self._file._aliases.get(written) or written

    def _size_of(self, written: str) -> int | None:
        if written.endswith("*"):
            return 8
        words = [
            w for w in re.findall(r"\w+", self._expanded(written)) if w not in ("const", "std", "signed")
        ]
        words = words[1:] if words[:1] == ["unsigned"] and words[1:] else words
        if words and words[0] in _SIZES:
            return _SIZES[words[0]]
        vector = re.fullmatch(r"(\D+)([1-4])", words[0]) if words else None
        return _SIZES[vector[1]] * int(vector[2]) if vector and vector[1] in _SIZES else None
