"""Rules about what does not shrink with the batch: weights, their gradients, and the optimiser's state."""

from collections.abc import Iterator

from gpunb._explain.advice.facts import DECISIVE, Pressure, Proposal
from gpunb._libraries.roles import ModelRun
from gpunb._reports.advice import Advice
from gpunb._reports.sizes import format_size as size

#: They must leave the rest of the room for what does shrink with the batch.
_USABLE_SHARE = 0.95
_NO_BATCH_FITS = " That does not fit, whatever the batch."


def propose(pressure: Pressure) -> Iterator[Proposal]:
    if pressure.run and pressure.capacity:
        yield from _optimiser_temporaries(pressure, pressure.run)
        yield from _optimiser_state(pressure, pressure.run, pressure.capacity)
        yield from _weights(pressure, pressure.run, pressure.capacity)


def checkpoint(pressure: Pressure) -> Proposal | None:
    """A checkpoint that is being read is a second copy of the weights, whatever their precision."""
    read = pressure.temporaries + pressure.requested
    if pressure.calls[:1] != ("torch.load",) or not pressure.is_substantial(read):
        return None
    finding = f"`torch.load` reads the whole file into memory: {size(read)} or more."
    cure = 'Give it `map_location="cpu", mmap=True`, which leaves each tensor in the file until it is used.'
    return Proposal(read, Advice("checkpoint", read, finding, cure, None, pressure.origin, is_estimate=True))


def fits(pressure: Pressure) -> bool:
    """False if the model leaves no room for any batch, once its first step is over."""
    run = pressure.run
    if not run or not pressure.capacity:
        return True
    state = run.state_bytes if run.is_training else 0
    return _weight_bytes(pressure, run) + run.gradient_bytes + state <= _USABLE_SHARE * pressure.capacity


def _weight_bytes(pressure: Pressure, run: ModelRun) -> int:
    if run.phase == "copying":
        return 2 * run.weight_bytes
    if run.phase == "loading" and pressure.request:
        return max(run.weight_bytes, pressure.new_weights + pressure.request.size)
    return run.weight_bytes


def _optimiser_temporaries(pressure: Pressure, run: ModelRun) -> Iterator[Proposal]:
    if not (run.state_bytes and run.phase == "optimiser" and run.steps_all_at_once and fits(pressure)):
        return
    knob = '`optim="adamw_torch_fused"`' if run.framework == "Trainer" else "`foreach=False`"
    advice = Advice(
        "optimiser-state",
        run.gradient_bytes,
        f"{run.optimiser}'s state fits, but its step makes temporaries for all parameters at once.",
        f"Give the optimiser {knob}, so that it makes them for one at a time. The batch plays no part.",
        run.optimiser_name,
        pressure.origin,
        is_estimate=True,
    )
    yield Proposal(1.5 * run.state_bytes, advice)


def _optimiser_state(pressure: Pressure, run: ModelRun, capacity: int) -> Iterator[Proposal]:
    state, rest = run.state_bytes, run.weight_bytes + run.gradient_bytes
    is_too_large = not fits(pressure)
    if not state or not run.is_training or (not is_too_large and state < 0.25 * capacity):
        return
    verdict = _NO_BATCH_FITS if is_too_large else ""
    finding = f"{run.optimiser}'s state needs {size(state)}, beside {size(rest)} of weights and gradients."
    leaner = "Use `torch.optim.Adafactor`, or `torch.optim.SGD` without momentum"
    if run.framework == "Trainer":
        leaner = 'Set `optim="adafactor"` in the `TrainingArguments`'
    elif run.framework == "Lightning":
        leaner = f"{leaner}, in `configure_optimizers`"
    cure = f"{leaner}." if run.has_adapters else f"{leaner}; or train only adapters, such as LoRA's."
    advice = Advice(
        "optimiser-state",
        state,
        finding + verdict,
        cure,
        run.optimiser_name,
        pressure.origin,
        is_estimate=True,
    )
    is_enough = rest <= _USABLE_SHARE * capacity
    yield Proposal(DECISIVE * capacity if is_too_large and is_enough else state, advice)


def _weights(pressure: Pressure, run: ModelRun, capacity: int) -> Iterator[Proposal]:
    weights, gradients, usable = _weight_bytes(pressure, run), run.gradient_bytes, _USABLE_SHARE * capacity
    total = weights + gradients
    if total < 0.4 * capacity:
        return
    is_unfinished = run.phase == "loading" and weights > run.weight_bytes
    detail = f", and their gradients {size(gradients)}" if gradients else ""
    if is_unfinished:
        detail = " so far"
    elif run.phase == "copying":
        detail = " with their copy"
    verdict = _NO_BATCH_FITS if total > usable else ""
    finding = f"The weights need {size(weights)}{detail}.{verdict}"
    weight = DECISIVE * capacity if total > usable else 0.7 * total

    def proposal(saved: int | None, cure: str, rank: float) -> Proposal:
        holder = run.model_name or run.model_class
        return Proposal(
            weight * rank, Advice("weights", saved, finding, cure, holder, is_estimate=bool(saved))
        )

    saved = total - 2 * (total + run.uncounted_bytes) // run.weight_itemsize
    if saved * 10 > total:
        cure = f"Use half precision: {_half_precision_knob(run, is_unfinished)}."
        if total - saved <= usable:
            yield proposal(saved, cure, rank=1)
        else:
            yield proposal(saved, f"{cure} Even that is not enough by itself.", rank=0.9)
    if gradients * 4 > weights and not run.has_adapters:
        cure = "Train fewer of them: freeze layers with `requires_grad_(False)`, or use LoRA through PEFT."
        yield proposal(gradients, cure, rank=0.95)
    elif run.weight_itemsize <= 2:
        yield proposal(None, "Use a smaller or a quantised model, or spread it over several devices.", rank=1)


def _half_precision_knob(run: ModelRun, is_unfinished: bool) -> str:
    if is_unfinished and not run.is_pretrained:
        return "run `torch.set_default_dtype(torch.bfloat16)` before you build it"
    if run.framework == "Lightning":
        return '`Trainer(precision="bf16-true")`'
    if run.is_pretrained:
        return "`from_pretrained(..., dtype=torch.bfloat16)`"
    conversion = f"`{run.model_name or 'model'}.to(torch.bfloat16)`"
    return f"{conversion}, before it goes to the card" if run.phase == "loading" else conversion
