"""``Parker``: parks the process and resumes it, and sets up what keeps it safe in between."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import time
from typing import NoReturn

import pynvml

from gpunb._actions.parking import obstacles, room
from gpunb._actions.parking.errors import NoRoomError, ParkingError
from gpunb._actions.parking.move import interrupts_held, progress_shown
from gpunb._actions.parking.pollers import Sleepers, find_sleepers, pollers_paused
from gpunb._actions.parking.room import CardNeed
from gpunb._core import native
from gpunb._devices import checkpoint, driver, host, nvml, visible
from gpunb._devices.gate import ParkedCards, gate
from gpunb._devices.mappings import NamedMapping, named_mappings
from gpunb._devices.nvml_client import CardReading, NvmlClient
from gpunb._record.recorder import Recorder
from gpunb._record.session import Session
from gpunb._reports.devices import cuda, ordinal
from gpunb._reports.parking import MovedCard, Parking
from gpunb._support import ticker
from gpunb._support.finalisers import gpu_objects, keeper
from gpunb._support.patches import Patches
from gpunb._support.shell import running_shell

POLL_SECONDS = 1.0
#: A parked process that is stuck on its way out is ended after this long.
EXIT_SECONDS = 20

#: The guess at the memory outside pools, where NVML does not tell this process's share.
_OUTSIDE_GUESS = 2 << 30
_TIMED_OUT = f"the GPU was still at work after {checkpoint.LOCK_SECONDS} s"
_LOST = (
    "The GPU state is lost, and any use of the GPU would now hang. What is in RAM is intact, and code that "
    "keeps off the GPU still runs: save what you can, and restart."
)


class Parker:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._needs: list[CardNeed] = []
        #: Undoes what was set up for the parked span. The shell's guard can also end alone.
        self._span, self._guard = contextlib.ExitStack(), contextlib.ExitStack()
        self._vacancies: native.Vacancies
        self._is_lost = False

    def park(self) -> Parking:
        with gate.moving:
            self._refuse_if_lost()
            if gate.parked:
                return Parking("already parked")
            if not (cards := driver.devices_with_context()):
                return Parking("nothing to park")
            start = time.monotonic()
            sleepers = find_sleepers(mappings := named_mappings())
            _refuse(*obstacles.machine_obstacles(cards, sleepers))
            with contextlib.ExitStack() as span:
                client = span.enter_context(contextlib.closing(NvmlClient()))
                recorder = span.enter_context(self._session.borrowed())
                had = self._prepare(recorder, cards, mappings)
                ram = host.resident_bytes()
                self._move_out(recorder, client, cards, sleepers, span)
            moved = (MovedCard(n.device, n.moved, n.moved + had[n.device]) for n in self._needs)
            return Parking("parked", tuple(moved), host.resident_bytes() - ram, time.monotonic() - start)

    def resume(self, wait: bool = False) -> Parking:
        if wait and gate.parked and not self._is_lost:
            return self._resume_when_room()
        with gate.moving:
            if (parked := gate.parked) is None:
                return Parking("not parked")
            self._refuse_if_lost()
            start, ram, needs = time.monotonic(), host.resident_bytes(), self._needs
            with interrupts_held():
                try:
                    self._move_back(parked.nvml)
                except checkpoint.CheckpointError as error:
                    self._give_up(error)
                self._span.close()
            moved = tuple(MovedCard(need.device, need.moved) for need in needs)
            return Parking("resumed", moved, host.resident_bytes() - ram, time.monotonic() - start)

    def _prepare(self, recorder: Recorder, cards: list[int], mappings: list[NamedMapping]) -> dict[str, int]:
        """Refuse, or else release the caches. Returns what that freed on each card."""
        recorder.reconcile()
        objects = gpu_objects()
        cached = sum(
            recorder.ledger.usage(pool).cached
            for pool in recorder.ledger.pools
            if pool.can_release and pool.resident and ordinal(pool.device) is not None
        )
        before = {number: _own_share(recorder, number) for number in cards}
        _refuse(
            *obstacles.process_obstacles(recorder, cards, objects, mappings),
            *room.lack_of_ram(sum(before.values()) - cached),
        )
        del objects
        for number in filter(driver.has_failed, cards):
            _refuse(f"an earlier CUDA error has ruined the context on {cuda(number)}")
        if (holds := sys.modules.get("gpunb.streams._holds")) and not holds.holds.drain():
            _refuse("work that was given to `gpunb.streams` has not finished")
        recorder.release_caches(lambda device: ordinal(device) is not None)
        recorder.reconcile()
        return {cuda(number): max(before[number] - _own_share(recorder, number), 0) for number in cards}

    def _move_out(
        self,
        recorder: Recorder,
        client: NvmlClient,
        cards: list[int],
        sleepers: Sleepers,
        span: contextlib.ExitStack,
    ) -> None:
        uuids = {number: _card(number).uuid for number in cards}
        try:
            before = {number: client.read(uuid) for number, uuid in uuids.items()}
        except nvml.NotReported as error:
            _refuse(f"the room for coming back could not be checked, as {error}")
        shares = {number: _own_share(recorder, number) for number in cards}
        _refuse(*room.lack_of_ram(sum(shares.values())))
        self._needs = [CardNeed(cuda(n), uuids[n], shares[n], before[n].free) for n in cards]
        with progress_shown("Parking", sum(shares.values())), interrupts_held():
            try:
                span.enter_context(pollers_paused(sleepers))
            except RuntimeError as error:
                _refuse(f"the GPU libraries' own threads could not be paused ({error})")
            self._close_gate(
                recorder, client, all(os.getpid() in each.processes for each in before.values()), span
            )
            try:
                self._vacancies = checkpoint.move_out()
            except checkpoint.CheckpointError as error:
                if checkpoint.state() == "running":
                    _refuse(_TIMED_OUT if error.is_timeout else str(error))
                self._span = span.pop_all()
                self._give_up(error)
            self._span = span.pop_all()
            self._guard_shell()
            self._needs = [_measured(need, before[ordinal(need.device) or 0], client) for need in self._needs]
            moved = {need.device: need.moved for need in self._needs}
            gate.parked = gate.parked and gate.parked._replace(moved=moved)
            recorder.outside.sample()

    def _move_back(self, client: NvmlClient) -> None:
        # NVIDIA's `cuda-checkpoint` may have restored the process from outside, over the placeholders.
        if (state := checkpoint.state()) == "locked":
            checkpoint.unlock()
        elif state != "running":
            room.prove_room(self._needs, client)
            with progress_shown("Resuming", sum(need.moved for need in self._needs)):
                checkpoint.move_back(self._vacancies, lambda: room.prove_room(self._needs, client))

    def _close_gate(
        self, recorder: Recorder, client: NvmlClient, was_listed: bool, span: contextlib.ExitStack
    ) -> None:
        span.callback(recorder.outside.sample)
        # A thread that has used CUDA calls the driver as it ends, so the ticker's must last.
        span.callback(ticker.every(3600, lambda: None, "parking").cancel)
        keeper.keep(gpu_objects())
        span.callback(keeper.release)
        visible.gpus()  # which remembers each card
        devices = tuple(map(driver.describe, range(driver.device_count() or 0)))
        # A reading of the pools that is under way holds the ledger's lock.
        with recorder.ledger.lock, gate.lock:
            gate.parked = ParkedCards(
                devices, {need.device: need.moved for need in self._needs}, client, was_listed
            )
        span.callback(setattr, gate, "parked", None)
        patches = Patches()
        span.callback(patches.undo)
        patches.wrap([pynvml], "_nvmlGetFunctionPointer", _refuse_nvml)
        atexit.register(_exit_parked)
        span.callback(atexit.unregister, _exit_parked)

    def _guard_shell(self) -> None:
        if shell := running_shell():
            from gpunb._actions.parking.shell import ShellGuard

            self._guard = self._span.enter_context(contextlib.ExitStack())
            self._guard.enter_context(contextlib.closing(ShellGuard(shell, self.resume)))

    def _resume_when_room(self) -> Parking:
        """After a wait, the room must be there twice running: a neighbour may only be between two jobs."""
        has_waited = had_room = False
        while parked := gate.parked:
            try:
                if had_room or not has_waited:
                    return self.resume()
                room.prove_room(self._needs, parked.nvml)
                had_room = True
            except NoRoomError as error:
                if not has_waited:
                    print(f"{error} Waiting; interrupt to stop.", file=sys.stderr, flush=True)
                has_waited, had_room = True, False
            time.sleep(POLL_SECONDS)
        return Parking("not parked")

    def _give_up(self, error: checkpoint.CheckpointError) -> NoReturn:
        self._is_lost = True
        self._guard.close()
        raise ParkingError(f"The move broke off: {error}. {_LOST}") from None

    def _refuse_if_lost(self) -> None:
        if self._is_lost:
            raise ParkingError(_LOST)


def _refuse(*reasons: str) -> None:
    if reasons:
        raise ParkingError(f"Not parked: {'. Also, '.join(reasons)}.")


def _card(number: int) -> nvml.Card:
    card = visible.gpu(number).card
    assert card, "`machine_obstacles` has looked"
    return card


def _own_share(recorder: Recorder, number: int) -> int:
    """Where NVML does not tell it, this is an estimate from above."""
    with contextlib.suppress(nvml.NotReported):
        if share := nvml.processes(_card(number)).get(os.getpid()):
            return share
    held = sum(recorder.ledger.usage(pool).held for pool in recorder.ledger.pools_on(cuda(number)))
    return min(nvml.memory(_card(number))[1], held + _OUTSIDE_GUESS)


def _measured(need: CardNeed, before: CardReading, client: NvmlClient) -> CardNeed:
    """Replaces an estimate of the share with what left the card."""
    if before.processes.get(os.getpid()):
        return need
    try:
        after = client.read(need.uuid)
    except nvml.NotReported:
        return need
    # In a container, this process is the one that has gone from the list.
    gone = sum(size or 0 for pid, size in before.processes.items() if pid not in after.processes)
    # With no sizes, a neighbour that grew meanwhile would hide a part, so the estimate stays as a floor.
    return need._replace(moved=gone or max(before.used - after.used, need.moved))


def _refuse_nvml(*_: object) -> NoReturn:
    raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)


def _exit_parked() -> None:
    """Python ends as usual, with its exit status. What would call CUDA is left out."""
    keeper.abandon()
    # C's exit handlers run newest first, and are given the status. So `_exit` skips CUDA's own.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(EXIT_SECONDS)
