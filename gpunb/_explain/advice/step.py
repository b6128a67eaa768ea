"""Which part of a step that needs more than there is gets the blame."""

from collections.abc import Iterator

from gpunb._explain.advice import batch, model, request
from gpunb._explain.advice.facts import MODEL_PARTS, Pressure, Proposal, Situation
from gpunb._reports.advice import Advice
from gpunb._reports.devices import HOST
from gpunb._reports.sizes import format_size as size


def propose(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    if checkpoint := model.checkpoint(pressure):
        yield checkpoint
        return
    yield from model.propose(pressure)
    if not model.fits(pressure) and pressure.could_fit:
        return
    single = request.propose(situation, pressure)
    if single:
        yield single
    if pressure.could_fit or not single:
        # Like blocks are activations too, and their own advice is the more exact.
        least = 1.25 * single.weight if single else 0
        proposals = batch.propose(pressure)
        yield from (each for each in proposals if each.advice.code != "batch" or each.weight > least)


def blame_largest(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    """The last resort: nothing is wasted, and the step itself is small."""
    holders = (each.holder for each in situation.holdings if not each.holder.hidden)
    largest = max(holders, key=lambda holder: holder.bytes, default=None)
    if not largest or not pressure.deficit or largest.bytes * 5 <= situation.used:
        return
    if largest.role in MODEL_PARTS:
        code, bulk = "weights", "Models are"
        cure = "Keep fewer of them at a time, or use half precision: `.to(torch.bfloat16)`."
    else:
        code, bulk = "data", "The data is"
        where = "on disk, with `numpy.memmap`," if situation.device == HOST else "in RAM,"
        cure = f"Keep it {where} and bring in half of it at a time; or give it a smaller dtype."
    finding = f"{bulk} the bulk: `{largest.name}` alone has {size(largest.bytes)}."
    advice = Advice(code, largest.bytes // 2, finding, cure, largest.name, largest.origin, is_estimate=True)
    yield Proposal(largest.bytes, advice)
