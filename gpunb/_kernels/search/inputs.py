"""The numbers and arrays that a kernel reads, and made-up values for them."""

import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from gpunb._kernels.arguments import Arguments, Interior, LinkedStructs, set_variable
from gpunb._kernels.arrays import Array
from gpunb._kernels.check import MAX_ARRAY_BYTES
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.program import Program

#: A table of pointers has this many rows at most, since each is an array of its own.
MAX_ROWS = 512
_RANDOM_PERIOD = 65_521
_BYTE = CType("char", "number", 1, np.dtype(np.uint8))
_DATA = re.compile(r"(?:(\d+)\s*,\s*)?(all|steps|random|signed)\s*:\s*([-+]?[\d.]+(?:e[-+]?\d+)?)", re.I)


class Pattern(NamedTuple):
    """Contents: ``all`` one value, its ``steps`` from 0, or ``random`` or ``signed`` ones below it."""

    kind: Literal["all", "steps", "random", "signed"]
    value: float

    def __str__(self) -> str:
        return f"{self.kind}:{self.value:.10g}"

    def fill(self, target: Array, seed: int) -> None:
        if self.kind == "all":
            values = np.array(self.value)
        elif self.kind == "steps":
            values = np.arange(target.size).reshape(target.shape) * self.value
        else:
            shares = np.random.default_rng(seed).random(min(target.size, _RANDOM_PERIOD))
            shares = 2 * shares - 1 if self.kind == "signed" else shares
            values = np.resize(_cast(shares * self.value, target.dtype), target.shape)
        target[...] = _cast(values, target.dtype)


class MadeUpArray(NamedTuple):
    """As ``--arg x=4096,random:16`` gives it."""

    length: int | None
    pattern: Pattern

    @classmethod
    def parse(cls, text: str) -> "MadeUpArray | None":
        match: Any = _DATA.fullmatch(text)
        return match and cls(match[1] and int(match[1]), Pattern(match[2].lower(), float(match[3])))


Setting = int | float | Pattern


@dataclass(frozen=True)
class Input:
    """A number, a pointer, or all of an array's numbers that belong to one member."""

    #: Such as ``n``, ``image.width`` or ``points.x``. A pointer shares its name with its numbers.
    name: str
    ctype: CType
    #: The parameter, variable or pointer in whose memory it lies, and where in each element of that.
    owner: str
    offset: int
    size: int
    is_array: bool

    @property
    def is_integer(self) -> bool:
        return self.ctype.dtype is not None and self.ctype.dtype.kind in "iub"


class Inputs:
    """Memory is named ``(name)`` for a parameter, ``*name`` behind a pointer, or by its symbol in the PTX."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.by_owner: dict[str, list[Input]] = {}
        self.element_sizes: dict[str, int] = {}
        #: ``__constant__`` and ``__device__`` variables that the host has to set.
        self.variables = {
            symbol: program.declaration(variable)
            for symbol, variable in program.variables.items()
            if variable.space in ("const", "global") and not variable.initial_values
            if program.debug.variables_at(symbol)
        }
        for parameter in program.parameters:
            self._add(f"({parameter.name})", parameter.name, parameter.ctype, is_array=False)
        for symbol, (name, ctype) in self.variables.items():
            element = ctype.element if ctype.kind == "array" and ctype.element else ctype
            self._add(symbol, name, element, is_array=element is not ctype)
        everything = [each for inputs in self.by_owner.values() for each in inputs]
        self.numbers = {each.name: each for each in everything if each.ctype.kind == "number"}
        #: By the name of the array that each points to.
        self.pointers = {pointee(each)[1:]: each for each in everything if each.ctype.kind == "pointer"}
        #: All that a value can be given for.
        self.names = {*self.numbers, *self.pointers, *(each.name for each in program.parameters)}
        self.names |= {
            program.declaration(v)[0] for v in program.variables.values() if v.space in ("const", "global")
        }

    def is_data(self, name: str) -> bool:
        return name in self.numbers and self.numbers[name].is_array

    def at(self, owner: str, offset: int, width: int) -> list[Input]:
        offset %= self.element_sizes.get(owner) or 1
        return [
            e
            for e in self.by_owner.get(owner, [])
            if e.offset < offset + width and offset < e.offset + e.size
        ]

    def bind(
        self,
        settings: Mapping[str, Setting],
        lengths: Mapping[str, int],
        margins: Mapping[str, int],
        given: Mapping[str, Any],
    ) -> Arguments:
        """``given`` has the user's own values, by name."""
        builder, arguments = _Builder(settings, lengths, margins, given), Arguments()
        for parameter in self._program.parameters:
            arguments.add(parameter.name, parameter.ctype, builder.value(parameter.name, parameter.ctype))
        parameters = {each.name for each in self._program.parameters}
        for name in (
            each for each in given if "." not in each and each not in parameters | self.pointers.keys()
        ):
            set_variable(arguments, self._program, name, given[name])
        for symbol, (name, ctype) in self.variables.items():
            if ctype.size and symbol not in arguments.symbols:
                arguments.set_variable(symbol, name, ctype, builder.value(name, ctype))
        return arguments

    def _add(self, owner: str, name: str, ctype: CType, is_array: bool) -> None:
        self.element_sizes[owner] = ctype.size
        self.by_owner[owner] = []
        for path, offset, member, count in ctype.members(name):
            each = Input(path, member, owner, offset, member.size * count, is_array or count > 1)
            self.by_owner[owner].append(each)
            if member.kind == "pointer" and member.element:
                self._add(pointee(each), pointee(each)[1:], _sized(member.element), is_array=True)


def pointee(pointer: Input) -> str:
    return f"*{pointer.name}[]" if pointer.owner == f"*{pointer.name}" else f"*{pointer.name}"


def _sized(element: CType) -> CType:
    return element if element.size else _BYTE


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    return values.astype(dtype) if dtype.kind == "f" else values.astype(np.int64).astype(dtype)


class _Builder:
    def __init__(
        self,
        settings: Mapping[str, Setting],
        lengths: Mapping[str, int],
        margins: Mapping[str, int],
        given: Mapping[str, Any],
    ) -> None:
        self._settings, self._lengths, self._margins, self._given = settings, lengths, margins, given

    def value(self, name: str, ctype: CType) -> Any:
        if name in self._given:
            return _as_array(name, ctype, self._given[name]) if ctype.kind == "pointer" else self._given[name]
        if ctype.kind == "struct":
            return tuple(self.value(f"{name}.{field}", member) for field, _, member in ctype.fields)
        if ctype.kind == "pointer" and ctype.element:
            # A pointer in an array of structs that is itself a member is not followed.
            array = self._array(name, _sized(ctype.element)) if name in self._lengths else None
            return Interior(array, self._margins.get(name, 0))
        if ctype.kind == "number":
            return self.elements(name, ctype, 1)[0]
        if ctype.kind != "array" or not ctype.element:
            return self.elements(name, ctype, 1)
        if any(member.kind == "pointer" for _, _, member, _ in ctype.element.members(name)):
            return [self.value(name, ctype.element) for _ in range(min(math.prod(ctype.shape), MAX_ROWS))]
        return self.elements(name, _sized(ctype.element), math.prod(ctype.shape))

    def elements(self, name: str, element: CType, length: int) -> Array:
        data = np.zeros((length, element.size), np.uint8)
        for path, offset, member, count in element.members(name):
            if member.dtype is not None and length:
                setting = self._settings.get(path, 0)
                pattern = setting if isinstance(setting, Pattern) else Pattern("all", setting)
                column = np.ndarray((length, count), member.dtype, data, offset, (element.size, member.size))
                # Few seeds, so that their numbers are drawn once.
                pattern.fill(column, zlib.crc32(path.encode()) % 8)
        kinds = element.numbers()
        return data.ravel().view(kinds.pop() if len(kinds) == 1 and element.kind != "struct" else np.uint8)

    def _array(self, name: str, element: CType) -> Any:
        length = self._lengths[name]
        if element.kind == "pointer" and element.element:
            return [self._array(f"{name}[]", _sized(element.element)) for _ in range(min(length, MAX_ROWS))]
        pointers = [(path, at, each.element) for path, at, each, _ in element.members(name) if each.element]
        if not pointers:
            return self.elements(name, element, length)
        # Each struct of the array points to the same arrays.
        return LinkedStructs(
            self.elements(name, element, length),
            {at: self._array(path, _sized(to)) for path, at, to in pointers},
        )


def _as_array(name: str, pointer: CType, value: Any) -> Any:
    """Takes the lists and files of the command line. Anything else is the caller's own array."""
    element = pointer.element or pointer
    if element.kind == "pointer" and isinstance(value, list | tuple):
        return [_as_array(name, element, row) for row in value]
    if isinstance(value, Path):
        return np.ascontiguousarray(np.load(value, allow_pickle=False))
    kinds = element.numbers()
    dtype = kinds.pop() if len(kinds) == 1 else np.dtype((np.void, element.size or 1))
    if isinstance(value, list | tuple):
        try:
            return np.array(value, dtype)
        except OverflowError as error:
            raise ValueError(f"`{name}`: {error}") from None
    if type(value) is int and 0 <= value * (element.size or 1) <= MAX_ARRAY_BYTES:
        return _Builder({name: Pattern("random" if dtype.kind == "f" else "steps", 1)}, {}, {}, {}).elements(
            name, _sized(element), value
        )
    if isinstance(value, int | float | str):
        raise ValueError(
            f"`{pointer.name} {name}` needs a length (of at most {MAX_ARRAY_BYTES >> 20} MiB), a list or a"
            f" .npy file, and got {value!r:.40}"
        )
    return value
