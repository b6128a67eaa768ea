"""Entering and leaving functions."""

import functools

import numpy as np

from gpunb._kernels.arrays import UNSIGNED, Array, spread
from gpunb._kernels.code.dataflow import call_parts, registers
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.flow import Block
from gpunb._kernels.code.ptx import FRAME_PREFIX, Instruction, Operand, Symbol
from gpunb._kernels.errors import CannotContinue, Unsupported
from gpunb._kernels.isa.operands import reader
from gpunb._kernels.machine import library
from gpunb._kernels.machine.access import Access, AccessKind
from gpunb._kernels.machine.frames import CallContext, Frame
from gpunb._kernels.machine.queue import ReadyQueue
from gpunb._kernels.machine.regions import padded
from gpunb._kernels.machine.state import LaunchState

MAX_CALL_DEPTH = 200
_SPILL = Access(AccessKind.WRITE, UNSIGNED[8], 1, 0)
_LOCALS = CType("char", "opaque", 1)


class Calls:
    def __init__(self, state: LaunchState, queue: ReadyQueue) -> None:
        self._state = state
        self._queue = queue
        self._root: CallContext | None = None
        self._addresses: dict[tuple[str, int], Array] = {}
        self._parts = functools.cache(_keys_of_call)

    def start_kernel(self) -> Frame:
        state = self._state
        self._root = self._root or self._with_stack(CallContext(state.program.graph(state.program.symbol)))
        words = [
            np.frombuffer(value.ljust(-(-len(value) // 8) * 8, b"\0"), np.uint64)
            for value in state.layout.parameters
        ]
        frame = self._enter(
            self._root, state.threads.lanes, None, [each[None] for value in words for each in value]
        )
        self._spill(frame)
        return frame

    def call(self, frame: Frame, instruction: Instruction) -> None:
        results, target, arguments = self._parts(instruction)
        if isinstance(target, Symbol):
            self._call(frame, target.name, results, arguments)
            return
        pointers = spread(reader(target, "s64")(frame), frame.lanes.size)
        different = np.unique(pointers).tolist()
        for pointer, part in zip(
            different, frame.split(*(pointers == each for each in different)), strict=True
        ):
            if pointer not in self._state.layout.functions:
                raise CannotContinue(
                    f"The kernel calls address {pointer:#x}, which is not one of its functions."
                )
            self._call(part, self._state.layout.functions[pointer], results, arguments)

    def leave(self, frame: Frame) -> Frame | None:
        """The caller's frame, with the results; ``None`` at the end of the kernel."""
        caller = frame.caller
        if caller is not None:
            assert caller.block.end
            for key, result in zip(self._parts(caller.block.end)[0], frame.context.results, strict=False):
                caller[key] = frame[result]
                _hand_over(frame, result, caller, key)
        return caller

    def _call(self, frame: Frame, name: str, results: list[str], arguments: list[str]) -> None:
        state = self._state
        values = [frame[key] for key in arguments]
        if name in state.program.functions:
            callee = self._enter(self._context(frame, name), frame.lanes, frame, values)
            for argument, parameter in zip(arguments, callee.context.parameters, strict=False):
                _hand_over(frame, argument, callee, parameter)
            self._spill(callee)
            self._queue.add(callee)
        elif (name, len(values)) in library.FUNCTIONS:
            frame.act_on(arguments)
            result = library.FUNCTIONS[name, len(values)](frame, *values)
            frame.update(dict.fromkeys(results, result))
            self._queue.resume(frame)
        elif name == "__assertfail" and values:
            condition = state.memory.peek_text(int(frame.lanes[0]), int(values[0][0]))
            self._queue.abort(frame, f"fails `assert({condition})`")
        else:
            raise Unsupported(f"a call to `{name}`, which the source does not define")

    def _context(self, frame: Frame, name: str) -> CallContext:
        parent, block = frame.context, frame.block
        if (block.order, name) not in parent.callees:
            if parent.depth >= MAX_CALL_DEPTH:
                raise CannotContinue(
                    f"Calls are nested more than {MAX_CALL_DEPTH} deep.", "Look for endless recursion."
                )
            context = CallContext(
                self._state.program.graph(name),
                key=(*frame.place, len(parent.callees)),
                call_lines=(*parent.call_lines, block.line) if block.line else parent.call_lines,
                depth=parent.depth + 1,
                ends_thread=parent.ends_thread and _only_returns(block.successors[0]),
                stack_top=parent.stack_top,
            )
            parent.callees[block.order, name] = self._with_stack(context)
        return parent.callees[block.order, name]

    def _with_stack(self, context: CallContext) -> CallContext:
        function, memory = context.graph.function, self._state.memory
        sizes = {v.name: v.size for v in function.variables.values() if v.space == "local"}
        sizes.update({p.name: 8 * len(p.words) for p in context.graph.addressed_parameters})
        for name, size in sizes.items():
            if (key := (name, context.stack_top)) not in self._addresses:
                is_array = name in function.variables and not name.startswith(FRAME_PREFIX)
                label, ctype = (
                    self._state.program.declaration(function.variables[name]) if is_array else (name, _LOCALS)
                )
                region = memory.add(label, ctype, "local", size, start=context.stack_top)
                self._addresses[key] = np.array([region.address])
            context.local_addresses[name] = self._addresses[key]
            context.stack_top += padded(size)
        memory.reserve_stack(context.stack_top)
        return context

    def _enter(self, context: CallContext, lanes: Array, caller: Frame | None, words: list[Array]) -> Frame:
        frame = Frame(self._state, context, context.graph.blocks[0], lanes, caller)
        frame.update(zip(context.parameters, words, strict=False))
        return frame

    def _spill(self, frame: Frame) -> None:
        for parameter in frame.context.graph.addressed_parameters:
            for index, word in enumerate(parameter.words):
                address = frame.context.local_addresses[parameter.name] + 8 * index
                taints = [frame.taint_of([word.key])]
                self._state.memory.store(frame.accessor, _SPILL, address, [frame[word.key]], taints)


def _keys_of_call(call: Instruction) -> tuple[list[str], Operand, list[str]]:
    results, target, arguments = call_parts(call)
    return [*registers(results)], target, [*registers(arguments)]


def _hand_over(source: Frame, source_key: str, target: Frame, target_key: str) -> None:
    """Moves a taint into a call, or out of it."""
    if source.state.taints.registers:
        target.set_taint([target_key], source.taint_of([source_key]))
        source.set_taint([source_key], None)


def _only_returns(block: Block) -> bool:
    while (
        not block.body
        and not block.is_latch
        and len(block.successors) == 1
        and (not block.end or block.end.opcode == "bra")
    ):
        block = block.successors[0]
    return not block.body and block.end is not None and block.end.opcode == "ret"
