"""Follows each input and thread index through the code, to learn what it is used for and what it decides."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpunb._kernels.code import ptx
from gpunb._kernels.code.dataflow import call_parts
from gpunb._kernels.code.flow import Block
from gpunb._kernels.code.program import Program
from gpunb._kernels.search.function_shape import FunctionShape
from gpunb._kernels.search.inputs import Inputs, pointee
from gpunb._kernels.search.roles import InputUse, Role
from gpunb._kernels.shape import WARP_SIZE
from gpunb._reports.kernel import SourceLine

#: Inputs' names and special registers. ``~name`` is data that chose a value without being part of it.
Causes = frozenset[str]

#: Past this many instructions, calls are no longer followed.
_MAX_STEPS = 30_000
_WORK_OF_A_STEP = 25_000
_MAX_PASSES = 4
_MAX_DEPTH = 12
_NONE: Causes = frozenset()
#: Marks an address that is not a constant distance from the start of its array.
_INDEXED = "#indexed"
#: Marks a value that is computed from the number of a thread's warp.
_WARP = "#warp"
_IMAGE_READS = {"tex", "tld4", "suld"}
_OTHER_AXES = {"tid.y", "tid.z", "ctaid.y", "ctaid.z"}
_ACCESSES = {"ld", "ldu", "st", "atom", "red", "cp", "wmma", "ldmatrix", *_IMAGE_READS}
_KEEPS_POINTER = {"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or"}


class _Value(NamedTuple):
    causes: Causes = _NONE
    #: The memory that it may point into, with the constant part of the offset.
    targets: frozenset[tuple[str, int]] = frozenset()

    def __or__(self, other: "_Value") -> "_Value":
        if other.causes <= self.causes and other.targets <= self.targets:
            return self
        causes, targets = self.causes | other.causes, self.targets | other.targets
        if len(first := dict(sorted(targets, reverse=True))) < len(
            targets
        ):  # A pointer that moves in a loop.
            causes, targets = causes | {_INDEXED}, frozenset(first.items())
        return _Value(causes, targets)


_NOTHING = _Value()


class Influence:
    """One pass for each chain of calls, ignoring the order of statements. It errs towards more causes."""

    def __init__(self, program: Program, inputs: Inputs) -> None:
        self.uses: dict[str, InputUse] = defaultdict(InputUse)
        #: By line, and then by array, or ``shared``.
        self.addresses: dict[SourceLine, dict[str, Causes]] = defaultdict(dict)
        #: What decides whether a line runs, and how often a loop turns.
        self.conditions: dict[SourceLine, Causes] = defaultdict(frozenset)
        self.turns: dict[SourceLine, Causes] = defaultdict(frozenset)
        self._program, self._inputs = program, inputs
        self._data = frozenset(name for name, each in inputs.numbers.items() if each.is_array)
        self._integers = frozenset(name for name, each in inputs.numbers.items() if each.is_integer)
        self._tolerances = frozenset(inputs.numbers) - self._integers - self._data
        self._memory: dict[str, dict[int, _Value]] = defaultdict(dict)
        self._registers: dict[str, dict[str, _Value]] = defaultdict(dict)
        self._shapes: dict[str, FunctionShape] = {}
        self._calls: dict[str, tuple[object, ...]] = {}
        self._changes = self._steps = 0
        self._parameters = {
            f"/{each.name}": f"({declared.name})"
            for each, declared in zip(program.entry.parameters, program.parameters, strict=True)
        }
        self._function(program.symbol, "", _NONE, 0, repeats=True)

    @property
    def work(self) -> float:
        """What following them took, as a run's work is counted."""
        return min(self._steps, _MAX_STEPS) * _WORK_OF_A_STEP

    def causes_of_address(self, line: SourceLine, variable: str) -> Causes:
        known = self.addresses.get(line, {})
        return known[variable] if variable in known else _NONE.union(*known.values())

    def reads(self, register: str) -> bool:
        """Whether such as ``tid.y`` bears on an address or a condition."""
        return not self.uses[register].roles.isdisjoint((Role.ADDRESS, Role.CONDITION))

    @property
    def tells_warps_apart(self) -> bool:
        """Whether shared memory is indexed by the warp, which shows that a block is to have several."""
        return any(_WARP in known.get("shared", ()) for known in self.addresses.values())

    def decides(self, name: str) -> bool:
        return self.reads(name) or self.reads(f"~{name}")

    def is_exponent(self, name: str) -> bool:
        return self.uses[name].roles & {Role.SHIFT, Role.MEASURED} == {Role.SHIFT}

    def sets_turns(self, name: str) -> bool:
        return Role.TURNS in self.uses[name].roles

    def _function(self, name: str, context: str, outer: Causes, line: int, repeats: bool = False) -> None:
        if name not in self._shapes:
            self._shapes[name] = FunctionShape(self._program.graph(name))
        shape, values = self._shapes[name], self._registers[context]
        for _ in range(_MAX_PASSES if repeats or shape.graph.loops else 1):
            before = self._changes
            for block in shape.graph.blocks:
                deciding = _NONE.union(*(values.get(key, _NOTHING).causes for key in shape.guards[block]))
                for index, instruction in enumerate(block.instructions):
                    place = _Place(
                        shape,
                        block,
                        f"{context}/{block.order}.{index}",
                        context,
                        outer | deciding,
                        deciding,
                        instruction.line or line,
                    )
                    self._instruction(instruction, place)
                self._steps += len(block.body) + 1
                for number in (
                    {each.line for each in block.instructions if each.line} if outer or deciding else ()
                ):
                    self.conditions[self._locate(number)] |= outer | deciding
            if before == self._changes or self._steps > _MAX_STEPS:
                break
        for guards in shape.guards.values():
            for key in guards:
                causes = values.get(key, _NOTHING).causes
                is_first = {"tid.y", "tid.z"} <= causes or {"ctaid.y", "ctaid.z"} <= causes
                # Testing every axis to find the first thread does not make a block three-dimensional.
                is_first &= causes.isdisjoint(self._inputs.numbers)
                self._note(causes - _OTHER_AXES if is_first else causes, Role.CONDITION)
        for loop in shape.graph.loops:
            exits = [
                b.end.guard
                for b in loop.members
                if b.end and b.end.guard and not {*b.successors} <= {*loop.members, loop.latch}
            ]
            causes = _NONE.union(*(values.get(guard.key, _NOTHING).causes for guard in exits))
            self.turns[self._locate(loop.latch.line or line)] |= causes
            self._note(causes, Role.TURNS)

    def _instruction(self, instruction: ptx.Instruction, place: "_Place") -> None:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "call":
            self._call(instruction, place)
            return
        writes = place.shape.writes[instruction]
        if opcode in _ACCESSES:
            result = self._access(instruction, place)
        elif writes:
            sources = [self._value(each, place) for each in operands[1:]]
            constants = [place.shape.constant(each) for each in operands[1:]]
            result = _NOTHING
            for source in sources:
                result |= source if opcode in _KEEPS_POINTER else _Value(source.causes)
            result = _Value(_flattened(result.causes), result.targets)
            if (opcode, *constants[1:]) in (("shr", 5), ("div", WARP_SIZE)) and "tid.x" in result.causes:
                result |= _Value(frozenset([_WARP]))
            if result.targets and opcode in ("add", "sub", "mad"):
                step = constants[1] if opcode == "add" else None
                moved = frozenset((owner, offset + (step or 0)) for owner, offset in result.targets)
                result = _Value(result.causes | {_INDEXED} if step is None else result.causes, moved)
            elif not {"f16", "f32", "f64"}.isdisjoint(instruction.modifiers):
                self._note(result.causes if opcode == "setp" else (), Role.SELECTS)
            elif opcode in ("bfind", "clz", "popc"):
                self._note(result.causes, Role.MEASURED)
            elif len(sources) > 1:
                self._note_roles(instruction, [each.causes for each in sources], constants, place)
        else:
            return
        values = self._registers[place.context]
        for key in writes:
            if key in place.shape.reassigned:
                result |= _Value(place.deciding if key.endswith(":1") else self._chosen_by(place.deciding))
            if (merged := (known := values.get(key, _NOTHING)) | result) != known:
                values[key] = merged
                self._changes += key in place.shape.reassigned

    def _note_roles(
        self, instruction: ptx.Instruction, causes: list[Causes], constants: list[int | None], place: "_Place"
    ) -> None:
        opcode = instruction.opcode
        for side, inclusive in enumerate([("lt", "ge", "lo", "hs"), ("le", "gt", "ls", "hi")]):
            own, other, constant = causes[side], causes[1 - side], constants[1 - side]
            indices = {name for name in other if name.startswith("tid")}
            is_uniform = not any(name.startswith("tid") for name in own)
            if opcode in ("setp", "min", "max"):
                is_equality = instruction.modifiers[0] in ("eq", "ne")
                for name in own if constant is not None and len(own) < 3 else ():
                    self.uses[name].constants.add(constant or 0)
                self._note(own if is_equality and len(own) < 3 else (), Role.FLAG)
                numbers = own & self._inputs.numbers.keys()
                for name in numbers if indices and is_uniform and not is_equality else ():
                    use = self.uses[name]
                    use.roles.update(
                        [Role.BOUND, *[Role.INCLUSIVE] * (instruction.modifiers[0] in inclusive)]
                    )
                    use.axes.update(index[-1] for index in indices)
                    use.grid_axes.update(index[-1] for index in other if index.startswith("ctaid"))
                    use.factors = min(use.factors, len(numbers))
            elif opcode in ("mul", "mad", "mul24") and constant is None and is_uniform:
                self._note(own, Role.FACTOR)
            elif opcode == "mul" and len(own) == 1 and constant and instruction.modifiers[-1].endswith("32"):
                self.uses[f"{min(own)}*"].constants.add(constant)
            elif opcode == "add" and own == {"tid.x"} and constant:
                self.uses["tid.x"].constants.add(constant)
            elif opcode == "and" and constant is None and is_uniform and indices:
                self._note(own, Role.MASK)
        if opcode in ("shl", "shr"):
            self._note(causes[1], Role.SHIFT)
        elif opcode in ("div", "rem"):
            self._note(causes[1], Role.DIVISOR)
        is_halving = (opcode, constants[1]) in (
            ("shr", 1),
            ("div", 2),
        ) and place.block in place.shape.in_loops
        if is_halving and not any(name.startswith("tid") for name in causes[0]):
            self._note(causes[0], Role.HALVED)

    def _access(self, instruction: ptx.Instruction, place: "_Place") -> _Value:
        opcode, operands = instruction.opcode, instruction.operands
        sizes = [ptx.element_size(m) for m in instruction.modifiers if m[0] in "bsuf" and m[1:].isdigit()]
        first = next((index for index, each in enumerate(operands) if isinstance(each, ptx.Address)), 0)
        stored = _NOTHING
        for each in operands[first + 1 :]:
            stored |= _NOTHING if isinstance(each, ptx.Address) else self._value(each, place)
        count = (
            max(len(each.items) if isinstance(each, ptx.Group) else 1 for each in operands) if operands else 1
        )
        width, result = (sizes[-1] if sizes else 1) * count, _NOTHING
        for address in (each for each in operands if isinstance(each, ptx.Address)):
            pointer = self._value(address.base, place)
            for owner, offset in pointer.targets or [("*", 0)]:
                offset = 0 if owner.startswith("shared ") else offset + address.offset
                if not owner.startswith(("/", "(")):
                    self._note_address(owner, pointer.causes, place.line)
                if opcode != "st":
                    result |= self._load(owner, offset, width, pointer.causes, opcode in _IMAGE_READS)
                if opcode in ("st", "atom", "red"):
                    roles = [Role.WRITTEN, *[Role.COUNTER] * (opcode != "st")]
                    self._note([each.name for each in self._inputs.at(owner, offset, width)], *roles)
                    is_argument = "param" in instruction.modifiers
                    chosen = _NONE if is_argument else self._chosen_by(place.deciding)
                    if opcode != "st":  # A counter depends on how many threads get to it.
                        chosen |= place.all_deciding & self._integers
                    # A flag that ends a loop is set where a tolerance is met.
                    chosen |= _NONE if is_argument else place.all_deciding & self._tolerances
                    self._store(owner, offset, stored | _Value(chosen))
        return result

    def _note_address(self, owner: str, causes: Causes, line: int) -> None:
        name = self._inputs.variables[owner][0] if owner in self._inputs.variables else owner.lstrip("*")
        known, name = self.addresses[self._locate(line)], name.partition(" ")[0]
        known[name] = known.get(name, _NONE) | causes - {_INDEXED}
        self._note(causes, Role.ADDRESS)

    def _load(self, owner: str, offset: int, width: int, address: Causes, is_image: bool) -> _Value:
        result = _Value(frozenset(name for name in address if name.startswith(("tid", "ctaid", "~"))))
        is_indexed = _INDEXED in address or is_image
        for each in self._inputs.at(owner, offset, width):
            if each.ctype.kind == "pointer":
                result |= _Value(_NONE, frozenset([(pointee(each), 0)]))
            else:
                result |= _Value(frozenset([each.name]))
                self.uses[each.name].roles.update([Role.INDEXED] * is_indexed)
                self._note([each.name] * any(name.startswith("tid") for name in address), Role.PER_THREAD)
        end = offset + (256 if is_indexed else width)
        for at, value in self._memory[owner].items():
            if offset <= at < end:
                result |= value
        return result

    def _store(self, owner: str, offset: int, value: _Value) -> None:
        slots = self._memory[owner]
        if (merged := (known := slots.get(offset, _NOTHING)) | value) != known:
            slots[offset] = merged
            self._changes += 1

    def _call(self, call: ptx.Instruction, place: "_Place") -> None:
        results, target, arguments = call_parts(call)
        callee = self._program.functions.get(target.name) if isinstance(target, ptx.Symbol) else None
        slots = [self._memory[self._owner(each, place.context)] for each in arguments]
        values = [value for each in slots for value in each.values()]
        if not callee or self._steps > _MAX_STEPS or place.context.count("/") > _MAX_DEPTH:
            for each in results:
                self._store(
                    self._owner(each, place.context), 0, _Value(_NONE.union(*(v.causes for v in values)))
                )
            return
        state = (values, place.all_deciding, self._changes if any(value.targets for value in values) else 0)
        if self._calls.get(place.site) == state:
            return
        self._calls[place.site] = state
        for own, theirs in zip((*arguments, *results), (*callee.parameters, *callee.results), strict=False):
            self._memory[self._owner(theirs, place.site)] = self._memory[self._owner(own, place.context)]
        self._function(callee.name, place.site, place.all_deciding, place.line)

    def _value(self, operand: ptx.Operand, place: "_Place") -> _Value:
        if isinstance(operand, ptx.Register):
            return self._registers[place.context].get(operand.key, _NOTHING)
        if isinstance(operand, ptx.Group):
            result = _NOTHING
            for item in operand.items:
                result |= self._value(item, place)
            return result
        if isinstance(operand, ptx.Parameter):
            return _Value(_NONE, frozenset([(self._owner(operand, place.context), 0)]))
        if not isinstance(operand, ptx.Symbol):
            return _NOTHING
        if variable := self._program.variables.get(operand.name):
            owner = {
                "shared": f"shared {'' if variable.external else variable.name}",
                "local": self._owner(operand, place.context),
            }.get(variable.space, variable.name)
            return _Value(_NONE, frozenset([(owner, operand.offset)]))
        register, _, axis = operand.name[1:].partition(".")
        if register in ("tid", "ntid", "ctaid", "nctaid"):
            return _Value(frozenset([f"{register}.{axis}"]))
        return _Value(frozenset(["tid.x"])) if register.startswith(("lane", "warpid")) else _NOTHING

    def _owner(self, operand: ptx.Operand, context: str) -> str:
        name = f"{context}/{operand.name if isinstance(operand, ptx.Parameter | ptx.Symbol) else ''}"
        return self._parameters.get(name, name)

    def _chosen_by(self, deciding: Causes) -> Causes:
        return frozenset(f"~{name.lstrip('~')}" for name in deciding if name.lstrip("~") in self._data)

    def _note(self, names: Iterable[str], *roles: Role) -> None:
        for name in names:
            self.uses[name].roles.update(roles)

    def _locate(self, number: int) -> SourceLine:
        return self._program.module.files.locate(number)


class _Place(NamedTuple):
    shape: FunctionShape
    block: Block
    #: Names the instruction, and the function's call.
    site: str
    context: str
    #: What decides whether it runs: with the callers' conditions, and in this function alone.
    all_deciding: Causes
    deciding: Causes
    line: int


def _flattened(causes: Causes) -> Causes:
    """A rank in the block or the grid takes in every axis, and x alone will do for it."""
    for index in ("tid", "ctaid") if len(causes) > 4 else ():
        rank = {f"{index}.x", f"{index}.y", f"{index}.z", f"n{index}.x", f"n{index}.y"}
        if rank <= causes and all(name.startswith((index, f"n{index}")) for name in causes):
            return frozenset([f"{index}.x"])
    return causes
