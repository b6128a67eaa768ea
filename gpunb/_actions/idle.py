"""Releases the pools' caches whenever the kernel has been idle for a while."""

import time

from gpunb._devices.gate import gate
from gpunb._record.recorder import Recorder
from gpunb._record.session import Session
from gpunb._support import ticker


class IdleReleaser:
    """Idle means that no cell has run and no pool has changed, so a background thread's work counts."""

    def __init__(self, session: Session, seconds: float) -> None:
        self._session, self._seconds = session, seconds
        self._state: object = None
        #: When the state last changed, or None once the caches have been released.
        self._since: float | None = None
        self.stop = ticker.every(
            min(seconds / 10, 5.0), self._check, "the releasing of caches when idle"
        ).cancel

    def _check(self) -> None:
        recorder = self._session.live
        if recorder is None or recorder.cells.running:
            self._state = None
        elif (state := _read_state(recorder)) != self._state:
            self._state, self._since = state, time.monotonic()
        elif self._since is not None and time.monotonic() - self._since >= self._seconds:
            if not gate.moving.acquire(blocking=False):
                return
            try:
                recorder.clear_library_caches()
                recorder.release_caches()
            finally:
                gate.moving.release()
            self._state, self._since = _read_state(recorder), None


def _read_state(recorder: Recorder) -> object:
    recorder.poll()
    return recorder.ledger.version, recorder.cells.edges
