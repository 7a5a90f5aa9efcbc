"""The store's work before and after a compaction."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..state import BY_ERROR, BY_GIVEN, BY_RANDOM, EMPTY, MAGNITUDE, SALT, State
from .chance import random_word
from .header import header, unpack
from .machine import at, kernel, words
from .threads import Parallel
from .tree import FAN, refresh
from .update import bucket_of

_TILE = 16


def rank(state: State, by: int | Tensor, recent: int, ranks: Tensor) -> None:
    mode, given = (BY_GIVEN, by.data_ptr()) if isinstance(by, Tensor) else (by, 0)
    _rank(state.slots, 20 * state.capacity, [header(state), mode, given, recent, ranks.data_ptr()])


def settle(state: State) -> None:
    _settle(header(state))


@Parallel
def _rank(first: int, last: int, job: int) -> None:
    h, by, given, recent, ranks = words(job, 5)
    s = unpack(h)
    # Rows are time-major and ranks are by lane, so this is a transpose, done in tiles.
    for start in range(first, last, _TILE):
        for env in range(s.envs):
            newest = s.counts[env] - 1
            for slot in range(start, min(start + _TILE, last)):
                position, cell = slot * s.envs + env, env * s.slots + slot
                key = at(s.keys, np.int64)[position]
                age = newest - np.int64(np.uint64(key) // np.uint64(s.envs))
                if by == BY_ERROR:
                    score = at(s.errors, np.int32)[position] & MAGNITUDE
                elif by == BY_RANDOM:
                    score = np.int64(random_word(s.counters[SALT], key) >> np.uint64(32)) - 2**31
                else:
                    score = at(given, np.int32)[cell]
                score = MAGNITUDE if age < recent else score
                at(ranks, np.int64)[cell] = score << 32 | max(2**32 - 1 - age, 0)


@kernel
def _settle(h: int) -> None:
    s = unpack(h)
    keys = at(s.keys, np.int64)
    heads, links = at(s.table, np.int32), at(s.table + 4 * s.capacity, np.int32)
    if not s.ring:
        for bucket in range(s.capacity):
            heads[bucket] = -1
    for slot in range(s.slots):
        for env in range(s.envs):
            position = slot * s.envs + env
            key = keys[position]
            if s.ring:
                if key >= (s.counts[env] - s.lengths[env]) * s.envs:
                    continue
            elif slot < s.lengths[env]:
                bucket = bucket_of(s, key)
                links[position], heads[bucket] = heads[bucket], position
                continue
            keys[position] = EMPTY
            at(s.errors, np.int32)[position] = EMPTY
            at(s.masses, np.float32)[position] = 0
    for env in range(s.envs):
        s.settled[env] = s.counts[env]
    nodes = (s.capacity + FAN - 1) // FAN
    for node in range(nodes):
        s.queue[node] = node
    refresh(h, nodes)
