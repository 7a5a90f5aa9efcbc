"""The random numbers of `on_torch.chance`."""

import triton
import triton.language as tl

from .constants import GOLDEN, MIX_A, MIX_B, SHUFFLE_ROUNDS


@triton.jit
def random_word(stream: tl.tensor, number: tl.tensor) -> tl.tensor:
    word = stream.to(tl.uint64) + number.to(tl.uint64) * GOLDEN
    word = (word ^ (word >> 30)) * MIX_A
    word = (word ^ (word >> 27)) * MIX_B
    return word ^ (word >> 31)


@triton.jit
def shuffled(stream: tl.tensor, size: tl.tensor, bits: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Entries `x` of the permutation of `range(size)`, where 2^bits <= size < 2^(bits + 1)."""
    window, half = (tl.full((), 1, tl.int32) << bits) - 1, (size + 1) // 2
    for number in tl.static_range(SHUFFLE_ROUNDS):
        word = random_word(stream, tl.full((), number, tl.int64))
        x += ((word >> 32).to(tl.int64) * size >> 32).to(tl.int32)
        x = tl.where(x < size, x, x - size)
        y = (x.to(tl.uint32) * (word.to(tl.uint32) | 1)).to(tl.int32) & window
        x = tl.where(x <= window, y ^ (y >> (bits // 2 + 1)), x)
        x = tl.where(x < half, 2 * x, 2 * (x - half) + 1)
    return x
