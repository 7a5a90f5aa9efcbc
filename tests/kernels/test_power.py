from __future__ import annotations

import ctypes
import math

import numpy as np
import pytest

from replaycompact.kernels.on_numba import native
from replaycompact.kernels.on_numba.machine import at
from replaycompact.kernels.on_numba.maths import power
from replaycompact.kernels.on_numba.translate import translate


def raise_each(bases: int, exponents: int, out: int, count: int) -> None:
    for i in range(count):
        at(out, np.float64)[i] = power(at(bases, np.float64)[i], at(exponents, np.float64)[i])


def powers(bases, exponents):
    # Not a `Bundle`, whose cache does not watch this file.
    kernels, out = {"raise_each": raise_each}, np.empty_like(bases)
    address = native.load(native.assemble(translate(kernels), kernels), kernels)["raise_each"]
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(address)
    run(bases.ctypes.data, exponents.ctypes.data, out.ctypes.data, len(out))
    return out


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
