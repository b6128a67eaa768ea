"""``with profile() as p``."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from gpunb._core import native
from gpunb._record import recorder
from gpunb._record.scopes import Scope, make_profile
from gpunb._reports.profile import Profile


class _OpenProfile(Profile):
    """Gives the figures so far while its block runs, and then turns into a plain ``Profile``."""

    def __init__(self, read: Callable[[], Profile]) -> None:
        vars(self)["_read"] = read

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_read"](), name)

    def finish(self, result: Profile) -> None:
        vars(self).clear()
        vars(self).update(vars(result))
        object.__setattr__(self, "__class__", Profile)


@contextlib.contextmanager
def _library_frames() -> Iterator[None]:
    """Record the library frames under each of the user's lines too, at some cost."""
    native.want_frames(+1)
    try:
        yield
    finally:
        native.want_frames(-1)


@contextlib.contextmanager
def profiling() -> Iterator[Profile]:
    with recorder.borrowed() as recording, _library_frames():
        recording.reconcile()
        scope = Scope(recording.books)
        profile = _OpenProfile(lambda: make_profile(scope.read(), recording.books.devices))
        try:
            yield profile
        finally:
            recording.reconcile()
            profile.finish(make_profile(scope.close(), recording.books.devices))
