"""One compiled kernel with all that it can call."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gpunb._kernels.code import atomic_idioms, declarations, idioms, ptx
from gpunb._kernels.code.dataflow import call_parts, is_copy, varying_registers
from gpunb._kernels.code.dwarf import CType
from gpunb._kernels.code.flow import Graph, build_graph
from gpunb._kernels.code.local_arrays import separate_local_arrays
from gpunb._kernels.code.nvrtc import Source
from gpunb._kernels.code.parser import Module
from gpunb._kernels.code.sites import Sites, find_sites


@dataclass(frozen=True)
class KernelParameter:
    name: str
    ctype: CType


def is_block_barrier(instruction: ptx.Instruction) -> bool:
    return instruction.opcode in ("bar", "barrier") and "warp" not in instruction.modifiers


def _is_partial_barrier(instruction: ptx.Instruction) -> bool:
    if not is_block_barrier(instruction):
        return instruction.opcode in ("bar", "mbarrier")
    return len(instruction.operands) - 2 * ("red" in instruction.modifiers) > 1


def _is_compare_and_swap(instruction: ptx.Instruction) -> bool:
    return instruction.opcode == "atom" and "cas" in instruction.modifiers


def _is_atomic(instruction: ptx.Instruction) -> bool:
    return instruction.opcode in ("atom", "red")


def _is_idempotent(instruction: ptx.Instruction) -> bool:
    return _is_atomic(instruction) and not {"min", "max", "and", "or", "cas"}.isdisjoint(
        instruction.modifiers
    )


def is_handoff(instruction: ptx.Instruction) -> bool:
    ordered = not {"release", "acq_rel"}.isdisjoint(instruction.modifiers)
    return ordered or instruction.opcode in ("membar", "fence")


class Program:
    def __init__(self, source: Source, module: Module, symbol: str, name: str | None = None) -> None:
        self.source, self.module, self.symbol = source, module, symbol
        self.debug = module.debug
        self.name = name or self.debug.function_name(self.symbol)
        self.functions: dict[str, ptx.Function] = {}
        self.variables: dict[str, ptx.Variable] = {}
        self.special_registers: set[str] = set()
        self._declarations: dict[str, tuple[str, CType]] = {}
        self._collect()
        self.entry = self.functions[self.symbol]
        self.parameters = self._parameters()
        self._graphs: dict[str, Graph] = {}
        self._may_synchronise = self._directly_or_by_call(is_block_barrier)
        self._compares_and_swaps = self._directly_or_by_call(_is_compare_and_swap)
        self._is_atomic = self._directly_or_by_call(_is_atomic)
        self._has_idempotent = self._directly_or_by_call(_is_idempotent)
        self._branches = self._directly_or_by_call(lambda each: each.guard is not None)
        everything = [each for function in self.functions.values() for each in function.instructions]
        #: Whether threads can order their accesses through fences.
        self.has_fences = any(map(is_handoff, everything))
        self.has_compare_and_swap = any(map(_is_compare_and_swap, everything))
        #: Whether threads can synchronise in smaller groups than the block.
        self.has_partial_barriers = any(map(_is_partial_barrier, everything))
        #: Loads that the race check takes as atomic.
        self.atomic_loads: set[ptx.Instruction] = set()
        self.early_looks: set[ptx.Instruction] = set()
        self.padding_loads: set[ptx.Instruction] = set()
        self.stores_of_own_data: dict[ptx.Instruction, frozenset[str]] = {}
        #: By function.
        self.varying_registers: dict[str, set[str]] = {}
        self._fates: dict[ptx.Instruction, str] = {}

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(f'{each.ctype.name} {each.name}' for each in self.parameters)})"

    @property
    def is_cooperative(self) -> bool:
        """Whether it asks for the workspace that ``grid.sync()`` uses."""
        return "%envreg1" in self.special_registers

    @functools.cached_property
    def sites(self) -> Sites:
        shared = {name for name, variable in self.variables.items() if variable.space == "shared"}
        return find_sites(self.functions, self.symbol, self.graph, shared, self._may_synchronise)

    def graph(self, name: str) -> Graph:
        if name not in self._graphs:
            graph = build_graph(self.functions[name], self._may_synchronise, self._says_return)
            self.atomic_loads.update(idioms.polling_loads(graph, self.functions, self.has_fences))
            self.atomic_loads.update(idioms.first_guesses(graph, self._compares_and_swaps))
            self.early_looks.update(atomic_idioms.early_looks(graph, self._is_atomic, self._is_idempotent))
            self.padding_loads.update(idioms.padding_loads(graph))
            self.stores_of_own_data.update(idioms.stores_of_own_data(graph))
            self.varying_registers[name] = varying_registers(graph.function, name == self.symbol)
            self._graphs[name] = graph
        return self._graphs[name]

    def fate_of_result(self, instruction: ptx.Instruction, function: ptx.Function) -> str:
        """Whether that function has ``used``, ``returned`` or ``dropped`` it."""
        if instruction not in self._fates:
            acts = self._directly_or_by_call(lambda each: each.opcode != "ret" and not is_copy(each))
            self._fates[instruction] = atomic_idioms.fate_of_result(instruction, function, acts)
        return self._fates[instruction]

    def declaration(self, variable: ptx.Variable) -> tuple[str, CType]:
        """The name and type of a variable in the source."""
        if variable.name not in self._declarations:
            known = self.debug.variables_at(variable.name).get(0)
            self._declarations[variable.name] = known or (
                declarations.source_name(variable.name),
                declarations.guess_type(variable, self.functions),
            )
        return self._declarations[variable.name]

    def bytes_in(self, space: str) -> int:
        return sum(variable.size for variable in self.variables.values() if variable.space == space)

    def _is_idempotent(self, instruction: ptx.Instruction) -> bool:
        """A loop around a compare-and-swap can compute anything."""
        return self._has_idempotent(instruction) and not self._branches(instruction)

    def _says_return(self, number: int) -> bool:
        place = self.module.files.locate(number)
        text = self.module.files.included[place.file] if place.file else self.source.text
        return bool(re.search(r"\breturn\s*;", "".join(text.split("\n")[place.line - 1 : place.line])))

    def _parameters(self) -> list[KernelParameter]:
        declared = self.debug.parameters(self.symbol)
        if len(declared) != len(self.entry.parameters):
            declared = [("", CType(f"{p.size} bytes", "opaque", p.size)) for p in self.entry.parameters]
        return [
            KernelParameter(name or f"argument{i + 1}", ctype) for i, (name, ctype) in enumerate(declared)
        ]

    def _collect(self) -> None:
        wanted = [self.symbol]
        while wanted:
            name = wanted.pop()
            if name in self.functions or name in self.variables:
                continue
            if self.module.defines(name):
                function = self.functions[name] = self.module.function(name)
                for frame in [each for each in function.variables if each.startswith(ptx.FRAME_PREFIX)]:
                    declared = self.debug.variables_at(frame)
                    self._declarations |= separate_local_arrays(function, declared)
                self.variables.update(function.variables)
                wanted += [symbol for i in function.instructions for symbol in _symbols(i.operands)]
            elif variable := self.module.variable(name):
                self.variables[name] = variable
                wanted += _symbols(variable.initial_values)
            elif name.startswith("%"):
                self.special_registers.add(name)

    def _directly_or_by_call(
        self, test: Callable[[ptx.Instruction], bool]
    ) -> Callable[[ptx.Instruction], bool]:
        """Extends ``test`` to calls that can reach an instruction which passes it."""
        reaching: set[str] = set()

        def passes(instruction: ptx.Instruction) -> bool:
            if instruction.opcode != "call":
                return test(instruction)
            target = call_parts(instruction)[1]
            return target.name in reaching if isinstance(target, ptx.Symbol) else bool(reaching)

        while more := {
            n for n in self.functions.keys() - reaching if any(map(passes, self.functions[n].instructions))
        }:
            reaching |= more
        return passes


def _symbols(operands: Iterable[ptx.Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, ptx.Symbol):
            yield operand.name
        elif isinstance(operand, ptx.Address):
            yield from _symbols([operand.base])
        elif isinstance(operand, ptx.Group):
            yield from _symbols(operand.items)
