"""What the rules are told, and what they answer. It is all plain data."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpunb._libraries.roles import ModelRun
from gpunb._reports.advice import Advice
from gpunb._reports.holders import Holder, Leak, OtherProcess
from gpunb._reports.place import Place
from gpunb._reports.profile import GRADIENTS, OPTIMISER_STATE, WEIGHTS

#: With memory to spare, less than this is not worth advice.
LEAST_BYTES = 16 << 20
#: From this share of the room, a part, a cache or a neighbour is a cause.
LEAST_SHARE = 0.1
#: Waste comes before a larger part that the job needs, since its cure costs nothing.
WASTE_WEIGHT = 4
#: The weight of a part that cannot fit, whatever else is done. It comes before all waste.
DECISIVE = 10
MODEL_PARTS = (WEIGHTS, GRADIENTS, OPTIMISER_STATE)


def is_substantial(size: int, capacity: int | None) -> bool:
    return size > 0 and size >= LEAST_SHARE * (capacity or 0)


class Proposal(NamedTuple):
    #: The bytes that the finding is about, times how surely they are the cause.
    weight: float
    advice: Advice


@dataclass(frozen=True)
class Holding:
    """A holder, and how it came by its memory."""

    holder: Holder
    #: The outermost container on the way to it, or else its own name.
    container: str
    #: The library that has most of it.
    library: str = ""
    #: The line that stores into it, as near as the source tells.
    kept_at: Place | None = None
    #: Whether that line adds to it in a loop, or in a function, which may be called from one.
    is_in_loop: bool = False
    is_in_function: bool = False
    #: The loop around that line, or around the call of its function.
    loop_file: str = ""
    loop_lines: range = range(0)
    #: Whether it is that loop's own variable.
    is_loop_variable: bool = False
    #: Whether that is a ``for`` loop that trains nothing, and so may be there to build it.
    is_product: bool = False
    #: Whether code after that loop reads it, or an outer loop builds it anew with each turn.
    is_used_later: bool = False
    #: Whether a ``maxlen``, or code that drops its oldest items, keeps it to a length.
    is_capped: bool = False
    #: Whether its items take the places of earlier ones, as a moving average's do.
    is_overwritten: bool = False
    #: Whether a function, such as a hook, stores into it by key.
    is_keyed: bool = False
    #: The calls of models that made its blocks. Each block from no model's forward pass counts as a call.
    passes: frozenset[int] = frozenset()
    #: Whether that line joins the variable's old value into its new one.
    is_rejoined: bool = False
    #: Whether that line hands the old value to a call that returns the new one, as with a recurrent state.
    is_carried: bool = False
    #: Whether the source calls ``backward`` on something made from it.
    is_backpropagated: bool = False
    #: The last line that passes it to ``load_state_dict``, if it came from a file and no loop does that.
    loaded_at: Place | None = None
    growth: Leak | None = None
    #: Whether most of it was made by the cell that is being judged.
    is_fresh: bool = False
    #: How many of its blocks each of the user's lines made.
    sites: Counter[int] = field(default_factory=Counter)
    #: These are as in ``HolderFinding``.
    length: int = 0
    copy_method: str = "copy"
    is_list_of_arrays: bool = False

    @property
    def is_steady(self) -> bool:
        """What a hook stores by key is from the last call of the model, and from the one under way."""
        is_one_call = self.holder.count > 2 and 0 < len(self.passes) <= 1 + self.is_keyed
        return self.is_overwritten or is_one_call

    def is_loop_at(self, place: Place) -> bool:
        return place.file == self.loop_file and place.line in self.loop_lines


class Request(NamedTuple):
    size: int
    #: The array's shape and dtype, if they are known.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    #: The live blocks of about its size that the same cell made.
    like_blocks: int = 0
    like_bytes: int = 0
    is_logits: bool = False
    #: Whether it is an ordinary part of a model's pass: a stock layer's, or like what other layers made.
    is_activation: bool = False


class Pile(NamedTuple):
    origin: Place
    blocks: int
    size: int


@dataclass(frozen=True)
class Pressure:
    """A device that ran out of memory, or nearly did."""

    capacity: int | None
    is_limited: bool
    #: The line that was running.
    origin: Place | None = None
    request: Request | None = None
    #: How much more there had to be for the request alone, with no cache.
    deficit: int = 0
    #: The bytes in use by what they are for, and the activations' by module.
    parts: Counter[str] = field(default_factory=Counter)
    modules: Counter[str] = field(default_factory=Counter)
    #: The library caches among the parts, by name.
    caches: Counter[str] = field(default_factory=Counter)
    #: What the running code had made, and no variable has.
    temporaries: int = 0
    #: Those of them that one line made over and over, as a comprehension does.
    pile: Pile | None = None
    #: The parts of models that have been freed since the failure.
    gone_models: int = 0
    #: What the cell's modules took as they were built.
    new_weights: int = 0
    run: ModelRun | None = None
    #: The share of the model's layers that its forward pass had been through.
    progress: float = 1.0
    #: How many calls of one model have activations alive.
    passes: int = 1
    #: The model's input, if it was made for this step and so shrinks with the batch.
    inputs: int = 0
    #: The library functions that were running, outermost first, as ``package.function``.
    calls: tuple[str, ...] = ()
    #: The names that the cell and its running functions read, and those that the line was about to replace.
    read_names: frozenset[str] = frozenset()
    assigned_names: frozenset[str] = frozenset()
    #: The globals that any of the notebook's functions reads. A hook or a data set may have called it.
    functions_names: frozenset[str] = frozenset()
    #: The variables that the cell had yet to assign, and would not have read until then.
    stale_names: frozenset[str] = frozenset()
    #: The user's lines that were running, the cell's first, and whether that one is in a loop.
    lines: tuple[Place, ...] = ()
    is_in_loop: bool = False
    #: The variables that the line passes to the likes of ``concatenate``.
    joined_names: frozenset[str] = frozenset()
    #: The rows of the two tables, if pandas was merging them.
    merged_rows: int | None = None
    #: Whether the code calls ``backward(create_graph=True)``, and never drops the gradients.
    has_graphs_in_gradients: bool = False

    #: The library and the name of the pool that was asked.
    pool: tuple[str, str] = ("", "")
    #: That pool's cache, if it would have had room for the request in one piece.
    stranded: int = 0
    #: The holders of the blocks that pin it.
    pinning: tuple[Holder, ...] = ()
    #: By library: other pools' caches, and those among them that never go back.
    other_caches: Counter[str] = field(default_factory=Counter)
    preallocated: Counter[str] = field(default_factory=Counter)
    other_processes: int = 0
    processes: tuple[OtherProcess, ...] = ()

    @property
    def requested(self) -> int:
        return self.request.size if self.request else 0

    @property
    def could_fit(self) -> bool:
        """False if the request is larger than all the room there is."""
        return not self.capacity or self.requested <= self.capacity

    def is_substantial(self, size: int) -> bool:
        return is_substantial(size, self.capacity)

    def needs_any(self, variables: Iterable[str]) -> bool:
        return any(each in self.read_names or each in self.functions_names for each in variables)


@dataclass(frozen=True)
class Situation:
    device: str
    used: int
    holdings: tuple[Holding, ...] = ()
    #: What ``gc --hidden`` would free and drop, and the part of it that the failed code itself had in use.
    hidden: int = 0
    hidden_names: tuple[str, ...] = ()
    hidden_in_use: int = 0
    #: The part of it that is libraries' caches, which have a rule of their own.
    hidden_in_caches: int = 0
    pressure: Pressure | None = None
    least_bytes: int = LEAST_BYTES
    #: The room that there is, if it is known and there is no ``pressure``.
    capacity: int | None = None

    def matters(self, size: int) -> bool:
        """Whether so much waste is worth advice."""
        if self.pressure is None:
            return size >= self.least_bytes and size * 100 >= self.used
        return size > 0 and size * 20 >= max(
            self.used, min(self.pressure.requested, self.pressure.capacity or 0)
        )


def stored_name(holder: Holder) -> str:
    """The variable or attribute that the user's code knows the holder by."""
    local = re.search(r"local `(\w+)`", holder.name)
    return local[1] if local else re.sub(r"\[[^\]]*\]", "", holder.name).rpartition(".")[2]
