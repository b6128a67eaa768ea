"""What a model was doing, read from an error's frames without running any of the user's code."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gpunb._core import native
from gpunb._libraries.roles import ArrayShape, CallFrame, ModelRun, RunPhase
from gpunb._libraries.torch.models import members

#: A last layer with this many outputs is taken to give logits over a vocabulary.
_LEAST_VOCABULARY = 8000
_INPUT_NAMES = ("args", "kwargs", "inputs", "batch", "input_ids")
_LOADERS = ("_apply", "from_pretrained", "load_state_dict", "load")
_FRAMEWORKS = {
    "transformers.trainer": "Trainer",
    "lightning.pytorch": "Lightning",
    "pytorch_lightning": "Lightning",
}
#: How many tensors of each parameter's size an optimiser keeps.
_STATES = dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop"), 2)
_STATES |= dict.fromkeys(("Adagrad", "RMSprop", "ASGD", "Lion"), 1)


class _Layer(NamedTuple):
    module: Any
    fields: dict[str, Any]
    name: str


def read_run(frames: Sequence[CallFrame], find_owners: Callable[[], list[Any]]) -> ModelRun | None:
    """``frames`` go from the outermost in, and ``find_owners`` gives all the modules and optimisers alive.

    With no frames, it describes the largest model in training.
    """
    with torch._C.DisableTorchFunction():
        phase = _phase(frames) if frames else "backward"
        owners = find_owners() if phase else []
        selves = [frame.variables.get("self") for frame in frames]
        active = [each for each in selves if issubclass(type(each), torch.nn.Module)]
        if phase == "copying":
            copied = (frame.variables.get("x") for frame in frames if frame.module == "copy")
            active = [each for each in copied if issubclass(type(each), torch.nn.Module)][:1]
        layers = _model(owners, active, phase == "loading")
        if phase is None or not layers:
            return None
        weights = {
            id(each): each for layer in layers for each in members(layer.module, "_parameters").values()
        }
        weights = {key: each for key, each in weights.items() if _is_tensor(each)}
        optimiser, trained = _optimiser(owners, selves, weights)
        trainable = sum(_bytes(each) for each in trained or weights.values() if each.requires_grad)
        itemsize = max(weights.values(), key=_bytes).element_size() if weights else 4
        head = _head(layers)
        position = next((at for at, layer in enumerate(layers) if active and layer.module is active[-1]), 0)
        is_past_layers = phase != "forward" or not position or (head is not None and position >= head[0])
        example = _first_input(frames)
        tokens = example.numel() if example is not None and not example.is_floating_point() else 0
        is_batch_first = all(layer.fields.get("batch_first", True) for layer in layers)
        root = layers[0].module
        optimisers = (each for each in owners if issubclass(type(each), torch.optim.Optimizer))
        return ModelRun(
            phase=phase,
            framework=next(
                (v for f in frames for k, v in _FRAMEWORKS.items() if f.module.startswith(k)), None
            ),
            model_name=_name_of(root, frames),
            model_class=type(root).__name__,
            is_pretrained=hasattr(type(root), "gradient_checkpointing_enable")
            or "peft_config" in dir(type(root)),
            has_adapters=any("lora_A" in members(layer.module, "_modules") for layer in layers),
            is_training=phase in ("backward", "optimiser")
            or (phase == "forward" and optimiser is not None and bool(layers[0].fields.get("training"))),
            is_checkpointed=any(map(_is_checkpointed, layers))
            or any(frame.module == "torch.utils.checkpoint" for frame in frames),
            weight_bytes=sum(map(_bytes, weights.values())),
            weight_itemsize=itemsize,
            trainable_bytes=trainable,
            optimiser=type(optimiser).__name__ if optimiser else None,
            optimiser_name=_name_of(optimiser, frames) if optimiser else None,
            state_bytes=trainable * _states(optimiser) if optimiser else 0,
            steps_all_at_once=any(frame.function.startswith("_multi_tensor") for frame in frames),
            batch=example.shape[0] if example is not None and is_batch_first else None,
            input_bytes=0 if example is None else _bytes(example),
            layers=tuple(native.module_tag(each.module) for each in layers if _has_own_place(each)),
            active=tuple(map(native.module_tag, active)),
            inner_functions=tuple(_inner_functions(frames)),
            is_in_layer=bool(active) and _is_stock_layer(active[-1]),
            is_in_eval_mode=not layers[0].fields.get("training"),
            is_one_of_several=any(_optimiser([each], [], weights)[0] is None for each in optimisers),
            cache_at_end=_cached_values(frames) * max(itemsize, 2),
            vocabulary=head[1] if head and is_past_layers else None,
            logits_to_come=4 * tokens * head[1] if head and not is_past_layers else 0,
            shapes=tuple(dict.fromkeys(_likely_shapes(frames, active))),
        )


def _phase(frames: Sequence[CallFrame]) -> RunPhase | None:
    """The innermost wins, as Lightning runs the forward pass inside the optimiser's step."""
    is_backward = any(
        frame.module.startswith("torch.autograd") and "backward" in frame.function for frame in frames
    )
    for frame in reversed(frames):
        is_module = issubclass(type(frame.variables.get("self")), torch.nn.Module)
        if frame.module.startswith("torch.optim") and not is_backward:
            return "optimiser"
        if frame.function == "_call_impl" or (is_module and frame.function in ("forward", "generate")):
            return "backward" if is_backward else "forward"
        if frame.module == "copy" and issubclass(type(frame.variables.get("x")), torch.nn.Module):
            return "copying"
        is_loader = frame.function in _LOADERS and frame.module.startswith(("torch.", "transformers."))
        if is_loader or (is_module and frame.function == "__init__"):
            return "loading"
    if is_backward:
        return "backward"
    return "forward" if any("loss" in f.function or "entropy" in f.function for f in frames[-2:]) else None


def _model(owners: list[Any], active: list[Any], is_loading: bool) -> list[_Layer]:
    """The modules, in order, of the model that was running, or else of the largest in training."""
    modules = [each for each in owners if issubclass(type(each), torch.nn.Module)]
    inner = {id(child) for module in modules for child in members(module, "_modules").values()}
    models = [list(_layers(root, set())) for root in modules if id(root) not in inner]

    def rank(layers: list[_Layer]) -> tuple[bool, bool, int]:
        weights = [each for layer in layers for each in members(layer.module, "_parameters").values()]
        total = sum(_bytes(each) for each in weights if _is_tensor(each))
        is_running = any(layer.module is each for layer in layers for each in active[:1] + active[-1:])
        is_trained = not is_loading and _optimiser(owners, [], {id(each): each for each in weights})[0]
        return is_running and (is_loading or total > 0), bool(is_trained), total

    return max(models, key=rank, default=[])


def _layers(module: Any, seen: set[int], name: str = "") -> Iterator[_Layer]:
    if module is not None and id(module) not in seen:
        seen.add(id(module))
        yield _Layer(module, native.instance_dict(module) or {}, name)
        for key, child in members(module, "_modules").items():
            yield from _layers(child, seen, key)


def _has_own_place(layer: _Layer) -> bool:
    """One without weights, such as ``self.relu``, is often called all along the pass."""
    return layer.name.isdigit() or bool(members(layer.module, "_parameters"))


def _is_stock_layer(module: Any) -> bool:
    kind = type(module)
    return kind.__module__.startswith("torch.nn.") and not issubclass(kind, torch.nn.MultiheadAttention)


def _inner_functions(frames: Sequence[CallFrame]) -> Iterator[str]:
    inner = itertools.dropwhile(lambda frame: frame.function not in ("_call_impl", "forward"), frames)
    return (frame.function for frame in inner if frame.users_globals)


def _cached_values(frames: Sequence[CallFrame]) -> int:
    """How many values transformers' ``generate`` will have in its cache at the greatest length."""
    for frame in reversed(frames):
        tokens: Any = frame.variables.get("input_ids")
        if not (frame.module.startswith("transformers.generation") and _is_tensor(tokens)):
            continue
        settings = native.instance_dict(frame.variables.get("generation_config")) or {}
        model = native.instance_dict(frame.variables.get("self")) or {}
        config = native.instance_dict(model.get("config")) or {}
        if (length := _number(settings, "max_length")) and settings.get("use_cache") is not False:
            heads = _number(config, "num_attention_heads") or 1
            width = (
                _number(config, "head_dim") or _number(config, "hidden_size", "n_embd", "d_model") // heads
            )
            depth = _number(config, "num_hidden_layers", "n_layer", "num_layers", "decoder_layers")
            return (
                2 * depth * (_number(config, "num_key_value_heads") or heads) * width * length * len(tokens)
            )
    return 0


def _number(fields: dict[str, Any], *names: str) -> int:
    return next((fields[name] for name in names if type(fields.get(name)) is int), 0)


def _optimiser(owners: list[Any], selves: list[Any], weights: dict[int, Any]) -> tuple[Any, list[Any]]:
    """The model's optimiser, and its parameters. One that was running comes first, then the newest."""
    for each in reversed([*owners, *selves]):
        if issubclass(type(each), torch.optim.Optimizer):
            groups = (native.instance_dict(each) or {}).get("param_groups", ())
            trained = [tensor for group in groups for tensor in group.get("params", ())]
            if any(id(tensor) in weights for tensor in trained):
                return each, trained
    return None, []


def _states(optimiser: Any) -> int:
    defaults = (native.instance_dict(optimiser) or {}).get("defaults", {})
    if not type(optimiser).__module__.startswith(("torch.", "transformers.", "timm.", "lion_pytorch")):
        return 0
    extras = sum(bool(defaults.get(name)) for name in ("momentum", "amsgrad", "centered"))
    return _STATES.get(type(optimiser).__name__, 0) + extras


def _head(layers: list[_Layer]) -> tuple[int, int] | None:
    """The position and the width of the layer that gives the logits."""
    widths = [
        (at, layer.fields["out_features"])
        for at, layer in enumerate(layers)
        if "out_features" in layer.fields
    ]
    return (
        widths[-1] if widths and type(widths[-1][1]) is int and widths[-1][1] >= _LEAST_VOCABULARY else None
    )


def _is_checkpointed(layer: _Layer) -> bool:
    code = getattr(getattr(type(layer.module), "forward", None), "__code__", None)
    switches = [
        layer.fields[name]
        for name in ("gradient_checkpointing", "grad_checkpointing")
        if name in layer.fields
    ]
    if switches:
        return any(each is True for each in switches)
    calls_it = code is not None and not {"checkpoint", "checkpoint_sequential"}.isdisjoint(code.co_names)
    return calls_it or "checkpoint_fn" in layer.fields


def _first_input(frames: Sequence[CallFrame]) -> Any:
    def tensors(value: Any, depth: int) -> Iterator[Any]:
        if _is_tensor(value):
            yield value
        elif depth and issubclass(type(value), tuple | list | dict):
            for each in list(dict.values(value) if isinstance(value, dict) else value)[:20]:
                yield from tensors(each, depth - 1)

    values = (frame.variables.get(name) for frame in frames for name in _INPUT_NAMES)
    return next((each for value in values for each in tensors(value, 2) if each.dim() > 1), None)


def _likely_shapes(frames: Sequence[CallFrame], active: list[Any]) -> Iterator[ArrayShape]:
    """Those of the innermost tensors, of a linear layer's output for them, and of attention over them."""
    width: Any = (native.instance_dict(active[-1]) or {}).get("out_features") if active else None
    for frame in reversed(frames[-6:]):
        for tensor in filter(_is_tensor, frame.variables.values()):
            if tensor.dim() > 1 and tensor.is_floating_point() and not tensor.is_nested:
                *leading, last = tensor.shape
                for end in (*[width] * (type(width) is int), last, *leading[-1:] * (len(leading) > 1)):
                    for dtype in (tensor.dtype, torch.float32):
                        shape = (*leading, end)
                        yield ArrayShape(
                            shape, str(dtype).removeprefix("torch."), math.prod(shape) * dtype.itemsize
                        )


def _name_of(value: Any, frames: Sequence[CallFrame]) -> str | None:
    names = (name for frame in frames for name, each in frame.users_globals.items() if each is value)
    return next((name for name in names if not name.startswith("_")), None)


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())
