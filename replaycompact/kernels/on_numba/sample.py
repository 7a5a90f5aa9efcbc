"""Stratified draws, a block at a time so that their cache misses overlap."""

from __future__ import annotations

from struct import Struct

import numpy as np
from torch import Tensor

from ..state import BETA, DRAWS, GOLDEN, MARGIN, MIX_A, MIX_B, SEED, SHUFFLE_ROUNDS, Columns, State
from .bundles import ROWS
from .header import Store, header, unpack
from .machine import (
    Pointer,
    as_float,
    at,
    bit_length,
    copy_bytes,
    on_stack,
    prefetch,
    prefetch_bytes,
    words,
)
from .maths import power, sum_of_16, sums_of_fours
from .threads import is_last, parallel
from .translate import helper, subroutine
from .tree import FAN, low_of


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


_BLOCK = 128
_AS_BYTES, _AS_INT = Struct("d").pack, Struct("q").unpack


def sample(state: State, columns: Columns, weight: Tensor, key: Tensor, beta: float) -> None:
    size, exponent = key.shape[0], -1 if beta < 0 else _AS_INT(_AS_BYTES(beta))[0]
    job = [header(state), size, weight.data_ptr(), key.data_ptr(), exponent, size]
    job += [0 if column is None else column.data_ptr() for column in columns]
    _draw(size, size * (state.row_bytes + 512), job)


def gather(state: State, positions: Tensor, columns: Columns, weight: Tensor, key: Tensor) -> None:
    job = [header(state), positions.data_ptr(), weight.data_ptr(), key.data_ptr()]
    job += [0 if column is None else column.data_ptr() for column in columns]
    work = sum([column.nbytes for column in columns if column is not None])
    _gather(size := positions.shape[0], work + 128 * size, job)


@helper
def _one_of_four(a: float, b: float, c: float, d: float, target: float) -> tuple[int, float]:
    """The mass that holds `target`, and the target within it."""
    two, three, total = a + b, a + b + c, a + b + c + d
    target = min(max(target, total * MARGIN), total - total * MARGIN)
    # A choice between floats compiles to a branch, which no predictor could learn here.
    starts = on_stack(4, np.float64)
    starts[0], starts[1], starts[2], starts[3] = 0.0, a, two, three
    chosen = (a <= target) + (two <= target) + (three <= target)
    return chosen, target - starts[chosen]


@helper
def _descend(m: Pointer, target: float) -> tuple[int, float]:
    """`_one_of_four` for a node's 16 children."""
    a, b, c, d = sums_of_fours(m)
    quarter, target = _one_of_four(a, b, c, d, target)
    i = 4 * quarter
    child, target = _one_of_four(np.float64(m[i]), m[i + 1], m[i + 2], m[i + 3], target)
    return i + child, target


@parallel(ROWS)
def _draw(first: int, last: int, job: int) -> None:
    """Fill these rows of the batch, with their masses where the weights will be."""
    h, size, weights, keys, beta_bits = words(job, 5)
    s = unpack(h)
    nodes, targets = on_stack(_BLOCK, np.int32), on_stack(_BLOCK, np.float64)
    stream = random_word(s.counters[SEED], s.counters[DRAWS])
    total = sum_of_16(at(s.sums + 8 * s.levels[s.depth - 1], np.float64))
    for start in range(first, last, _BLOCK):
        count = min(_BLOCK, last - start)
        shuffled(stream, size, start, count, nodes)
        for i in range(count):
            word = random_word(stream, SHUFFLE_ROUNDS + start + i)
            targets[i] = (nodes[i] + np.int64(word >> np.uint64(11)) * 2.0**-53) / size * total
            nodes[i] = 0
        for level in range(s.depth - 1, -1, -1):
            here = s.sums + 8 * s.levels[level]
            for i in range(count):
                child, targets[i] = _descend(at(here + 8 * FAN * nodes[i], np.float64), targets[i])
                nodes[i] = node = FAN * nodes[i] + child
                if level == 0:
                    prefetch(s.masses + 4 * FAN * node)
                elif level < 3:
                    below = s.sums + 8 * (s.levels[level - 1] + FAN * node)
                    prefetch(below)
                    prefetch(below + 64)
        for i in range(count):
            children = at(s.masses + 4 * FAN * nodes[i], np.float32)
            child, _ = _descend(children, targets[i])
            nodes[i] = position = min(FAN * nodes[i] + child, s.capacity)
            at(weights, np.float32)[start + i] = children[child]
            if start + i < s.noted:
                s.drawn[start + i] = position
            prefetch(s.keys + 8 * position)
            prefetch(s.rows + position * s.row_bytes)
        _copy_out(h, nodes, start, count, keys, job + 8 * 6)
    if is_last(job + 8 * 5, last - first):
        _weigh(s, weights, size, s.params[BETA] if beta_bits == -1 else as_float(beta_bits))


@parallel(ROWS)
def _gather(first: int, last: int, job: int) -> None:
    h, positions, weights, keys = words(job, 4)
    spare, block = unpack(h).capacity, on_stack(_BLOCK, np.int32)
    for start in range(first, last, _BLOCK):
        count = min(_BLOCK, last - start)
        for i in range(count):
            position = at(positions, np.int64)[start + i]
            block[i] = spare if position < 0 else position
            at(weights, np.float32)[start + i] = position >= 0
        _copy_out(h, block, start, count, keys, job + 8 * 4)


@subroutine
def _copy_out(h: int, positions: Pointer, start: int, count: int, keys: int, outs: int) -> None:
    """Fill a batch from its row `start` on. A column whose address in `outs` is 0 is left out."""
    s, addresses = unpack(h), at(outs, np.int64)
    low, high = s.row_bytes, 0  # the part of a row that is wanted
    for column in range(s.width):
        if addresses[column]:
            offset = s.columns[2 * column]
            low, high = min(low, offset), max(high, offset + s.columns[2 * column + 1])
    ahead = max(1, min(4096 // max(high - low, 1), 16))
    for i in range(-ahead, count):
        if i + ahead < count:
            prefetch_bytes(s.rows + positions[i + ahead] * s.row_bytes + low, high - low)
        if i < 0:
            continue
        at(keys, np.int64)[start + i] = at(s.keys, np.int64)[positions[i]]
        row = s.rows + positions[i] * s.row_bytes
        for column in range(s.width):
            if addresses[column] != 0:
                out, width = addresses[column], s.columns[2 * column + 1]
                copy_bytes(out + (start + i) * width, row + s.columns[2 * column], width)


@helper
def _weigh(s: Store, out: int, size: int, beta: float) -> None:
    """Turn the batch's masses into importance weights."""
    weights = at(out, np.float32)
    if s.by_buffer:
        bits = low_of(s.lows + 4 * s.levels[s.depth - 1])
    else:
        bits = at(out, np.int32)[0]
        for i in range(size):
            bits = min(bits, at(out, np.int32)[i])
    low = np.float64(as_float(np.int32(bits)))
    for i in range(size):
        weights[i] = power(min(low / weights[i], 1.0), beta)
    s.counters[DRAWS] += 1
