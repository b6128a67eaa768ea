"""Rules about what grows with the batch: activations, temporaries and a generation's cache."""

import re
from collections.abc import Iterator

from gpunb._explain.advice.facts import DECISIVE, Pressure, Proposal
from gpunb._libraries.roles import ModelRun
from gpunb._reports.advice import Advice
from gpunb._reports.profile import (
    ACTIVATIONS,
    BACKWARD_TEMPORARIES,
    GRADIENTS,
    KV_CACHE,
    OPTIMISER_STATE,
    fold_layers,
)
from gpunb._reports.sizes import format_size as size

#: A batch is sized to fill this share of the room that is left for it.
_FILL = 0.85
#: The graphs of this many calls are a pile. Fewer are one step's, as with a triplet loss.
_LEAST_PASSES, _LEAST_PASSES_IN_TRAINING = 4, 8
_NO_GRAD = "If nothing calls `backward()` on it, run it under `with torch.no_grad():`, which keeps none."
_SOONER_BACKWARD = (
    "If their losses are only added up, call `backward()` on each. If each builds on the last, `.detach()` "
    "what it hands on. If one `backward()` needs them all, make fewer calls, or use a smaller batch."
)
_DROP_GRADIENTS = (
    "`backward(create_graph=True)` leaves each graph in the gradients. Call `zero_grad()` after each step, "
    "or use `torch.autograd.grad`."
)


def propose(pressure: Pressure) -> Iterator[Proposal]:
    if (run := pressure.run) is None:
        yield from _temporaries(pressure)
        yield from _graph_outside_model(pressure)
        return
    if run.has_graph and pressure.passes >= (_LEAST_PASSES_IN_TRAINING if run.is_training else _LEAST_PASSES):
        yield from _graphs_of_earlier_calls(pressure, run)
        return
    if not run.has_graph:
        # A graph would keep the same memory for its backward pass, cached or not.
        yield from _kv_cache(pressure, run)
        yield from _autocast(pressure)
    if run.phase in ("forward", "backward"):
        yield from _activations(pressure, run)


def _temporaries(pressure: Pressure) -> Iterator[Proposal]:
    if pressure.is_substantial(pressure.temporaries):
        needed = pressure.temporaries + pressure.requested
        finding = f"The code's own temporaries are the bulk: it needs {size(needed)} or more at once."
        cure = "Work on half of the data at a time, or `del` each temporary once it has been used."
        advice = Advice("batch", needed // 2, finding, cure, origin=pressure.origin, is_estimate=True)
        yield Proposal(needed, advice)


def _graph_outside_model(pressure: Pressure) -> Iterator[Proposal]:
    """The step failed between its passes, as in a loss of the user's own."""
    held = pressure.parts[ACTIVATIONS]
    if pressure.is_substantial(held) and held > pressure.temporaries:
        finding = f"The step is too large: its autograd graph had reached {size(held)}."
        cure = (
            f"Use a smaller batch: half of its size. `gpunb.forecast` finds the largest that fits. {_NO_GRAD}"
        )
        yield Proposal(
            held, Advice("batch", held // 2, finding, cure, origin=pressure.origin, is_estimate=True)
        )


def _graphs_of_earlier_calls(pressure: Pressure, run: ModelRun) -> Iterator[Proposal]:
    """How many calls were still to come cannot be told, so neither can a batch that would fit."""
    if not pressure.is_substantial(held := _activation_bytes(pressure, run)):
        return
    finding = f"The autograd graphs of {pressure.passes:,} calls of the model are still alive: {size(held)}."
    cure = _SOONER_BACKWARD if run.is_training else _NO_GRAD
    if pressure.has_graphs_in_gradients:
        cure = _DROP_GRADIENTS
    saved = held - held // pressure.passes
    yield Proposal(held, Advice("kept-graph", saved, finding, cure, None, pressure.origin, is_estimate=True))


def _kv_cache(pressure: Pressure, run: ModelRun) -> Iterator[Proposal]:
    cache = pressure.parts[KV_CACHE]
    if not pressure.is_substantial(cache):
        return
    share = _share_that_fits(pressure, run)
    if run.batch == 1:
        share, fewer = 0.5, "Use a shorter prompt"
    elif run.batch:
        fewer = f"Generate {round(run.batch * share)} sequences at a time"
    else:
        fewer = f"Generate {_fraction(share)} as many sequences at a time"
    advice = Advice(
        "kv-cache",
        int(cache * (1 - share)),
        f"The KV cache has grown to {size(cache)}. It grows with every sequence and every token.",
        f"{fewer}, or lower `max_new_tokens` or `num_beams`.",
        "the KV cache",
        pressure.origin,
        is_estimate=True,
    )
    yield Proposal(1.5 * cache, advice)


def _autocast(pressure: Pressure) -> Iterator[Proposal]:
    copies = sum(size for name, size in pressure.caches.items() if "autocast" in name)
    if pressure.is_substantial(copies):
        finding = f"Autocast keeps a half-precision copy of each weight until its block ends: {size(copies)}."
        cure = "Give `torch.autocast` `cache_enabled=False`, or convert the model itself to half precision."
        advice = Advice("library-cache", copies, finding, cure, "autocast", pressure.origin, is_estimate=True)
        yield Proposal(DECISIVE / 2 * copies, advice)


def _activations(pressure: Pressure, run: ModelRun) -> Iterator[Proposal]:
    held = _activation_bytes(pressure, run)
    reached = held + pressure.requested
    if not pressure.is_substantial(reached):
        return
    module, in_module = next(iter(fold_layers(pressure.modules).most_common(1)), ("*", 0))
    holder = None if module == "*" else module
    where = f", most of all in `{holder}`" if holder and in_module * 5 > held else ""
    finding = f"The step is too large: its activations had reached {size(held)}{where}."
    if pressure.requested > held:
        finding = f"The step is too large: one layer's activations alone need {size(pressure.requested)}."

    def proposal(saved: float, cure: str, rank: float) -> Proposal:
        advice = Advice("batch", int(saved), finding, cure, holder, pressure.origin, is_estimate=True)
        return Proposal(reached * rank, advice)

    if run.has_graph and not run.is_training:
        # The graph of a model that no optimiser trains is most likely waste.
        yield proposal(0.9 * held, _NO_GRAD, rank=2 if run.is_bystander else 1.1)
    elif run.has_graph and run.phase == "forward" and run.is_in_eval_mode:
        # transformers loads its models in evaluation mode, and people train them so.
        yield proposal(0.9 * held, _NO_GRAD, rank=0.95 if run.is_pretrained else 1.1)
    if run.batch == 1:
        yield proposal(reached / 2, "The batch is 1 already, so halve the input's length or size.", rank=0.8)
    else:
        share = _share_that_fits(pressure, run)
        yield proposal(reached * (1 - share), _smaller_batch(run, share), rank=1)
    in_layers = sum(size for name, size in pressure.modules.items() if re.search(r"(^|\.)\d+(\.|$)", name))
    if run.is_training and not run.is_checkpointed and in_layers * 2 > reached:
        cure = f"Checkpoint the layers, at the cost of a second forward pass: {_checkpointing_knob(run)}."
        yield proposal(0.7 * in_layers, cure, rank=0.9)


def _activation_bytes(pressure: Pressure, run: ModelRun) -> int:
    held, cache = pressure.parts[ACTIVATIONS] + pressure.parts[BACKWARD_TEMPORARIES], pressure.parts[KV_CACHE]
    # Under a graph, what a model puts in its KV cache is saved for the backward pass.
    return held + cache if run.has_graph else max(held, pressure.temporaries - cache - pressure.inputs)


def _share_that_fits(pressure: Pressure, run: ModelRun) -> float:
    """The share of the batch to keep, going by how far the step had come. It gives a power of two."""
    parts, held, requested = pressure.parts, _activation_bytes(pressure, run), pressure.requested
    if run.has_graph:
        # The backward pass needs room for a few temporaries on top of the whole forward pass.
        need = (held + requested) / pressure.progress + 2 * requested + 4 * run.logits_to_come
    else:
        # A later layer may be wider, and a generation's cache grows to its greatest length.
        cache = max(parts[KV_CACHE], run.cache_at_end)
        need = 2 * (held + requested) + requested + cache + run.logits_to_come
        held += parts[KV_CACHE]
    others = parts.total() - held - pressure.inputs
    if run.is_training:
        others += max(run.gradient_bytes + run.state_bytes - parts[GRADIENTS] - parts[OPTIMISER_STATE], 0)
    room = _FILL * ((pressure.capacity or 0) - others)
    share = min(room / (need + pressure.inputs), 0.75) if room > 0 else 0.5
    if run.batch:
        return (1 << max(int(run.batch * share).bit_length() - 1, 0)) / run.batch
    return 0.5 if share >= 0.5 else 1 / (1 << int(1 / share).bit_length())


def _fraction(share: float) -> str:
    return "half" if share == 0.5 else f"1/{round(1 / share)}"


def _smaller_batch(run: ModelRun, share: float) -> str:
    batch = f"{round(run.batch * share)}, not {run.batch}" if run.batch else f"{_fraction(share)} of its size"
    match run.framework, run.is_training:
        case "Trainer", True:
            batch = f"set `per_device_train_batch_size` to {batch}, and raise `gradient_accumulation_steps`"
        case "Trainer", False:
            batch = f"set `per_device_eval_batch_size` to {batch}"
        case "Lightning", True:
            batch = f"set the loader's `batch_size` to {batch}, and raise `accumulate_grad_batches`"
    caveat = " If other models run in the same step, it may have to be smaller still." * run.is_one_of_several
    return f"Use a smaller batch: {batch}.{caveat} `gpunb.forecast` finds the largest that fits."


def _checkpointing_knob(run: ModelRun) -> str:
    if run.framework == "Trainer":
        return "set `gradient_checkpointing=True`"
    if run.is_pretrained:
        return f"`{run.model_name or 'model'}.gradient_checkpointing_enable()`"
    return "wrap each in `torch.utils.checkpoint.checkpoint`"
