"""PTX as data: operands, instructions, variables and functions."""

import functools
from dataclasses import dataclass, field

#: Start the names of the variable that holds a function's locals, and of an array that is taken out of it.
FRAME_PREFIX = "__local_depot"
LOCAL_ARRAY_PREFIX = "local+"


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

    @functools.cached_property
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
    #: The line of the user's code, as ``SourceFiles`` numbers it; 0 in a function from a library.
    line: int
    guard: Register | None = None
    #: Whether the compiler marked a new source position just before it.
    located: bool = False

    @functools.cached_property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    element: str
    size: int
    #: One for each element, as far as any are given.
    initial_values: tuple[Literal | Symbol, ...]
    external: bool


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
    #: If the instructions do not come in the source's order: for each branch in one of the source's loops,
    #: the lines from there to the loop's end.
    loop_branches: dict[Instruction, range] | None = None

    @property
    def instructions(self) -> list[Instruction]:
        return [item for item in self.body if not isinstance(item, str)]

    @functools.cached_property
    def symbols(self) -> set[str]:
        """The names that are whole operands."""
        return {o.name for each in self.instructions for o in each.operands if isinstance(o, Symbol)}


def element_size(element: str) -> int:
    """Bytes in a PTX type such as ``u32`` or ``f16x2``."""
    bits, _, count = element.lstrip("bfstu").partition("x")
    return int(bits) * int(count or 1) // 8
