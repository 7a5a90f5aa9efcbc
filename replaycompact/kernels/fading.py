"""Scores that halve with age, as the rank kernels take them.

A faded score is `log2(score) - age / half_life` in fixed point. That never underflows, and integers
give the same order on every back end.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

# Bits after the point. With 23, the bits of a float32 are already its logarithm to within 0.09.
POINT = 23
# For m in [0, 1), log2(1 + m) is m + m (1 - m) p(m) to within 3e-6, and never falls as m rises.
# These are p's terms, highest first, from a least-squares fit.
LOG_TERMS = (212110, -795364, 1519632, -2310107, 3712188)
RATE_POINT = 30  # more bits after the point, in `Faded.rate`
# The bits of a float64, shifted right by the first and less the second, are laid out as a
# float32's, with no bias in the exponent.
DOUBLE_SHIFT, DOUBLE_BIAS = 52 - POINT, 1023 << POINT


class Faded(NamedTuple):
    """`BY_ERROR`, or with `BY_RANDOM` 1 / (1 - random), halved again and again as a row ages."""

    by: int
    rate: int  # what the logarithm loses with each newer row, or 0 for the plain score
    oldest: int  # ages stop here, where any score is spent or a rank's 32 bits of age run out

    @classmethod
    def halving(cls, by: int, rows: float) -> Faded:
        # Rounded up, so that a row never outranks one a half-life newer with half its score.
        rate = min(math.ceil(2 ** (POINT + RATE_POINT) / Fraction(min(rows, 2**62))), 2**61)
        return cls(by, rate, min(2**62 // rate, 2**32 - 1))


# What a compaction ranks by: `BY_ERROR`, `BY_RANDOM`, either of them faded, or each row's own
# score, as int32 `[envs, slots]`.
Ranking = int | Faded | Tensor
