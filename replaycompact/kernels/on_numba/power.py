"""A power function that a loop can vectorize, which the C library's cannot be."""

from __future__ import annotations

import math

import numpy as np

from .machine import as_bits, as_float
from .translate import helper

_LN2 = math.log(2)
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ROUND = 1.5 * 2**52  # added to a float64, this leaves the nearest integer in its low bits
_ROUND_BITS = int(np.float64(_ROUND).view(np.int64))
# The series of 2 atanh(z) / z in z^2, and of exp(r), highest term first.
_LOG = tuple(2 / k for k in range(19, 0, -2))
_EXP = tuple(1 / math.factorial(k) for k in range(12, -1, -1))


@helper
def power(base: float, exponent: float) -> float:
    """base^exponent, for both >= 0, to 1e-13 or so. Results are clamped to e^±100."""
    bits = as_bits(base)
    twos = (bits - _ROOT_HALF) >> 52
    mantissa = as_float(bits - (twos << 52))
    z = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for term in _LOG:
        series = series * (z * z) + term
    log = (as_float(twos + _ROUND_BITS) - _ROUND) * _LN2 + series * z
    scaled = min(max(exponent * (log if base > 0 else -1e300), -100.0), 100.0)

    rounded = scaled * (1 / _LN2) + _ROUND
    rest = scaled - (rounded - _ROUND) * _LN2
    series = 0.0
    for term in _EXP:
        series = series * rest + term
    return series * as_float((as_bits(rounded) + 1023) << 52)
