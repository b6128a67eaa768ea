"""Wakes a thread on the core that another is about to leave.

Linux would pick an idle core, whose caches hold nothing of Python, the libraries or the driver. A
worker's first few tasks then take several times as long.
"""

import contextlib
import ctypes
import os

_current_core = ctypes.PyDLL(None).sched_getcpu


class CoreLoan:
    """Ties one sleeping thread to a core until it has woken."""

    def __init__(self) -> None:
        #: The cores that the thread is allowed, while it is tied to one.
        self.own_cores: set[int] | None = None

    def lend(self, thread_id: int) -> None:
        """Tie the thread to the caller's core, if it is allowed there."""
        with contextlib.suppress(OSError):
            core, allowed = _current_core(), os.sched_getaffinity(thread_id)
            if self.own_cores is None and core in allowed:
                self.own_cores = allowed
                os.sched_setaffinity(thread_id, [core])

    def end(self) -> None:
        """Called by the thread itself, before any code of the user's, whose threads would inherit the tie."""
        allowed, self.own_cores = self.own_cores, None
        if allowed:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, allowed)
