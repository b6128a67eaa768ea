"""The models that are alive: their modules' names, and their weights, gradients and optimiser state."""

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gpunb._core import native
from gpunb._libraries.roles import BlockUse
from gpunb._reports.profile import GRADIENTS, OPTIMISER_STATE, WEIGHTS

# Through the base class, which a subclass cannot override.
_storage = torch._C.TensorBase.untyped_storage
_is_leaf, _gradient = torch._C.TensorBase.is_leaf.__get__, torch._C.TensorBase.grad.__get__

#: A module's name, and its model's.
_Names = tuple[str | None, str]
_NO_MODULE: _Names = (None, "")
#: A value, with the names of its module.
_Named = tuple[Any, _Names]


class ModelIndex:
    """It holds the modules, so it must not outlive the question that it was made for."""

    def __init__(self, owners: list[Any]) -> None:
        modules = [each for each in owners if issubclass(type(each), torch.nn.Module)]
        #: Each module with its name, by ``native.module_tag``.
        self._modules = _name_modules(modules)
        #: Both are by key.
        self.uses: dict[int, BlockUse] = {}
        self.storages: dict[int, Any] = {}
        optimisers = [_fields(each) for each in owners if issubclass(type(each), torch.optim.Optimizer)]
        weights = self._weights(optimisers)
        with torch._C.DisableTorchFunction():
            # A block that several tensors share keeps its last use.
            self._add(OPTIMISER_STATE, _optimiser_state(optimisers, weights))
            self._add(
                GRADIENTS, [(_gradient(each), name) for each, name in weights.values() if _is_leaf(each)]
            )
            self._add(WEIGHTS, weights.values())

    def use_by(self, tag: int, part: str, cache: str | None = None) -> BlockUse:
        module, model = self._modules[tag][1] if tag in self._modules else _NO_MODULE
        return BlockUse(part, module, cache, model)

    def halved_weights(self, tag: int) -> Iterator[int]:
        """The sizes that the full-precision weights used by a module's own ``forward`` have in 16 bits."""
        modules = [self._modules[tag][0]] if tag in self._modules else []
        if modules and issubclass(type(modules[0]), torch.nn.MultiheadAttention):
            modules += members(modules[0], "_modules").values()
        for tensor in (each for module in modules for each in members(module, "_parameters").values()):
            with torch._C.DisableTorchFunction():
                size = 2 * tensor.numel() if tensor is not None and tensor.dtype == torch.float32 else 0
            if size:
                yield size

    def _weights(self, optimisers: list[dict[str, Any]]) -> dict[int, _Named]:
        """By ``id``. One that modules share belongs to the first."""
        groups = [group for fields in optimisers for group in fields.get("param_groups", ())]
        found: list[_Named] = [(each, _NO_MODULE) for group in groups for each in group.get("params", ())]
        found += [
            (each, name)
            for module, name in reversed(self._modules.values())
            for each in (*members(module, "_parameters").values(), *members(module, "_buffers").values())
        ]
        return {id(pair[0]): pair for pair in found if issubclass(type(pair[0]), torch.Tensor)}

    def _add(self, part: str, values: Iterable[_Named]) -> None:
        use, last_names = BlockUse(part, None), _NO_MODULE
        for value, names in values:
            try:
                storage = None if value is None else _storage(value)
                key = storage is not None and storage.data_ptr()
            except (TypeError, RuntimeError):  # it is no tensor, or has no memory of its own
                continue
            if key:
                if names is not last_names:
                    use, last_names = BlockUse(part, names[0], None, names[1]), names
                self.uses[key], self.storages[key] = use, storage


def _optimiser_state(optimisers: list[dict[str, Any]], weights: dict[int, _Named]) -> list[_Named]:
    found = [
        (value, weights.get(id(parameter), (None, _NO_MODULE))[1])
        for fields in optimisers
        for parameter, state in list(fields.get("state", {}).items())
        if isinstance(state, dict)
        for value in list(state.values())
    ]
    # L-BFGS keeps lists.
    return found + [(each, module) for value, module in found if type(value) is list for each in value]


def _fields(owner: Any) -> dict[str, Any]:
    return native.instance_dict(owner) or {}


def members(module: Any, name: str) -> dict[str, Any]:
    members = (native.instance_dict(module) or {}).get(name)
    return dict(members) if members and isinstance(members, dict) else {}


def _name_modules(modules: list[Any]) -> dict[int, _Named]:
    """Names as ``named_modules()`` does, from each outermost model, but runs no code of the user's."""
    children = {id(module): members(module, "_modules") for module in modules}
    inner = {id(child) for each in children.values() for child in each.values()}
    named: dict[int, _Named] = {}
    models = _name_models([module for module in modules if id(module) not in inner])
    stack = [(module, "", model) for module, model in models][::-1]
    while stack:
        module, name, model = stack.pop()
        if (own := children.pop(id(module), None)) is None:
            continue
        named[native.module_tag(module)] = module, (name, model)
        for key, child in reversed(own.items()):
            # `torch.compile` wraps a model under that key.
            stack.append((child, name if key == "_orig_mod" else f"{name}.{key}" if name else key, model))
    return named


def _name_models(models: list[Any]) -> Iterator[tuple[Any, str]]:
    """Two models often have the same names inside, so each gets one of its own."""
    users_variables = reversed(list(_fields(sys.modules["__main__"]).items()))
    variables = {id(value): name for name, value in users_variables if not str(name).startswith("_")}
    taken: Counter[str] = Counter()
    for model in models:
        name = variables.get(id(model)) or type(model).__name__
        taken[name] += 1
        yield model, name if taken[name] == 1 else f"{name} ({taken[name]})"


class Models:
    """Searching the heap takes as long as a training step, so it is done only when there may be news."""

    def __init__(self) -> None:
        # Modules and optimisers, not parameters: PyTorch refuses to swap a tensor that has weak references.
        self._found: list[weakref.ref[Any]] = []
        self._census: int | None = None

    def index(self) -> ModelIndex:
        return ModelIndex(self.owners())

    def owners(self) -> list[Any]:
        owners = [reference() for reference in self._found]
        census = _count_instances()
        if census != self._census or any(owner is None for owner in owners):
            owners = native.instances_of(gc.get_objects(), (torch.nn.Module, torch.optim.Optimizer))
            self._found, self._census = [weakref.ref(owner) for owner in owners], census
        return owners


def _count_instances() -> int:
    """Of modules and optimisers, give or take a constant: each holds a reference to its class."""
    kinds: list[type] = [torch.nn.Module, torch.optim.Optimizer]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return sum(map(sys.getrefcount, kinds))
