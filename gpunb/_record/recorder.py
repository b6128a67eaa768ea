"""``Recorder``: all the state of one recording."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpunb._core import native
from gpunb._devices import host
from gpunb._devices.gate import gate
from gpunb._files.merger import Merger
from gpunb._ledger.blocks import EventTrace
from gpunb._ledger.ledger import MAX_FAILURES, Ledger, fault_name
from gpunb._ledger.probes import PoolProbe
from gpunb._libraries.limits import LimitSettings
from gpunb._libraries.roles import (
    CallFrame,
    Inspector,
    Library,
    ModelRun,
    NativeHolding,
    Shortage,
    Surroundings,
)
from gpunb._record import places
from gpunb._record.cells import Cell, CellLog
from gpunb._record.children import ChildWatcher
from gpunb._record.identity import Introspector
from gpunb._record.outside import Causes, OutsideMeter
from gpunb._record.scopes import Scope, ScopeReading
from gpunb._reports.devices import HOST
from gpunb._reports.holders import OutOfMemory
from gpunb._reports.limits import SHARING_RAM, AppliedLimit
from gpunb._reports.outside import OutsideCause
from gpunb._reports.profile import Cells, ProcessUsage
from gpunb._reports.recording import usages
from gpunb._reports.sizes import Limit
from gpunb._reports.status import PoolStatus
from gpunb._support import faults, forks
from gpunb._support.interrupts import uninterrupted

Connector = Callable[[Surroundings], Library]


class Explanation(NamedTuple):
    """An out-of-memory error that has been explained. Its times are ``time.monotonic()``'s."""

    failed: float
    explained: float
    #: Tells the error from others, without keeping it alive.
    fingerprint: object
    report: OutOfMemory


class Recorder:
    """Records from the moment that it is made. After ``stop`` its figures can still be read."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.cells = CellLog(self.ledger, self.open_scope)
        self.outside = OutsideMeter(self.ledger, self._outside_causes)
        self.limits = LimitSettings()
        self.libraries: dict[str, Library] = {}
        self.introspector = Introspector()
        #: The job's other processes.
        self.processes = Merger()
        #: These are called as cells start and end, and when recording stops.
        self.listeners: list[Callable[[], None]] = []
        self.explanations: deque[Explanation] = deque(maxlen=MAX_FAILURES)
        self.started = time.monotonic()
        self.started_on_wall_clock = time.time()
        self.children = ChildWatcher(self.processes, self.started_on_wall_clock - self.started)
        self.stopped: float | None = None
        #: The scope that lasts as long as the recording, and so knows the lines alive at its peak.
        self.whole = self.open_scope(measures_outside=False)
        forks.reset_in_child(self._forget_listeners)
        places.tell_core_what_is_library()
        native.record_into(self.ledger.core)

    @property
    def is_live(self) -> bool:
        return self.stopped is None

    def stop(self) -> None:
        for cell in list(self.cells.running):
            self.end_cell(cell)
        self.children.close()
        for name in list(self.libraries):
            self._detach(name)
        native.record_into(None)
        self.ledger.core.finish()
        self.stopped = time.monotonic()
        self._notify()

    def attach(self, name: str, connect: Connector) -> None:
        """Let a library join the recording, unless it has."""
        if name in self.libraries:
            return
        with faults.contained(fault_name(name)):
            library = self.libraries[name] = connect(Surroundings(self.ledger, self.limits, self._is_owned))
            library.tap.attach()
            if self.limits:
                library.control.apply_limits()

    @uninterrupted()
    def reconcile(self) -> None:
        """Bring the ledger in line with the libraries' own counters."""
        if not self.is_live:
            return
        if not native.is_recording():
            faults.switch_off("recording", "there was no memory left for the ledger")
            self.ledger.core.mark_scopes_incomplete()
        for name, library in self._unless_parked():
            with faults.contained(fault_name(name)):
                library.tap.reconcile()
        for name in [name for name in self.libraries if fault_name(name) in faults.switched_off]:
            self._detach(name)
        self.poll()

    @uninterrupted()
    def poll(self) -> None:
        """From any thread: read what has no events, which is the caches and the pools that are polled."""
        if not self.is_live:
            return
        with self.ledger.lock:
            for name, library in self._unless_parked():
                with faults.contained(fault_name(name)):
                    library.tap.find_pools()
            self.ledger.poll()

    def catch_up(self) -> None:
        """``reconcile``, and bring the children's figures up to date too, which may take a moment."""
        self.reconcile()
        if self.is_live:
            self.children.catch_up()

    def children_between(self, spans: Iterable[tuple[float, float]]) -> Iterator[tuple[ProcessUsage, ...]]:
        """Their figures for each span of monotonic time."""
        processes, lead = self.processes.read(), self.children.wall_clock_lead
        return (usages(processes, start + lead, end + lead) for start, end in spans)

    def cell_profiles(self) -> Cells:
        self.children.settle()
        finished = list(self.cells.finished)
        children = self.children_between((each.start, each.end) for each in finished)
        profiles = zip(map(self.cells.profile_of, finished), children, strict=True)
        return Cells(tuple(replace(each, processes=theirs) for each, theirs in profiles), self.cells.dropped)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[EventTrace]:
        """Collects every event, with the size that was asked for."""
        with contextlib.ExitStack() as stack:
            for _, library in self._working():
                stack.callback(library.tap.trace_requests, False)
                library.tap.trace_requests(True)
            yield stack.enter_context(self.ledger.tracing())

    def open_scope(self, measures_outside: bool = True) -> Scope:
        return Scope(self.ledger, self._misses_memory_on, self.outside.read if measures_outside else dict)

    def begin_cell(self, execution_count: int, source: str, file: str) -> Cell:
        self.reconcile()
        self.children.attend(+1)
        cell = self.cells.begin(execution_count, source, file)
        self._notify()
        return cell

    def end_cell(self, cell: Cell) -> ScopeReading:
        self.reconcile()
        reading = self.cells.end(cell)
        self.children.attend(-1)
        self._notify()
        return reading

    def pool_status(self, pool: PoolProbe) -> PoolStatus:
        if self.is_live and fault_name(pool.library) in faults.switched_off:
            return PoolStatus(pool.device, pool.library, pool.name, None, None, None)
        used, cached, peak, bound = self.ledger.usage(pool)
        figures = used, cached if pool.tells_cache else None, peak
        return PoolStatus(pool.device, pool.library, pool.name, *figures, bound, pool.limit())

    @property
    def inspectors(self) -> list[Inspector]:
        return [library.inspector for _, library in self._working()]

    def read_error(self, error: BaseException) -> Shortage | None:
        """What the error says of a shortage, if a library knows it. A fault in one spares the others."""
        for name, library in self._working():
            with faults.contained(f"the explaining of {name}'s errors"):
                if shortage := library.inspector.read_error(error):
                    return shortage
        return None

    def native_holdings(self, only_with_cache: bool = False) -> list[NativeHolding]:
        found: list[NativeHolding] = []
        for name, library in self._working():
            with faults.contained(f"the listing of what {name} keeps for itself"):
                found += library.inspector.native_holdings(only_with_cache)
        return found

    def read_run(self, frames: Sequence[CallFrame]) -> ModelRun | None:
        for name, library in self._working():
            with faults.contained(f"the advice on {name}'s models"):
                if run := library.inspector.read_run(frames):
                    return run
        return None

    def clear_library_caches(self) -> dict[str, str]:
        """Drop the likes of FFT plans. Returns, by device, why that failed."""
        errors: dict[str, str] = {}
        for _, library in self._unless_parked():
            errors |= library.control.clear_library_caches()
        return errors

    def release_caches(
        self, is_wanted: Callable[[str], bool] = lambda _: True, only: str | None = None
    ) -> dict[str, str]:
        """Release the wanted devices' caches, or ``only`` one library's. Returns the errors, by device."""
        errors: dict[str, str] = {}
        for name, library in self._unless_parked():
            if only in (None, name):
                errors |= library.control.release_caches(is_wanted)
        if only is None and is_wanted(HOST):
            host.trim_heap()
        return errors

    def set_limit(self, limit: Limit, device: str | None) -> list[AppliedLimit]:
        self.limits.set(limit, device)
        in_ram = self.limits.bytes(HOST, host.ram().total)
        self.ledger.set_host_limit(in_ram)
        rows = [row for _, library in self._working() for row in library.control.apply_limits()]
        if device != HOST:
            return rows
        return [AppliedLimit(SHARING_RAM, HOST, in_ram), *(row for row in rows if row.device == HOST)]

    def undo_limits(self) -> None:
        self.ledger.set_host_limit(None)
        for name, library in self._working():
            with faults.contained(f"the lifting of {name}'s limit"):
                library.control.undo_limits()

    def _working(self) -> Iterator[tuple[str, Library]]:
        for name, library in list(self.libraries.items()):
            if fault_name(name) not in faults.switched_off:
                yield name, library

    def _unless_parked(self) -> Iterator[tuple[str, Library]]:
        return iter(()) if gate.parked else self._working()

    def _is_owned(self, device: str, address: int, owner: object) -> bool:
        return any(library.tap.owns(device, address, owner) for _, library in self._working())

    def _misses_memory_on(self, device: str) -> bool:
        """Whether a pool there is no longer recorded. A library that never joined is outside pools."""
        return any(fault_name(pool.library) in faults.switched_off for pool in self.ledger.pools_on(device))

    def _outside_causes(self, device: str) -> Causes:
        causes: dict[OutsideCause, int] = {}
        for name, library in self._working():
            with faults.contained(f"the naming of what {name} keeps outside pools"):
                causes |= library.inspector.outside_pools(device)
        return causes

    def _detach(self, name: str) -> None:
        with faults.contained(fault_name(name)):
            self.libraries.pop(name).tap.detach()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()

    def _forget_listeners(self) -> None:
        """The widgets and files that listen are the parent's."""
        self.listeners.clear()
