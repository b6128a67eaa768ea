"""The three things that a library can give. Each base class is that of a library with nothing to offer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from gpunb._ledger.blocks import LiveBlock
from gpunb._ledger.ledger import Ledger
from gpunb._libraries.limits import LimitSettings
from gpunb._reports.limits import AppliedLimit
from gpunb._reports.outside import OutsideCause


class Shortage(NamedTuple):
    """What a library's out-of-memory error says of itself."""

    #: None if the error does not say.
    device: str | None
    requested: int | None
    limit: int | None = None
    #: The library whose pool was asked, and what that pool had in use.
    library: str | None = None
    used: int | None = None
    #: The array that it was for.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class CallFrame(NamedTuple):
    """A frame of an error's traceback."""

    module: str
    function: str
    variables: dict[str, Any]
    #: Empty in a library's frame.
    users_globals: dict[str, Any]


class ArrayShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    size: int


RunPhase = Literal["loading", "copying", "forward", "backward", "optimiser"]


class ModelRun(NamedTuple):
    """A model, and what it was doing."""

    phase: RunPhase
    #: "Trainer" or "Lightning", if one of them was running it.
    framework: str | None
    #: The user's variable for it, if there is one.
    model_name: str | None
    model_class: str
    #: Whether it is one of transformers' models.
    is_pretrained: bool
    has_adapters: bool
    is_training: bool
    is_checkpointed: bool
    weight_bytes: int
    weight_itemsize: int
    trainable_bytes: int
    #: The optimiser's class and variable, and the size of its state once it has stepped.
    optimiser: str | None
    optimiser_name: str | None
    state_bytes: int
    #: Whether the optimiser was updating all the parameters together.
    steps_all_at_once: bool
    batch: int | None
    input_bytes: int
    #: The ``native.module_tag`` of each layer whose place in the forward pass can be told, in order.
    layers: tuple[int, ...]
    #: The tags of the modules that were being called, and the user's functions that ran inside them.
    active: tuple[int, ...]
    inner_functions: tuple[str, ...]
    #: Whether the innermost was one of PyTorch's own layers, other than attention.
    is_in_layer: bool
    is_in_eval_mode: bool
    #: Whether another model has an optimiser.
    is_one_of_several: bool
    #: The bytes that a generation's KV cache will have at its greatest length, or 0.
    cache_at_end: int
    #: The width of the logits if they may have been reached, or else the bytes that they will take.
    vocabulary: int | None
    logits_to_come: int
    #: Arrays that it may have been making.
    shapes: tuple[ArrayShape, ...]
    #: Whether the forward pass keeps an autograd graph.
    has_graph: bool = True
    #: The weights in RAM that take none of the room, such as mapped ones. A converted copy of them would.
    uncounted_bytes: int = 0

    @property
    def is_bystander(self) -> bool:
        """Whether only other models have an optimiser, as with a teacher."""
        return self.is_one_of_several and self.optimiser is None

    @property
    def gradient_bytes(self) -> int:
        """Once the first step is over."""
        return self.trainable_bytes if self.is_training else 0


class BlockId(NamedTuple):
    """A block, as the object that owns it sees it."""

    #: Its key in the ledger, if the ledger knows it.
    key: int
    device: str
    address: int
    size: int
    #: False if the pools' ``used`` leaves it out unless the ledger knows it.
    is_counted: bool
    #: False if its library has no events, so that the ledger never knows it.
    has_lines: bool = True
    #: True if code that cannot be inspected owns it, so that it may outlive this object.
    is_borrowed: bool = False


class NativeLink(NamedTuple):
    """An object, with the blocks and the objects that it keeps alive from C++."""

    holder: Any
    blocks: list[BlockId]
    held: list[Any]


class Attachment(NamedTuple):
    """An attribute of one of a model's layers, other than its weights."""

    #: What follows the model's name in an expression for it.
    path: str
    attribute: str
    #: The layer's ``__dict__``.
    holder: dict[str, Any]
    value: Any
    #: The layer's hooks and methods.
    code: list[CodeType]


class ModelContents(NamedTuple):
    attachments: list[Attachment]
    unused_adapters: tuple[str, ...]
    #: The path to the part of the model that manages adapters.
    adapter_owner: str
    #: The references that deleting the unused adapters would drop: each holder, with what it holds.
    adapter_references: list[tuple[Any, Any]]


class BlockUse(NamedTuple):
    #: One of the reports' ``PARTS``.
    part: str
    #: The ``named_modules()`` name of the module that owns the block or took it. The model itself is "".
    module: str | None
    #: For a library's cache, which one.
    cache: str | None = None
    #: As in ``ModuleUsage``.
    model: str = ""


class LibraryCache(NamedTuple):
    """Blocks that a library keeps in use for its own sake."""

    name: str
    #: The references that clearing it would drop: each holder, with what it holds.
    references: list[tuple[Any, Any]]
    #: Why the library's control cannot clear it, if it cannot.
    out_of_reach: str | None = None


class NativeHolding(NamedTuple):
    """Memory that a library keeps for its own sake from C++, where no Python object leads."""

    name: str
    device: str
    #: The sizes of its blocks, by key.
    blocks: dict[int, int]
    #: The part of the pool's cache that it keeps from being released.
    cached: int
    #: Why ``clear_library_caches`` leaves it, if it does, and a statement after which it would not.
    obstacle: str | None
    cure: str | None = None

    @property
    def size(self) -> int:
        return sum(self.blocks.values()) + self.cached


class Tap:
    """Feeds the ledger."""

    def attach(self) -> None:
        """Begin, without starting CUDA."""

    def detach(self) -> None:
        """Leave the library as it was. This also follows an ``attach`` that failed half-way."""

    def reconcile(self) -> None:
        """At a scope's edges: check that nothing bypasses the ledger, and that the counters agree."""

    def find_pools(self) -> None:
        """From any thread, at each tick: add the pools that have come into use unannounced."""

    def trace_requests(self, is_on: bool) -> None:
        """Have traces give the sizes that were asked for, where the pool's blocks can be much larger."""

    def shared_addresses(self) -> Iterable[int]:
        """What has been given to another process, or taken from one, through CUDA's IPC."""
        return ()

    def owns(self, device: str, address: int, owner: object = None) -> bool:
        """Whether memory that another library hands out, kept alive by ``owner``, is from this one's pool."""
        return False


class Inspector:
    """Knows the library's arrays, caches and errors. It states facts, and runs none of the user's code."""

    #: What users call arrays.
    array_types: tuple[type, ...] = ()
    #: The method that gives a view a block of its own.
    copy_method = "copy"
    #: The objects that a block lives as long as, which ``blocks_of`` understands.
    owner_types: tuple[type, ...] = ()
    #: An owner that one of these refers to is a pool's segment, and no block.
    bookkeeping_types: tuple[type, ...] = ()

    def blocks_of(self, owner: Any) -> list[BlockId]:
        """The blocks that ``owner`` keeps alive other than through Python objects."""
        return []

    def internal_references(self, owner: Any) -> int:
        """How many references to ``owner`` the library holds from C++, which the heap walk discounts."""
        return 0

    def lender_of(self, owner: Any) -> Any:
        """Another object that keeps the blocks of ``owner`` alive, such as the ``bytes`` under an array."""
        return None

    def native_links(self, objects: Sequence[Any], /) -> tuple[list[NativeLink], str | None]:
        """What ``objects`` lead to unknown to Python, and why that is not all, if it is not."""
        return [], None

    def purposes(self, objects: Sequence[Any], /) -> Iterable[tuple[BlockId, str]]:
        """What the blocks of the models among ``objects`` are for. A later answer replaces an earlier."""
        return ()

    def open_model(self, model: Any) -> ModelContents | None:
        """None unless it is one of the library's models."""
        return None

    def describe_array(self, array: Any) -> tuple[tuple[int, ...], str, int | None, str]:
        """The array's shape, dtype and own bytes, and a remark."""
        base = next(kind for kind in self.array_types if issubclass(type(array), kind))
        shape, dtype, size = (getattr(base, name).__get__(array) for name in ("shape", "dtype", "nbytes"))
        return tuple(shape), str(dtype), size, ""

    def block_uses(self, blocks: Sequence[LiveBlock]) -> dict[int, BlockUse]:
        """By key, what the library's own among ``blocks`` are for. All were alive at one moment."""
        return {}

    def older_uses(self, device: str) -> list[tuple[int, BlockUse]]:
        """The size and use of blocks that the device's ``used`` includes but the ledger does not know."""
        return []

    def library_caches(self, objects: Sequence[Any], /) -> Iterable[LibraryCache]:
        """The caches among ``objects``, which are all those from which a block can be reached."""
        return ()

    def outside_pools(self, device: str) -> dict[OutsideCause, int]:
        """What the library knows that it keeps on the device outside its pools."""
        return {}

    def native_holdings(self, only_with_cache: bool = False) -> Iterable[NativeHolding]:
        return ()

    def read_run(self, frames: Sequence[CallFrame], /) -> ModelRun | None:
        """The model that an error's frames were running. With no frames, the largest model."""
        return None

    def read_error(self, error: BaseException) -> Shortage | None:
        """What the error says, or None unless it is this library's way of saying that memory ran out."""
        return None


class Control:
    """Changes the library. The methods that free memory return, by device, why that failed."""

    def clear_library_caches(self) -> dict[str, str]:
        """Drop the blocks that the library keeps in use for its own sake."""
        return {}

    def release_caches(self, is_wanted: Callable[[str], bool]) -> dict[str, str]:
        """Give the cached memory of the wanted devices back."""
        return {}

    def apply_limits(self) -> list[AppliedLimit]:
        """Make the limit settings the library's own, now or once the library starts."""
        return []

    def undo_limits(self) -> None:
        """Put back the limits that the library had before ``apply_limits``."""


@dataclass(frozen=True)
class Library:
    tap: Tap = field(default_factory=Tap)
    inspector: Inspector = field(default_factory=Inspector)
    control: Control = field(default_factory=Control)


class Surroundings(NamedTuple):
    """What the recorder hands to a library's ``connect``."""

    ledger: Ledger
    limits: LimitSettings
    #: ``Tap.owns``, asked of every library.
    is_owned: Callable[[str, int, object], bool]
