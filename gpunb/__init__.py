"""See where your GPU memory goes. In a notebook, start with ``%load_ext gpunb``."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Lets a checkout, imported from its root, find the compiled part that `pip install .` built.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = ["cells", "collect", "doctor", "plot", "profile", "start", "status", "stop", "watch"]

if TYPE_CHECKING:
    from gpunb._api import cells, collect, doctor, plot, profile, start, status, stop, watch


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("gpunb._api"), name)
    raise AttributeError(f"module 'gpunb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("gpunb._ipython.extension").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("gpunb._ipython.extension").unload(shell)
