"""The tensor cores' instructions, run for warps whose threads have met at one."""

from collections.abc import Callable

import numpy as np

from gpunb._kernels.arrays import UNSIGNED, Array, spread
from gpunb._kernels.code.dataflow import registers
from gpunb._kernels.code.ptx import Instruction, Literal, Operand
from gpunb._kernels.isa.fragments import Fragment, fragment, in_rows
from gpunb._kernels.isa.operands import DTYPES, items_of, reader, unsupported
from gpunb._kernels.machine.access import Access, AccessKind
from gpunb._kernels.machine.frames import Action, Frame
from gpunb._kernels.machine.memory_steps import address_reader, result_writer
from gpunb._kernels.machine.taints import Taint
from gpunb._kernels.shape import WARP_SIZE

_WORD = UNSIGNED[4]


def perform(frame: Frame, instruction: Instruction) -> None:
    """All threads of a warp must run the same instruction, so ``frame`` holds whole warps."""
    steps = frame.state.matrix_steps
    try:
        if instruction not in steps:
            steps[instruction] = _translate(instruction)
        steps[instruction](frame)
    except (LookupError, ValueError, TypeError):  # A form of it with other operands or modifiers.
        raise unsupported(instruction) from None


def _translate(instruction: Instruction) -> Action:
    types = [modifier for modifier in instruction.modifiers if modifier in DTYPES]
    if instruction.opcode == "ldmatrix":
        return _load_rows(instruction)
    if instruction.modifiers[0] in ("load", "store"):
        return _move(instruction, fragment(instruction, instruction.modifiers[1], *types))
    return _multiply(instruction, *(types if len(types) == 4 else (types[0], "f16", "f16", types[1])))


class _Warps:
    """Converts tables with a row for each lane to and from matrices, one for each warp."""

    def __init__(self, frame: Frame) -> None:
        threads, lanes = frame.state.threads, frame.lanes
        self.places = threads.take(threads.place_in_warp, lanes)
        #: Where threads are missing: each lane's row in a table of whole warps.
        self._rows = None
        if threads.per_block % WARP_SIZE or lanes.size < threads.count:
            warps = threads.warp_of[lanes]
            self._rows = np.cumsum(np.append(0, warps[1:] > warps[:-1])) * WARP_SIZE + self.places

    def assemble(self, held: Fragment, table: Array) -> Array:
        if self._rows is not None:
            whole = np.zeros(((self._rows[-1] // WARP_SIZE + 1) * WARP_SIZE, table.shape[1]), table.dtype)
            whole[self._rows], table = table, whole
        return held.assemble(table)

    def share_out(self, held: Fragment, matrices: Array) -> Array:
        table = held.share_out(matrices)
        return table if self._rows is None else table[self._rows]


def _reader(operand: Operand, held: Fragment) -> Callable[[Frame], tuple[Array, Taint]]:
    """Gives each thread's elements, and their taints."""
    items = items_of(operand)[: held.register_count]
    readers, keys = [reader(item, held.register_type) for item in items], [[*registers([i])] for i in items]

    def read(frame: Frame) -> tuple[Array, Taint]:
        words = _table([each(frame) for each in readers], frame.lanes.size)
        taints = _taint_table(list(map(frame.taint_of, keys))) if frame.state.taints.registers else None
        return words.view(UNSIGNED[held.size]), _by_element(taints, held)

    return read


def _writer(operand: Operand, held: Fragment) -> Callable[[Frame, Array, Taint], None]:
    writers, keys = list(map(result_writer, items_of(operand))), [*registers([operand])]

    def write(frame: Frame, elements: Array, taints: Taint) -> None:
        words = np.ascontiguousarray(elements).view(DTYPES[held.register_type]).T.copy()
        taints = None if taints is None else taints.reshape(frame.lanes.size, len(words), -1).max(2).T
        if frame.state.taints.registers:
            frame.set_taint(keys, None)
        for index, each in enumerate(writers):  # `wmma` keeps some registers twice.
            each(frame, words[index % len(words)], None if taints is None else taints[index % len(words)])

    return write


def _multiply(instruction: Instruction, d: str, a: str, b: str, c: str) -> Action:
    inputs = [fragment(instruction, *pair) for pair in zip("abc", (a, b, c), strict=True)]
    readers = list(map(_reader, instruction.operands[1:], inputs))
    result, saturates = fragment(instruction, "d", d), "satfinite" in instruction.modifiers
    write = _writer(instruction.operands[0], result)

    def step(frame: Frame) -> None:
        warps, matrices, taints = _Warps(frame), [], []
        for held, read in zip(inputs, readers, strict=True):
            elements, taint = read(frame)
            matrices.append(held.decode(warps.assemble(held, elements)))
            taints.append(None if taint is None else warps.assemble(held, taint))
        total = matrices[0] @ matrices[1].transpose(0, 2, 1) + matrices[2]
        taint = None
        if any(each is not None for each in taints):
            rows, columns, own = (np.zeros((1, 1, 1), np.int64) if each is None else each for each in taints)
            spoilt = np.maximum(np.maximum(rows.max(2)[:, :, None], columns.max(2)[:, None]), own)
            taint = warps.share_out(result, np.broadcast_to(spoilt, total.shape))
        write(frame, warps.share_out(result, result.encode(total, saturates)), taint)

    return step


def _move(instruction: Instruction, held: Fragment) -> Action:
    """``wmma.load`` and ``wmma.store``. PTX leaves open which thread moves what, so each takes a run."""
    loads, operands = "load" in instruction.modifiers, instruction.operands
    by_rows = ("row" in instruction.modifiers) != ("b" in instruction.modifiers)
    moved, run = in_rows(held, by_rows)
    major, minor = (moved.rows, moved.columns) if by_rows else (moved.columns, moved.rows)
    read_start = address_reader(instruction, operands[loads])
    read_stride = reader(operands[2] if operands[2:] else Literal(int(minor.max()) + 1), "s32")
    dtype, use = DTYPES[held.register_type], AccessKind.READ if loads else AccessKind.WRITE
    count = run * held.size // dtype.itemsize
    access = Access(use, dtype, count, instruction.line, counted=False, has_numbers_only=True)

    def addresses(frame: Frame, warps: _Warps) -> list[Array]:
        start, stride = read_start(frame), read_stride(frame)
        return [
            start + (outer[warps.places] * stride + inner[warps.places]) * held.size
            for outer, inner in zip(major.T[::run], minor.T[::run], strict=True)
        ]

    if loads:
        write = _writer(operands[0], held)

        def load(frame: Frame) -> None:
            warps = _Warps(frame)
            loaded = [frame.state.memory.load(frame.accessor, access, at) for at in addresses(frame, warps)]
            words = _table([word for each in loaded for word in each.values], frame.lanes.size)
            taints = _by_element(_taint_table([taint for each in loaded for taint in each.taints]), held)
            elements = warps.share_out(held, warps.assemble(moved, words.view(UNSIGNED[held.size])))
            write(
                frame,
                elements,
                None if taints is None else warps.share_out(held, warps.assemble(moved, taints)),
            )

        return load
    read = _reader(operands[1], held)

    def store(frame: Frame) -> None:
        warps, (elements, taints) = _Warps(frame), read(frame)
        words = list(warps.share_out(moved, warps.assemble(held, elements)).view(dtype).T.copy())
        spoilt: list[Taint] = []
        if taints is not None:
            taints = warps.share_out(moved, warps.assemble(held, taints))
            spoilt = list(taints.reshape(frame.lanes.size, len(words), -1).max(2).T)
        for index, at in enumerate(addresses(frame, warps)):
            part = slice(index * count, (index + 1) * count)
            frame.state.memory.store(frame.accessor, access, at, words[part], spoilt[part])

    return store


def _load_rows(instruction: Instruction) -> Action:
    """``ldmatrix``: each eight threads name the rows of an 8 x 8 matrix, which the whole warp then holds."""
    count = len(items_of(instruction.operands[0]))
    if "m8n8" not in instruction.modifiers or count > 4:
        raise unsupported(instruction)
    places, (matrix, pair) = np.arange(WARP_SIZE)[:, None], np.divmod(np.arange(2 * count), 2)
    row, column = places // 4, places % 4 * 2 + pair
    row, column = (column, row) if "trans" in instruction.modifiers else (row, column)
    held = Fragment("b16", 8 * matrix + row, column)
    named = Fragment("b16", *np.broadcast_arrays(places, np.arange(8)))
    read_address, write = (
        address_reader(instruction, instruction.operands[1]),
        _writer(instruction.operands[0], held),
    )
    access = Access(AccessKind.READ, _WORD, 4, instruction.line, has_numbers_only=True)

    def step(frame: Frame) -> None:
        warps = _Warps(frame)
        naming = warps.places < 8 * count
        address = spread(read_address(frame), naming.size)[naming]
        loaded = frame.state.memory.load(frame.accessor._replace(lanes=frame.lanes[naming]), access, address)

        def share_out(rows: Array) -> Array:
            table = np.zeros((naming.size, 8), rows.dtype)
            table[naming] = rows
            return warps.share_out(held, warps.assemble(named, table))

        taints = _by_element(_taint_table(loaded.taints), held)
        elements = share_out(_table(loaded.values, address.size).view(UNSIGNED[2]))
        write(frame, elements, None if taints is None else share_out(taints))

    return step


def _table(columns: list[Array], lanes: int) -> Array:
    table = np.empty((lanes, len(columns)), columns[0].dtype)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table


def _taint_table(taints: list[Taint]) -> Taint:
    """The taints side by side, with a row for each lane."""
    some = next((taint for taint in taints if taint is not None), None)
    return (
        None if some is None else _table([0 * some if each is None else each for each in taints], some.size)
    )


def _by_element(taints: Taint, held: Fragment) -> Taint:
    """From a column for each register to one for each element."""
    return None if taints is None else taints.repeat(max(4 // held.size, 1), 1)
