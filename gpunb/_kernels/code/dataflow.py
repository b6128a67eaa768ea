"""Which registers an instruction reads and writes."""

from collections.abc import Callable, Iterable, Iterator

from gpunb._kernels.code.ptx import (
    LOCAL_ARRAY_PREFIX,
    Address,
    Function,
    Group,
    Instruction,
    Operand,
    Parameter,
    Register,
    Symbol,
)

#: The flag that ``add.cc`` sets and ``addc`` reads.
CARRY = Register("%carry:1")

_NO_RESULT = {"bra", "bar", "barrier", "nanosleep", "cp"}
_OWN_REGISTERS = ("%tid", "%ctaid", "%lane", "%warpid", "%clock", "%globaltimer")


def registers(operands: Iterable[Operand | None]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, Register):
            yield operand.key
        elif isinstance(operand, Group):
            yield from registers(operand.items)
        elif isinstance(operand, Address):
            yield from registers([operand.base])
        elif isinstance(operand, Parameter):
            yield from registers(operand.words)


def call_parts(call: Instruction) -> tuple[tuple[Operand, ...], Operand, tuple[Operand, ...]]:
    """The results, target and arguments of a ``call``."""
    first, *rest = call.operands
    results = first.items if isinstance(first, Group) else ()
    target, *rest = rest if isinstance(first, Group) else call.operands
    return results, target, rest[0].items if rest and isinstance(rest[0], Group) else ()


def reads_and_writes(instruction: Instruction) -> tuple[set[str], set[str]]:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode == "call":
        results, target, arguments = call_parts(instruction)
        return set(registers([target, *arguments])), set(registers(results))
    if opcode == "st" and isinstance(place := operands[0], Address) and isinstance(place.base, Parameter):
        words = set(registers([place.base]))
        # A struct is filled field by field, so each store keeps the rest.
        return set(registers(operands[1:])) | (words if place.offset or len(words) > 1 else set()), words
    outputs = 0 if opcode in _NO_RESULT and "red" not in instruction.modifiers else 1
    if operands and isinstance(operands[0], Address):
        outputs = 0
    reads = set(registers([*operands[outputs:], instruction.guard]))
    writes = set(registers(operands[:outputs]))
    if opcode in ("addc", "subc", "madc"):
        reads.add(CARRY.key)
    if "cc" in instruction.modifiers:
        writes.add(CARRY.key)
    return reads, writes


def stack_slot(instruction: Instruction) -> str | None:
    """Names the local variable that a load or store plainly accesses."""
    for operand in instruction.operands:
        match operand:
            case Address(Register(key), offset) if key.startswith("%SP@"):
                return f"stack+{offset}"
            case Address(Symbol(name, offset)) if name.startswith(LOCAL_ARRAY_PREFIX):
                return f"{name}+{offset}"
    return None


def is_copy(instruction: Instruction) -> bool:
    return instruction.opcode == "mov" or "param" in instruction.modifiers or bool(stack_slot(instruction))


def flow_of_values(instruction: Instruction) -> tuple[set[str], set[str]]:
    """As ``reads_and_writes``, with variables on the stack taken for registers."""
    reads, writes = reads_and_writes(instruction)
    if slot := stack_slot(instruction):
        (writes if instruction.opcode == "st" else reads).add(slot)
    return reads, writes


def influenced_by(source: Instruction, instructions: Iterable[Instruction]) -> set[str]:
    """The registers that ``instructions``, run in any order, can compute from the result of ``source``."""
    return closure(reads_and_writes(source)[1], list(map(flow_of_values, instructions)))


def closure(sources: set[str], effects: list[tuple[set[str], set[str]]]) -> set[str]:
    """``sources``, and what ``effects`` write after reading any of those."""
    influenced, known = set(sources), -1
    while known < (known := len(influenced)):
        for reads, writes in effects:
            if not influenced.isdisjoint(reads):
                influenced |= writes
    return influenced


def varying_registers(function: Function, is_kernel: bool) -> set[str]:
    """Those that are likely to differ between threads that run together."""
    sources = set() if is_kernel else set(registers(function.parameters))
    effects = {each: flow_of_values(each) for each in function.instructions}
    for each, (_, writes) in effects.items():
        is_loaded = any(isinstance(operand, Address) for operand in each.operands) and not is_copy(each)
        names = (operand.name for operand in each.operands if isinstance(operand, Symbol))
        if is_loaded or each.opcode == "call" or any(name.startswith(_OWN_REGISTERS) for name in names):
            sources |= writes
    return closure(sources, list(effects.values()))


def steady_in(loop: Iterable[Instruction]) -> Callable[[str], bool]:
    """Tells the registers that are the same in each turn of a loop, for as long as memory is."""
    effects = [flow_of_values(instruction) for instruction in loop]
    changing = {key for _, writes in effects for key in writes}
    while True:
        still = {key for reads, writes in effects if reads & changing for key in writes}
        if still == changing:
            return lambda key: key not in changing
        changing = still
