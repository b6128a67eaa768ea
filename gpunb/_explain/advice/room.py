"""Rules about room that the step could have had: stranded in a cache, or taken by something else."""

from collections.abc import Iterator

from gpunb._explain.advice.deletion import in_order
from gpunb._explain.advice.facts import WASTE_WEIGHT, Pressure, Proposal, Situation
from gpunb._reports.advice import Advice
from gpunb._reports.devices import HOST
from gpunb._reports.sizes import format_size as size

_PREALLOCATION = {
    "jax": "Restart the kernel, and before JAX's first use run `%env XLA_PYTHON_CLIENT_PREALLOCATE=false` or"
    " set a `%gpumem limit`. JAX never gives its cache back.",
    "rmm": "Give RMM's pool a smaller `initial_pool_size` and a `maximum_pool_size`. It never shrinks.",
}


def propose(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    yield from _fragmentation(pressure)
    yield from _other_caches(pressure)
    yield from _other_processes(situation, pressure)


def _fragmentation(pressure: Pressure) -> Iterator[Proposal]:
    if not pressure.is_substantial(pressure.stranded):
        return
    names = [holder.name for holder in pressure.pinning[:3]]
    finding = f"{size(pressure.stranded)} is free in the pool's cache, but in pieces between live blocks"
    finding += f" such as {', '.join(f'`{name}`' for name in names)}." if names else "."
    commands: tuple[str, ...] = ()
    if pressure.pool[0] == "torch":
        cure = (
            "Restart the kernel, and run `%env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before"
            " importing PyTorch. Its free pieces then count as one."
        )
    else:
        arrays = [each.expression for each in pressure.pinning if each.shape is not None and each.deletion]
        switch = "%gpumem pool paged" if pressure.pool[0] == "gpunb" else "%gpumem pool"
        commands = (switch, *(f"{name} = {name}.copy()" for name in arrays[:3]), "%gpumem gc --hidden")
        cure = f"Move to a pool that does not fragment: run {in_order(commands)}."
        if len(commands) - 2 < len(pressure.pinning) or not names:
            cure += " `%gpumem map` names the other blocks that have to be copied or deleted."
    advice = Advice(
        "fragmentation",
        pressure.stranded,
        finding,
        cure,
        next(iter(names), None),
        is_estimate=True,
        commands=commands,
    )
    yield Proposal(2 * pressure.stranded, advice)


def _other_caches(pressure: Pressure) -> Iterator[Proposal]:
    releasable = pressure.other_caches - pressure.preallocated
    if pressure.is_substantial(releasable.total()):
        whose = " and ".join(releasable)
        advice = Advice(
            "other-cache",
            releasable.total(),
            f"Another pool ({whose}) keeps {size(releasable.total())} cached that this one cannot use.",
            "Run `%gpumem gc` whenever you change from one library to the other.",
            whose,
            is_estimate=True,
            commands=("%gpumem gc",),
        )
        yield Proposal(WASTE_WEIGHT * releasable.total(), advice)
    for library, cached in pressure.preallocated.items():
        if pressure.is_substantial(cached) and library in _PREALLOCATION:
            finding = f"{library.upper()} has set {size(cached)} aside for itself, and is not using it."
            advice = Advice(
                "other-cache", cached, finding, _PREALLOCATION[library], library, is_estimate=True
            )
            yield Proposal(WASTE_WEIGHT * cached, advice)


def _other_processes(situation: Situation, pressure: Pressure) -> Iterator[Proposal]:
    taken = pressure.other_processes
    if not pressure.is_substantial(taken) or taken < pressure.deficit:
        return
    finding = f"Other processes have {size(taken)} of {situation.device}."
    another = "" if situation.device == HOST else ", or use another card"
    cure = f"Wait for them, or ask whoever runs them{another}."
    largest = max(pressure.processes, key=lambda process: process.bytes or 0, default=None)
    saved = taken
    if largest and largest.bytes:
        finding += f" The largest is process {largest.pid}, with {size(largest.bytes)}"
        finding += f": {largest.command}." if largest.command else "."
        if largest.relation == "your kernel":
            saved, cure = (
                largest.bytes,
                "It is a notebook of yours: shut it down, or run `%gpumem park` in it.",
            )
        elif largest.relation:
            saved, cure = largest.bytes, f"This kernel started it: if it is done, `!kill {largest.pid}`."
    holder = f"process {largest.pid}" if largest else None
    yield Proposal(1.5 * taken, Advice("other-process", saved, finding, cure, holder, is_estimate=True))
