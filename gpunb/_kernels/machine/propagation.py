"""How each instruction passes on the taints of its operands. See ``taints``."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from gpunb._kernels.code.dataflow import reads_and_writes, registers
from gpunb._kernels.code.flow import MATRIX_OPCODES
from gpunb._kernels.code.ptx import Address, Group, Instruction, Parameter, Register
from gpunb._kernels.errors import CannotContinue
from gpunb._kernels.machine.frames import Action, Frame
from gpunb._kernels.machine.work import Cost


class Step(NamedTuple):
    """An instruction as the interpreter runs it. A step with none looks after the taints itself."""

    run: Action
    line: int
    instruction: Instruction | None = None
    reads: Set[str] = frozenset()
    writes: Set[str] = frozenset()


def run_steps(frame: Frame, steps: Sequence[Step]) -> None:
    tainted, line = frame.state.taints.keys_at[frame.context.depth], 0
    try:
        for run, line, instruction, reads, writes in steps:  # noqa: B007
            if tainted and instruction and not (tainted.isdisjoint(reads) and tainted.isdisjoint(writes)):
                _propagate(frame, instruction, reads, writes)
            run(frame)
    except CannotContinue:
        frame.state.line = line or frame.context.line
        raise


def _propagate(frame: Frame, instruction: Instruction, reads: Set[str], writes: Set[str]) -> None:
    """Comes before the instruction runs. Loads and stores carry the taints of their values themselves."""
    frame.state.work.add(Cost.TAINT, frame.lanes.size)
    operands = instruction.operands
    places = [o for o in operands if isinstance(o, Address) and not isinstance(o.base, Parameter)]
    if places:
        frame.act_on(registers(places) if instruction.opcode == "st" else reads)
        frame.set_taint(writes, None)
    elif instruction.opcode == "selp" and isinstance(test := operands[3], Register):
        first, second = (frame.taint_of(registers([operand])) for operand in operands[1:3])
        chosen = np.where(
            frame[test.key] != test.negated, 0 if first is None else first, 0 if second is None else second
        )
        taint = np.broadcast_to(chosen, frame.lanes.shape)
        frame.set_taint(writes, frame.state.taints.combine(frame.lanes, taint, frame.taint_of([test.key])))
    else:
        frame.set_taint(writes, frame.taint_of(reads))


def act_on_operands(frame: Frame, instruction: Instruction) -> None:
    """For a branch, or a meeting whose outcome all its threads share."""
    if instruction.opcode in ("bra", "ret"):
        frame.act_on([instruction.guard.key] if instruction.guard else ())
        return
    reads, writes = reads_and_writes(instruction)
    if instruction.opcode == "shfl":  # The value itself goes to another thread, with its taint.
        frame.act_on(registers(instruction.operands[2:]))
    elif instruction.opcode in MATRIX_OPCODES:  # So do those of a matrix.
        frame.act_on(registers(o for o in instruction.operands if not isinstance(o, Group)))
    else:
        frame.act_on(reads)
        frame.set_taint(writes, None)
