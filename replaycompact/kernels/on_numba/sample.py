"""Stratified draws, a block at a time so that their cache misses overlap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..state import BETA, DRAWS, HUGE, MARGIN, SEED, SHUFFLE_ROUNDS, State
from .chance import random_word, shuffled
from .header import header, unpack
from .machine import (
    Pointer,
    at,
    copy_bytes,
    helper,
    kernel,
    on_stack,
    prefetch,
    prefetch_bytes,
    share,
    table,
)
from .threads import parts_for, spread
from .tree import FAN, low_of, sum_of

_BLOCK = 128


def sample(
    state: State, columns: Sequence[Tensor], weight: Tensor, key: Tensor, beta: float
) -> None:
    h, size = header(state), key.shape[0]
    out = table([weight.data_ptr(), key.data_ptr(), *[column.data_ptr() for column in columns]])
    parts = parts_for(size * (state.row_bytes + 512))
    if parts > 1:
        spread(_draw, parts, h, out, size)
    _weigh(h, out, size, beta, parts == 1)


@helper
def _descend(children: Pointer, total: float, target: float) -> tuple[int, float]:
    """The child that holds `target`, and the target within it."""
    target = min(max(target, total * MARGIN), total - total * MARGIN)
    child, upto, before = 0, 0.0, 0.0
    for i in range(FAN - 1):
        upto += children[i]
        passed = upto <= target
        child += passed
        before = max(before, upto * passed)
    return child, target - before


@kernel
def _draw(h: np.ndarray, out: np.ndarray, size: int, part: int, parts: int) -> None:
    """Fill the part's rows, with their masses where the weights will be."""
    s = unpack(h)
    nodes, targets = on_stack(_BLOCK, np.int32), on_stack(_BLOCK, np.float64)
    outs, sums = at(np.int64(out.ctypes.data) + 16, np.int64), at(s.sums, np.float64)
    stream = random_word(s.counters[SEED], s.counters[DRAWS])
    top = at(s.sums + 8 * s.levels[s.depth - 1], np.float64)
    total = sum_of(top)
    ahead = max(1, min(4096 // s.row_bytes, 16))
    first, last = share(size, part, parts)
    for start in range(first, last, _BLOCK):
        count = min(_BLOCK, last - start)
        shuffled(stream, size, start, count, nodes)
        for i in range(count):
            word = random_word(stream, SHUFFLE_ROUNDS + start + i)
            target = (nodes[i] + np.int64(word >> np.uint64(11)) * 2.0**-53) / size * total
            nodes[i], targets[i] = _descend(top, total, target)
        for level in range(s.depth - 1, 0, -1):
            here, below = s.levels[level], s.sums + 8 * s.levels[level - 1]
            for i in range(count):
                node = nodes[i]
                children = at(below + 8 * FAN * node, np.float64)
                child, targets[i] = _descend(children, sums[here + node], targets[i])
                nodes[i] = node = FAN * node + child
                if level == 1:
                    prefetch(s.masses + 4 * FAN * node)
                else:
                    prefetch_bytes(s.sums + 8 * (s.levels[level - 2] + FAN * node), 8 * FAN)
        for i in range(count):
            node = nodes[i]
            children = at(s.masses + 4 * FAN * node, np.float32)
            child, _ = _descend(children, sums[node], targets[i])
            nodes[i] = position = min(FAN * node + child, s.capacity)
            at(out[0], np.float32)[start + i] = children[child]
            prefetch(s.keys + 8 * position)
        for i in range(-ahead, count):
            if i + ahead < count:
                prefetch_bytes(s.rows + nodes[i + ahead] * s.row_bytes, s.row_bytes)
            if i < 0:
                continue
            at(out[1], np.int64)[start + i] = at(s.keys, np.int64)[nodes[i]]
            row = s.rows + nodes[i] * s.row_bytes
            for column in range(s.width):
                width = s.columns[2 * column + 1]
                copy_bytes(outs[column] + (start + i) * width, row + s.columns[2 * column], width)


@kernel
def _weigh(h: np.ndarray, out: np.ndarray, size: int, beta: float, with_draw: bool) -> None:
    if with_draw:
        _draw(h, out, size, np.int64(0), np.int64(1))
    s, weights = unpack(h), at(out[0], np.float32)
    beta = s.law[BETA] if beta < 0 else beta
    low = np.float32(HUGE)
    if s.by_buffer:
        low = np.int32(low_of(s.lows + 4 * s.levels[s.depth - 1])).view(np.float32)
    else:
        for i in range(size):
            low = min(low, weights[i])
    for i in range(size):
        weights[i] = min(np.float64(low) / weights[i], 1.0) ** beta if beta else 1.0
    s.counters[DRAWS] += 1
