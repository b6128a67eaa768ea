"""Floating-point formats, and arithmetic that rounds exactly once, as a GPU's does.

Narrow formats are computed in float64 and *rounded to odd*: an inexact result gets its last bit set. Rounding
that again, in any direction, gives what rounding the exact result would have.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gpunb._kernels.arrays import Array, bits_of

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda values: np.trunc(values + np.copysign(0.5, values)),
}


@dataclass(frozen=True)
class Format:
    #: The NumPy type that holds every value of it.
    dtype: type[np.floating]
    precision: int
    #: Bytes in its bit pattern. Fewer than ``dtype`` has means that they are the upper ones.
    size: int

    @property
    def largest(self) -> float:
        return math.ldexp(1 - 2.0**-self.precision, int(np.finfo(self.dtype).maxexp))

    def decode(self, pattern: Array) -> Array:
        if self.size < np.dtype(self.dtype).itemsize:
            pattern = pattern.astype(np.uint32) << 16
        return pattern.view(self.dtype)

    def encode(self, values: Array) -> Array:
        return (bits_of(values) >> 16).astype(np.uint16) if self.size < values.itemsize else values

    def round(self, values: Array, mode: str) -> Array:
        limits = np.finfo(self.dtype)
        if self.dtype is np.float64 or (mode == "rn" and self.precision == limits.nmant + 1):
            return values.astype(self.dtype)
        values = values.astype(np.float64)
        scale = np.maximum(np.frexp(values)[1], limits.minexp + 1) - self.precision
        rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -scale)), scale)
        low = -self.largest if mode in ("rz", "rp") else -np.inf
        high = self.largest if mode in ("rz", "rm") else np.inf
        return np.where(np.isinf(values), values, np.clip(rounded, low, high)).astype(self.dtype)


FORMATS = {
    "f16": Format(np.float16, 11, 2),
    "bf16": Format(np.float32, 8, 2),
    "tf32": Format(np.float32, 11, 4),
    "f32": Format(np.float32, 24, 4),
    "f64": Format(np.float64, 53, 8),
}


def flush_subnormals(values: Array) -> Array:
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def sum_to_odd(a: Array, b: Array, mode: str = "rn") -> Array:
    total, error = sum_and_error(a, b)
    if mode == "rm":  # Values that cancel give -0 in this direction alone.
        total = np.where(total == 0, -(-a - b), total)
    needs_bit = (np.abs(error) > 0) & (bits_of(total) & 1 == 0)
    return np.where(needs_bit, np.nextafter(total, np.copysign(np.inf, error)), total)


def redirect(nearest: Array, error: Array, mode: str) -> Array:
    """Rounds by ``mode`` what was rounded to nearest. ``error`` has the sign of what it lacks."""
    if mode == "rn":
        return nearest
    direction = -np.sign(nearest) if mode == "rz" else 1 if mode == "rp" else -1
    return np.where(error * direction > 0, np.nextafter(nearest, direction * np.inf), nearest)


def round_exactly(
    nearest: Array, lacking: Callable[..., Fraction], inputs: tuple[Array, ...], mode: str
) -> Array:
    """Directed rounding in float64, one thread at a time.

    ``lacking(result, *inputs)`` is exact less result.
    """

    def sign(result: float, *values: float) -> int:
        if math.isnan(result) or not all(map(math.isfinite, values)):
            return 0
        try:
            error = lacking(
                Fraction(2**1100 * (1 if result > 0 else -1) if math.isinf(result) else result),
                *map(Fraction, values),
            )
        except ZeroDivisionError:
            return 0
        return (-1 if result > 0 else 1) if math.isinf(result) else (error > 0) - (error < 0)

    return redirect(nearest, np.vectorize(sign, otypes=[float])(nearest, *inputs), mode)


def _split(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _fused_scalar(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """In float64, to nearest, by Boldo and Melquiond's method."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = sum_and_error(c, product)
    tail = sum_to_odd(total_error, product_error)
    result: Array = np.where(tail == 0, total, total + tail)
    # Near the ends of the range the error terms are themselves inexact.
    doubtful = ~np.isfinite(result) | ((np.abs(product) < 1e-280) & (a != 0) & (b != 0))
    if doubtful.any():
        a, b, c = np.broadcast_arrays(a, b, c)
        finite_factors = np.isfinite(a) & np.isfinite(b)
        result = np.where(doubtful, np.where(finite_factors, c, a * b + c), result)
        for index in np.flatnonzero(doubtful & finite_factors & np.isfinite(c)):
            result[index] = _fused_scalar(a[index], b[index], c[index])
    return result
