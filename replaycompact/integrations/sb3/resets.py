"""Noticing a reset that nobody announced: a step's `obs` is not the last one's `next_obs`."""

from __future__ import annotations

from typing import Any

import numpy as np


def same(last: Any, obs: list[np.ndarray]) -> bool:
    """A quick test. If it fails, `jumped` has the answer."""
    if type(last) is not list or len(last) != len(obs):
        return False
    for old, new in zip(last, obs, strict=True):
        # SB3's images are transposed, and are quickest to read in the order of their memory.
        if old.strides != new.strides or old.ravel("K").tobytes() != new.ravel("K").tobytes():
            return False
    return True


def jumped(last: Any, obs: list[np.ndarray]) -> np.ndarray:
    """Which envs' `obs`, a list of `[envs, ...]` arrays, differs. All do if `last` is empty."""
    envs = len(obs[0])
    if type(last) is bytes:
        last = np.frombuffer(last, np.uint8).reshape(envs, -1)
    if type(last) is not list:  # a row of bytes for each env, as earlier releases saved it too
        rows = [np.ascontiguousarray(part).reshape(envs, -1).view(np.uint8) for part in obs]
        return (last != np.concatenate(rows, axis=1)).any(1)
    differ = np.full(envs, not last)
    for old, new in zip(last, obs, strict=False):
        differ |= (_bits(old) != _bits(new)).any(tuple(range(1, new.ndim)))
    return differ


def _bits(array: np.ndarray) -> np.ndarray:
    """A view in which NaN equals itself."""
    return array.view(f"u{array.itemsize}")
