"""Counter-based random numbers: the same seed gives the same ones on every back end."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import GOLDEN, MIX_A, MIX_B, SHUFFLE_ROUNDS


def top_bits(word: Tensor, count: int) -> Tensor:
    return (word >> (64 - count)) & (2**count - 1)


def random_word(stream: Tensor, number: Tensor | int) -> Tensor:
    """Output `number` of the SplitMix64 generator seeded with `stream`."""
    word = stream + (torch.zeros_like(stream) + number) * GOLDEN
    word = (word ^ top_bits(word, 34)) * MIX_A
    word = (word ^ top_bits(word, 37)) * MIX_B
    return word ^ top_bits(word, 33)


def shuffled(stream: Tensor, size: int) -> Tensor:
    """A random permutation of `range(size)` whose entries can each be computed alone.

    Every round is three bijections: a rotation, a scramble of the largest power of two that
    fits, and a riffle that spreads the scrambled part over the whole range.
    """
    bits = size.bit_length() - 1
    window, half = 2**bits - 1, (size + 1) // 2
    x = torch.arange(size, device=stream.device)
    for number in range(SHUFFLE_ROUNDS):
        word = random_word(stream, number)
        x = (x + (top_bits(word, 32) * size >> 32)) % size
        y = (x * (word & window | 1)) & window
        x = torch.where(x <= window, y ^ (y >> (bits // 2 + 1)), x)
        x = torch.where(x < half, 2 * x, 2 * (x - half) + 1)
    return x
