"""One source for each library: it feeds the ledger, releases caches and knows the library's arrays."""

#: The source for each library's top-level module. A source is imported once its library has been.
SOURCES = {
    "numpy": "gpunb._sources.numpy:NumpySource",
    "cupy": "gpunb._sources.cupy:CupySource",
    "torch": "gpunb._sources.torch:TorchSource",
    "jax": "gpunb._sources.jax:JaxSource",
    "rmm": "gpunb._sources.rmm:RmmSource",
    "numba.cuda": "gpunb._sources.numba:NumbaSource",
    "gpunb._pool": "gpunb._pool.source:PoolSource",
}
