"""Fills in what the command line leaves out of a kernel's launch."""

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpunb._cli.errors import CommandError
from gpunb._kernels.check import MAX_ARRAY_BYTES, MAX_THREADS
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.program import Program
from gpunb._kernels.shape import MAX_BLOCK_THREADS, WARP_SIZE
from gpunb._reports.sizes import parse_size

_DEFAULT_BLOCK = 64
_DEFAULT_SHARED_BYTES = 48 << 10
_DEFAULT_LENGTH, _MAX_LENGTH = 1 << 18, 1 << 23
#: Whole numbers are this share of the threads, so that the last block is partly out of range.
_RAGGED_SHARE = 25 / 32


class Launch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_mem: int
    args: list[Any]
    #: As they would be given.
    guesses: list[str]


def plan(program: Program, options: argparse.Namespace) -> Launch:
    block = options.block or _guess_block(program)
    grid = options.grid or (2,) * len(block)
    shapes = {"grid": grid, "block": block}
    guesses = [f"--{n} {','.join(map(str, shape))}" for n, shape in shapes.items() if not getattr(options, n)]
    shared_mem = parse_size(options.shared_mem or 0)
    if options.shared_mem is None and any(
        v.space == "shared" and v.external for v in program.variables.values()
    ):
        shared_mem = _DEFAULT_SHARED_BYTES
        guesses.append(f"--shared-mem {shared_mem}")

    count = max(int(grid[0] * block[0] * _RAGGED_SHARE), 1)
    sizes = [value for value in options.values.values() if isinstance(value, int)]
    # Room for a matrix of those sizes, though a whole number may as well be a seed.
    length = max(_DEFAULT_LENGTH, 2 * math.prod(grid) * math.prod(block))
    length = max([length, *(size**power for size in sizes for power in (1, 2) if size**power <= _MAX_LENGTH)])
    if math.prod(grid) * math.prod(block) > MAX_THREADS:
        raise CommandError(f"the limit is {MAX_THREADS:,} threads; check a smaller launch")
    args = []
    for parameter in program.parameters:
        name, ctype = parameter.name, parameter.ctype
        if name in options.values:
            value = options.values[name]
            args.append(_array(name, ctype, value) if ctype.kind == "pointer" else value)
        else:
            args.append(_guess(name, ctype, count, length))
            if ctype.kind == "number":
                guesses.append(f"--arg {name}={args[-1]}")
    return Launch(grid, block, shared_mem, args, guesses)


def _guess_block(program: Program) -> tuple[int, ...]:
    """A block is usually as large as its shared array, less any padding."""
    arrays = [program.declaration(v)[1] for v in program.variables.values() if v.space == "shared" and v.size]
    shape = max((each.shape for each in arrays), key=math.prod, default=())
    extents = [1 << (extent.bit_length() - 1) for extent in shape if extent]
    most = program.entry.max_threads
    if "%tid.y" in program.special_registers:
        tile = (min(extents[-1], WARP_SIZE), min(extents[-2], WARP_SIZE)) if len(extents) > 1 else (8, 8)
        if math.prod(tile) <= (most or MAX_BLOCK_THREADS):
            return tile
    longest = max(extents, default=0)
    return (most or (longest if WARP_SIZE <= longest <= MAX_BLOCK_THREADS else _DEFAULT_BLOCK),)


def _guess(name: str, ctype: CType, count: int, length: int) -> Any:
    if ctype.kind == "pointer":
        return _array(name, ctype, length)
    if ctype.kind == "struct":
        return tuple(_guess(f"{name}.{field}", kind, count, length) for field, _, kind in ctype.fields)
    if ctype.dtype is None:
        return np.zeros(ctype.size, np.uint8)
    return count if ctype.dtype.kind in "iu" and count <= np.iinfo(ctype.dtype).max else 1


def _array(name: str, pointer: CType, value: Any) -> Any:
    """A length gives random floats, or the whole numbers in order, which are distinct as indices."""
    element = pointer.element or pointer
    if element.kind == "pointer" and isinstance(value, list | tuple):
        return [_array(name, element, row) for row in value]
    kinds = element.numbers()
    dtype = kinds.pop() if len(kinds) == 1 else np.dtype((np.void, element.size or 1))
    if isinstance(value, Path):
        return np.ascontiguousarray(np.load(value, allow_pickle=False))
    if isinstance(value, list | tuple):
        try:
            return np.array(value, dtype)
        except OverflowError as error:
            raise CommandError(f"`{name}`: {error}") from None
    if type(value) is not int or not 0 <= value * (element.size or 1) <= MAX_ARRAY_BYTES:
        raise CommandError(
            f"`{pointer.name} {name}` needs a length (of at most {MAX_ARRAY_BYTES >> 20} MiB), a list or a"
            f" .npy file, and got {value!r:.40}"
        )
    items = value * max(element.size // dtype.itemsize, 1)
    if dtype.kind == "f":
        return np.random.default_rng(0).random(items).astype(dtype)
    return np.arange(items).astype(dtype) if dtype.kind in "iub" else np.zeros(items, dtype)
