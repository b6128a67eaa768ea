"""How a command gives up."""

import contextlib
from collections.abc import Iterator

#: As argparse has it.
USAGE = 2


class CommandError(Exception):
    """Shown as one message, with no traceback."""


@contextlib.contextmanager
def as_command_error(*kinds: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except expected as error:
        raise CommandError(str(error)) from None
