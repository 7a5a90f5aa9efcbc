"""The random numbers of `on_torch.chance`."""

from __future__ import annotations

import numpy as np

from ..state import GOLDEN, MIX_A, MIX_B, SHUFFLE_ROUNDS
from .machine import Pointer, bit_length
from .translate import helper


@helper
def random_word(stream: int | np.uint64, number: int) -> np.uint64:
    word = np.uint64(stream) + np.uint64(number) * np.uint64(GOLDEN)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(MIX_A)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(MIX_B)
    return word ^ (word >> np.uint64(31))


@helper
def shuffled(stream: np.uint64, size: int, start: int, count: int, out: Pointer) -> None:
    """Entries `start` to `start + count` of the permutation of `range(size)`, as int32."""
    bits = bit_length(size) - 1
    window, half, shift = (1 << bits) - 1, (size + 1) // 2, bits // 2 + 1
    for i in range(count):
        out[i] = start + i
    for number in range(SHUFFLE_ROUNDS):
        word = random_word(stream, number)
        back = size - (np.int64(word >> np.uint64(32)) * size >> 32)
        factor = np.int64(word) & window | 1
        for i in range(count):
            x = np.int32(out[i] - back)
            x = np.int32(x + size) if x < 0 else x
            y = np.int32(x * factor & window)
            x = np.int32(y ^ (y >> shift)) if x <= window else x
            out[i] = 2 * x if x < half else 2 * (x - half) + 1
