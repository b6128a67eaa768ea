"""Finds IPython's shell without importing IPython."""

import sys
from typing import Any


def running_shell() -> Any:
    """The shell that runs this process's cells, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def in_notebook() -> bool:
    return hasattr(running_shell(), "kernel")
