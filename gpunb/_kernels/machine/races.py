"""Turns the raw list of races into what is worth telling."""

from dataclasses import replace

from gpunb._kernels.machine.access import AccessKind
from gpunb._kernels.machine.history import Conflict
from gpunb._kernels.shape import WARP_SIZE
from gpunb._reports.kernel import Finding, Severity, ThreadGroup


def _places(finding: Finding) -> set[tuple[str, int]]:
    return {(finding.cell.variable, line) for line in finding.lines} if finding.cell else set()


def _is_race(finding: Finding) -> bool:
    return (finding.kind, finding.severity) == ("race", "error")


def without_echoes(findings: list[Finding]) -> list[Finding]:
    """A read that comes before a racing write finds nothing written, but the race is the fault."""
    raced = {place for finding in findings if _is_race(finding) for place in _places(finding)}
    return [
        finding
        for finding in findings
        if not (
            (finding.kind == "uninitialized" or finding.severity != "error")
            and finding.cell
            and _places(finding) <= raced
        )
    ]


def folded(findings: list[Finding]) -> list[Finding]:
    """Races that share a line and an array become one. In an unrolled sum, every pair of lines races."""
    kept: list[Finding] = []
    own_lines: dict[int, tuple[int, ...]] = {}
    for finding in findings:
        related = [i for i, other in enumerate(kept) if _is_race(other) and _places(other) & _places(finding)]
        if related and _is_race(finding):
            first = kept[related[0]]
            own_lines.setdefault(related[0], first.lines)
            kept[related[0]] = replace(first, lines=tuple(sorted({*first.lines, *finding.lines})))
        else:
            kept.append(finding)
    for index, own in own_lines.items():
        if others := [str(line) for line in kept[index].lines if line not in own]:
            more = f" The same array also races at line{'s' * (len(others) > 1)} {', '.join(others)}."
            kept[index] = replace(kept[index], message=kept[index].message + more)
    return kept


def judge(conflict: Conflict, first: ThreadGroup, second: ThreadGroup) -> tuple[Severity, str, str]:
    """How bad a race is, what comes of it, and the fix."""
    if conflict.earlier_use in (AccessKind.COPY, AccessKind.COPY_READ) and not conflict.same_value:
        what = "take the old value or the new" if conflict.earlier_use.only_reads else "land before or after"
        return (
            "error",
            f"Nothing has waited for the copy, so it may {what}. A barrier alone does not wait.",
            "Commit the copy and wait for its group, as with `__pipeline_wait_prior`, `cg::wait` or"
            " `consumer_wait`. If another thread made the copy, a barrier must follow that wait.",
        )
    if conflict.is_early_look:
        return (
            "warning",
            "Nothing orders the two, but the read only decides whether to try an atomic on that cell, and the"
            " atomic has the last word.",
            "Nothing needs fixing if a stale value will do. `cuda::atomic_ref`'s relaxed `load` says so.",
        )
    if not conflict.same_value:
        consequence = "Nothing orders the two, so the result depends on which comes first."
        return "error", consequence, _usual_fix(conflict, first, second)
    owner = "thread" if first.block == second.block else "block"
    if owner in conflict.later.own_data:
        return (
            "warning",
            f"Nothing orders the two. The values are equal in this launch, but each comes from its {owner}'s"
            " own data, so with other data the result depends on which comes last.",
            f"Give each {owner} its own cell, or combine the values with an atomic.",
        )
    return (
        "note",
        "Nothing orders the two, but the value written is the same, so the result is too.",
        "Nothing needs fixing while the values stay equal. One thread could do the write alone.",
    )


def _usual_fix(conflict: Conflict, first: ThreadGroup, second: ThreadGroup) -> str:
    uses = {conflict.earlier_use, conflict.later.use}
    if first.block != second.block:
        if AccessKind.BLOCK_ATOMIC in uses:
            return "An atomic ending in `_block` protects only within a block. Use the plain one."
        return (
            "`__syncthreads()` does not reach across blocks. Give each block its own cells, use atomics, or"
            " split the work into two launches. A flag or lock also needs `__threadfence()`."
        )
    barrier = "`__syncthreads()`"
    if first.threads[0] // WARP_SIZE == second.threads[0] // WARP_SIZE:
        barrier += " (or `__syncwarp()`, if only one warp takes part: its threads do not run in step)"
    if all(use.is_plain_write for use in uses):
        return (
            f"Let one thread write each cell, or use an atomic. If both writes are meant, put {barrier}"
            " between them."
        )
    if uses & {AccessKind.ATOMIC, AccessKind.ATOMIC_STORE}:
        return f"An atomic protects only against other atomics. Put {barrier} between the two accesses."
    if first.line == second.line:
        return (
            f"Read into a variable, call {barrier}, and then write. To add to one cell from many threads,"
            " use `atomicAdd`."
        )
    if conflict.earlier_use.only_reads:
        return (
            f"Put {barrier} after the read at line {first.line}, so that all have read before line"
            f" {second.line} overwrites it."
        )
    return f"Put {barrier} between the write at line {first.line} and line {second.line}."
