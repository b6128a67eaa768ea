"""Warp primitives.

Threads meet when all that a mask names have come to the same kind of call with that mask.
"""

from typing import TYPE_CHECKING

import numpy as np

from gpunb._kernels.arrays import Array, spread
from gpunb._kernels.code.ptx import Instruction
from gpunb._kernels.isa import collectives
from gpunb._kernels.isa.operands import items_of, reader, writer
from gpunb._kernels.machine.absence import verb
from gpunb._kernels.machine.frames import Frame
from gpunb._kernels.machine.log import Party

if TYPE_CHECKING:
    from gpunb._kernels.machine.machine import Machine


def _instruction(frame: Frame) -> Instruction:
    assert frame.block.end
    return frame.block.end


def _gather(frames: list[Frame], operand: int, type_name: str) -> Array:
    return np.concatenate(
        [spread(reader(_instruction(f).operands[operand], type_name)(f), f.lanes.size) for f in frames]
    )


def _named(frame: Frame) -> Array:
    """Each thread's mask. The old forms, such as ``__ballot``, have none, and take the threads at hand."""
    if "sync" in _instruction(frame).modifiers:
        return _gather([frame], -1, "u32")
    return frame.machine.threads.warp_masks(frame.lanes)


class _Roll:
    """Who has come to one kind of call, lane by lane, in the order of ``frames``."""

    def __init__(self, machine: "Machine", frames: list[Frame]) -> None:
        threads = machine.threads
        self.frames = frames
        self.lanes = np.concatenate([frame.lanes for frame in frames])
        self.warps, bits = threads.warp_of[self.lanes], threads.bit_of[self.lanes]
        named = np.concatenate(list(map(_named, frames))).astype(np.int64)
        self.unnamed = named & bits == 0
        self.masks = np.where(self.unnamed, bits, named)
        alike = (self.masks == self.masks[0]).all()
        self.teams = self.warps if alike else np.unique(self.warps << 32 | self.masks, return_inverse=True)[1]
        self.present = np.bincount(self.teams, bits).astype(np.int64)[self.teams]
        self.missing = self.masks & threads.existing[self.warps] & ~self.present

    def frame_of(self, position: int) -> Frame:
        return self.frames[np.searchsorted(np.cumsum([f.lanes.size for f in self.frames]), position, "right")]


def _call(roll: _Roll, line: int) -> str:
    return f"`{collectives.name_of(_instruction(roll.frames[0]))}` at line {line}"


class WarpMeetings:
    def __init__(self, machine: "Machine") -> None:
        self._machine = machine
        self._threads = machine.threads
        self._waiting: dict[str, list[Frame]] = {}
        self._arrived_at = np.zeros(machine.threads.count, np.int64)

    def waiters(self) -> list[Frame]:
        return [frame for frames in self._waiting.values() for frame in frames]

    def arrive(self, frame: Frame) -> None:
        instruction = _instruction(frame)
        collectives.require_supported(instruction)
        self._arrived_at[frame.lanes] = self._machine.clock
        roll = _Roll(self._machine, [*self._waiting.pop(instruction.mnemonic, []), frame])
        self._let_go(roll, roll.missing == 0)

    def release(self, stuck: Array | None = None) -> None:
        """Lets go those who miss only threads that have exited, or all in the blocks that are ``stuck``."""
        threads = self._threads
        for mnemonic in list(self._waiting):
            roll = _Roll(self._machine, self._waiting.pop(mnemonic))
            if stuck is None:
                going = roll.missing & ~threads.masks_by_warp(np.flatnonzero(threads.exited))[roll.warps] == 0
            else:
                going = stuck[threads.block_of[roll.lanes]]
            self._let_go(roll, going)

    def _let_go(self, roll: _Roll, going: Array) -> None:
        if not going.all():
            leaving = []
            bounds = np.cumsum([frame.lanes.size for frame in roll.frames])[:-1]
            for frame, goes in zip(roll.frames, np.split(going, bounds), strict=True):
                if goes.all():
                    leaving.append(frame)
                    continue
                if goes.any():
                    gone, frame = frame.split(goes, ~goes)
                    leaving.append(gone)
                self._waiting.setdefault(_instruction(frame).mnemonic, []).append(frame)
                self._threads.held_back[frame.lanes] = True
            if not leaving:
                return
            roll = _Roll(self._machine, leaving)
        sources = self._perform(roll)
        if roll.missing.any() or roll.unnamed.any():
            self._judge(roll, sources)
        elif sources is not roll.lanes:
            self._note_outsiders(roll, sources)
        for frame in roll.frames:
            self._machine.resume(frame)

    def _perform(self, roll: _Roll) -> Array:
        """Returns the lane that each thread took a value from."""
        instruction = _instruction(roll.frames[0])
        if instruction.opcode == "bar":
            self._machine.order.pass_warp_barrier(roll.lanes, roll.teams, roll.masks)
            return roll.lanes
        team = collectives.Teams(self._threads, roll.lanes, roll.teams, roll.present)
        results, sources = collectives.perform(
            instruction, team, lambda *operand: _gather(roll.frames, *operand)
        )
        start = 0
        for frame in roll.frames:
            for target, values in zip(items_of(_instruction(frame).operands[0]), results, strict=False):
                writer(target)(frame, values[start : start + frame.lanes.size])
            start += frame.lanes.size
        return sources

    def _note_outsiders(self, roll: _Roll, sources: Array) -> None:
        """No fault in itself, since a sum over part of a warp often drops such values."""
        threads = self._threads
        places = threads.place_in_warp[roll.lanes] + sources - roll.lanes
        if (outside := np.flatnonzero(roll.present >> places & 1 == 0)).size:
            lanes, line = (
                roll.lanes[outside[roll.warps[outside] == roll.warps[outside[0]]]],
                roll.frame_of(outside[0]).line,
            )
            action = f"{_call(roll, line)} on a thread that the block or the mask does not have"
            self._machine.log.undefined_shuffle(Party(np.sort(lanes), verb(lanes, f"call {action}"), (line,)))

    def _judge(self, roll: _Roll, sources: Array) -> None:
        threads, log, absence = self._threads, self._machine.log, self._machine.absence
        wrong = np.flatnonzero(
            ((roll.missing != 0) | roll.unnamed) & ~log.diverged[threads.block_of[roll.lanes]]
        )
        for position in wrong[np.unique(roll.teams[wrong], return_index=True)[1]].tolist():
            lane, line = int(roll.lanes[position]), roll.frame_of(position).line
            block = threads.block_of[lane]
            if log.diverged[block]:
                continue
            members = roll.teams == roll.teams[position]
            call = _call(roll, line)
            if roll.unnamed[position]:
                lanes = np.sort(roll.lanes[roll.unnamed & (roll.warps == roll.warps[position])])
                log.divergence(
                    [
                        Party(
                            lanes, verb(lanes, f"call {call} with a mask that leaves out the caller"), (line,)
                        )
                    ],
                    "mask",
                )
                log.diverged[block] = True
                continue
            lanes = np.sort(roll.lanes[members])
            callers = Party(
                lanes, verb(lanes, f"call {call} with the mask {roll.masks[position]:#010x}"), (line,)
            )
            missing = (
                lane
                - threads.place_in_warp[lane]
                + np.flatnonzero(roll.missing[position] >> np.arange(32) & 1)
            )
            returned = absence.returned(missing, self._arrived_at[lanes].min())
            parties = [callers, *absence.returners(missing[returned])]
            if not returned.all():
                parties.append(absence.skippers(missing[~returned], lane, "do not arrive"))
            # CUDA excuses threads that have exited, but a value shuffled from one is undefined.
            if returned.all() and not np.isin(sources[members], missing).any():
                log.early_exit(parties)
            else:
                log.divergence(parties, "mask")
                log.diverged[block] = True
