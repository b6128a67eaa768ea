"""Rules about memory that is kept for nothing. They apply whether or not memory is short."""

import re
from collections.abc import Iterator

import humanize

from gpunb._explain.advice import piles
from gpunb._explain.advice.deletion import deletion_of, emptying_of, in_order, label, on_line, with_commands
from gpunb._explain.advice.facts import (
    WASTE_WEIGHT,
    Holding,
    Pressure,
    Proposal,
    Situation,
    stored_name,
)
from gpunb._reports.advice import Advice
from gpunb._reports.holders import Holder
from gpunb._reports.profile import KEPT_RESULTS
from gpunb._reports.sizes import format_size as size

_LEAST_CACHE_BYTES = 256 << 20
_LAST_TRACEBACK = "the last traceback"


def propose(situation: Situation) -> Iterator[Proposal]:
    yield from _hidden(situation)
    found: dict[str, Proposal] = {}
    for holding in sorted(situation.holdings, key=_vagueness):
        is_users = _is_users(situation, holding.holder)
        rules = (_adapters, _graph, _view, piles.named) if is_users else (_library_cache,)
        advice = next(filter(None, (rule(situation, holding) for rule in rules)), None)
        if advice and situation.matters(advice.bytes or 0) and holding.holder.name not in found:
            # Two names for the same memory, such as a list and its last item, have the same line.
            key = f"{advice.code} {advice.origin.where}" if advice.origin else holding.holder.name
            weight = WASTE_WEIGHT * max(advice.bytes or 0, holding.holder.frees)
            proposal = found.setdefault(key, Proposal(weight, advice))
            found[holding.holder.inside or key] = proposal
    yield from dict.fromkeys(found.values())
    if not found and situation.pressure:
        yield from piles.unnamed(situation, situation.pressure)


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
            cure += f" So that it does not come back, {piles.COLLECT}."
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
    commands, freed = emptying_of(holder)
    in_graph = holder.frees - (holder.bytes - holder.graph_bytes)
    if holder.shape is not None and commands == (f"del {holder.expression}",) and in_graph > 0:
        # The code that made a running total or an average still needs it.
        commands, freed = (f"{holder.expression} = {holder.expression}.detach()",), in_graph
    return Advice(
        "kept-graph",
        # Another variable may have the last graph too.
        min(freed, holder.graph_bytes) if commands and not pressure else holder.graph_bytes,
        f"{label(holder)} keeps {whose}.",
        with_commands(_graph_cure(holding, pressure), commands, freed),
        holder.name,
        holding.kept_at,
        # One step's graph will still be needed.
        is_estimate=pressure is not None or not commands,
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
    finding = (
        f"{label(holder)} needs {size(holder.view_bytes)}, but as a slice it keeps its whole source alive:"
        f" {size(holder.pinned_bytes)}."
    )
    if holding.is_loop_variable:
        commands, freed = deletion_of(holder)
        if (situation.pressure and any(map(holding.is_loop_at, situation.pressure.lines))) or not commands:
            return None
        cure = f"It is left over from the last turn of a loop: run {in_order(commands)}."
        return Advice("view", freed, finding, cure, holder.name, holding.kept_at, commands=commands)
    copy = f".{holding.copy_method}()"
    commands = ()
    if holder.shape is not None and holder.expression and holder.deletion and holder.frees:
        commands = (f"{holder.expression} = {holder.expression}{copy}",)
    elif holding.is_list_of_arrays and holder.name.endswith("[:]") and holder.frees and not holder.members:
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
        finding,
        f"{on_line(place)}, add `{copy}` to the slice.{for_now}",
        holder.name,
        place,
        commands=commands,
    )
