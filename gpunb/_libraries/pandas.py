"""What an error's frames say of pandas' work. Its memory is NumPy's and Arrow's, so it needs no tap."""

import sys
from collections.abc import Sequence

from gpunb._libraries.roles import CallFrame


def rows_being_merged(frames: Sequence[CallFrame]) -> int | None:
    """The rows of both tables together, if a merge was running."""
    for frame in frames:
        if (frame.module, frame.function) == ("pandas.core.reshape.merge", "merge"):
            pandas, tables = sys.modules["pandas"], [frame.variables.get(name) for name in ("left", "right")]
            # Through the base class, which a subclass cannot override.
            kinds = (pandas.DataFrame, pandas.Series)
            return sum(
                kind.__len__(each) for each in tables for kind in kinds if issubclass(type(each), kind)
            )
    return None
