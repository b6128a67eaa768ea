"""NumPy's array buffers, as the pool of the device ``host``."""

from gpunb._core import native
from gpunb._reports.devices import HOST
from gpunb._sources.base import PoolProbe, Source


class NumpySource(Source):
    def attach(self) -> None:
        self._pool = PoolProbe(HOST, "numpy", "default")
        self.books.add_pool(self._pool)
        native.tap_numpy(self._pool.id)

    def detach(self) -> None:
        native.untap_numpy()

    def reconcile(self) -> None:
        # NumPy has no counter to compare with, but the user may have set a handler of their own.
        native.tap_numpy(self._pool.id)
