"""Lets a move run to its end whatever interrupts come, and shows how far it has got."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator

from gpunb._reports.parking import MoveUnderWay
from gpunb._support.shell import in_notebook

ANNOUNCED_BYTES = 2 << 30
_SEND_SECONDS = 0.02
#: As measured on an H100.
_BYTES_PER_SECOND = {"Parking": 1.5e9, "Resuming": 3.5e9}


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Unlike ``uninterrupted``, this lets no second interrupt through: half a move cannot be left."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupts: list[object] = []
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(None))
    # Or it would break off the driver's system calls on this thread.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGINT, handler)
    if interrupts:
        handler(signal.SIGINT, None)


@contextlib.contextmanager
def progress_shown(verb: str, nbytes: int) -> Iterator[None]:
    """No thread can run during a move, so the browser draws a long one's bar from its expected time."""
    report = MoveUnderWay(verb, nbytes, nbytes / _BYTES_PER_SECOND[verb])
    if nbytes < ANNOUNCED_BYTES:
        yield
    elif not in_notebook():
        with contextlib.suppress(OSError, ValueError):  # stderr is closed
            print(report, file=sys.stderr, flush=True)
        yield
    else:
        from IPython.display import display

        output = display(report, display_id=True)
        time.sleep(_SEND_SECONDS)  # for the kernel's thread that sends it
        try:
            yield
        finally:
            output.update({"text/plain": "", "text/html": ""}, raw=True)
