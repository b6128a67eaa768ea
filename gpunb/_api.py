"""The public functions. Each imports what it needs when called, which keeps ``%load_ext`` quick."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gpunb._reports.collection import Collection
    from gpunb._reports.diagnosis import Diagnosis
    from gpunb._reports.holders import Holders, Leaks, OutOfMemory
    from gpunb._reports.limits import Limits
    from gpunb._reports.memory_map import MemoryMap
    from gpunb._reports.profile import Cells, Profile
    from gpunb._reports.status import Status
    from gpunb._reports.timeline import Timeline
    from gpunb._views.timeline.picture import StaticWatch
    from gpunb._views.timeline.widget import Watch


def start() -> None:
    """Start recording, unless it is on already. After ``stop()`` this begins a new recording."""
    from gpunb._record import recorder

    recorder.start()


def stop() -> None:
    """Stop recording, and leave the libraries as they were. ``cells()`` and ``plot()`` still work."""
    from gpunb._record import recorder

    recorder.stop()


def status() -> Status:
    """How full each device is, and each pool's used, cached and peak bytes."""
    from gpunb._explain.status import read_status

    return read_status()


def profile() -> AbstractContextManager[Profile]:
    """Measure a block exactly, on every thread and device. Profiles nest, and need no ``start()``.

    >>> with gpunb.profile() as p:
    ...     y = (x * x + x).sum()
    >>> p.rise("cuda:0"), p.lines
    """
    from gpunb._record.profiling import profiling

    return profiling()


def cells() -> Cells:
    """A profile of each cell that has run since ``%load_ext gpunb``."""
    from gpunb._record import recorder

    return recorder.latest().cells.report()


def collect(hidden: bool = False, *, dry_run: bool = False) -> Collection:
    """Collect garbage, then release the cache of every pool that this process has used.

    ``hidden`` also drops the cell results and the last traceback, where they hold arrays; variables
    are never touched. ``dry_run`` only says what would happen.
    """
    from gpunb._explain import collect

    return collect.collect(hidden, dry_run)


def set_limit(limit: int | float | str | None) -> Limits:
    """Set each GPU library's own limit on each card: a size such as ``"4GiB"``, ``"80%"``, or None for none.

    It starts recording if that is off, and also applies to libraries that are imported later.
    """
    from gpunb._explain import limits

    return limits.set_limit(limit)


def holders() -> Holders:
    """Who holds each device's memory, largest first. It runs none of your code, and keeps nothing alive."""
    from gpunb._explain.holders import find_holders

    return find_holders()


def last_oom() -> OutOfMemory | None:
    """Why memory last ran out, or None if it has not. The error may be older than ``start()``."""
    from gpunb._explain import out_of_memory

    return out_of_memory.last_oom()


def leaks() -> Leaks:
    """The lines whose surviving bytes keep growing, over re-runs of a cell or through a long loop."""
    from gpunb._explain.leaks import find_leaks

    return find_leaks()


def memory_map() -> MemoryMap:
    """Each pool's segments, and the live blocks that keep them from being released."""
    from gpunb._explain.memory_map import read_map

    return read_map()


def watch(*, static: bool = False) -> Watch | StaticWatch | Timeline:
    """A live view of each device's pools. It starts recording if that is off.

    In a notebook this is a widget or, with ``static``, a picture that updates itself. Elsewhere it is
    the timeline so far, as text.
    """
    from gpunb._record import recorder
    from gpunb._record.feed import RecorderFeed

    feed = RecorderFeed(recorder.start())
    if not _in_notebook():
        feed.poll()
        return feed.read()
    if static:
        from gpunb._views.timeline.picture import StaticWatch

        return StaticWatch(feed)
    from gpunb._views.timeline.widget import Watch

    return Watch(feed)


def plot(path: str | os.PathLike[str] | None = None) -> Figure:
    """The timeline as a matplotlib figure. With ``path``, it is also saved in the format of its suffix."""
    from gpunb._record import recorder
    from gpunb._record.feed import RecorderFeed

    feed = RecorderFeed(recorder.latest())
    feed.poll()
    with feed.unrecorded():
        from gpunb._views.timeline.plot import draw

        figure = draw(feed.read())
        if path is not None:
            figure.savefig(os.path.expanduser(path))
    return figure


def doctor() -> Diagnosis:
    """What was found on this machine, what was not, and what to do about it."""
    from gpunb._explain.doctor import diagnose

    return diagnose()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
