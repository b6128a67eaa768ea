"""Waiting for a moment without sleeping.

Waking a thread takes longer than a brief task does, and the thread then runs with cold caches. So a thread
that waits for a GPU's task, or for the next one, first spins without the GIL, and only then sleeps.
"""

from typing import Protocol

#: The longest spin.
SECONDS = 0.0002
#: The longest that a stopped spin goes on for, while the thread that stopped it still has the GIL.
GRACE = 0.00003


class Spinner(Protocol):
    """One thread's spins. It skips ever more of them while they end in vain."""

    def spin(self, seconds: float, grace: float, /) -> None: ...

    def stop(self) -> None:
        """End the spin that is under way, if there is one."""


def new_spinner() -> Spinner | None:
    """None without gpunb's compiled part. Threads then sleep at once."""
    try:
        from gpunb._core import native
    except ImportError:
        return None
    return native.Spinner()
