"""Barriers across a block: who waits where, whether that is allowed, and letting them go."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.code.ptx import Instruction
from gpunb._kernels.isa.operands import reader, writer
from gpunb._kernels.machine.absence import verb
from gpunb._kernels.machine.frames import Frame
from gpunb._kernels.machine.knowledge import Knowledge
from gpunb._kernels.machine.log import LaneGroup
from gpunb._kernels.machine.queue import ReadyQueue
from gpunb._kernels.machine.state import LaunchState
from gpunb._kernels.machine.threads import NEVER
from gpunb._kernels.shape import WARP_SIZE

_ABSENT = -1


@dataclass(frozen=True)
class _BarrierInstance:
    """A barrier's identity: the chain of calls, the instruction, its number, and the loops' iterations."""

    place: tuple[int, ...]
    number: int
    iterations: tuple[int, ...]
    line: int
    call_lines: tuple[int, ...]

    def party(self, lanes: Array) -> LaneGroup:
        callers = [line for line in reversed(self.call_lines) if line != self.line]
        action = f"wait at line {self.line}" + "".join(f", called from line {line}" for line in callers[:2])
        action += f" at barrier number {self.number}" * bool(self.number)
        if self.iterations:
            action += f" in iteration {'.'.join(str(count + 1) for count in self.iterations)}"
        return LaneGroup(lanes, verb(lanes, action), (self.line, *callers))


@dataclass
class _CountedBarrier:
    """One use of a barrier that names how many threads it waits for."""

    expected: int
    pool: Knowledge = field(default_factory=Knowledge)
    arrived: list[Array] = field(default_factory=list)
    waiting: list[Frame] = field(default_factory=list)


def _inputs(instruction: Instruction) -> tuple[int, int]:
    """Where the barrier's number and thread count lie among the operands."""
    reduces = "red" in instruction.modifiers
    return int(reduces), len(instruction.operands) - reduces


class BlockBarriers:
    def __init__(self, state: LaunchState, queue: ReadyQueue) -> None:
        self._state = state
        self._queue = queue
        self._threads = state.threads
        self._waiting: list[tuple[Frame, int]] = []
        self._counted: dict[tuple[int, int], _CountedBarrier] = {}

    def arrive(self, frame: Frame) -> None:
        assert frame.block.end
        start, stop = _inputs(frame.block.end)
        if stop - start == 1:
            self._waiting.append((frame, self._state.clock))
            return
        number, expected = (
            spread(reader(o, "u32")(frame), frame.lanes.size) for o in frame.block.end.operands[start:stop]
        )
        keys = self._threads.block_of[frame.lanes] << 8 | number & 0xFF
        choices = [keys == key for key in np.unique(keys)]
        for chosen, part in zip(choices, frame.split(*choices), strict=True):
            self._arrive_counted(part, divmod(int(keys[chosen][0]), 256), int(expected[chosen][0]))

    def counted_waiters(self) -> list[Frame]:
        return [frame for counted in self._counted.values() for frame in counted.waiting]

    def release(self, stuck: Array) -> None:
        """``stuck`` flags the blocks in which no thread can move until a barrier opens."""
        threads = self._threads
        arrivals, waiting = [], []
        for frame, time in self._waiting:
            going = stuck[threads.take(threads.block_of, frame.lanes)]
            if going.all():
                arrivals.append((frame, time))
            elif going.any():
                leaving, staying = frame.split(going, ~going)
                arrivals.append((leaving, time))
                waiting.append((staying, time))
            else:
                waiting.append((frame, time))
        self._waiting = waiting
        if not arrivals:
            return
        frames = [frame for frame, _ in arrivals]
        counts = sum(
            np.bincount(threads.take(threads.block_of, f.lanes), minlength=stuck.size) for f in frames
        )
        passing = np.asarray(counts) > 0
        meetings, meeting_of = self._identify(frames)
        if len(meetings) > 1 or np.sum(counts) < passing.sum() * threads.per_block:
            self._judge(arrivals, meetings, meeting_of, passing)
        self._state.log.regroup(passing, meeting_of)
        self._state.tracer.barrier(passing, lambda block: list(self._parties(block, meetings, meeting_of)))
        self._state.order.pass_barrier(passing)
        threads.held_back &= ~passing[threads.block_of]
        self._let_go(frames)

    def break_counted(self, stuck: Array) -> None:
        """Opens barriers that wait for more threads than will ever come."""
        for key, counted in list(self._counted.items()):
            if stuck[key[0]] and counted.waiting:
                lanes, line = np.sort(np.concatenate(counted.arrived)), counted.waiting[0].line
                action = f"wait at line {line} for {counted.expected} threads, and no more arrive"
                if not self._state.log.diverged[key[0]]:
                    self._state.log.divergence([LaneGroup(lanes, verb(lanes, action), (line,))], "counted")
                self._state.log.derail(key[0])
                self._open_counted(key)

    def _arrive_counted(self, frame: Frame, key: tuple[int, int], expected: int) -> None:
        counted = self._counted.setdefault(key, _CountedBarrier(expected))
        counted.arrived.append(frame.lanes)
        self._state.order.handoffs.arrive(frame.lanes, counted.pool)
        assert frame.block.end
        if "arrive" in frame.block.end.modifiers:
            self._queue.resume(frame)
        else:
            counted.waiting.append(frame)
        # The hardware counts a short warp as a whole one.
        whole = self._threads.masks_by_warp(np.concatenate(counted.arrived)) == self._threads.existing
        if whole.sum() * WARP_SIZE >= counted.expected:
            self._open_counted(key)

    def _open_counted(self, key: tuple[int, int]) -> None:
        counted = self._counted.pop(key)
        handoffs = self._state.order.handoffs
        pooled = handoffs.numbered([counted.pool])
        for frame in counted.waiting:
            handoffs.learn(frame.lanes, pooled)
        self._let_go(counted.waiting)

    def _let_go(self, frames: list[Frame]) -> None:
        threads = self._threads
        voting = [(frame, end) for frame in frames if (end := frame.block.end) and "red" in end.modifiers]
        votes, voters = np.zeros((2, len(threads.blocks)), np.uint32)
        for frame, end in voting:
            blocks = threads.block_of[frame.lanes]
            voters += np.bincount(blocks, minlength=votes.size).astype(np.uint32)
            ayes = blocks[spread(reader(end.operands[-1], "pred")(frame), blocks.size)]
            votes += np.bincount(ayes, minlength=votes.size).astype(np.uint32)
        for frame, end in voting:
            outcome = (
                votes if "popc" in end.modifiers else votes == voters if "and" in end.modifiers else votes > 0
            )
            writer(end.operands[0])(frame, outcome[threads.block_of[frame.lanes]])
        for frame in frames:
            self._queue.resume(frame)

    def _identify(self, frames: list[Frame]) -> tuple[list[_BarrierInstance], Array]:
        """The different meetings, and each lane's."""
        numbers: dict[_BarrierInstance, int] = {}
        meeting_of = np.full(self._threads.count, _ABSENT)
        for frame in frames:
            end = frame.block.end
            assert end
            columns = [reader(end.operands[_inputs(end)[0]], "u32")(frame), *_iterations(frame)]
            rows, which = [[int(column[0]) for column in columns]], np.zeros(1, int)
            if any(column.size > 1 and (column != column[0]).any() for column in columns):
                table = np.stack(np.broadcast_arrays(*columns), 1)
                table, which = np.unique(table, axis=0, return_inverse=True)
                rows = table.tolist()
            meetings = [
                _BarrierInstance(frame.place, number, tuple(turns), frame.line, frame.context.call_lines)
                for number, *turns in rows
            ]
            meeting_of[frame.lanes] = np.array([numbers.setdefault(m, len(numbers)) for m in meetings])[
                which.ravel()
            ]
        return list(numbers), meeting_of

    def _parties(
        self, block: int, meetings: list[_BarrierInstance], meeting_of: Array
    ) -> Iterator[LaneGroup]:
        lanes = self._threads.lanes_of(block)
        for number in np.unique(meeting_of[lanes]).tolist():
            if number != _ABSENT:
                yield meetings[number].party(lanes[meeting_of[lanes] == number])

    def _judge(
        self,
        arrivals: list[tuple[Frame, int]],
        meetings: list[_BarrierInstance],
        meeting_of: Array,
        passing: Array,
    ) -> None:
        threads, log, absence = self._threads, self._state.log, self._state.absence
        first_arrival = np.full(passing.size, NEVER)
        for frame, time in reversed(arrivals):
            first_arrival[threads.block_of[frame.lanes]] = time
        by_block = meeting_of.reshape(passing.size, -1)
        absent = by_block == _ABSENT
        returned = absence.returned(threads.lanes, first_arrival[threads.block_of]).reshape(by_block.shape)
        skipped = absent & ~returned
        lowest, highest = np.where(absent, len(meetings), by_block).min(1), by_block.max(1)
        diverging = passing & ((lowest != highest) | skipped.any(1))
        suspects = np.flatnonzero(~log.diverged & (diverging | passing & absent.any(1)))
        # Blocks mostly go wrong alike, and one of each sort is enough.
        lines = np.array([meeting.line for meeting in meetings])
        return_lines = (threads.return_line.reshape(by_block.shape) * returned).max(1)
        sorts = np.stack(
            [lines[lowest[suspects]], lines[highest[suspects]], diverging[suspects], return_lines[suspects]],
            1,
        )
        for block in np.sort(suspects[np.unique(sorts, axis=0, return_index=True)[1]]).tolist():
            lanes = threads.lanes_of(block)
            waiters = list(self._parties(block, meetings, meeting_of))
            parties = [*waiters, *absence.returners(lanes[returned[block]])]
            if not diverging[block]:
                log.early_exit(parties)
                continue
            if skipped[block].any():
                parties.append(absence.skippers(lanes[skipped[block]], int(waiters[0].lanes[0]), "skip it"))
            one, other = meetings[lowest[block]], meetings[highest[block]]
            in_loop = (one.place == other.place and one.iterations) or one.iterations != other.iterations
            fix = "skipped in loop" if in_loop else "skipped" if one is other else "places"
            stray = waiters[1] if len(waiters) > 1 else parties[-1]
            if in_loop and absence.parted_within_a_turn(int(waiters[0].lanes[0]), int(stray.lanes[0])):
                fix = "skipped"
            log.divergence(parties, fix)
        log.diverged |= diverging


def _iterations(frame: Frame) -> Iterator[Array]:
    if frame.caller is not None:
        yield from _iterations(frame.caller)
    for counter in frame.block.counters:
        yield frame[counter.key]
