"""Lets a move run to its end whatever interrupts come, and says how long it will take."""

import contextlib
import math
import signal
import sys
import threading
from collections.abc import Iterator

from gpunb._reports.sizes import format_size

ANNOUNCED_BYTES = 2 << 30
_BYTES_PER_SECOND = 2 << 30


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


def announce(verb: str, nbytes: int) -> None:
    """No thread can run during a move to show how far it has got, so a long one is announced."""
    if nbytes >= ANNOUNCED_BYTES:
        seconds = math.ceil(nbytes / _BYTES_PER_SECOND)
        with contextlib.suppress(OSError, ValueError):  # stderr is closed
            print(f"{verb} {format_size(nbytes)}, which takes about {seconds} s ...", file=sys.stderr, flush=True)
