"""Puts timed marks around work and waits, while a timeline is open. Otherwise it does next to nothing."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpunb.streams._backend import Lane, Mark

#: Each entry holds two CUDA events, and is one shape in the picture.
MAX_ENTRIES = 10_000


@dataclass
class RawSpan:
    label: str
    thread: str
    entered: float
    start: Mark | None
    left: float | None = None
    end: Mark | None = None


@dataclass
class RawWait:
    source: Mark | None
    start: Mark
    end: Mark


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Lane, RawSpan | None]] = []


class Tracer:
    def __init__(self) -> None:
        self.spans: list[RawSpan] = []
        self.waits: list[RawWait] = []
        self.blocks = _OpenBlocks()
        self.refused = 0
        self._lock = threading.Lock()

    def has_room(self) -> bool:
        if len(self.spans) + len(self.waits) < MAX_ENTRIES:
            return True
        with self._lock:
            self.refused += 1
        return False

    def begin(self, lane: Lane | None, label: str) -> RawSpan | None:
        if (lane and lane.capturing()) or not self.has_room():
            return None
        entered = time.perf_counter()
        start = lane.mark(timed=True) if lane else None
        span = RawSpan(label, threading.current_thread().name, entered, start)
        self.spans.append(span)
        return span


active: Tracer | None = None


def _finish(lane: Lane | None, span: RawSpan | None) -> None:
    if span is None or (lane and lane.capturing()):
        return
    # A failed device must not replace the error of the work that is being timed.
    with contextlib.suppress(RuntimeError):
        span.end = lane.mark(timed=True) if lane else None
        span.left = time.perf_counter()


def _label(work: object) -> str:
    while isinstance(work, functools.partial):
        work = work.func
    return work if isinstance(work, str) else str(getattr(work, "__name__", type(work).__name__))


_UNTRACED = contextlib.nullcontext()


def span(lane: Lane | None, work: object) -> contextlib.AbstractContextManager[None]:
    """Time a block. ``work`` is its label, or a function to name it after."""
    tracer = active
    return _span(tracer, lane, _label(work)) if tracer else _UNTRACED


@contextlib.contextmanager
def _span(tracer: Tracer, lane: Lane | None, label: str) -> Iterator[None]:
    opened = tracer.begin(lane, label)
    try:
        yield
    finally:
        _finish(lane, opened)


def enter_block(lane: Lane) -> None:
    """Called by ``Stream.__enter__``. The span is named after the line of the ``with`` statement."""
    if tracer := active:
        tracer.blocks.stack.append((lane, tracer.begin(lane, f"line {sys._getframe(2).f_lineno}")))


def leave_block(lane: Lane) -> None:
    if (tracer := active) and tracer.blocks.stack and tracer.blocks.stack[-1][0].key == lane.key:
        _finish(*tracer.blocks.stack.pop())


@contextlib.contextmanager
def waiting(lane: Lane, source: Mark | None) -> Iterator[None]:
    """Time a block that makes ``lane`` wait for ``source``."""
    tracer = active
    if tracer is None or lane.capturing() or not tracer.has_room():
        yield
        return
    start = lane.mark(timed=True)
    yield
    tracer.waits.append(RawWait(source if source and source.lane else None, start, lane.mark(timed=True)))


def wait(lane: Lane, mark: Mark, timed: Mark | None = None) -> None:
    """Make ``lane`` wait for ``mark``. ``timed`` stands in for it in the picture."""
    if active is None:
        lane.wait(mark)
    else:
        with waiting(lane, timed or mark):
            lane.wait(mark)
