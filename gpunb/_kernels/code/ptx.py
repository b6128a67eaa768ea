"""Parses PTX. Headers bring hundreds of unused definitions, so each is parsed when first asked for."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpunb._kernels.code.dwarf import DebugInfo
from gpunb._kernels.errors import Unsupported


@dataclass(frozen=True)
class Register:
    #: Unique in its function, and ending in ``:bits``. A predicate has one bit.
    key: str
    negated: bool = False

    @property
    def bits(self) -> int:
        return register_bits(self.key)


def register_bits(key: str) -> int:
    return int(key.rpartition(":")[2])


@dataclass(frozen=True)
class Literal:
    value: int | float
    #: For ``0f…`` and ``0d…``, which also serve as bit patterns.
    pattern: int | None = None


@dataclass(frozen=True)
class Symbol:
    """A variable, function, label or special register."""

    name: str
    offset: int = 0


@dataclass(frozen=True)
class Parameter:
    """A variable in the ``.param`` space. It is kept in registers of eight bytes each."""

    name: str
    size: int

    @property
    def words(self) -> list[Register]:
        return [Register(f"{self.name}#{index}:64") for index in range(-(-self.size // 8))]


@dataclass(frozen=True)
class Address:
    base: "Operand"
    offset: int


@dataclass(frozen=True)
class Group:
    """``{a, b}``, ``(a, b)`` or ``a|b``."""

    items: tuple["Operand", ...]


Operand = Register | Literal | Symbol | Parameter | Address | Group


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    #: The line of the user's source; 0 in a function from a header.
    line: int
    guard: Register | None = None
    #: Whether the compiler marked a new source position just before it.
    located: bool = False

    @property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    element: str
    size: int
    initializer: str
    external: bool

    def initial_values(self) -> Iterator[Literal | Symbol]:
        for text in filter(None, re.sub(r"[{}\s]|generic", "", self.initializer).split(",")):
            if "(" in text and text[0] != "(":
                raise Unsupported(f"the initialiser of {self.name}")
            name, _, offset = re.sub(r"[()]", "", text).partition("+")
            yield _literal(name) or Symbol(name, int(offset or 0))


@dataclass
class Function:
    name: str
    parameters: list[Parameter]
    results: list[Parameter]
    #: Instructions, and labels as strings.
    body: list[Instruction | str] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    #: From ``__launch_bounds__``.
    max_threads: int | None = None


_NAME = r"[%$\w]+"
_DEFINITION = re.compile(
    rf"^(?:\.(?:visible|weak) )?\.(entry|func)\s+(?:\(([^)]*)\)\s*)?({_NAME})\s*\(([^)]*)\)([^;{{]*)\{{", re.M
)
_MODULE_VARIABLE = re.compile(
    rf"^(?:\.(?:visible|weak|extern|common) )?\.(?:global|const|shared) "
    rf"[^=;\[]*?({_NAME})\s*(?:[=\[][^;]*)?;",
    re.M,
)
_VARIABLE = re.compile(
    rf"\.(global|const|shared|local|param)\b.*?\.([a-z]+\d+)\s+(?:\.\S+\s+(?:\d+\s+)?)*({_NAME})"
    r"((?:\[\d*\])*)\s*(?:=(.*))?",
    re.S,
)
_STATEMENT = re.compile(rf"\s*(?:([{{}}])|\.loc\s+(\d+)\s+(\d+).*|({_NAME})\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({_NAME})\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+")
_INTEGER = re.compile(r"(-?)(0[xX][\da-fA-F]+|0[bB][01]+|\d+)[uU]?")
_DECIMAL = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def element_size(element: str) -> int:
    """Bytes in a PTX type such as ``u32`` or ``f16x2``."""
    bits, _, count = element.lstrip("bfstu").partition("x")
    return int(bits) * int(count or 1) // 8


class Module:
    def __init__(self, text: str, source_name: str) -> None:
        code, marker, debug = text.partition(".section")
        self.debug = DebugInfo(marker + debug)
        self._code = re.sub(r"//.*", "", code)
        files = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)
        self._source_files = {number for number, path in files if path.rpartition("/")[2] == source_name}
        self._call_lines = {
            label: line for label, file, line in self.debug.inlined_calls() if str(file) in self._source_files
        }
        self._definitions = {match[3]: match for match in _DEFINITION.finditer(self._code)}
        self._variables = {match[1]: match[0] for match in _MODULE_VARIABLE.finditer(self._code)}
        self.entries = [name for name, match in self._definitions.items() if match[1] == "entry"]

    def defines(self, name: str) -> bool:
        return name in self._definitions

    def variable(self, name: str) -> Variable | None:
        return _variable(self._variables[name][:-1]) if name in self._variables else None

    def function(self, name: str) -> Function:
        match = self._definitions[name]
        function = Function(name, _parameters(match[4]), _parameters(match[2] or ""))
        if bounds := re.search(r"\.maxntid\s+(\d+)", match[5]):
            function.max_threads = int(bounds[1])
        _BodyParser(function, self._source_files, self._call_lines).parse(self._code, match.end())
        return function


def _variable(text: str) -> Variable:
    match = _VARIABLE.search(text)
    if not match:
        raise Unsupported(f"the declaration `{text.strip()}`")
    space, element, name, extents, initializer = match.groups("")
    size = element_size(element)
    for extent in re.findall(r"\[(\d*)\]", extents):
        size *= int(extent or 0)
    return Variable(name, space, element, size, initializer, external=text.startswith(".extern"))


def _parameters(text: str) -> list[Parameter]:
    return [Parameter(v.name, v.size) for v in map(_variable, filter(str.strip, text.split(",")))]


def _literal(text: str) -> Literal | None:
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        (value,) = struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))
        return Literal(value, int(text[2:], 16))
    if match := _INTEGER.fullmatch(text):
        octal = match[2][0] == "0" and match[2].isdigit()
        return Literal(int(match[1] + match[2], 8 if octal else 0))
    if _DECIMAL.fullmatch(text):
        return Literal(float(text))
    return Literal(32) if text == "WARP_SZ" else None


class _BodyParser:
    """Braces open scopes, in which registers, parameters and labels may reuse outer names."""

    def __init__(self, function: Function, source_files: set[str], call_lines: dict[str, int]) -> None:
        self._function = function
        self._source_files = source_files
        self._call_lines = call_lines
        self._scopes: list[dict[str, Operand]] = [{p.name: p for p in function.parameters + function.results}]
        self._numbered: dict[str, int] = {}
        self._declared = 0

    def parse(self, code: str, position: int) -> None:
        # A branch may name a label further down, so operands are resolved once all scopes are filled.
        pending: list[str | tuple[str, int, bool, list[dict[str, Operand]]]] = []
        line, call_line, in_source, located = 0, 0, False, False
        while self._scopes and (match := _STATEMENT.match(code, position)):
            position = match.end()
            brace, file, number, label, statement = match.groups()
            if brace:
                self._scopes = [*self._scopes, {}] if brace == "{" else self._scopes[:-1]
            elif file:
                located = True
                in_source = file in self._source_files
                line = int(number) if in_source and int(number) else line
            elif label:
                call_line = self._call_lines.get(label, call_line)
                self._scopes[-1][label] = Symbol(unique := self._unique(label))
                pending.append(unique)
            elif statement.startswith("."):
                self._declare(statement)
            elif statement:
                # Code inlined from a header counts as the line that calls it.
                line = call_line if call_line and not in_source else line
                pending.append((statement, line, located, self._scopes))
                call_line, located = 0, False
        body = [item if isinstance(item, str) else self._instruction(*item) for item in pending]
        # Most labels are there for the debugger alone.
        targets = {item.operands[0] for item in body if not isinstance(item, str) and item.opcode == "bra"}
        self._function.body = [item for item in body if not isinstance(item, str) or Symbol(item) in targets]

    def _unique(self, name: str) -> str:
        self._declared += 1
        return f"{name}@{self._declared}"

    def _declare(self, statement: str) -> None:
        if match := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.S):
            bits = 1 if match[1] == "pred" else element_size(match[1]) * 8
            for name in re.split(r"\s*,\s*", match[2].strip()):
                prefix, numbered, count = name.rstrip(">").partition("<")
                if numbered and len(self._scopes) == 1:
                    self._numbered[prefix] = bits
                    continue
                for each in [f"{prefix}{n}" for n in range(int(count))] if numbered else [name]:
                    self._scopes[-1][each] = Register(f"{self._unique(each)}:{bits}")
        elif statement.startswith(".param"):
            variable = _variable(statement)
            self._scopes[-1][variable.name] = Parameter(self._unique(variable.name), variable.size)
        elif statement.startswith((".local", ".shared", ".global", ".const")):
            variable = _variable(statement)
            self._function.variables[variable.name] = variable

    def _instruction(
        self, text: str, line: int, located: bool, scopes: list[dict[str, Operand]]
    ) -> Instruction:
        self._scopes = scopes
        match = _INSTRUCTION.match(text)
        if not match:
            return Instruction(text, (), (), line)
        negated, guard_name, mnemonic, operands = match.groups()
        opcode, *modifiers = mnemonic.split(".")
        guard = self._operand(negated + guard_name) if guard_name else None
        assert guard is None or isinstance(guard, Register)
        return Instruction(opcode, tuple(modifiers), self._operands(operands), line, guard, located)

    def _operands(self, text: str) -> tuple[Operand, ...]:
        return tuple(map(self._operand, _OPERAND.findall(re.sub(r"\s", "", text))))

    def _operand(self, text: str) -> Operand:
        if text[0] in "{(":
            return Group(self._operands(text[1:-1]))
        if "|" in text:
            return Group(tuple(map(self._operand, text.split("|"))))
        if text[0] == "[":
            base, _, offset = text[1:-1].partition("+")
            return Address(self._operand(base), int(offset or "0", 0))
        if text[0] == "!" and isinstance(register := self._operand(text[1:]), Register):
            return Register(register.key, negated=True)
        for scope in reversed(self._scopes):
            if text in scope:
                return scope[text]
        if bits := self._numbered.get(text.rstrip("0123456789")):
            return Register(f"{text}:{bits}")
        name, _, offset = text.partition("+")
        return _literal(text) or Symbol(name, int(offset or "0", 0))
