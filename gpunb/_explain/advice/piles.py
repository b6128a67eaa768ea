"""Rules about results that pile up."""

from collections.abc import Iterator

from gpunb._explain.advice.deletion import deletion_of, emptying_of, label, on_line, with_commands
from gpunb._explain.advice.facts import MODEL_PARTS, WASTE_WEIGHT, Holding, Pressure, Proposal, Situation
from gpunb._reports.advice import Advice
from gpunb._reports.devices import HOST
from gpunb._reports.holders import UNUSED_ADAPTERS
from gpunb._reports.profile import GRADIENTS, KEPT_RESULTS, KV_CACHE, OPTIMISER_STATE
from gpunb._reports.sizes import format_size as size

#: Under pressure, a container of this many arrays from a repeated line is taken to be piling up.
_LEAST_PILE = 3
#: With memory to spare, a hook's list is piling up from this many arrays for each layer.
_LEAST_CALLS = 3
_CONTAINERS = ("list", "tuple", "dict", "defaultdict", "OrderedDict", "deque")
COLLECT = "call `gc.collect()` after each turn or trial"
_TO_HOST = {"torch": "`.cpu()`", "cupy": "`.get()`", "jax": "`jax.device_get`", "numba": "`.copy_to_host()`"}
_CACHED_FUNCTION = "_lru_cache_wrapper"


def named(situation: Situation, holding: Holding) -> Advice | None:
    holder, growth = holding.holder, holding.growth
    if holder.role in (KV_CACHE, UNUSED_ADAPTERS):
        return None
    if holder.shape is not None and holder.graph_bytes * 2 > holder.bytes:
        return None  # one tensor, whose graph grows as a step goes on
    if holder.type_name == _CACHED_FUNCTION:
        return _cached_results(situation, holding)
    is_rerun = growth is not None and growth.grows_with == "re-runs"
    if holding.is_capped and not is_rerun:
        return _capped(situation, holding)
    if holder.role in MODEL_PARTS and not (is_rerun or _has_finished_models(situation, holding)):
        return None
    if not (is_rerun or _grows_in_a_loop(situation, holding)):
        return None
    is_being_joined = situation.pressure is not None and holder.variable in situation.pressure.joined_names
    if holding.is_rejoined:
        finding = f"{label(holder)} grows with each turn, and joining it needs room for it twice."
    elif is_being_joined:
        finding = f"{label(holder)} has {size(holder.bytes)}, and joining it needs room for it twice."
    else:
        pace = f"by {size(growth.bytes_per_run)} with each run" if growth and is_rerun else "with each step"
        arrays = f" in {holder.count:,} arrays" * (holder.count > 1)
        finding = f"{label(holder)} grows {pace}, and has {size(holder.bytes)}{arrays}."
    remedy = _moving(situation, holding.library)
    saved = max(holder.frees, deletion_of(holder)[1])
    if holder.role in MODEL_PARTS:
        remedy = "drop each model that you are done with, or keep only its score"
        # Of models that share their weights with optimisers, neither frees much alone.
        saved = growth.bytes if growth else deletion_of(holder)[1]
    elif holding.is_rejoined or is_being_joined:
        remedy = f"{remedy}; or make the whole array first, and fill it"
    return _advice(holding, finding, f"{on_line(holding.kept_at or holder.origin)}, {remedy}.", saved)


def _advice(holding: Holding, finding: str, cure: str, saved: int) -> Advice:
    holder = holding.holder
    commands, freed = emptying_of(holder)
    return Advice(
        "piling-up",
        saved or holder.bytes,
        finding,
        with_commands(cure, commands, freed),
        holder.name,
        holding.kept_at or holder.origin,
        is_estimate=not saved,
        commands=commands,
    )


def _grows_in_a_loop(situation: Situation, holding: Holding) -> bool:
    holder, pressure = holding.holder, situation.pressure
    if holding.is_steady:
        return False
    is_hooked = holder.filled_at is not None and holder.arrays >= _LEAST_CALLS * max(len(holder.members), 1)
    if pressure is None:
        # What a loop is there to build may be wanted, so only its size can speak against it.
        is_large = situation.capacity is not None and holder.bytes * 4 >= situation.capacity
        return is_hooked or (holding.growth is not None and (is_large or not holding.is_product))
    is_joined = holder.variable in pressure.joined_names
    is_running = any(map(holding.is_loop_at, pressure.lines))
    if holding.is_product and not (is_running or is_joined or is_hooked):
        return holding.is_fresh and holder.bytes * 2 > situation.used and holder.count >= _LEAST_PILE
    is_added_to = min(holder.arrays, holder.count) >= _LEAST_PILE and (
        holding.is_in_loop or holding.is_in_function
    )
    is_gathered = holding.is_rejoined or (is_added_to and holder.graphs != 1)
    return is_hooked or holding.growth is not None or (is_gathered and (holding.is_fresh or is_joined))


def _capped(situation: Situation, holding: Holding) -> Advice | None:
    """A container that the code keeps to a length is a fault only if that length does not fit."""
    holder = holding.holder
    if not situation.pressure or holder.bytes * 4 <= situation.used or not holding.length:
        return None
    finding = (
        f"{label(holder)} has a cap on its length, but {holding.length:,} items take {size(holder.bytes)}."
    )
    cure = f"Cap it at {max(holding.length // 2, 1):,} items or so, or store smaller ones."
    return _advice(holding, finding, cure, deletion_of(holder)[1])


def _cached_results(situation: Situation, holding: Holding) -> Advice | None:
    holder, growth = holding.holder, holding.growth
    is_bulk = situation.pressure and holder.bytes * 4 > situation.used and holder.count >= _LEAST_PILE
    if not (is_bulk or (growth and growth.grows_with == "re-runs")):
        return None
    finding = (
        f"{label(holder)} keeps its results in its cache: {size(holder.bytes)} in {holder.count:,} arrays."
    )
    return _advice(holding, finding, "Give its `lru_cache` a small `maxsize`.", deletion_of(holder)[1])


def unnamed(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    yield from _results(situation, pressure)
    yield from _gone_models(situation, pressure)


def _results(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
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
    elif gathered * 2 > situation.used:
        # They may be wanted, so they do not weigh as waste does.
        finding = f"What earlier calls of the model gave is the bulk: {size(gathered)}."
        cure = f"Where it is kept, {_moving(situation, 'torch')}. `%gpumem who` lists its holders."
        yield Proposal(gathered, Advice("piling-up", gathered, finding, cure, is_estimate=True))


def _gone_models(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    """The collector can run between the failure and its explanation, and leave no holder to name."""
    if pressure.gone_models * 2 > situation.used and not (pressure.run and pressure.run.phase == "loading"):
        finding = f"Models that no variable held had {size(pressure.gone_models)}, and have gone since."
        cure = f"If a list gathers them, keep only their scores. If not, they were in cycles: {COLLECT}."
        advice = Advice(
            "piling-up", pressure.gone_models, finding, cure, None, pressure.origin, is_estimate=True
        )
        yield Proposal(WASTE_WEIGHT * pressure.gone_models, advice)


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
