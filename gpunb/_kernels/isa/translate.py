"""Translates a block's instructions into Python closures, once."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gpunb._kernels.code.dataflow import reads_and_writes
from gpunb._kernels.code.flow import Block
from gpunb._kernels.code.program import Program
from gpunb._kernels.code.ptx import Instruction
from gpunb._kernels.errors import CannotContinue
from gpunb._kernels.isa import accesses, comparisons, conversions, floats, integers, moves
from gpunb._kernels.isa.operands import Step, unsupported, writer

if TYPE_CHECKING:
    from gpunb._kernels.machine.frames import Frame

#: Dead registers are dropped this often, which keeps the working set in the processor's cache.
_INSTRUCTIONS_BETWEEN_DROPS = 16


def _active_mask(instruction: Instruction) -> Step:
    write = writer(instruction.operands[0])
    return lambda frame: write(frame, frame.machine.threads.warp_masks(frame.lanes))


_TRANSLATORS: dict[str, Callable[[Instruction], Step]] = {
    "mov": moves.move,
    "cvta": moves.convert_address,
    "isspacep": moves.test_address_space,
    "cvt": conversions.translate,
    "setp": comparisons.set_predicate,
    "set": comparisons.set_value,
    "selp": comparisons.select,
    "slct": comparisons.select,
    "membar": accesses.fence,
    "fence": accesses.fence,
    "activemask": _active_mask,
}
_ACCESSES: dict[str, Callable[[Instruction, Program], Step]] = {
    "ld": accesses.load,
    "ldu": accesses.load,
    "st": accesses.store,
    "atom": accesses.atomic,
    "red": accesses.atomic,
    "cp": accesses.copy_asynchronously,
}
#: They change timing, and nothing else.
_HINTS = {"nanosleep", "prefetch", "prefetchu", "pmevent"}


def translate_block(block: Block, program: Program) -> list[tuple[Step, int]]:
    """Steps, each with its line."""
    steps = []
    last_use = {
        key: index for index, each in enumerate(block.body) for keys in reads_and_writes(each) for key in keys
    }
    dead: dict[int, list[str]] = {}
    for key, index in last_use.items():
        if key not in block.live_at_end:
            dead.setdefault(min(index | _INSTRUCTIONS_BETWEEN_DROPS - 1, len(block.body) - 1), []).append(key)
    for index, instruction in enumerate(block.body):
        if instruction.opcode not in _HINTS:
            steps.append((_translate(instruction, program), instruction.line))
        if index in dead:
            steps.append((_drop(dead[index]), instruction.line))
    return steps


def _translate(instruction: Instruction, program: Program) -> Step:
    try:
        if instruction.opcode in _ACCESSES:
            return _ACCESSES[instruction.opcode](instruction, program)
        if instruction.opcode in _TRANSLATORS:
            return _TRANSLATORS[instruction.opcode](instruction)
        is_float = any(map(floats.is_float, instruction.modifiers))
        return floats.translate(instruction) if is_float else integers.translate(instruction)
    except CannotContinue as error:
        return _fail(error)
    except (LookupError, ValueError, StopIteration):  # A form of it with other operands or modifiers.
        return _fail(unsupported(instruction))


def _fail(error: CannotContinue) -> Step:
    """An instruction that cannot be run matters only once a thread gets to it."""
    reason, advice = str(error), error.advice

    def step(frame: "Frame") -> None:
        raise CannotContinue(reason, advice)

    return step


def _drop(keys: list[str]) -> Step:
    def step(frame: "Frame") -> None:
        for key in keys:
            frame.pop(key, None)

    return step
