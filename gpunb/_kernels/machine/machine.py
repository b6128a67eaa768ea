"""The scheduler: always runs the threads that are furthest behind, so that those which parted meet again."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.code.flow import MATRIX_OPCODES, Block
from gpunb._kernels.code.program import Program, is_block_barrier, is_handoff
from gpunb._kernels.code.ptx import Instruction
from gpunb._kernels.errors import CannotContinue, WaitsForLaterBlocks
from gpunb._kernels.isa.operands import unsupported
from gpunb._kernels.machine.barriers import BlockBarriers
from gpunb._kernels.machine.calls import Calls
from gpunb._kernels.machine.coverage import CoverageCounter
from gpunb._kernels.machine.frames import Frame
from gpunb._kernels.machine.log import Log
from gpunb._kernels.machine.propagation import act_on_operands, run_steps
from gpunb._kernels.machine.queue import ReadyQueue
from gpunb._kernels.machine.state import LaunchState
from gpunb._kernels.machine.steps import Translation, translate_from
from gpunb._kernels.machine.warps import WarpPrimitives
from gpunb._kernels.machine.work import Cost
from gpunb._kernels.shape import LaunchShape
from gpunb._reports.kernel import CodeCoverage, SourceLine

MAX_ITERATIONS = 1_000_000
MAX_FRUITLESS_POLLS = 10_000
_POLLS_BEFORE_WIDENING = 50
_POLLS_BEFORE_DEADLOCK = 100
#: Any loop may be waiting for another thread, so each gives way this often.
_ITERATIONS_IN_A_TURN = 1024
_BLOCKS_BETWEEN_TICKS = 16


class Machine(LaunchState):
    def __init__(
        self,
        program: Program,
        shape: LaunchShape,
        log: Log,
        traced_block: int,
        tick: Callable[[float], None],
        contrary: bool = False,
    ) -> None:
        """``tick`` is often given the work done since. It may end the run by raising ``CannotContinue``.

        A ``contrary`` run shows what holds only by luck of the usual order: atomics go from the highest
        thread down, and threads let all others pass before they fence.
        """
        super().__init__(program, shape, log, traced_block, contrary)
        self._contrary = contrary
        self._queue = ReadyQueue(self)
        self._counter = CoverageCounter()
        self._calls = Calls(self, self._queue)
        self._tick = tick

    def run(self, blocks: range, could_widen: bool) -> None:
        """If the caller ``could_widen`` the batch, a stall raises ``WaitsForLaterBlocks``."""
        self._could_widen = could_widen
        self.start_batch(blocks)
        self._barriers = BlockBarriers(self, self._queue)
        self._warps = WarpPrimitives(self, self._queue)
        self._giving_way: list[Frame] = []
        self._has_let_pass = np.zeros(self.threads.count, bool)
        self._iterations: Counter[Block] = Counter()
        self._changes_at_latch: dict[Block, int] = {}
        self._fruitless_polls = 0, 0
        self._queue.add(self._calls.start_kernel())
        while self._queue.places:
            self._advance(self._queue.pop())
            if not self._queue.places:
                self._unblock()
        self.tracer.end_batch()

    def coverage(self) -> CodeCoverage:
        return self._counter.coverage(self.program.sites, self.program.module.files)

    def lines_run(self) -> frozenset[SourceLine]:
        numbers = {each.line for block in self._counter.blocks_run for each in block.instructions}
        return frozenset(map(self.program.module.files.locate, numbers))

    def take_work(self) -> float:
        """That done since the last call."""
        work, self.work.total = self.work.total, 0
        return work

    def close(self) -> None:
        """Its parts refer to each other, and hold the caller's arrays and far larger records of them."""
        for region in self.memory.regions.values():
            region.buffer.history = None
        vars(self.order).clear()
        vars(self).clear()

    def _advance(self, frame: Frame) -> None:
        """Runs a frame until it has to wait, splits, or is no longer the furthest behind."""
        while True:
            if self._contrary and self._lets_others_pass(frame):
                self.threads.held_back[frame.lanes] = True
                self._giving_way.append(frame)
                return
            block = self._run_body(frame)
            end = block.end
            if end and self.taints.registers and end.opcode != "call":
                act_on_operands(frame, end)
            if end and end.opcode != "bra":
                self._finish_block(frame, end)
                return
            target = block.successors[0]
            if end and end.guard:
                holds = frame[end.guard.key]
                if 0 < (count := np.count_nonzero(holds)) < holds.size:
                    self._fork(frame, holds != end.guard.negated)
                    return
                target = block.successors[bool(count) == end.guard.negated]
            self._queue.jump(frame, target)
            if block.is_latch and self._should_give_way(block):
                self.threads.held_back[frame.lanes] |= bool(self._queue.places)
                self._giving_way.append(frame)
                return
            if self._queue.places and self._queue.places[0] <= frame.place:
                self._queue.add(frame)
                return

    def _run_body(self, frame: Frame) -> Block:
        """Returns the block at whose end the frame then stands."""
        translation: Translation | None = frame.block.translation
        if translation is None:
            name = frame.context.graph.function.name
            translation = frame.block.translation = translate_from(frame.block, name, self.program)
        blocks, steps = translation
        run_steps(frame, steps)
        block = frame.block = blocks[-1]
        self.line = block.line or frame.context.line
        self.clock += 1
        self.work.add(Cost.STEP, frame.lanes.size, len(steps))
        self.work.add(Cost.JUMP, 0)
        self._counter.blocks_run.update(blocks)
        if block.enters:
            self._counter.enter_loop(block.enters)
        elif block.is_latch:
            self._counter.repeat_loop(block)
        if not self.clock % _BLOCKS_BETWEEN_TICKS:
            self._tick(self.take_work())
        return block

    def _finish_block(self, frame: Frame, end: Instruction) -> None:
        if end.opcode == "call":
            self.work.add(Cost.CALL, 0)
            self._calls.call(frame, end)
        elif end.opcode == "ret" and (caller := self._calls.leave(frame)) is not None:
            self._queue.resume(caller)
        elif end.opcode in ("ret", "exit"):
            if end.opcode == "exit":
                self._queue.note_return(frame.lanes, frame.line)
            self.threads.exited[frame.lanes] = True
        elif end.opcode == "trap":
            self._queue.abort(frame, "runs `__trap()`")
        elif "cluster" in end.modifiers:
            raise unsupported(end)
        elif is_block_barrier(end):
            self.work.add(Cost.MEETING, frame.lanes.size)
            self._barriers.arrive(frame)
        else:
            self.work.add(Cost.PRODUCT if end.opcode in MATRIX_OPCODES else Cost.MEETING, frame.lanes.size)
            self._warps.arrive(frame)

    def _fork(self, frame: Frame, taken: Array) -> None:
        self.work.add(Cost.FORK, frame.lanes.size)
        parts = frame.split(taken, ~taken)
        self.absence.note_fork(frame.line, frame.block, frame.context.graph, parts[0].lanes, parts[1].lanes)
        for part, target in zip(parts, frame.block.successors, strict=True):
            self._queue.jump(part, target)
            self._queue.add(part)

    def _lets_others_pass(self, frame: Frame) -> bool:
        if not any(map(is_handoff, frame.block.body)):
            return False
        done = self._has_let_pass[frame.lanes].any()
        self._has_let_pass[frame.lanes] = not done
        return not done

    def _should_give_way(self, latch: Block) -> bool:
        memory = self.memory
        self._iterations[latch] += 1
        if self._iterations[latch] > MAX_ITERATIONS:
            raise CannotContinue(
                f"A loop passed the limit of {MAX_ITERATIONS:,} iterations.",
                "If it does end, check a smaller input.",
            )
        waits = memory.polled and self._changes_at_latch.get(latch) == memory.changes
        self._changes_at_latch[latch], memory.polled = memory.changes, False
        if waits:
            # A loop that reads new data, say for an atomicMax that seldom wins, is at work.
            (polls, then), activity = self._fruitless_polls, memory.changes + memory.plain_reads
            self._fruitless_polls = polls + 1 if then == activity else 0, activity
            if polls > _POLLS_BEFORE_DEADLOCK and self.phases.break_stalled():
                self._fruitless_polls = 0, 0
            if self._could_widen and polls > _POLLS_BEFORE_WIDENING:
                raise WaitsForLaterBlocks
            if polls > MAX_FRUITLESS_POLLS:
                raise CannotContinue(
                    f"A loop passed the limit of {MAX_FRUITLESS_POLLS:,} looks at a value that no"
                    " thread changes.",
                    "Look for a flag that is never set or a lock that is never freed. A block can wait for"
                    " a later one only if all of them fit on the GPU at once.",
                )
        elif not self._iterations[latch] % _ITERATIONS_IN_A_TURN:
            self._fruitless_polls = 0, 0  # The others may be waiting for what this loop computes.
            return True
        return waits

    def _unblock(self) -> None:
        """No thread can move. Opens what may open, and failing that what never would."""
        self._warps.release()
        if not self._queue.places:
            busy = self._blocks_with(self._giving_way)
            in_warp_calls = self._blocks_with(self._warps.waiters())
            counted = self._blocks_with(self._barriers.counted_waiters())
            self._barriers.release(~(busy | in_warp_calls | counted))
            if in_warp_calls.any() or counted.any():
                self._warps.release(~busy)
                self._barriers.break_counted(~busy & ~in_warp_calls)
        while self._giving_way:
            self._queue.add(self._giving_way.pop())

    def _blocks_with(self, frames: list[Frame]) -> Array:
        flags = np.zeros(len(self.threads.blocks), bool)
        for frame in frames:
            flags[self.threads.block_of[frame.lanes]] = True
        return flags
