"""Groups of threads that are at the same place, and their registers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from gpunb._kernels.arrays import UNSIGNED, Array
from gpunb._kernels.code.dataflow import registers
from gpunb._kernels.code.flow import Block, Graph
from gpunb._kernels.code.ptx import Parameter, Symbol, register_bits
from gpunb._kernels.errors import Unsupported
from gpunb._kernels.isa.operands import Registers
from gpunb._kernels.machine.access import Accessor
from gpunb._kernels.machine.state import LaunchState
from gpunb._kernels.machine.taints import Taint

_CLOCKS = {"%clock", "%clock64", "%globaltimer", "%globaltimer_lo"}
_CYCLES_IN_A_BLOCK = 100


@dataclass(eq=False)
class CallContext:
    """A function as reached by one chain of calls."""

    graph: Graph
    #: Sorts places in running order, when a block's order is appended.
    key: tuple[int, ...] = ()
    #: The calls' lines in the user's source, outermost first.
    call_lines: tuple[int, ...] = ()
    depth: int = 0
    #: Whether returning from it leaves the thread nothing more to do.
    ends_thread: bool = True
    stack_top: int = 0
    local_addresses: dict[str, Array] = field(default_factory=dict)
    callees: dict[tuple[int, str], "CallContext"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: The registers that hold them.
        self.parameters = [*registers(self.graph.function.parameters)]
        self.results = [*registers(self.graph.function.results)]

    @property
    def line(self) -> int:
        """What code from a header is put down to."""
        return self.call_lines[-1] if self.call_lines else 0


class Frame(Registers):
    """Threads that are at one place, with their own registers, so that arithmetic needs no masks.

    Registers move through the full-width ``register_file`` only when a group splits or merges, and are
    fetched back when first used.
    """

    __slots__ = ("block", "caller", "context", "filed", "lanes", "state")

    def __init__(
        self, state: LaunchState, context: CallContext, block: Block, lanes: Array, caller: "Frame | None"
    ) -> None:
        self.state = state
        self.context = context
        self.block = block
        self.lanes = lanes
        #: The same threads' frame one level up, whose ``block`` ends in the call.
        self.caller = caller
        #: The values that the register file is known to hold.
        self.filed: dict[str, Array] = {}

    def __missing__(self, key: str) -> Array:
        values = self[key] = self.filed[key] = self._column(key)[self.lanes]
        return values

    @property
    def place(self) -> tuple[int, ...]:
        return (*self.context.key, self.block.order)

    @property
    def line(self) -> int:
        return self.block.line or self.context.line

    def split(self, *choices: Array) -> list["Frame"]:
        """A frame for each mask over its threads. They stand at the end of the block."""
        return self._for_lanes([self.lanes[chosen] for chosen in choices])

    @property
    def accessor(self) -> Accessor:
        return Accessor(self.lanes, self.context.line)

    def taint_of(self, keys: Iterable[str]) -> Taint:
        return self.state.taints.get(self.context.depth, self.lanes, keys)

    def set_taint(self, keys: Iterable[str], taint: Taint) -> None:
        self.state.taints.put(self.context.depth, self.lanes, keys, taint)

    def act_on(self, keys: Iterable[str]) -> None:
        """Notes that the values of those registers make a difference."""
        self.state.taints.use(self.lanes, self.taint_of(keys))

    def symbol_value(self, symbol: Symbol | Parameter) -> Array:
        name, state = symbol.name, self.state
        address = self.context.local_addresses.get(name, state.layout.symbols.get(name))
        if address is not None:
            return address + symbol.offset if isinstance(symbol, Symbol) and symbol.offset else address
        if name in _CLOCKS:
            return np.array([state.clock * _CYCLES_IN_A_BLOCK])
        if not name.startswith("%"):
            raise Unsupported(f"a use of `{name}`, which the source does not define")
        return state.threads.special_register(name, self.lanes)

    def _for_lanes(self, lane_sets: list[Array]) -> list["Frame"]:
        callers = [None] * len(lane_sets) if self.caller is None else self.caller._for_lanes(lane_sets)
        parts = [
            Frame(self.state, self.context, self.block, *pair)
            for pair in zip(lane_sets, callers, strict=True)
        ]
        for key in self.keys() & self.block.live_at_end:
            if (values := self[key]).size == 1:
                for part in parts:
                    part[key] = values
            else:
                self._file(key)
        return parts

    def _column(self, key: str) -> Array:
        file, name = self.state.register_file, (self.context.depth, key)
        if name not in file:
            bits = register_bits(key)
            file[name] = np.zeros(self.state.threads.count, bool if bits == 1 else UNSIGNED[bits // 8])
        return file[name]

    def _file(self, key: str) -> None:
        if key in self and (values := self[key]) is not self.filed.get(key):
            column = self._column(key)
            column[slice(None) if self.lanes.size == column.size else self.lanes] = values.view(column.dtype)


#: Runs one instruction.
Action = Callable[[Frame], None]


def merge(frames: list[Frame], at_end: bool = False) -> Frame:
    """Joins frames that stand at the start of one block, or at its end."""
    if len(frames) == 1:
        return frames[0]
    threads, block = frames[0].state.threads, frames[0].block
    live = block.live_at_end if at_end else block.live_in
    if sum(frame.lanes.size for frame in frames) == threads.count:
        return _merge_level(frames, threads.lanes, live)
    lanes = np.sort(np.concatenate([frame.lanes for frame in frames]), kind="stable")
    return _merge_level(frames, lanes, live)


def _merge_level(frames: list[Frame], lanes: Array, live: frozenset[str]) -> Frame:
    first = frames[0]
    callers = [frame.caller for frame in frames if frame.caller is not None]
    caller = _merge_level(callers, lanes, callers[0].block.live_at_end) if callers else None
    merged = Frame(first.state, first.context, first.block, lanes, caller)
    for key in live.intersection(set().union(*frames)):
        common = first.get(key)
        if (
            common is not None
            and common.size == 1
            and all(_equals(frame.get(key), common) for frame in frames)
        ):
            merged[key] = common
        else:
            for frame in frames:
                frame._file(key)
    return merged


def _equals(values: Array | None, single: Array) -> bool:
    return values is single or (
        values is not None and values.size == 1 and values.tobytes() == single.tobytes()
    )
