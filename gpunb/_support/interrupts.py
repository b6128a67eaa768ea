"""Holds an interrupt back while gpunb changes its records, which half a change would leave wrong for good.

Each cell pays for this. ``signal`` would raise and catch an error for each handler that it gives.
"""

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import TypeVar

_Value = TypeVar("_Value")


class _Postponer:
    """A second interrupt gets through, in case gpunb itself is what is stuck."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = not self._is_pending
        if not self._is_pending:
            self._handler(number, frame)

    def end(self) -> None:
        signal.signal(signal.SIGINT, self._handler)
        if self._is_pending:
            self._handler(signal.SIGINT, None)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Also a decorator. Only the main thread is ever interrupted."""
    is_main = threading.get_ident() == threading.main_thread().ident
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler) or isinstance(handler, _Postponer):
        yield
        return
    signal.signal(signal.SIGINT, postponer := _Postponer(handler))
    try:
        yield
    finally:
        postponer.end()


@contextlib.contextmanager
def uninterrupted_edges(manager: AbstractContextManager[_Value]) -> Iterator[_Value]:
    """Entering and leaving ``manager`` are uninterrupted, and the block between is not."""
    stack = contextlib.ExitStack()
    try:
        with uninterrupted():
            value = stack.enter_context(manager)
        yield value
    finally:
        with uninterrupted():
            stack.close()
