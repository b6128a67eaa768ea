"""gpunb's own pool: ``Pool``, and putting one under CuPy or NumPy."""

from gpunb._pool.placement import use_pool
from gpunb._pool.pool import Pool

__all__ = ["Pool", "use_pool"]
