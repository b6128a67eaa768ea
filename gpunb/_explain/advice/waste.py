"""Rules about memory that is kept for nothing. They apply whether or not memory is short."""

import re
from collections.abc import Iterator

import humanize

from gpunb._explain.advice.deletion import deletion_of, in_order, label, on_line, with_emptying
from gpunb._explain.advice.facts import (
    MODEL_PARTS,
    WASTE_WEIGHT,
    Holding,
    Pressure,
    Proposal,
    Situation,
    stored_name,
)
from gpunb._reports.advice import Advice
from gpunb._reports.devices import HOST
from gpunb._reports.holders import UNUSED_ADAPTERS, Holder
from gpunb._reports.profile import GRADIENTS, KEPT_RESULTS, KV_CACHE, OPTIMISER_STATE
from gpunb._reports.sizes import format_size as size

#: Under pressure, a container of this many arrays from a repeated line is taken to be piling up.
_LEAST_PILE = 3
#: With memory to spare, a hook's list is piling up from this many arrays for each layer.
_LEAST_CALLS = 3
_LEAST_CACHE_BYTES = 256 << 20
_CONTAINERS = ("list", "tuple", "dict", "defaultdict", "OrderedDict", "deque")
_COLLECT = "call `gc.collect()` after each turn or trial"
_LAST_TRACEBACK = "the last traceback"
_TO_HOST = {"torch": "`.cpu()`", "cupy": "`.get()`", "jax": "`jax.device_get`", "numba": "`.copy_to_host()`"}


def propose(situation: Situation) -> Iterator[Proposal]:
    yield from _hidden(situation)
    found: dict[str, Proposal] = {}
    for holding in sorted(situation.holdings, key=_vagueness):
        is_users = _is_users(situation, holding.holder)
        rules = (_adapters, _graph, _view, _pile) if is_users else (_library_cache,)
        advice = next(filter(None, (rule(situation, holding) for rule in rules)), None)
        if advice and situation.matters(advice.bytes or 0) and holding.holder.name not in found:
            # Two names for the same memory, such as a list and its last item, have the same line.
            key = f"{advice.code} {advice.origin.where}" if advice.origin else holding.holder.name
            weight = WASTE_WEIGHT * max(advice.bytes or 0, holding.holder.frees)
            proposal = found.setdefault(key, Proposal(weight, advice))
            found[holding.holder.inside or key] = proposal
    yield from dict.fromkeys(found.values())
    if not found and situation.pressure:
        yield from _unnamed_pile(situation, situation.pressure)
        yield from _gone_models(situation, situation.pressure)


def _vagueness(holding: Holding) -> tuple[bool, bool]:
    """A row inside another says more exactly what holds the memory, and so does one that is added to."""
    return holding.holder.inside is None, not (holding.is_in_loop or holding.is_in_function)


def _is_users(situation: Situation, holder: Holder) -> bool:
    """Whether it is a variable of the user's, or a local of one of their functions that failed."""
    if not holder.hidden:
        return True
    if holder.kind != "traceback" or not (pressure := situation.pressure):
        return False
    # An argument, such as `self`, is better known by the variable that has the same memory.
    named = (each.holder for each in situation.holdings if not each.holder.hidden)
    has_variable = any(2 * each.bytes > holder.bytes and each.origin == holder.origin for each in named)
    # The locals of a forward pass that is under way are that step's own.
    inner = pressure.run.inner_functions if pressure.run else ()
    is_in_pass = any(re.search(rf"\b{re.escape(each)}\(\) ", holder.name) for each in inner)
    return stored_name(holder).isidentifier() and not is_in_pass and (holder.frees > 0 or not has_variable)


def _unnamed_pile(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    """Results that no variable of the user's has yet."""
    gathered = pressure.parts[KEPT_RESULTS]
    if gathered * 4 > situation.used and "transformers.evaluation_loop" in pressure.calls:
        finding = f"Trainer gathers the logits of every batch for the metrics, and had {size(gathered)}."
        cure = "Keep only what the metrics need, with `preprocess_logits_for_metrics`"
        cure += "." if situation.device == HOST else ", or move them to RAM with `eval_accumulation_steps=1`."
        yield Proposal(
            WASTE_WEIGHT * gathered, Advice("piling-up", gathered, finding, cure, None, pressure.origin)
        )
    elif (pile := pressure.pile) and pile.size * 4 > situation.used:
        finding = f"The results of {pile.origin.where} pile up: {pile.blocks:,} had {size(pile.size)}."
        cure = f"On that line, {_moving(situation, pressure.pool[0])}."
        yield Proposal(
            WASTE_WEIGHT * pile.size, Advice("piling-up", pile.size, finding, cure, None, pile.origin)
        )


def _gone_models(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    """The collector can run between the failure and its explanation, and leave no holder to name."""
    if pressure.gone_models * 2 > situation.used and not (pressure.run and pressure.run.phase == "loading"):
        finding = f"Models that no variable held had {size(pressure.gone_models)}, and have gone since."
        cure = f"If a list gathers them, keep only their scores. If not, they were in cycles: {_COLLECT}."
        advice = Advice(
            "piling-up", pressure.gone_models, finding, cure, None, pressure.origin, is_estimate=True
        )
        yield Proposal(WASTE_WEIGHT * pressure.gone_models, advice)


def _hidden(situation: Situation) -> Iterator[Proposal]:
    waste = situation.hidden - situation.hidden_in_use - situation.hidden_in_caches
    command = "%gpumem gc --hidden" if situation.hidden_names else "%gpumem gc"
    results = [name for name in situation.hidden_names if name != _LAST_TRACEBACK]
    dropped = results if len(results) <= 3 else [f"{len(results)} cell results"]
    dropped += ["what %debug needs"] * (_LAST_TRACEBACK in situation.hidden_names)
    drops = f" It drops {humanize.natural_list(dropped)}." if dropped else ""
    cure = f"`{command}` frees {size(situation.hidden)}.{drops}"
    hidden = [
        each.holder for each in situation.holdings if each.holder.hidden and each.holder.kind != "cache"
    ]
    in_error = [holder for holder in hidden if holder.kind == "traceback" and situation.pressure]
    largest = max(
        (each for each in hidden if each not in in_error), key=lambda each: each.bytes, default=None
    )
    if largest and situation.matters(waste):
        finding = f"{size(waste)} is kept only by references that you cannot see, such as {largest.name}."
        garbage = (each for each in situation.holdings if each.holder.kind == "garbage" and each.is_fresh)
        if situation.pressure and 2 * sum(each.holder.bytes for each in garbage) > waste:
            finding = f"{size(waste)} is garbage of this cell's, in cycles that Python has yet to collect."
            cure += f" So that it does not come back, {_COLLECT}."
        advice = Advice(
            "hidden", situation.hidden, finding, cure, largest.name, largest.origin, commands=(command,)
        )
        yield Proposal(WASTE_WEIGHT * waste, advice)
        return
    held = max([situation.hidden_in_use, *(holder.bytes for holder in in_error)])
    # Through a graph, a traceback also keeps a model's weights.
    has_model = situation.pressure and situation.pressure.run and _LAST_TRACEBACK in situation.hidden_names
    if situation.matters(held) or has_model:
        finding = "This error's traceback still refers to what the failed code was using."
        if not situation.matters(situation.hidden):
            cure = f"`{command}`, or the traceback keeps whatever you replace or delete.{drops}"
        yield Proposal(
            0, Advice("hidden", situation.hidden, finding, cure, _LAST_TRACEBACK, commands=(command,))
        )


def _library_cache(situation: Situation, holding: Holding) -> Advice | None:
    holder = holding.holder
    if holder.kind != "cache" or (situation.pressure is None and holder.bytes < _LEAST_CACHE_BYTES):
        return None
    finding, cure = (
        f"{size(holder.bytes)} is in {holder.name}.",
        f"{holder.note[:1].upper()}{holder.note[1:]}.",
    )
    commands: tuple[str, ...] = ()
    if holder.name == "FFT plan cache":
        if holder.count < 2:
            return None
        finding = f"CuPy keeps an FFT plan for each shape: {holder.count} of them hold {size(holder.bytes)}."
        commands = ("import cupy.fft; cupy.fft.config.get_plan_cache().set_size(1)", "%gpumem gc")
        cure = "Keep one with `cupy.fft.config.get_plan_cache().set_size(1)`. `%gpumem gc` lasts for one run."
    elif holder.deletion:
        commands = (holder.deletion, "%gpumem gc")
        cure = f"Run {in_order(commands)}. Later calls then compile again."
    elif "gc" in holder.note:
        commands = ("%gpumem gc",)
        if "cuBLAS" in holder.name:
            cure += " There is one for each stream, so reuse a few streams."
    saved = holder.frees or holder.bytes
    return Advice("library-cache", saved, finding, cure, holder.name, holder.origin, commands=commands)


def _adapters(situation: Situation, holding: Holding) -> Advice | None:
    holder = holding.holder
    if len(holder.adapters) < (1 if situation.pressure else 2):
        return None
    commands = tuple(f"{holder.expression}.delete_adapter({name!r})" for name in holder.adapters)
    return Advice(
        "piling-up",
        holder.frees,
        f"`{holder.expression}` keeps {len(holder.adapters)} adapters that are not active.",
        f"Drop each when you are done with it, as in `{commands[-1]}`.",
        holder.expression,
        holder.origin,
        commands=commands,
    )


def _graph(situation: Situation, holding: Holding) -> Advice | None:
    holder, pressure = holding.holder, situation.pressure
    if not holder.graphs or holder.graph_bytes * 4 < holder.bytes:
        return None
    is_chain = pressure is not None and _is_chain(holding, pressure)
    if holder.graphs == 1 and not is_chain and not (pressure and _is_finished(holding, pressure)):
        return None
    is_added_to = holding.is_in_loop or holding.is_in_function or holding.growth
    if holding.is_backpropagated and not is_added_to and holder.graphs > 1:
        return None  # one loss over several calls of a model
    whose = f"the autograd graphs of {holder.graphs} steps"
    if is_chain:
        whose = "the autograd graphs of all earlier steps"
    elif holder.graphs == 1:
        whose = "a finished step's autograd graph"
    cure, commands = with_emptying(_graph_cure(holding, pressure), holder)
    return Advice(
        "kept-graph",
        holder.graph_bytes,
        f"{label(holder)} keeps {whose}.",
        cure,
        holder.name,
        holding.kept_at,
        # One step's graph will still be needed.
        is_estimate=pressure is not None,
        commands=commands,
    )


def _is_chain(holding: Holding, pressure: Pressure) -> bool:
    """A carried state joins its steps into one graph. So do a model's layers, until their backward pass."""
    is_never_used = holding.is_in_loop and not holding.is_backpropagated
    return holding.is_carried and (is_never_used or _outlived_backward(holding, pressure))


def _outlived_backward(holding: Holding, pressure: Pressure) -> bool:
    return 2 * pressure.parts[KEPT_RESULTS] > holding.holder.graph_bytes


def _is_finished(holding: Holding, pressure: Pressure) -> bool:
    """One graph may be waiting for its backward pass, unless the next forward pass has begun."""
    holder = holding.holder
    if pressure.run and pressure.run.phase == "forward" and stored_name(holder) in pressure.assigned_names:
        return True
    return holder.variable is not None and not (holding.is_fresh or pressure.needs_any([holder.variable]))


def _graph_cure(holding: Holding, pressure: Pressure | None) -> str:
    holder, on = holding.holder, on_line(holding.kept_at)
    name = holder.expression or stored_name(holder)
    if pressure and holding.is_carried and _outlived_backward(holding, pressure):
        detached = f"{name}.detach()" if holder.shape else f"tuple(each.detach() for each in {name})"
        return f"{on}, each step builds on the last. After `backward()`, set `{name}` to `{detached}`."
    if holding.is_backpropagated and holder.graphs > 1 and not holding.is_carried:
        return (
            f"{on}, keep `.item()`, and call `backward()` on each step's loss. The gradients add up the same."
        )
    is_scalar = holder.bytes - holder.graph_bytes <= 1024 * max(holder.arrays, 1) and not holder.shape
    kept = "`.item()` or `.detach()` of the value" if is_scalar else "`.detach()` of the tensor"
    return f"{on}, keep {kept}. If nothing calls `backward()`, run it under `torch.no_grad()`."


def _view(situation: Situation, holding: Holding) -> Advice | None:
    holder = holding.holder
    if not holder.pinned_bytes or holder.pinned_bytes < 3 * holder.view_bytes:
        return None
    copy = ".clone()" if holding.library == "torch" else ".copy()"
    commands: tuple[str, ...] = ()
    if holder.shape is not None and holder.expression and holder.deletion and holder.frees:
        commands = (f"{holder.expression} = {holder.expression}{copy}",)
    elif holder.type_name == "list" and holder.name.endswith("[:]") and holder.frees and not holder.members:
        commands = (f"{holder.expression}[:] = [each{copy} for each in {holder.expression}]",)
    if (
        (pressure := situation.pressure)
        and pressure.request
        and holder.view_bytes > pressure.request.size - pressure.deficit
    ):
        commands = ()  # there is no room for the copies
    place = holding.kept_at or holder.pinned_origin
    for_now = f" For now, run {in_order(commands)}." if commands else ""
    return Advice(
        "view",
        holder.pinned_bytes - holder.view_bytes,
        f"{label(holder)} needs {size(holder.view_bytes)}, but as a slice it keeps its whole source alive:"
        f" {size(holder.pinned_bytes)}.",
        f"{on_line(place)}, add `{copy}` to the slice.{for_now}",
        holder.name,
        place,
        commands=commands,
    )


def _pile(situation: Situation, holding: Holding) -> Advice | None:
    holder, growth = holding.holder, holding.growth
    is_rerun = growth is not None and growth.grows_with == "re-runs"
    if holder.role in (KV_CACHE, UNUSED_ADAPTERS):
        return None
    if holder.shape is not None and holder.graph_bytes * 2 > holder.bytes:
        return None  # one tensor, whose graph grows as a step goes on
    if holder.role in MODEL_PARTS and not (is_rerun or _has_finished_models(situation, holding)):
        return None
    is_hooked = holder.filled_at is not None and holder.arrays >= _LEAST_CALLS * max(len(holder.members), 1)
    is_gathered = False
    if pressure := situation.pressure:
        is_current = holding.is_fresh or holder.variable in pressure.joined_names
        is_added_to = holder.arrays >= _LEAST_PILE and (holding.is_in_loop or holding.is_in_function)
        is_gathered = is_current and (holding.is_rejoined or (is_added_to and holder.graphs != 1))
    if not (growth or is_hooked or is_gathered):
        return None
    place = holding.kept_at or holder.origin
    if holding.is_rejoined:
        finding = f"{label(holder)} grows with each turn, and joining it needs room for it twice."
    else:
        pace = f"by {size(growth.bytes_per_run)} with each run" if growth and is_rerun else "with each step"
        finding = f"{label(holder)} grows {pace}, and has {size(holder.bytes)} in {holder.count:,} arrays."
    remedy = _moving(situation, holding.library)
    if holder.role in MODEL_PARTS:
        remedy = "drop each model that you are done with, or keep only its score"
    elif holding.is_rejoined:
        remedy = f"{remedy}; or make the whole array first, and fill it"
    cure, commands = with_emptying(f"{on_line(place)}, {remedy}.", holder)
    saved = max(holder.frees, deletion_of(holder)[1])
    if holder.role in MODEL_PARTS:
        # Of models that share their weights with optimisers, neither frees much alone.
        saved = growth.bytes if growth else deletion_of(holder)[1]
    return Advice(
        "piling-up",
        saved or holder.bytes,
        finding,
        cure,
        holder.name,
        place,
        is_estimate=not saved,
        commands=commands,
    )


def _has_finished_models(situation: Situation, holding: Holding) -> bool:
    """Whether it gathers the models of earlier folds or trials, and not the layers of one model."""
    holder, pressure = holding.holder, situation.pressure
    if not pressure or holder.name.removesuffix("[:]") != holding.container.removesuffix("[:]"):
        return False
    if holder.type_name and holder.type_name not in _CONTAINERS:
        return False  # such as a trainer's `self`, with its one model
    parts = {part.name for part in holder.parts}
    is_being_built = pressure.run and pressure.run.phase == "loading" and GRADIENTS not in parts
    is_own = holder.hidden or 3 * holder.frees >= holder.bytes
    return OPTIMISER_STATE in parts or (is_own and not is_being_built)


def _moving(situation: Situation, library: str) -> str:
    if situation.device == HOST:
        return "keep only what you need of each result, or write it to disk"
    return (
        f"move each result to RAM with {_TO_HOST.get(library, '`numpy.asarray`')}, or keep only what you need"
    )
