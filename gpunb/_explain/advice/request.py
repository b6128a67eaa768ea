"""The rule about one request, or a few like it, that dwarfs the rest."""

import re
from typing import NamedTuple

from gpunb._explain.advice.facts import DECISIVE, Pressure, Proposal, Request, Situation
from gpunb._reports.advice import Advice
from gpunb._reports.profile import ACTIVATIONS, OPTIMISER_STATE, WEIGHTS
from gpunb._reports.sizes import format_size as size

_FEW_BLOCKS = 4
#: A shorter side is more likely an image's or a layer's than a count of rows or tokens.
_LEAST_SIDE = 256


class _Diagnosis(NamedTuple):
    #: A sentence on what the array is, or nothing.
    what: str
    cure: str
    saved: int


def propose(situation: Situation, pressure: Pressure) -> Proposal | None:
    request, run = pressure.request, pressure.run
    if request is None:
        return None
    is_attention = bool(run and len(request.shape or ()) > 2 and _is_square(request) and not run.is_in_layer)
    if run and request.is_activation and not (is_attention or request.is_logits):
        return None
    alike = request.like_bytes if request.like_blocks <= _FEW_BLOCKS or is_attention else 0
    together = request.size + alike
    if pressure.could_fit and not _is_bulk(situation, pressure, request, alike):
        return None
    description = " ".join(filter(None, [str(request.shape or ""), request.dtype]))
    array = f"One array, {description}," if description else "One array"
    beside = f", on top of {size(alike)} in others like it" if alike else ""
    if not pressure.could_fit:
        beside = f", more than all of the {size(pressure.capacity or 0)} there is"
    what, cure, saved = (
        _attention(pressure, together) if is_attention else _diagnose(situation, pressure, request, together)
    )
    finding = f"{what} {array} needs {size(request.size)}{beside}.".lstrip()
    advice = Advice("one-request", saved, finding, cure, origin=pressure.origin, is_estimate=True)
    return Proposal(together * (1.2 if pressure.could_fit else 2 * DECISIVE), advice)


def _is_bulk(situation: Situation, pressure: Pressure, request: Request, alike: int) -> bool:
    if pressure.run and pressure.run.phase not in ("forward", "backward"):
        return False
    together = request.size + alike
    others = situation.used - pressure.parts[WEIGHTS] - pressure.parts[OPTIMISER_STATE] - alike
    is_large = together * 4 >= (pressure.capacity or 0) and request.size * 20 >= situation.used
    return is_large and (together * 2 >= others or not request.like_blocks)


def _is_square(request: Request) -> bool:
    shape = request.shape or ()
    return len(shape) >= 2 and shape[-1] == shape[-2] >= _LEAST_SIDE


def _attention(pressure: Pressure, together: int) -> _Diagnosis:
    knob = "`F.scaled_dot_product_attention`"
    if pressure.run and pressure.run.is_pretrained:
        knob = 'load it with `attn_implementation="sdpa"`'
    cure = f"Use fused attention, which never makes them: {knob}. Or shorten the sequences."
    return _Diagnosis("The attention scores are the bulk.", cure, together)


def _diagnose(situation: Situation, pressure: Pressure, request: Request, together: int) -> _Diagnosis:
    shapes = {each.holder.shape for each in situation.holdings}
    run, source = pressure.run, pressure.origin.source if pressure.origin else ""
    line = pressure.origin.where if pressure.origin else "that line"
    called = " ".join([*pressure.calls, *re.findall(r"(\w+)\(", source)]).lower()
    # A piece must fit beside what is in use, with room for the few like it that the code goes on to make.
    room = max(together - pressure.deficit, 1)
    need = max(together, request.size * (4 if request.is_logits else 2.5))
    pieces = max(1 << int(1.1 * need / room).bit_length(), 2)
    saved = together - together // pieces

    if run and request.is_logits:
        batch = run.batch // pieces if run.batch else 0
        less = f"a batch of {batch}" if batch else f"1/{pieces} of the tokens"
        knob = " (`per_device_train_batch_size`)" if run.framework == "Trainer" and run.is_training else ""
        cure = f"They grow with the batch times the length. Use {less}{knob}, or compute the loss in chunks."
        return _Diagnosis("The logits and the loss are the bulk.", cure, saved)
    if pressure.merged_rows is not None:
        # Only keys that repeat on both sides give more rows than the two tables have.
        if (rows := max(request.shape or (0,))) <= pressure.merged_rows:
            cure = f"On {line}, merge only the columns that you need, or 1/{pieces} of the rows at a time."
            return _Diagnosis("The merged table is the bulk.", cure, saved)
        cure = (
            f"Aggregate one side, or `drop_duplicates` its key, before the merge on {line}. "
            '`validate="many_to_one"` catches this early.'
        )
        what = f"The tables join into {rows:,} rows: each row meets every row that has the same key."
        return _Diagnosis(what, cure, together)
    argument = re.search(r"\.sort\(\s*([A-Za-z_][\w.]*)\s*[,)]", source)
    if argument and pressure.pool[0] != "torch" and request.like_bytes:
        cure = f"Sort in place, with `{argument[1]}.sort()`, which makes no copy."
        return _Diagnosis("The sort needs a workspace as well as its copy.", cure, request.like_bytes)
    if re.search("toarray|todense|get_dummies|one_hot", called):
        knob = ", with `sparse=True`" if "get_dummies" in called else ""
        cure = f"Keep it sparse on {line}{knob}, or convert a few rows at a time."
        return _Diagnosis("A sparse table is being made dense.", cure, saved)
    adds_axis = re.search(r"\[:, *(None|\w+\.newaxis)|unsqueeze\(", source)
    if adds_axis and "cosine_similarity" in called and pressure.pool[0] == "torch":
        cure = f"On {line}, `F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).mT` gives the same without them."
        return _Diagnosis("`cosine_similarity` makes a whole vector for every pair.", cure, together)
    # A graph saves each piece for the backward pass, so working in pieces would save nothing.
    is_saved = (
        pressure.pool[0] == "torch" and pressure.parts[ACTIVATIONS] and "backward" in pressure.read_names
    )
    batch_share = f"a smaller batch: 1/{pieces} of its size"
    is_product = re.search("@", source) or re.search(r"\b(dot|b?mm|matmul|einsum)\b", called)
    is_pairwise = re.search("[cp]dist|pairwise|outer|cosine_sim|corrcoef", called)
    # Images are square too, and so is whatever is made from a square array.
    is_matrix = _is_square(request) and len(request.shape or ()) == 2 and request.shape not in shapes
    is_elementwise = re.search(r"[\w)\]] *([-+*/<>]|[=!]=) *[A-Za-z_(]", source)
    if is_matrix and is_elementwise and not (adds_axis or is_pairwise or is_product or run):
        side = (request.shape or (0,))[-1]
        cure = (
            f"Check the shapes on {line}: `({side},)` with `({side}, 1)` broadcasts to this, and `.ravel()` "
            f"prevents it. If all pairs are meant, take 1/{pieces} of the rows at a time."
        )
        return _Diagnosis("A value for every pair is the bulk.", cure, saved)
    is_broadcast = adds_axis and (len(request.shape or ()) > 2 or is_matrix)
    if is_broadcast or is_pairwise or (is_product and _is_square(request)):
        cure = f"On {line}, take 1/{pieces} of the rows at a time, and keep only what you need of each piece."
        return _Diagnosis(
            "A value for every pair is the bulk.", f"Use {batch_share}." if is_saved else cure, saved
        )
    if is_saved:
        return _Diagnosis("", f"Check the shape on {line}, or use {batch_share}.", saved)
    smaller = " or use float32," if request.dtype == "float64" and together <= 2 * room else ""
    return _Diagnosis(
        "", f"Check the shape on {line},{smaller} or work on 1/{pieces} of it at a time.", saved
    )
