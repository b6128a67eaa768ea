"""Works out the launches in a file by reading its host code, which is never run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from gpunb._kernels.host.formulas import Formula, Number, Term, Unknown, apply, substitute, unknowns
from gpunb._kernels.host.outline import Declaration, Outline
from gpunb._kernels.host.syntax import (
    child,
    children,
    descendants,
    plain_name,
    template_arguments,
    text_of,
)
from gpunb._kernels.host.values import Allocation, HostScope, Value, as_term, extents

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_CALL_DEPTH = 8
MAX_NESTING = 60
#: Functions are read anew for each call. Past this many expressions, further calls give unknowns.
MAX_STEPS = 100_000

_LAUNCHERS = {"cudaLaunchKernel", "cudaLaunchCooperativeKernel"}
_LOOPS = {"for_statement", "for_range_loop", "while_statement", "do_statement"}
_LEAVES = re.compile(r"\b(return|throw|exit|abort|continue|break)\b[^{};]*;[\s};]*$")


@dataclass(frozen=True)
class HostLaunch:
    kernel: str
    file: str
    line: int
    #: Numbers, or the text of types and enumerators. An unknown type is ``None``.
    template_arguments: tuple[Term | str | None, ...]
    grid: tuple[Term, ...]
    block: tuple[Term, ...]
    shared_mem: Term
    arguments: tuple[Value, ...]
    #: The type with which each argument was declared, without ``*`` or ``const``, where that is known.
    argument_types: tuple[str | None, ...]
    #: What the host has tested or asserted on the way here.
    conditions: tuple[Term, ...]

    def without_sizes(self) -> HostLaunch:
        unknown = Allocation(Unknown("size"))
        return replace(
            self,
            arguments=tuple(unknown if isinstance(each, Allocation) else each for each in self.arguments),
        )

    def with_its_block_alone(self) -> HostLaunch:
        grid = extents(Unknown("grid"))
        return replace(self, grid=grid, shared_mem=Unknown("bytes"), arguments=(), conditions=())

    def given(self, values: dict[str, Number]) -> HostLaunch:
        def fill(value: Value) -> Value:
            if isinstance(value, dict):
                return {name: fill(each) for name, each in value.items()}
            if isinstance(value, Allocation):
                return replace(value, nbytes=substitute(value.nbytes, values))
            return substitute(value, values)

        def each(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(substitute(term, values) for term in terms)

        return replace(
            self,
            template_arguments=tuple(
                substitute(t, values) if isinstance(t, Unknown | Formula) else t
                for t in self.template_arguments
            ),
            grid=each(self.grid),
            block=each(self.block),
            shared_mem=substitute(self.shared_mem, values),
            arguments=tuple(map(fill, self.arguments)),
            conditions=each(self.conditions),
        )


@dataclass
class _Call:
    """One function being read."""

    function: Declaration
    scope: HostScope
    conditions: list[Term]
    #: What each ``return`` gives, and under which conditions.
    returns: list[tuple[list[Term], Value]] = field(default_factory=list)


def find_launches(outline: Outline) -> list[HostLaunch]:
    """Those in branches that the file's constants rule out count only for a kernel that has no other."""
    launches = _HostReader(outline).launches
    is_launched = {each.kernel for each in launches if 0 not in each.conditions}
    return [
        replace(each, conditions=tuple(filter(unknowns, each.conditions)))
        for each in launches
        if 0 not in each.conditions or each.kernel not in is_launched
    ]


class _HostReader:
    """Follows one pass through each function. A loop is read with the values of its first turn."""

    def __init__(self, outline: Outline) -> None:
        self.launches: list[HostLaunch] = []
        self._outline = outline
        self._kernels = {kernel.name for kernel in outline.kernels}
        self._functions: dict[str, list[Declaration]] = {}
        self._stack: list[_Call] = []
        self._launching: set[Declaration] = set()
        self._read: set[Declaration] = set()
        self._steps = self._nesting = 0
        self._globals = HostScope(outline, self._value)
        functions = list(_host_functions(outline.declarations))
        for function in functions:
            self._functions.setdefault(function.name, []).append(function)
        callers: dict[str, list[Declaration]] = defaultdict(list)
        for function in (each for each in functions if each.side == "host"):
            for word in function.words:
                callers[word].append(function)
        names = list(self._kernels)
        while names:
            found = {*callers[names.pop()]} - self._launching
            self._launching |= found
            names += [each.name for each in found]
        # Callers come first, since they know the arguments.
        for function in sorted(
            (f for f in functions if f in self._launching), key=lambda f: len(callers[f.name])
        ):
            if function not in self._read:
                for types in self._instantiations(function) or [[]]:
                    self._enter(function, [], types)

    def _instantiations(self, function: Declaration) -> list[list[Term | str | None]]:
        return [
            [self._globals.template_argument(each) for each in template_arguments(name)]
            for other in self._outline.named.get(function.name, [])
            if other.node and other.node.type == "template_instantiation"
            for name in [child(other.function, "declarator")]
        ]

    def _enter(self, function: Declaration, arguments: list[Value], types: list[Term | str | None]) -> Value:
        scope = HostScope(self._outline, self._value, self._globals)
        scope.bind_template(function.template_parameters, types)
        for index, parameter in enumerate(function.parameters):
            default = child(parameter, "default_value")
            value = arguments[index] if index < len(arguments) else default and self._value(default, scope)
            scope.declare(parameter, child(parameter, "declarator"), value)
        inherited = self._stack[-1].conditions if self._stack else []
        self._read.add(function)
        self._stack.append(call := _Call(function, scope, list(inherited)))
        self._statement(function.body, call)
        self._stack.pop()
        result = call.returns.pop()[1] if call.returns else scope.fresh()
        for conditions, value in reversed(call.returns):
            for condition in conditions[len(inherited) :][-1:]:
                result = apply("?", condition, as_term(value), as_term(result))
        return result

    def _statement(self, node: Node | None, call: _Call) -> None:
        if not node or self._nesting > MAX_NESTING:
            return
        self._nesting += 1
        scope = call.scope
        if node.type in ("declaration", "type_definition", "alias_declaration"):
            scope.read_declaration(node)
        elif node.type == "if_statement":
            self._choice(node, call)
        elif node.type == "switch_statement":
            tested = scope.term(child(node, "condition", "value"))
            for case in children(child(node, "body")):
                label = child(case, "value")
                self._under(apply("==", tested, scope.term(label)) if label else scope.fresh(), case, call)
            scope.forget_assigned_in(node)
        elif node.type in _LOOPS:
            self._statement(child(node, "initializer"), call)
            self._under(1, child(node, "body"), call)
            scope.forget_assigned_in(node)
        elif node.type == "return_statement":
            call.returns += [(list(call.conditions), self._value(each, scope)) for each in children(node)]
        elif node.type.endswith("_expression"):
            self._value(node, scope)
        else:
            outer = dict(scope.values)
            for each in children(node):
                self._statement(each, call)
            if node.type == "compound_statement":
                scope.leave_block(node, outer)
        self._nesting -= 1

    def _under(self, condition: Term, node: Node | None, call: _Call) -> dict[str, Value]:
        """The variables as they are after a branch. The scope is left as it was."""
        before, conditions = call.scope.values, call.conditions
        call.scope.values, call.conditions = dict(before), [*conditions, condition]
        returns = list(call.returns)
        self._statement(node, call)
        call.returns = returns if condition == 0 else call.returns
        after, call.scope.values, call.conditions = call.scope.values, before, conditions
        return after

    def _choice(self, node: Node, call: _Call) -> None:
        scope, consequence = call.scope, child(node, "consequence")
        test = apply("!=", scope.term(child(node, "condition", "value")), 0)
        taken = self._under(test, consequence, call)
        other = self._under(apply("==", test, 0), child(node, "alternative"), call)
        if _LEAVES.search(text_of(consequence)):
            scope.values = other
            call.conditions.append(apply("==", test, 0))
        else:
            scope.merge(test, taken, other)

    def _value(self, node: Node | None, scope: HostScope) -> Value:
        self._steps += 1
        if not node or self._nesting > MAX_NESTING:
            return scope.fresh()
        self._nesting += 1
        value: Value | None = None
        if node.type == "call_expression":
            value = self._call(node, scope)
        elif node.type in ("lambda_expression", "compound_statement") and self._stack:
            returns = list(self._stack[-1].returns)
            self._statement(child(node, "body") or node, self._stack[-1])
            self._stack[-1].returns = returns
        else:
            value = scope.evaluate(node)
        self._nesting -= 1
        return scope.named_unknown(node) if value is None else value

    def _call(self, node: Node, scope: HostScope) -> Value | None:
        target, nodes = child(node, "function"), children(child(node, "arguments"))
        name = plain_name(child(target, "field") or target)
        values = [self._value(each, scope) for each in nodes]
        syntax = next((each for each in children(node) if each.type == "kernel_call_syntax"), None)
        if syntax and self._stack:
            self._launch(target, [self._value(each, scope) for each in children(syntax)], nodes, values)
            return None
        if name in _LAUNCHERS and len(values) > 3 and self._stack:
            self._launch(nodes[0], [*values[1:3], *values[4:5]], [], [])
        elif re.fullmatch(r"assert|\w*(CHECK|ASSERT)", name) and values and self._stack:
            self._stack[-1].conditions.append(as_term(values[0]))
        functions = [f for f in self._functions.get(name, []) if len(f.parameters) >= len(nodes)]
        function = min(functions, key=lambda each: len(each.parameters), default=None)
        scope.forget_outputs(name, nodes, values, function)
        if (
            function
            and (function in self._launching or len(function.code) < 400)
            and len(self._stack) < MAX_CALL_DEPTH
            and self._steps < MAX_STEPS
            and all(call.function is not function for call in self._stack)
        ):
            types = [scope.template_argument(each) for each in template_arguments(target)]
            passed = [scope.type_of(each) for each in nodes]
            types += [function.deduced(each, passed) for each in function.template_parameters[len(types) :]]
            return self._enter(function, values, types)
        return scope.library_call(target, values)

    def _launch(
        self, target: Node | None, shape: list[Value], nodes: list[Node], values: list[Value]
    ) -> None:
        call = self._stack[-1]
        if not target or len(shape) < 2:
            return
        # A launch through a pointer may be of any kernel whose address the function takes.
        for name in self._kernels_named(target) or self._kernels_named(call.function.body):
            launch = HostLaunch(
                plain_name(name),
                *self._outline.source.place(call.function.start + target.start_byte),
                tuple(call.scope.template_argument(each) for each in template_arguments(name)),
                extents(shape[0]),
                extents(shape[1]),
                as_term(shape[2]) if len(shape) > 2 else 0,
                tuple(values),
                tuple(call.scope.type_of(each) for each in nodes),
                tuple(call.conditions),
            )
            self.launches.append(launch.given(_equalities(launch.conditions)))

    def _kernels_named(self, node: Node | None) -> list[Node]:
        """Each mention of a kernel, other than in a launch of its own further down."""
        found: list[Node] = []
        for each in descendants(node) if node else []:
            is_name = each.type in ("identifier", "template_function", "qualified_identifier")
            if (
                is_name
                and plain_name(each) in self._kernels
                and not (found and found[-1].end_byte > each.start_byte)
            ):
                found.append(each)
        return [
            each
            for each in found
            if each == node or not (each.next_sibling and each.next_sibling.type == "kernel_call_syntax")
        ]


def _host_functions(declarations: list[Declaration]) -> Iterator[Declaration]:
    for declaration in declarations:
        if declaration.body and declaration.side != "kernel":
            yield declaration
        yield from _host_functions(declaration.members)


def _equalities(conditions: tuple[Term, ...]) -> dict[str, Number]:
    """As in ``case 256:``, which says what the block size is in that branch."""
    values: dict[str, Number] = {}
    for condition in conditions:
        match condition:
            case Formula("==", (Unknown(name), int(value))) | Formula(
                "!=", (Formula("==", (Unknown(name), int(value))), 0)
            ):
                values[name] = value
    return values
