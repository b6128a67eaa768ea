"""Translates a block's instructions into Python closures, once."""

from collections import defaultdict
from collections.abc import Callable, Set
from typing import NamedTuple

from gpunb._kernels.code.dataflow import reads_and_writes
from gpunb._kernels.code.flow import Block
from gpunb._kernels.code.program import Program, is_handoff
from gpunb._kernels.code.ptx import Address, Group, Instruction, Parameter
from gpunb._kernels.errors import CannotContinue
from gpunb._kernels.isa.operands import reader, unsupported, writer
from gpunb._kernels.isa.translate import translate
from gpunb._kernels.machine import image_steps, memory_steps, phase_steps
from gpunb._kernels.machine.frames import Action, Frame
from gpunb._kernels.machine.propagation import Step
from gpunb._kernels.machine.uniform import UniformSteps

#: Dead registers are dropped this often, which keeps the working set in the processor's cache.
_STEPS_BETWEEN_DROPS = 16


def _active_mask(instruction: Instruction, program: Program) -> Action:
    write = writer(instruction.operands[0])
    return lambda frame: write(frame, frame.state.threads.warp_masks(frame.lanes))


def _test_address_space(instruction: Instruction, program: Program) -> Action:
    space = instruction.modifiers[0].partition("::")[0]
    write, read = writer(instruction.operands[0]), reader(instruction.operands[1], "s64")
    return lambda frame: write(frame, frame.state.memory.is_in(space, read(frame)))


def _copy(instruction: Instruction, program: Program) -> Action:
    if instruction.modifiers[:3] == ("async", "mbarrier", "arrive"):
        return phase_steps.track_copies(instruction)
    return memory_steps.copy_asynchronously(instruction, program)


#: These need more than registers.
_TRANSLATORS: dict[str, Callable[[Instruction, Program], Action]] = {
    "ld": memory_steps.load,
    "ldu": memory_steps.load,
    "st": memory_steps.store,
    "atom": memory_steps.atomic,
    "red": memory_steps.atomic,
    "cp": _copy,
    "mbarrier": phase_steps.mbarrier,
    "tex": image_steps.fetch_texel,
    "suld": image_steps.access_surface,
    "sust": image_steps.access_surface,
    "membar": memory_steps.fence,
    "fence": memory_steps.fence,
    "activemask": _active_mask,
    "isspacep": _test_address_space,
}
#: These change timing, and nothing else.
_HINTS = {"nanosleep", "prefetch", "prefetchu", "pmevent"}


class Translation(NamedTuple):
    """A block, and those that it runs straight into."""

    blocks: list[Block]
    steps: list[Step]


def translate_from(block: Block, function: str, program: Program) -> Translation:
    blocks = [block]
    while _runs_straight_on(blocks[-1]):
        blocks.append(blocks[-1].successors[0])
    body = [each for part in blocks for each in part.body if each.opcode not in _HINTS]
    steps = _gathered(body, program.varying_registers[function], blocks[-1].live_at_end, program)
    return Translation(blocks, _with_drops(steps, blocks[-1].live_at_end))


def _runs_straight_on(block: Block) -> bool:
    """Whether the scheduler has nothing to do between a block and the next."""
    if (
        len(block.successors) != 1
        or (block.end and block.end.opcode != "bra")
        or block.is_latch
        or block.enters
    ):
        return False
    (following,) = block.successors
    return following.is_sequel and not following.return_line and not any(map(is_handoff, following.body))


def _gathered(body: list[Instruction], varying: Set[str], live: Set[str], program: Program) -> list[Step]:
    """Moves each instruction on shared values up to the others of its kind, where nothing is in the way."""
    parts: list[Step | UniformSteps] = []
    group, passed_reads, passed_writes = None, set[str](), set[str]()
    for instruction in body:
        reads, writes = reads_and_writes(instruction)
        run, can_run = _translate(instruction, program)
        step = Step(run, instruction.line, instruction, reads, writes)
        if not (can_run and _is_pure(instruction) and varying.isdisjoint(reads | writes)):
            parts.append(step)
            passed_reads |= reads
            passed_writes |= writes
            continue
        if not group or (reads | writes) & passed_writes or writes & passed_reads:
            parts.append(group := UniformSteps())
            passed_reads, passed_writes = set(), set()
        group.add(step)
    steps, needed = [], set(live)
    for part in reversed(parts):
        if isinstance(part, UniformSteps):
            part.outputs = part.writes & needed
            whole = Step(part, part.steps[0].line, None, {*part.inputs})
            part = whole if len(part.steps) > 1 else part.steps[0]
        steps.append(part)
        needed |= part.reads
    return steps[::-1]


def _is_pure(instruction: Instruction) -> bool:
    """Whether its result follows from registers and symbols alone."""
    match instruction.opcode, instruction.operands:
        case "ld", (_, Address(Parameter()), *_):
            return True
    return instruction.opcode not in _TRANSLATORS and not any(
        isinstance(each, Parameter | Group) for each in instruction.operands
    )


def _with_drops(steps: list[Step], live: Set[str]) -> list[Step]:
    last_use = {key: index for index, step in enumerate(steps) for key in step.reads | step.writes}
    dead: dict[int, list[str]] = defaultdict(list)
    for key in last_use.keys() - live:
        dead[min(last_use[key] | _STEPS_BETWEEN_DROPS - 1, len(steps) - 1)].append(key)
    return [
        each
        for index, step in enumerate(steps)
        for each in ([step, Step(_drop(dead[index]), step.line)] if index in dead else [step])
    ]


def _translate(instruction: Instruction, program: Program) -> tuple[Action, bool]:
    """With whether it can be run."""
    try:
        if instruction.opcode in _TRANSLATORS:
            return _TRANSLATORS[instruction.opcode](instruction, program), True
        return translate(instruction), True
    except CannotContinue as error:
        return _fail(error), False
    except (LookupError, ValueError, StopIteration):  # A form of it with other operands or modifiers.
        return _fail(unsupported(instruction)), False


def _fail(error: CannotContinue) -> Action:
    """An instruction that cannot be run matters only once a thread gets to it."""
    reason, advice = str(error), error.advice

    def step(frame: Frame) -> None:
        raise CannotContinue(reason, advice)

    return step


def _drop(keys: list[str]) -> Action:
    def step(frame: Frame) -> None:
        for key in keys:
            frame.pop(key, None)
        if tainted := frame.state.taints.keys_at[frame.context.depth]:
            frame.set_taint(tainted.intersection(keys), None)

    return step
