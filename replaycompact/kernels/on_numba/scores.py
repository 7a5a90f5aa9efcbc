"""Work on a block of scores: reading them, finding a threshold, and listing the rows to move."""

from __future__ import annotations

import numpy as np

from ..state import INFINITY, MAGNITUDE
from .machine import Pointer, at, bit_length
from .maths import bit_count, compare_64, lowest_bit
from .translate import helper, subroutine

Form = tuple[int, int, int, int, int]  # a score's stride and size, then as in `Scores`

DIGIT = 11  # bits of the threshold that one pass finds
BINS = 1 << DIGIT
SPARE = 64  # entries past a block's end that may be read or written, to no effect


@helper
def _widen(address: int, stride: int, size: int, dtype: type, count: int, out: Pointer) -> None:
    if stride == size:
        values = at(address, dtype)
        for i in range(count):
            out[i] = values[i]
    else:
        for i in range(count):
            out[i] = at(address + i * stride, dtype)[0]


@subroutine
def load(address: int, form: Form, count: int, out: Pointer) -> None:
    """Read `count` scores as unsigned integers of the same order."""
    stride, size, _, infinity, magnitude = form
    if stride == size == 4 and infinity:
        # The usual scores, in one loop of half the width.
        values, flip = at(address, np.int32), np.int32(0 if magnitude else -1)
        for i in range(count):
            absolute, sign = np.int32(values[i] & MAGNITUDE), np.int32(values[i] >> 31 & flip)
            out[i] = np.uint32(
                0 if absolute > INFINITY else np.uint32((absolute ^ sign) - sign + 2**31)
            )
    else:
        read(address, stride, size, count, out)
        order(form, count, out)


@helper
def read(address: int, stride: int, size: int, count: int, out: Pointer) -> None:
    if size == 4:
        _widen(address, stride, 4, np.uint32, count, out)
    elif size == 8:
        _widen(address, stride, 8, np.uint64, count, out)
    elif size == 2:
        _widen(address, stride, 2, np.uint16, count, out)
    else:
        _widen(address, stride, 1, np.uint8, count, out)


@subroutine
def order(form: Form, count: int, out: Pointer) -> None:
    """Turn scores' raw bits into unsigned integers of the same order, as `Scores` describes."""
    _, size, signed, infinity, magnitude = form
    half = np.uint64(1) << np.uint64(8 * size - 1)
    if infinity:
        flip = np.uint64(0) if magnitude else half
        for i in range(count):
            absolute = out[i] & ~half
            value = half - absolute if out[i] & flip else half + absolute
            out[i] = np.uint64(0) if np.int64(absolute) > infinity else value
    elif signed and magnitude:
        for i in range(count):
            out[i] = half + half - out[i] if out[i] & half else out[i]
    elif signed:
        for i in range(count):
            out[i] ^= half


@helper
def pick(bins: Pointer, top: int, need: int) -> tuple[int, int]:
    """The bin that holds the `need`-th largest value, and that value's rank within it."""
    while bins[top] < need:
        need -= bins[top]
        top -= 1
    return top, need


@subroutine
def threshold_of(
    values: Pointer, count: int, need: int, spare: Pointer, bins: Pointer
) -> tuple[np.uint64, int]:
    """The `need`-th largest of `values`, and how many that equal it are kept."""
    while True:
        low = high = values[0]
        for i in range(count):
            low, high = min(low, values[i]), max(high, values[i])
        if low == high:
            return low, need
        # The bins span just the values that are left, so ties and unused bits cost no pass.
        shift = np.uint64(max(bit_length(high - low) - min(bit_length(count), DIGIT), 0))
        top = np.int64((high - low) >> shift)
        for i in range(top + 1):
            bins[i] = 0
        for i in range(count):
            bins[(values[i] - low) >> shift] += 1
        top, need = pick(bins, top, need)
        low += np.uint64(top) << shift
        high, left = low + min((np.uint64(1) << shift) - np.uint64(1), high - low), 0
        for i in range(0, count, 64):
            outside = compare_64(values, i, "<", low) | compare_64(values, i, ">", high)
            within = first_bits(count - i) & ~outside
            while within:
                spare[left] = values[i + lowest_bit(within)]
                within, left = within & (within - 1), left + 1
        values, count = spare, left


@helper
def first_bits(count: int) -> int:
    """A mask of the lowest `count` bits."""
    return -1 if count >= 64 else (1 << count) - 1


@helper
def threshold_of_64(values: Pointer, count: int, need: int) -> tuple[np.uint64, int]:
    """`threshold_of` for at most 64 values: quickselect, with the candidates as a word's bits."""
    candidates, turn = first_bits(count), 0
    while True:
        # Pivots are taken from all over, since rows that are in order of age are common.
        turn = (turn + 39) % count
        later = candidates >> turn
        pivot = values[turn + lowest_bit(later) if later else lowest_bit(candidates)]
        above = compare_64(values, 0, ">", pivot) & candidates
        if bit_count(above) >= need:
            candidates = above
            continue
        tied = compare_64(values, 0, "==", pivot) & candidates
        if bit_count(above | tied) >= need:
            return pivot, need - bit_count(above)
        candidates, need = candidates & ~(above | tied), need - bit_count(above | tied)


@subroutine
def list_moves(
    values: Pointer,
    start: int,
    stop: int,
    base: int,
    threshold: np.uint64,
    ties: int,
    side: int,
    out: Pointer,
    found: int,
    most: int,
) -> tuple[int, int]:
    """Append to `out` the slots that go (side 0) or stay (side 1). `values[i]` is slot `base + i`.

    The first `ties` that equal the threshold stay. Returns the new `ties` and `found`.
    """
    for i in range(start, stop, 64):
        real = first_bits(stop - i)
        kept = compare_64(values, i, ">", threshold)
        if ties > 0:
            tied = late = compare_64(values, i, "==", threshold) & real
            if bit_count(tied) > ties:
                for _ in range(ties):
                    late &= late - 1
                tied ^= late
            kept, ties = kept | tied, ties - bit_count(tied)
        listed = (kept if side else ~kept) & real
        # The limit matters only if another thread changes the scores.
        for _ in range(min(bit_count(listed), most - found)):
            out[found] = base + i + lowest_bit(listed)
            listed, found = listed & (listed - 1), found + 1
    return ties, found
