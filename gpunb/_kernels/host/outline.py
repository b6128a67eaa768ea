"""Sorts a file's declarations into kernels, what kernels may use, and host code."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from gpunb._kernels.host.preprocessor import Preprocessed
from gpunb._kernels.host.syntax import (
    NAME,
    NUMBER,
    STRING,
    blank,
    child,
    children,
    declarator_chain,
    descendants,
    parse,
    plain_name,
    text_of,
)

if TYPE_CHECKING:
    from tree_sitter import Node

_PUNCTUATION = re.compile(rf"{NUMBER}|{STRING}|{NAME}|[(){{}};]")
_WORD = re.compile(rf"{NUMBER}|{STRING}|(?P<name>{NAME})")
_SCOPE = re.compile(r'(?:inline\s+)?namespace\b([\w\s:]*)|extern\s*"C(?:\+\+)?"\s*')
_LEAD = re.compile(r"(?:\s|\b(?:public|private|protected)\s*:(?!:))*")
_CARRIES_ON = re.compile(r"\s*[,;{(.]")
#: The grammar does not know these in every place where the compiler does.
_ATTRIBUTE = re.compile(
    r"\b(?:__align__|alignas|__attribute__|__declspec|__launch_bounds__|__cluster_dims__|__maxnreg__|_Pragma)"
    r"\s*\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
    r"|\b(?:__(?:global|device|host|constant|shared|managed|forceinline|noinline|inline|grid_constant)__"
    r"|__inline|__forceinline|__restrict(?:__)?)\b"
)
_ON_DEVICE = {"__device__", "__constant__", "__shared__", "__managed__"}
_TYPES = {"struct_specifier", "class_specifier", "union_specifier", "enum_specifier"}


@dataclass(eq=False)
class Declaration:
    """One statement at file, namespace or class scope."""

    start: int
    code: str
    namespace: tuple[str, ...]
    #: ``common`` is for types and constants, which both sides can use.
    side: Literal["kernel", "device", "common", "host"] = "common"
    #: What it defines. One with no name, such as an operator, is used without being named.
    names: list[str] = field(default_factory=list)
    #: Without any ``template <...>``.
    node: Node | None = None
    template_parameters: list[Node] = field(default_factory=list)
    #: The declarator with the parameters, if it is a function.
    function: Node | None = None
    members: list[Declaration] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.code)

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def body(self) -> Node | None:
        return child(self.node, "body") if self.function else None

    @property
    def parameters(self) -> list[Node]:
        return [each for each in children(child(self.function, "parameters")) if text_of(each) != "void"]

    @property
    def is_texture(self) -> bool:
        """Whether it is one of the texture references that CUDA has dropped."""
        return bool(re.match(r"(static\s+)?texture\s*<", self.code))

    @functools.cached_property
    def words(self) -> set[str]:
        return words_in(self.code)

    def deduced(self, template_parameter: Node, argument_types: Sequence[str | None]) -> str | None:
        """The type that a call with such arguments gives one of the template's parameters."""
        name = text_of(next(iter(children(template_parameter)), None))
        pairs = zip(self.parameters, argument_types, strict=False)
        found = (given for each, given in pairs if given and text_of(child(each, "type")) == name)
        return None if child(template_parameter, "type") else next(found, None)

    def host_members(self) -> Iterator[Declaration]:
        for member in self.members:
            yield from [member] if member.side == "host" else member.host_members()


class Outline:
    def __init__(self, source: Preprocessed) -> None:
        self.source = source
        self.declarations = list(_declarations(source.text, 0, len(source.text), (), in_class=False))
        self.named: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self.declarations:
            for name in declaration.names or [""]:
                self.named[name].append(declaration)
        self.kernels = [each for each in self.declarations if each.side == "kernel" and each.body]
        #: They look like kernels, and the parser cannot make them out.
        self.unread = [
            each
            for each in self.declarations
            if not (each.side == "kernel" and each.body)
            and re.search(r"\b__global__\b[^;]*\{", each.code)
            and not each.members
        ]

    def needed_by(self, roots: Iterable[Declaration], words: Iterable[str] = ()) -> set[Declaration]:
        """``roots``, and all but host code that they or ``words`` name, directly or not."""
        needed = set(roots)
        waiting = {*words}.union(*map(self.words_of, needed))
        seen: set[str] = set()
        while waiting:
            seen.add(word := waiting.pop())
            for declaration in self.named.get(word, []):
                if declaration.side in ("device", "common") and declaration not in needed:
                    needed.add(declaration)
                    waiting |= self.words_of(declaration) - seen
        return needed

    def words_of(self, declaration: Declaration) -> set[str]:
        """With those in branches that another architecture takes, and without those of host members."""
        code = declaration.code
        for member in declaration.host_members():
            code = code.replace(member.code, " ", 1)
        return words_in(f"{code} {self.source.written(declaration.start, declaration.end)}")

    def at(self, file: str, line: int) -> list[Declaration]:
        place = self.source.place
        return [d for d in self.declarations if place(d.start) <= (file, line) <= place(d.end - 1)]


def words_in(code: str) -> set[str]:
    return {match["name"] for match in _WORD.finditer(code) if match["name"]}


def _declarations(
    text: str, start: int, end: int, namespace: tuple[str, ...], in_class: bool
) -> Iterator[Declaration]:
    """Cuts at braces and semicolons first, so that code which the parser misreads spoils nothing else."""
    depth, opened, scopes = 0, 0, [namespace]
    for token in _PUNCTUATION.finditer(text, start, end):
        mark = token[0]
        if not depth and mark in ("{", "}", ";"):
            start = _LEAD.match(text, start, end).end()  # type: ignore[union-attr]
        if not depth and mark == "{" and (scope := _SCOPE.fullmatch(_readable(text[start : token.start()]))):
            scopes.append((*scopes[-1], *re.findall(NAME, scope[1] or "")))
            start = token.end()
        elif not depth and mark == "}":
            scopes, start = scopes[:-1] or [namespace], token.end()
        elif mark in ("{", "("):
            depth, opened = depth + 1, opened if depth else token.start()
        elif mark in ("}", ")", ";"):
            depth = max(depth - (mark != ";"), 0)
            if depth or mark == ")":
                continue
            is_body = mark == "}" and "(" in _readable(text[start:opened])
            if mark == ";" or (is_body and not _CARRIES_ON.match(text, token.end())):
                yield _read(text, start, token.end(), scopes[-1], in_class)
                start = token.end()
    if depth:  # The compiler will say what is unbalanced.
        yield Declaration(start, text[start:end], scopes[-1], "device")


def _readable(code: str) -> str:
    return _ATTRIBUTE.sub(lambda match: blank(match[0]), code)


def _read(text: str, start: int, end: int, namespace: tuple[str, ...], in_class: bool) -> Declaration:
    declaration = Declaration(start, text[start:end], namespace)
    prefix, suffix = ("struct _ {", "};") if in_class else ("", "")
    code = _readable(declaration.code)
    root = parse(prefix + code + suffix)
    head, brace, _ = code.partition("{")
    if root.has_error and brace and code.endswith("}") and not _has_function(root):
        # A mistake in a function's body must not hide the function.
        root = parse(prefix + head + "{" + blank(code[len(head) + 1 : -1]) + "}" + suffix)
    node = _main_child(child(_main_child(root), "body") if in_class else root)
    while node and node.type in ("template_declaration", "linkage_specification", "friend_declaration"):
        declaration.template_parameters += children(child(node, "parameters"))
        node = _main_child(node)
    if not node:
        return declaration
    declaration.node = node
    chains = [declarator_chain(each) for each in node.children_by_field_name("declarator")]
    declaration.names = [name for chain in chains if (name := plain_name(chain[-1]))]
    record = next((each for each in (node, child(node, "type")) if each and each.type in _TYPES), None)
    body = child(record, "body")
    if node.type != "type_definition" and chains and not body:
        declaration.function = _function_declarator(chains[0])
    if declaration.function:
        signature = declaration.code[: declaration.function.end_byte - len(prefix)]
        _read_function(declaration, words_in(signature), chains[0][-1])
    elif node.type in ("alias_declaration", "namespace_alias_definition", "concept_definition"):
        declaration.names = [text_of(child(node, "name"))]
    elif node.type == "using_declaration":
        declaration.names = [] if "namespace" in declaration.words else [plain_name(_main_child(node))]
    elif record and (body or not chains):
        declaration.names += filter(None, [plain_name(child(record, "name"))])
        if body and record.type == "enum_specifier":
            declaration.names += [text_of(child(each, "name")) for each in children(body)]
        elif body:
            first, last = (start - len(prefix) + at for at in (body.start_byte + 1, body.end_byte - 1))
            declaration.members = list(_declarations(text, first, last, namespace, in_class=True))
    elif declaration.words & _ON_DEVICE or declaration.is_texture:
        declaration.side = "device"
    elif not in_class and not (declaration.names and declaration.words & {"const", "constexpr", "typedef"}):
        declaration.side = "host"
    return declaration


def _has_function(root: Node) -> bool:
    node = _main_child(root)
    while node and node.type != "function_definition" and node.type.startswith(("template_d", "linkage")):
        node = _main_child(node)
    return bool(node and node.type in ("function_definition", "struct_specifier"))


def _main_child(node: Node | None) -> Node | None:
    """The longest, as the parser sets aside words that it does not know."""
    inner = [
        each for each in children(node) if each.type not in ("template_parameter_list", "string_literal")
    ]
    return max(inner, key=lambda each: each.end_byte - each.start_byte, default=None)


def _function_declarator(chain: list[Node]) -> Node | None:
    """``None`` for a variable, even one that points to a function."""
    name = chain[-1]
    for node in [*chain[-2:], *(descendants(name) if "operator" in text_of(name) else [])]:
        if node.type in ("function_declarator", "abstract_function_declarator"):
            return node
    return None


def _read_function(declaration: Declaration, head: set[str], name: Node) -> None:
    if "__global__" in head:
        declaration.side = "kernel"
    elif "__device__" in head:
        declaration.side = "device"
    elif "constexpr" not in head and not re.search(r"=\s*(default|delete)\s*;$", declaration.code):
        declaration.side = "host"
    if "operator" in head:
        declaration.names = []
    while name.type == "qualified_identifier":  # A member that is defined outside comes with its class.
        declaration.names.append(plain_name(child(name, "scope")))
        name = child(name, "name") or name.children[-1]
