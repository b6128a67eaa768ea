"""Collects findings, one for each fault however many threads commit it, and puts them into words."""

import io
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from gpunb._kernels.arrays import Array
from gpunb._kernels.code.lines import SourceFiles
from gpunb._kernels.machine import races
from gpunb._kernels.machine.access import Access, AccessEvent
from gpunb._kernels.machine.history import Conflict
from gpunb._kernels.machine.regions import Region, padded
from gpunb._kernels.machine.threads import Threads
from gpunb._kernels.shape import WARP_SIZE, LaunchShape, coordinates
from gpunb._reports.kernel import (
    Dim3,
    Finding,
    Kind,
    MemoryCell,
    Severity,
    ThreadGroup,
    block_name,
    thread_names,
)

MAX_FINDINGS_OF_A_KIND = 100

_UNDEFINED = "That is undefined behaviour, even where a GPU seems to run it."
_FIXES = {
    "skipped": (
        "Every thread of the block must reach the barrier. Keep the condition around the work, and move"
        " `__syncthreads()` out of it."
    ),
    "skipped in loop": (
        "Give the loop the same number of turns in every thread of the block. Keep thread-dependent"
        " conditions around the work inside it, never around `__syncthreads()`."
    ),
    "places": (
        "Barriers do not pair up across branches or calls. Let the branches end, then call"
        " `__syncthreads()` once for all threads."
    ),
    "returned": (
        "Replace the `return` with a flag such as `bool active`, guard the work with it, and let every"
        " thread reach the barrier."
    ),
    "mask": "Let every thread in the mask reach the call, or name only those that do: compute the mask with"
    " `__ballot_sync` before the branch.",
    "outsider": "Fill whole warps, giving spare threads a neutral value, or drop the values that have no"
    " source.",
    "phase": "Make the count given to `init` equal the number of arrivals in each phase, and let no thread"
    " skip its arrival. A thread that leaves early calls `arrive_and_drop()`.",
    "counted": "Make the barrier's thread count equal the number of threads that reach it.",
}


@dataclass(frozen=True)
class LaneGroup:
    """Lanes of one block that did the same thing."""

    lanes: Array
    action: str
    #: The first is the one to point at.
    lines: tuple[int, ...]
    absent: bool = False


class Log:
    def __init__(self, shape: LaunchShape, files: SourceFiles) -> None:
        self._shape = shape
        self._files = files
        self.printed = io.StringIO()
        #: In the order found.
        self.entries: dict[Hashable, Finding] = {}
        #: The variables in which two writes race, and those in which a read or an atomic does.
        self.overwritten: set[str] = set()
        self.read_early: set[str] = set()
        #: Those with an access outside them.
        self.overrun: set[str] = set()

    def start_batch(self, threads: Threads) -> None:
        self._threads = threads
        #: Once a block has diverged, most of what goes wrong in it only follows from that.
        self.diverged = np.zeros(len(threads.blocks), bool)
        #: In such a block, threads with the same number waited at the same barrier last.
        self._cohorts = ~threads.lanes

    def derail(self, blocks: Array | int) -> None:
        """Notes that the threads of those blocks can no longer be taken to be in step."""
        self.diverged[blocks] = True
        lanes = self._threads.lanes.reshape(self.diverged.size, -1)[blocks]
        self._cohorts[lanes] = ~lanes

    def regroup(self, blocks: Array, meeting_of: Array) -> None:
        """The flagged blocks pass a barrier. ``meeting_of`` is negative for a lane that waits at none."""
        if self.diverged.any():
            lanes = np.flatnonzero((blocks & self.diverged)[self._threads.block_of])
            self._cohorts[lanes] = np.where(meeting_of[lanes] < 0, ~lanes, meeting_of[lanes])

    def findings(self) -> list[Finding]:
        """Worst first, without those that only echo another."""
        kept = races.folded(races.without_echoes(list(self.entries.values())))
        return sorted(map(self.located, kept), key=lambda finding: get_args(Kind).index(finding.kind))

    def located(self, finding: Finding) -> Finding:
        """An entry with its lines as the reader counts them, in the first file that its threads stand in."""
        files = self._files
        standing = [group.line for group in finding.groups if group.line] or finding.lines
        file = files.locate(min(standing, default=0)).file
        return replace(
            finding,
            lines=tuple(place.line for place in map(files.locate, finding.lines) if place.file == file),
            message=files.spell(finding.message),
            fix=files.spell(finding.fix),
            groups=tuple(map(self.located_group, finding.groups)),
            file=file,
        )

    def located_group(self, group: ThreadGroup) -> ThreadGroup:
        place = self._files.locate(group.line or 0)
        return replace(
            group, action=self._files.spell(group.action), line=place.line or None, file=place.file
        )

    def groups(self, parties: Iterable[LaneGroup]) -> tuple[ThreadGroup, ...]:
        per_block = self._threads.per_block
        return tuple(
            ThreadGroup(
                party.action,
                next(filter(None, party.lines), None),
                self._block_of(self._threads.first + int(party.lanes[0])),
                tuple((party.lanes % per_block).tolist()),
                party.absent,
            )
            for party in parties
        )

    def divergence(self, parties: Sequence[LaneGroup], fix: str) -> None:
        lines = {line for party in parties if not party.absent for line in party.lines}
        self._add_meeting(("divergence", *sorted(lines)), "divergence", "error", parties, _UNDEFINED, fix)

    def early_exit(self, parties: Sequence[LaneGroup]) -> None:
        lines = {line for party in parties if party.absent for line in party.lines}
        comment = (
            "Current GPUs stop waiting for threads that have exited, but CUDA asks for a condition that"
            " they all evaluate alike, and whatever those threads were to write is missing."
        )
        self._add_meeting(
            ("early-exit", *sorted(lines)), "early-exit", "warning", parties, comment, "returned"
        )

    def undefined_shuffle(self, party: LaneGroup) -> None:
        comment = "The value that comes back is undefined, which is harmless only if it goes unused."
        self._add_meeting(("shuffle", *party.lines), "divergence", "note", [party], comment, "outsider")

    def race(self, region: Region, regions: dict[int, Region], conflict: Conflict) -> None:
        event, threads = conflict.later, self._threads
        lines = sorted((event.line, conflict.earlier_line))
        key = ("race", region.window, *lines, conflict.same_value, conflict.is_early_look)
        both_write = conflict.earlier_use.overwrites and event.use.overwrites
        if not (conflict.same_value and region.space == "shared"):  # A warp often stores its sum as one.
            (self.overwritten if both_write else self.read_early).add(region.name)
        if key in self.entries or region.is_internal or not (meaningful := self._own_faults(conflict)).size:
            return
        # The clearest example is two warps of one block, and failing that two threads of one warp.
        earlier_block, earlier = np.divmod(conflict.earlier_threads[meaningful], threads.per_block)
        later_block, later = np.divmod(conflict.lanes[meaningful] + threads.first, threads.per_block)
        example = meaningful[((earlier_block == later_block) * (1 + (earlier ^ later >= WARP_SIZE))).argmax()]
        offset = int(conflict.index[example]) % (padded(region.size) if region.space == "shared" else 2**63)
        owners = (r for r in regions.values() if r.buffer is region.buffer and 0 <= offset - r.start < r.size)
        cell = next(owners, region).cell(offset)
        first, second = (
            ThreadGroup(
                f"{use.verb} `{cell.name}` at line {line}", line, self._block_of(n), (n % threads.per_block,)
            )
            for use, line, n in (
                (conflict.earlier_use, conflict.earlier_line, int(conflict.earlier_threads[example])),
                (event.use, event.line, int(conflict.lanes[example]) + threads.first),
            )
        )
        message = f"T{self._describe(first)[1:]}, and {self._describe(second)}. "
        severity, consequence, fix = races.judge(conflict, first, second)
        self._add(key, "race", severity, (first, second), message + consequence, fix, cell)

    def uninitialized(
        self, event: AccessEvent, region: Region, lanes: Array, offsets: Array, severity: Severity
    ) -> None:
        meaningful = ~self.diverged[self._threads.block_of[lanes]]
        if meaningful.any():
            cell = region.cell(int(np.broadcast_to(offsets, lanes.shape)[meaningful][0]))
            self._add_access(
                "uninitialized",
                LaneGroup(
                    lanes[meaningful], f"{event.use.verb} `{cell.name}` at line {event.line}", (event.line,)
                ),
                ", which no thread of the block has written. Shared memory starts with whatever was"
                " left there." + " The result was not seen to be used." * (severity != "error"),
                "Write every element that is read, with a neutral value for threads that have no data, and"
                " then call `__syncthreads()`.",
                cell,
                severity,
            )

    def bad_access(
        self, fault: str, access: Access, line: int, region: Region, lanes: Array, offsets: Array
    ) -> None:
        cell, what = region.cell(int(offsets[0])), ""
        self.overrun.update([region.name] * (fault == "outside"))
        fix = "Guard the access with a test of the index, or make the array as large as the launch needs."
        if fault == "misaligned":
            problem = (
                f" as {access.width} bytes at once, from an address that is not a multiple of {access.width}."
            )
            fix = "Start wide accesses, such as `float4` ones, at a multiple of their size."
        elif fault == "constant":
            problem, fix = (
                ", which is constant memory.",
                "Keep data that the kernel changes in global memory.",
            )
        elif region.usable is not None:
            what, problem = "heap memory", " that lies outside what `malloc` gave, or has been freed."
        elif region.space == "local" and region.ctype.kind == "opaque":
            what, problem = "a local variable", ", out of its bounds."
        else:
            length = " x ".join(f"{extent:,}" for extent in region.shape or (region.length,))
            problem = f", but `{region.name}` has {length} element{'s' * (length != '1')}."
            if region.space == "shared" and not region.size:
                fix = (
                    "An `extern __shared__` array gets its size from the launch: give `shared_mem`, in bytes."
                )
            elif region.space == "shared" and not region.ctype.size:
                fix = (
                    f"This array is as large as the launch's `shared_mem`, here {region.size:,} bytes. {fix}"
                )
        party = LaneGroup(lanes, f"{access.use.verb} {what or f'`{cell.name}`'} at line {line}", (line,))
        self._add_access("out-of-bounds", party, problem, fix, None if what else cell)

    def wild_pointer(self, access: Access, line: int, lanes: Array, address: int) -> None:
        self._add_access(
            "out-of-bounds",
            LaneGroup(lanes, f"{access.use.verb} address {address % 2**64:#x} at line {line}", (line,)),
            ", which belongs to no array that the kernel was given.",
            "Look for a null or unset pointer, or a wildly wrong index. Give an array of pointers as a list"
            " of arrays, since the check runs on copies.",
        )

    def failed_assertion(self, what: str, line: int, lanes: Array) -> None:
        party = LaneGroup(lanes, f"{what} at line {line}", (line,))
        self._add_access(
            "assert", party, ". On a GPU that ends the launch.", "Check the arguments and the launch shape."
        )

    def stopped(self, reason: str, advice: str, line: int) -> None:
        self.entries["incomplete"] = Finding("incomplete", "warning", (line,) if line else (), reason, advice)

    def _own_faults(self, conflict: Conflict) -> Array:
        """The pairs that would race however the barriers had paired up."""
        threads, lanes = self._threads, conflict.lanes
        earlier = conflict.earlier_threads - threads.first
        apart = earlier // threads.per_block != threads.block_of[lanes]
        in_step = (self._cohorts.take(earlier, mode="clip") == self._cohorts[lanes]) & (
            self._cohorts[lanes] >= 0
        )
        return np.flatnonzero(~self.diverged[threads.block_of[lanes]] | apart | in_step)

    def _block_of(self, thread: int) -> Dim3:
        return coordinates(thread // self._shape.block_threads, self._shape.grid)

    def _describe(self, group: ThreadGroup) -> str:
        who = thread_names(group.threads[:1], self._shape.block)
        return f"{who} of {block_name(group.block, self._shape.grid)} {group.action}"

    def _add_meeting(
        self,
        key: Hashable,
        kind: Kind,
        severity: Severity,
        parties: Sequence[LaneGroup],
        comment: str,
        fix: str,
    ) -> None:
        if key in self.entries:
            return
        groups = self.groups(parties)
        clauses = [f"{thread_names(group.threads, self._shape.block)} {group.action}" for group in groups]
        told = "; ".join(clauses if len(clauses) <= 4 else [*clauses[:3], "and so on"])
        message = f"In {block_name(groups[0].block, self._shape.grid)}, {told}. {comment}"
        self._add(
            key, kind, severity, groups, message, _FIXES[fix], None, [n for p in parties for n in p.lines]
        )

    def _add_access(
        self,
        kind: Kind,
        party: LaneGroup,
        problem: str,
        fix: str,
        cell: MemoryCell | None = None,
        severity: Severity = "error",
    ) -> None:
        key = kind, party.lines, cell and cell.variable
        if key not in self.entries or (severity == "error" != self.entries[key].severity):
            blocks = self._threads.block_of[party.lanes]
            (group,) = self.groups([LaneGroup(party.lanes[blocks == blocks[0]], party.action, party.lines)])
            message = self._describe(group) + problem
            if len(group.threads) > 1:
                group = replace(group, action=f"do this at line {group.line}")
                message += (
                    f" In this block that line fails for {thread_names(group.threads, self._shape.block)}."
                )
            self._add(key, kind, severity, (group,), message[0].upper() + message[1:], fix, cell)

    def _add(
        self,
        key: Hashable,
        kind: Kind,
        severity: Severity,
        groups: tuple[ThreadGroup, ...],
        message: str,
        fix: str,
        cell: MemoryCell | None,
        more_lines: Iterable[int] = (),
    ) -> None:
        alike = sum((f.kind, f.severity) == (kind, severity) for f in self.entries.values())
        if alike < MAX_FINDINGS_OF_A_KIND:
            lines = tuple(sorted({line for line in (*(g.line for g in groups), *more_lines) if line}))
            threads = tuple(sorted({thread for group in groups for thread in group.threads}))
            self.entries[key] = Finding(
                kind, severity, lines, message, fix, groups[-1].block, threads, groups, cell
            )
