"""Loads, stores, atomics and fences."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.code.dataflow import registers
from gpunb._kernels.code.program import Program
from gpunb._kernels.code.ptx import (
    LOCAL_ARRAY_PREFIX,
    Address,
    Instruction,
    Literal,
    Operand,
    Parameter,
    Register,
    Symbol,
)
from gpunb._kernels.errors import Unsupported
from gpunb._kernels.isa import addresses, floats, moves
from gpunb._kernels.isa.operands import (
    DTYPES,
    Reader,
    items_of,
    reader,
    types_of,
    unsupported,
    writer,
)
from gpunb._kernels.isa.rounding import flush_subnormals
from gpunb._kernels.machine import atomics
from gpunb._kernels.machine.access import Access, AccessKind, Accessor
from gpunb._kernels.machine.frames import Action, Frame
from gpunb._kernels.machine.memory import Seen
from gpunb._kernels.machine.taints import Taint

_ORDERED = {"relaxed", "acquire", "release", "acq_rel"}
_UPDATES: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, np.zeros_like(old), old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def address_reader(instruction: Instruction, operand: Operand, shared: bool | None = None) -> Reader:
    """Gives generic addresses. Unless told, it takes ``shared`` from the instruction."""
    if not isinstance(operand, Address):
        raise unsupported(instruction)
    if shared is None:
        shared = any(modifier.startswith("shared") for modifier in instruction.modifiers)
    offset, read = operand.offset, reader(operand.base, "s64")
    if shared:
        return lambda frame: addresses.from_shared(read(frame) + offset)
    is_local = isinstance(operand.base, Symbol) and operand.base.name.startswith(LOCAL_ARRAY_PREFIX)
    if not (isinstance(operand.base, Register) or is_local):
        return lambda frame: addresses.generic(read(frame)) + offset
    return (lambda frame: read(frame) + offset) if offset else read


def result_writer(operand: Operand) -> Callable[[Frame, Array, Taint], None]:
    """Writes a register with a value from memory."""
    write, keys = writer(operand), list(registers([operand]))

    def write_both(frame: Frame, values: Array, taint: Taint) -> None:
        write(frame, values)
        if taint is not None:
            frame.set_taint(keys, taint)

    return write_both


def _describe(
    instruction: Instruction, program: Program, use: AccessKind, type_name: str, count: int = 1
) -> Access:
    modifiers = set(instruction.modifiers)
    return Access(
        use,
        DTYPES[type_name],
        count,
        instruction.line,
        releases=bool(modifiers & {"release", "acq_rel"}),
        block_scope="cta" in modifiers,
        may_lock=bool(modifiers & {"cas", "exch"})
        and program.has_fences
        and not modifiers & {"acquire", "acq_rel"},
        may_be_padding=instruction in program.padding_loads,
        own_data=program.stores_of_own_data.get(instruction, frozenset()),
    )


def load(instruction: Instruction, program: Program) -> Action:
    results, place, *_ = instruction.operands
    if isinstance(place, Address) and isinstance(place.base, Parameter):
        return moves.access_parameter(instruction, place.base, place.offset)
    (name,) = types_of(instruction)
    writers = [result_writer(item) for item in items_of(results)]
    use = AccessKind.EARLY_LOOK if instruction in program.early_looks else AccessKind.READ
    if instruction in program.atomic_loads or not _ORDERED.isdisjoint(instruction.modifiers):
        use = AccessKind.ATOMIC_READ
    access = _describe(instruction, program, use, name, len(writers))
    address = address_reader(instruction, place)

    def step(frame: Frame) -> None:
        memory, at, lanes = frame.state.memory, address(frame), frame.lanes
        if at.size == 1 and (cells := memory.stack_cells(access, at.item())):
            for write, cell in zip(writers, cells, strict=True):
                write(frame, *cell.load(lanes))
            return
        for write, values, taint in zip(writers, *memory.load(frame.accessor, access, at), strict=True):
            write(frame, values, taint)

    return step


def store(instruction: Instruction, program: Program) -> Action:
    place, values, *_ = instruction.operands
    if isinstance(place, Address) and isinstance(place.base, Parameter):
        return moves.access_parameter(instruction, place.base, place.offset)
    (name,) = types_of(instruction)
    readers = [reader(item, name) for item in items_of(values)]
    use = AccessKind.VOLATILE_WRITE if "volatile" in instruction.modifiers else AccessKind.WRITE
    access = _describe(
        instruction,
        program,
        use if _ORDERED.isdisjoint(instruction.modifiers) else AccessKind.ATOMIC,
        name,
        len(readers),
    )
    address = address_reader(instruction, place)
    sources = [list(registers([item])) for item in items_of(values)]

    def step(frame: Frame) -> None:
        taints = list(map(frame.taint_of, sources)) if frame.state.taints.registers else ()
        memory, at, lanes = frame.state.memory, address(frame), frame.lanes
        if at.size == 1 and (cells := memory.stack_cells(access, at.item())):
            for read, cell, taint in itertools.zip_longest(readers, cells, taints):
                cell.store(lanes, read(frame), taint)
        else:
            memory.store(frame.accessor, access, at, [read(frame) for read in readers], taints)

    return step


def atomic(instruction: Instruction, program: Program) -> Action:
    (name,) = types_of(instruction)
    operation = next((m for m in instruction.modifiers if m in _UPDATES or m == "cas"), None)
    if operation is None or any(modifier in ("v2", "v4", "v8") for modifier in instruction.modifiers):
        raise unsupported(instruction)
    operands = list(instruction.operands)
    write = result_writer(operands.pop(0)) if instruction.opcode == "atom" else None
    address = address_reader(instruction, operands[0])
    readers = [reader(operand, name) for operand in operands[1 : 3 if operation == "cas" else 2]]
    access = _describe(instruction, program, AccessKind.ATOMIC, name)
    apply: atomics.Update = atomics.compare_and_swap
    if operation != "cas":
        in_numpy = not floats.is_float(name) or name in ("f32", "f64") or operation == "exch"
        apply = atomics.in_turn(
            _UPDATES[operation] if in_numpy else floats.arithmetic(instruction, operation, name)
        )
    flushes = name == "f32" and operation == "add"
    may_only_store = operation == "exch" and not access.block_scope
    storing = replace(access, use=AccessKind.ATOMIC_STORE)

    def step(frame: Frame) -> None:
        only_stores = may_only_store and _drops_result(frame, instruction)
        inputs = [flush_subnormals(read(frame)) if flushes else read(frame) for read in readers]
        (old,), (taint,) = frame.state.memory.update(
            frame.accessor,
            storing if only_stores else access,
            address(frame),
            apply,
            inputs,
            operation != "exch",
        )
        if write:
            write(frame, old, taint)

    return step


def _drops_result(frame: Frame, instruction: Instruction) -> bool:
    """``-G`` puts an atomic in a function of its own, so its result is followed up the calls."""
    fate = frame.state.program.fate_of_result(instruction, frame.context.graph.function)
    if fate == "returned" and frame.caller is not None and frame.caller.block.end:
        return _drops_result(frame.caller, frame.caller.block.end)
    return fate == "dropped"


def copy_asynchronously(instruction: Instruction, program: Program) -> Action:
    form, operands = instruction.modifiers[:2], instruction.operands
    if form == ("async", "commit_group"):
        return lambda frame: frame.state.copies.commit(frame.lanes)
    if form in (("async", "wait_group"), ("async", "wait_all")):
        groups_left = reader(operands[0] if operands else Literal(-1), "s32")
        return lambda frame: frame.state.copies.wait(frame.lanes, int(groups_left(frame)[0]))
    if form not in (("async", "ca"), ("async", "cg")) or not isinstance(size := operands[2], Literal):
        raise unsupported(instruction)
    words = int(size.value) // 4
    reading, writing = (
        _describe(instruction, program, use, "u32", words) for use in (AccessKind.COPY_READ, AccessKind.COPY)
    )
    target = address_reader(instruction, operands[0], shared=True)
    source = address_reader(instruction, operands[1], shared=False)
    limit = operands[3] if len(operands) == 4 else size
    is_flag = isinstance(limit, Register) and limit.bits == 1  # It then says whether to copy nothing.
    read_limit = reader(limit, "pred" if is_flag else "u32")

    def step(frame: Frame) -> None:
        count, limits = frame.lanes.size, read_limit(frame)
        wanted = spread(~limits * reading.width if is_flag else limits, count)
        memory, address = frame.state.memory, spread(source(frame), count)
        values, reads = np.zeros((words, count), np.uint32), list[Seen]()
        for nbytes in np.unique(wanted[wanted > 0]).tolist():
            if nbytes % 4 or nbytes > reading.width:
                raise Unsupported(f"a `cp.async` that reads {nbytes} bytes")
            chosen = wanted == nbytes
            readers = Accessor(frame.lanes[chosen], frame.context.line)
            # What is not read is filled with zeros.
            piece = reading if nbytes == reading.width else replace(reading, count=1)
            for at in range(0, nbytes, piece.width):
                loaded = memory.load(readers, piece, address[chosen] + at, reads)
                for index, word in enumerate(loaded.values, at // 4):
                    values[index, chosen] = word
        frame.state.copies.start(reads + memory.store(frame.accessor, writing, target(frame), list(values)))

    return step


def fence(instruction: Instruction, program: Program) -> Action:
    if "proxy" in instruction.modifiers:
        raise unsupported(instruction)
    block_scope = "cta" in instruction.modifiers
    return lambda frame: frame.state.order.handoffs.fence(frame.lanes, block_scope)
