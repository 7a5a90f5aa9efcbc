"""The store's work before and after a compaction."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..fading import DOUBLE_BIAS, DOUBLE_SHIFT, LOG_TERMS, POINT, RATE_POINT, Faded, Ranking
from ..state import BY_ERROR, BY_GIVEN, BY_RANDOM, EMPTY, MAGNITUDE, POISONED, SALT, State
from .bundles import ROWS
from .header import header, unpack
from .machine import as_bits, at, words
from .sample import random_word
from .threads import parallel
from .translate import helper
from .tree import FAN, recompute
from .update import UNBUILT

_TILE, _LOWEST = 16, -(2**31)


def rank(state: State, by: Ranking, recent: int, ranks: Tensor) -> None:
    mode, given = (BY_GIVEN, by.data_ptr()) if isinstance(by, Tensor) else (by, 0)
    faded = mode if isinstance(mode, Faded) else Faded(mode, 0, 0)
    job = [header(state), *faded, given, recent, ranks.data_ptr()]
    _rank(state.slots, 20 * state.capacity, job)


def rebuild_index_and_tree(state: State) -> None:
    h, nodes = header(state), -(-state.capacity // FAN)
    _clear(nodes, 20 * state.capacity, [h])
    _finish.run(h, nodes)


@parallel(ROWS)
def _rank(first: int, last: int, job: int) -> None:
    h, by, rate, oldest, given, recent, ranks = words(job, 7)
    s = unpack(h)
    # Rows are time-major and ranks are by lane, so this is a transpose, done in tiles.
    for start in range(first, last, _TILE):
        for env in range(s.envs):
            newest = s.counts[env] - 1
            for slot in range(start, min(start + _TILE, last)):
                position, cell = slot * s.envs + env, env * s.slots + slot
                key = at(s.keys, np.int64)[position]
                age = newest - np.int64(np.uint64(key) // np.uint64(s.envs))
                error = at(s.errors, np.int32)[position]
                if error == POISONED:
                    score = _LOWEST
                elif by == BY_ERROR:
                    score = error & MAGNITUDE
                elif by == BY_RANDOM:
                    score = np.int64(random_word(s.counters[SALT], key) >> np.uint64(32)) - 2**31
                else:
                    score = at(given, np.int32)[cell]
                score = MAGNITUDE if age < recent else score
                at(ranks, np.int64)[cell] = score << 32 | max(2**32 - 1 - age, 0)
    if rate:
        for env in range(s.envs):
            _fade(ranks + 8 * (env * s.slots + first), last - first, by, rate, oldest, recent)


@helper
def _fade(address: int, count: int, by: int, rate: int, oldest: int, recent: int) -> None:
    """A pass of its own over adjacent ranks, so that LLVM can use vector instructions."""
    ranks = at(address, np.int64)
    for i in range(count):
        rank = ranks[i]
        score, age = rank >> 32, ~rank & (2**32 - 1)
        if by == BY_ERROR:
            log = _log2(score)
        else:
            bits = (as_bits(2.0**31 - np.float64(np.int32(score))) >> DOUBLE_SHIFT) - DOUBLE_BIAS
            log = MAGNITUDE - _log2(bits)
        score = max(log - (min(age, oldest) * rate >> RATE_POINT), -MAGNITUDE)
        ranks[i] = (
            rank if (age < recent) | (rank >> 32 == _LOWEST) else score << 32 | rank & (2**32 - 1)
        )


@helper
def _log2(bits: int) -> int:
    mantissa, series = bits & (2**POINT - 1), 0
    for term in LOG_TERMS:
        series = _times(series, mantissa) + term
    return bits + _times(_times(mantissa, 2**POINT - mantissa), series)


@helper
def _times(a: int, b: int) -> int:
    # Vector units multiply 32 bits much faster than 64.
    return np.int64(np.int32(np.int64(np.int32(a)) * np.int64(np.int32(b)) >> POINT))


@parallel(ROWS)
def _clear(first: int, last: int, job: int) -> None:
    """For these bottom nodes of the tree: clear their evicted rows, and recompute them."""
    s = unpack(at(job, np.int64)[0])
    keys, stop = at(s.keys, np.int64), min(FAN * last, s.capacity)
    slot, env = divmod(FAN * first, s.envs)
    for node in range(first, last):
        for position in range(FAN * node, min(FAN * node + FAN, stop)):
            length = s.lengths[env]
            if keys[position] < (s.counts[env] - length) * s.envs if s.ring else slot >= length:
                keys[position] = EMPTY
                at(s.errors, np.int32)[position] = EMPTY
                at(s.masses, np.float32)[position] = 0
            slot, env = (slot, env + 1) if env + 1 < s.envs else (slot + 1, 0)
        recompute(s, 0, node)


@ROWS.kernel
def _finish(h: int, nodes: int) -> None:
    """Mark the key index for rebuilding, and recompute the tree above its bottom nodes."""
    s = unpack(h)
    if not s.ring:
        at(s.table, np.int32)[0] = UNBUILT
    for env in range(s.envs):
        s.settled[env] = s.counts[env]
    for level in range(1, s.depth):
        nodes = (nodes + FAN - 1) // FAN
        for node in range(nodes):
            recompute(s, level, node)
