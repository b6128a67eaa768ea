"""Converts Python values to a kernel's parameters, as its signature says."""

import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.code.dwarf import IMAGE_HANDLES, CType
from gpunb._kernels.code.program import Program
from gpunb._kernels.tensors import as_array

#: What ``cudaMalloc`` aligns to.
_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class ArrayArgument:
    """A contiguous NumPy or CuPy array."""

    name: str
    value: Any
    #: What the kernel takes its elements to be.
    element: CType
    #: For an array that holds pointers, what they point to. Its own bytes depend on where those are put.
    rows: "tuple[ArrayArgument | None, ...]" = ()
    #: Whether it stands in for a texture or a surface.
    is_image: bool = False
    #: For an array of structs: where each struct has those pointers.
    row_offsets: tuple[int, ...] = ()

    def table(self, address_of: "Callable[[ArrayArgument], int]") -> Array:
        addresses = np.array([address_of(row) if row else 0 for row in self.rows], np.uint64).view(np.uint8)
        if not self.row_offsets:
            return addresses
        structs = self.host_bytes().reshape(-1, self.element.size).copy()
        structs[:, np.add.outer(self.row_offsets, range(8)).ravel()] = addresses
        return structs.ravel()

    @property
    def on_gpu(self) -> bool:
        return not isinstance(self.value, np.ndarray)

    @functools.cached_property
    def pointer(self) -> int:
        return int(self.value.data.ptr if self.on_gpu else self.value.ctypes.data)

    @property
    def nbytes(self) -> int:
        return int(self.value.nbytes)

    @property
    def misalignment(self) -> int:
        """A NumPy array is copied to the start of an allocation, but a CuPy view stays where it is."""
        return self.pointer % _ALIGNMENT if self.on_gpu else 0

    def host_bytes(self) -> Array:
        """A view of a NumPy array's bytes, or a copy of a CuPy array's."""
        host = self.value.get(order="A") if self.on_gpu else np.asarray(self.value)
        flat: Array = host.ravel("K").view(np.uint8)
        return flat


class LinkedStructs(NamedTuple):
    """An array of structs, with the arrays that their pointers all point to, by the pointers' offsets."""

    data: Array
    targets: dict[int, Any]


class Interior(NamedTuple):
    """A pointer that many elements into an array."""

    array: Any
    start: int


@dataclass
class Cluster:
    """Arrays that overlap in the caller's memory, and so must overlap in a copy."""

    #: By address.
    arrays: list[ArrayArgument]

    def start_of(self, array: ArrayArgument) -> int:
        return array.pointer - self.arrays[0].pointer + self.arrays[0].misalignment

    @property
    def size(self) -> int:
        return max(self.start_of(array) + array.nbytes for array in self.arrays)

    def copy_bytes(self) -> Array:
        data = np.zeros(self.size + -self.size % _ALIGNMENT or _ALIGNMENT, np.uint8)
        for array in self.arrays:
            data[self.start_of(array) :][: array.nbytes] = array.host_bytes()
        return data


def write_back(outputs: Mapping[ArrayArgument, Array]) -> None:
    """Gives NumPy arrays their new bytes: all of them, or none."""
    changed = {
        a: data for a, data in outputs.items() if not a.on_gpu and not np.array_equal(a.host_bytes(), data)
    }
    for array in changed:
        if not array.value.flags.writeable:
            raise ValueError(f"The kernel writes to `{array.name}`, and that array is read-only.")
    for array, data in changed.items():
        array.host_bytes()[:] = data


@dataclass
class Arguments:
    arrays: list[ArrayArgument] = field(default_factory=list)
    #: Values of ``__constant__`` and ``__device__`` variables, by symbol. Each is held as one parameter.
    symbols: dict[str, "Arguments"] = field(default_factory=dict)
    _parameters: list[bytearray] = field(default_factory=list)
    #: A parameter, an offset in it, the array that it points to, and how far into that.
    _pointers: list[tuple[int, int, ArrayArgument, int]] = field(default_factory=list)

    def clusters(self) -> list[Cluster]:
        clusters: list[Cluster] = []
        for array in sorted(self.arrays, key=lambda array: (array.on_gpu, array.pointer)):
            last = clusters[-1] if clusters else None
            if last and last.arrays[0].on_gpu == array.on_gpu and last.start_of(array) < last.size:
                last.arrays.append(array)
            else:
                clusters.append(Cluster([array]))
        return clusters

    def pack(self, address_of: Callable[[ArrayArgument], int]) -> list[bytes]:
        """The parameters' bytes, given where each array is."""
        parameters = [bytearray(parameter) for parameter in self._parameters]
        for parameter, offset, array, start in self._pointers:
            parameters[parameter][offset : offset + 8] = (address_of(array) + start).to_bytes(8, "little")
        return [bytes(parameter) for parameter in parameters]

    def add(self, name: str, ctype: CType, value: Any) -> None:
        self._parameters.append(bytearray(ctype.size))
        self._put(name, ctype, value, 0)

    def set_variable(self, symbol: str, name: str, ctype: CType, value: Any) -> None:
        holder = self.symbols[symbol] = Arguments()
        holder.add(name, ctype, value)
        self.arrays += holder.arrays

    def _pointee(self, name: str, pointer: CType, value: Any) -> ArrayArgument | None:
        if value is None:
            return None
        if pointer.element and isinstance(value, LinkedStructs):
            members = {at: (path, each) for path, at, each, _ in pointer.element.members(name)}
            rows = tuple(self._pointee(*members[at], target) for at, target in value.targets.items())
            array = ArrayArgument(name, value.data, pointer.element, rows, row_offsets=tuple(value.targets))
        elif pointer.element and pointer.element.kind == "pointer" and isinstance(value, list | tuple):
            rows = tuple(self._pointee(f"{name}[{i}]", pointer.element, row) for i, row in enumerate(value))
            array = ArrayArgument(name, np.zeros(len(rows), np.uint64), pointer.element, rows)
        else:
            array = _array(name, pointer, as_array(value))
        self.arrays.append(array)
        return array

    def _put(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        value, start = value if isinstance(value, Interior) else (value, 0)
        value = as_array(value)
        if ctype.name in IMAGE_HANDLES and isinstance(value, numbers.Integral):  # A real one, for the GPU.
            ctype = CType(ctype.name, "number", ctype.size, np.dtype(np.uint64))
        if ctype.kind == "pointer":
            if array := self._pointee(name, ctype, value):
                self._pointers.append((len(self._parameters) - 1, offset, array, start * array.element.size))
            return
        if _is_cupy(value) and not value.ndim:
            value = value.get()
        if ctype.kind == "number":
            data = _number(name, ctype, value)
        elif (
            isinstance(value, np.ndarray | np.generic)
            and value.nbytes == ctype.size
            and _fits(value.dtype, ctype)
        ):
            data = value.tobytes()
        else:
            for member_name, member_offset, member, item in _members(name, ctype, value):
                self._put(member_name, member, item, offset + member_offset)
            return
        self._parameters[-1][offset : offset + len(data)] = data


def require_arguments(program: Program, args: Any) -> None:
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple or list, such as (x, out, n) or (x,), not {type(args).__name__}."
        )
    if len(args) != len(program.parameters):
        raise TypeError(
            f"{program.signature} takes {len(program.parameters)} arguments, and got {len(args)}."
        )


def bind(program: Program, args: Any, symbols: Mapping[str, Any] | None) -> Arguments:
    require_arguments(program, args)
    arguments = Arguments()
    for parameter, value in zip(program.parameters, args, strict=True):
        arguments.add(parameter.name, parameter.ctype, value)
    for name, value in (symbols or {}).items():
        set_variable(arguments, program, name, value)
    return arguments


def set_variable(arguments: Arguments, program: Program, name: str, value: Any) -> None:
    variables = map(program.module.variable, program.debug.symbols_named(name))
    variable = next((v for v in variables if v and v.space in ("const", "global")), None)
    if variable is None:
        raise ValueError(f"The source has no __constant__ or __device__ variable called `{name}`.")
    ctype = program.declaration(variable)[1]
    arguments.set_variable(
        variable.name, name, ctype, value.get() if _is_cupy(value) and ctype.kind != "pointer" else value
    )


def _is_cupy(value: Any) -> bool:
    return any(base.__module__.partition(".")[0] == "cupy" for base in type(value).__mro__) and hasattr(
        value, "data"
    )


def _describe(value: Any) -> str:
    return (
        f"an array of {value.dtype}" if getattr(value, "ndim", 0) else f"{type(value).__name__} {value!r:.40}"
    )


def _fits(dtype: np.dtype[Any], ctype: CType) -> bool:
    """Whether memory of ``dtype`` can be what the kernel means by ``ctype``. Signs may differ."""
    while ctype.kind == "array" and ctype.element:
        ctype = ctype.element
    wanted = ctype.numbers()
    is_bytes = (
        ctype.kind == "number" and ctype.size == 1 and ctype.name.endswith("char") and dtype.kind in "SV"
    )
    if dtype.hasobject or not dtype.isnative:
        return False
    if dtype.kind == "V":
        return is_bytes or not ctype.size or dtype.itemsize == ctype.size
    if is_bytes or len(wanted) != 1 or (ctype.kind == "struct" and dtype == np.uint8):
        return True
    (number,) = wanted
    if dtype.kind == "c":
        dtype = np.empty(0, dtype).real.dtype
    return dtype.itemsize == number.itemsize and (dtype.kind == "f") == (number.kind == "f")


def _array(name: str, ctype: CType, value: Any) -> ArrayArgument:
    assert ctype.element
    if not isinstance(value, np.ndarray) and not _is_cupy(value):
        raise TypeError(
            f"`{ctype.name} {name}` needs a NumPy or CuPy array or a tensor, and got {_describe(value)}."
        )
    if not _fits(value.dtype, ctype.element):
        wanted = ctype.element.numbers()
        advice = (
            f"Convert it with .astype(np.{wanted.pop()})."
            if len(wanted) == 1
            else f"One element has {ctype.element.size} bytes."
        )
        raise TypeError(f"`{ctype.name} {name}` cannot take an array of {value.dtype}. {advice}")
    if not (value.flags.c_contiguous or value.flags.f_contiguous):
        raise ValueError(
            f"The array for `{name}` is not contiguous, and a kernel knows nothing of strides."
            " Pass a copy made with ascontiguousarray()."
        )
    element = ctype.element if ctype.element.size else CType(str(value.dtype), "opaque", value.itemsize)
    return ArrayArgument(name, value, element, is_image=ctype.name in IMAGE_HANDLES)


def _number(name: str, ctype: CType, value: Any) -> bytes:
    dtype = ctype.dtype
    assert dtype is not None
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        value = value.item()
    if ctype.size == 1 and isinstance(value, str | bytes) and len(value) == 1:
        value = ord(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"`{ctype.name} {name}` needs a number, and got {_describe(value)}.")
    if dtype.kind in "iu":
        if not isinstance(value, numbers.Integral) and not float(value).is_integer():
            raise TypeError(f"`{ctype.name} {name}` needs a whole number, and got {value!r}.")
        limits = np.iinfo(dtype)
        if not limits.min <= (value := int(value)) <= limits.max:  # type: ignore[call-overload]
            raise ValueError(
                f"`{ctype.name} {name}` holds {limits.min:,} to {limits.max:,}, and got {value:,}."
            )
    return np.array(value, dtype).tobytes()


def _members(name: str, ctype: CType, value: Any) -> list[tuple[str, int, CType, Any]]:
    """Pairs the parts of a struct or array with their values."""
    if ctype.kind == "array" and ctype.element:
        flat = np.ravel(value).tolist() if ctype.element.kind == "number" else list(value)
        if len(flat) * ctype.element.size > ctype.size:
            raise ValueError(
                f"`{name}` has {ctype.size // ctype.element.size} elements, and got {len(flat)}."
            )
        return [(f"{name}[{i}]", i * ctype.element.size, ctype.element, item) for i, item in enumerate(flat)]
    names = [member_name for member_name, _, _ in ctype.fields]
    if isinstance(value, complex | np.complexfloating):
        value = value.real, value.imag
    if isinstance(value, Mapping) and set(value) == set(names):
        value = [value[each] for each in names]
    if ctype.kind != "struct" or not isinstance(value, tuple | list) or len(value) != len(names):
        raise TypeError(
            f"`{ctype.name} {name}` needs a tuple or dict of ({', '.join(names)}), or a NumPy record of"
            f" {ctype.size} bytes, and got {_describe(value)}."
        )
    return [
        (f"{name}.{member}", at, kind, item)
        for (member, at, kind), item in zip(ctype.fields, value, strict=True)
    ]
