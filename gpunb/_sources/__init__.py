"""One source for each library: it feeds the ledger, releases caches and knows the library's arrays."""

#: The source for each library's top-level module. A source is imported once its library has been.
SOURCES = {
    "numpy": "gpunb._sources.numpy:NumpySource",
    "cupy": "gpunb._sources.cupy:CupySource",
    "gpunb._pool": "gpunb._pool.source:PoolSource",
}
