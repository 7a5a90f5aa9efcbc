import math

import numpy as np
import pytest
from numba import njit

from replaycompact.kernels.on_numba.power import power


@njit
def powers(bases, exponents):
    return np.array([power(bases[i], exponents[i]) for i in range(len(bases))])


def test_agrees_with_the_c_library():
    rng = np.random.default_rng(0)
    bases, exponents = np.exp(rng.uniform(-95, 95, 100_000)), rng.random(100_000)
    np.testing.assert_allclose(powers(bases, exponents), bases**exponents, rtol=1e-13)


def test_zeros_ones_and_results_beyond_float32():
    bases, exponents = np.array([[0, 0], [1, 0.7], [5, 0], [0, 1e-9], [1e38, 50], [1e-38, 50]]).T
    found = powers(bases.copy(), exponents.copy())
    assert found[:3].tolist() == [1, 1, 1]
    assert found[3:] == pytest.approx(
        [math.exp(-100), math.exp(100), math.exp(-100)], abs=0, rel=1e-9
    )
