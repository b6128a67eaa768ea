"""``@pytest.mark.gpumem``. Every pytest run loads this, so only a marked test imports anything more."""

from collections.abc import Generator
from typing import Any

import pytest

_MARKER = "gpumem"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(peak=None, *, rise=None, device=None): fail if a device's pools pass a size, such as"
        " '2GiB', and show the lines alive at that peak",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    """Recording begins before the fixtures, so that their arrays have lines too."""
    if item.get_closest_marker(_MARKER) is None:
        yield
        return
    from gpunb._record import recorder

    with recorder.borrowed():
        yield


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    markers = list(item.iter_markers(_MARKER))
    if not markers:
        yield
        return
    from gpunb._pytest.budgets import overruns
    from gpunb._record.profiling import profiling

    with profiling() as profile:
        outcome = yield
    if outcome.excinfo is None:
        try:
            message = overruns(profile, [(marker.args, marker.kwargs) for marker in markers])
        except (TypeError, ValueError) as error:
            message = f"@pytest.mark.{_MARKER}: {error}"
        if message:
            outcome.force_exception(pytest.fail.Exception(message, pytrace=False))
