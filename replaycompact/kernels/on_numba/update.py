"""From keys to rows, and new errors for them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..state import DROPPED, EMPTY, INFINITY, LAP_TURN, MAGNITUDE, NONFINITE, State
from .header import Store, header, unpack
from .machine import at, helper, kernel, prefetch
from .tree import mass_of, refresh, touch


def find(state: State, keys: Tensor) -> Tensor:
    positions = torch.empty_like(keys)
    _find(header(state), keys.data_ptr(), keys.shape[0], positions.data_ptr())
    return positions


def update(state: State, keys: Tensor, errors: Tensor) -> None:
    size = keys.shape[0]
    positions = state.scratch("positions", size, torch.int64)
    _update(header(state), keys.data_ptr(), errors.data_ptr(), size, positions.data_ptr())


@helper
def bucket_of(s: Store, key: int) -> np.int64:
    lap = np.int64(np.uint64(key) // np.uint64(s.capacity))
    return np.int64(np.uint64(key + (lap & 0xFFFFFF) * LAP_TURN) % np.uint64(s.capacity))


@kernel
def _find(h: np.ndarray, wanted: int, size: int, out: int) -> None:
    s = unpack(h)
    keys, stored, positions = at(wanted, np.int64), at(s.keys, np.int64), at(out, np.int64)
    heads, links = at(s.table, np.int32), at(s.table + 4 * s.capacity, np.int32)
    # Three passes, each fetching what the next will read. Between the first two, a row that
    # must be looked up in the index is noted as -2 - bucket.
    for i in range(size):
        key = keys[i]
        if key < 0:
            positions[i] = -1
        elif s.ring:
            positions[i] = key % s.capacity
        else:
            serial, env = divmod(key, s.envs)
            if serial >= s.counts[env]:
                positions[i] = -1
            elif serial >= s.settled[env]:
                positions[i] = (s.lengths[env] - s.counts[env] + serial) * s.envs + env
            else:
                bucket = bucket_of(s, key)
                positions[i] = -2 - bucket
                prefetch(s.table + 4 * bucket)
    for i in range(size):
        if positions[i] < -1:
            positions[i] = heads[-2 - positions[i]]
            prefetch(s.table + 4 * (s.capacity + positions[i]))
        prefetch(s.keys + 8 * positions[i])
    for i in range(size):
        position = positions[i]
        while position >= 0 and stored[position] != keys[i]:
            position = -1 if s.ring else links[position]
        positions[i] = position
        prefetch(s.errors + 4 * position)
        prefetch(s.masses + 4 * position)


@kernel
def _update(h: np.ndarray, keys: int, given: int, size: int, scratch: int) -> None:
    _find(h, keys, size, scratch)
    s, positions = unpack(h), at(scratch, np.int64)
    new, errors = at(given, np.int32), at(s.errors, np.int32)
    queued = 0
    for i in range(size):
        if new[i] & MAGNITUDE >= INFINITY:
            s.counters[NONFINITE] += 1
            positions[i] = -1
        elif positions[i] < 0:
            s.counters[DROPPED] += 1
        else:
            errors[positions[i]] = EMPTY
            queued = touch(s, positions[i], queued)
    for i in range(size):
        position, bits = positions[i], new[i] & MAGNITUDE
        if position >= 0 and bits > errors[position]:
            errors[position] = bits
            at(s.masses, np.float32)[position] = mass_of(s, bits)
    refresh(h, queued)
