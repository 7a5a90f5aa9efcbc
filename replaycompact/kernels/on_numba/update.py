"""From keys to rows, and new errors for them.

Most updates name the last batch's rows, whose positions were noted. So after a compaction, the hash
table from keys to positions is not built until some other key is looked up.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..state import DROPPED, EMPTY, INFINITY, LAP_TURN, MAGNITUDE, NONFINITE, POISONED, State
from .bundles import ROWS
from .header import Store, header, unpack
from .machine import address_in_kernel, at, on_stack, prefetch, words
from .threads import is_last, parallel
from .translate import helper, subroutine
from .tree import mass_of, params_of, refresh, touch

UNBUILT = -2  # in place of the hash table's first head
_BLOCK = 128
_SMALL = 1024  # keys, whose work is too little to be shared between threads
_SMALL_WORDS = _SMALL * 3 // 2
_WORK = 384  # finding a key takes as long as copying this many bytes


def find(state: State, keys: Tensor) -> Tensor:
    h, size, positions = header(state), keys.shape[0], torch.empty_like(keys)
    if size > _SMALL:
        _prepare.run(h, keys.data_ptr(), size, positions.data_ptr())
    _look_up(size, size * _WORK, [h, keys.data_ptr(), positions.data_ptr(), 0, size, size])
    return positions


def update(state: State, keys: Tensor, errors: Tensor) -> None:
    h, size = header(state), keys.shape[0]
    # A position and a mass for each key. A small batch has room for them on the kernel's stack.
    scratch = 0
    if size > _SMALL:
        scratch = state.scratch("found", 3 * size, torch.int32).data_ptr()
        _prepare.run(h, keys.data_ptr(), size, scratch)
    _look_up(size, size * _WORK, [h, keys.data_ptr(), scratch, errors.data_ptr(), size, size])


@helper
def _bucket_of(s: Store, key: int) -> np.int64:
    """Neighbouring keys get neighbouring buckets, and each lap of the keys starts somewhere else.

    Dividing integers would take most of a rebuild's time. A hash can afford a float's rounding.
    """
    lap = np.int64(key * (1 / s.capacity))
    bucket = key - lap * s.capacity + ((lap * LAP_TURN & 0xFFFFFFFF) * s.capacity >> 32)
    bucket -= s.capacity * (bucket >= s.capacity)
    return np.int64(min(max(bucket, 0), s.capacity - 1))


@helper
def _as_drawn(s: Store, wanted: int, first: int, last: int, out: int) -> bool:
    """Whether these keys are the last batch's, unmoved. Most are, which spares the search."""
    keys, stored, positions = at(wanted, np.int64), at(s.keys, np.int64), at(out, np.int64)
    for i in range(first, last):
        if i >= s.noted or s.drawn[i] >= s.capacity or not 0 <= keys[i] == stored[s.drawn[i]]:
            return False
        positions[i] = s.drawn[i]
        prefetch(s.errors + 4 * positions[i])
    return True


@helper
def is_unbuilt(s: Store) -> bool:
    return not s.ring and at(s.table, np.int32)[0] == UNBUILT


@subroutine
def build_index(h: int) -> None:
    s = unpack(h)
    keys, buckets = at(s.keys, np.int64), on_stack(_BLOCK, np.int64)
    heads, links = at(s.table, np.int32), at(s.table + 4 * s.capacity, np.int32)
    for bucket in range(s.capacity):
        heads[bucket] = -1
    for start in range(0, s.capacity, _BLOCK):
        count = min(_BLOCK, s.capacity - start)
        for i in range(count):
            buckets[i] = -1 if keys[start + i] < 0 else _bucket_of(s, keys[start + i])
            prefetch(s.table + 4 * buckets[i])
        for i in range(count):
            if buckets[i] >= 0:
                links[start + i], heads[buckets[i]] = heads[buckets[i]], start + i


@ROWS.kernel
def _prepare(h: int, keys: int, size: int, positions: int) -> None:
    """Build the table now if these keys need it, since the threads that share them cannot."""
    s = unpack(h)
    if is_unbuilt(s) and not _as_drawn(s, keys, 0, size, positions):
        build_index(h)


@helper
def find_block(s: Store, wanted: int, size: int, out: int) -> None:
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
                bucket = _bucket_of(s, key)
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


@parallel(ROWS)
def _look_up(first: int, last: int, job: int) -> None:
    """Find the keys' rows. If there are errors, the last thread to finish then sets them all."""
    h, keys, positions, errors, size = words(job, 5)
    s = unpack(h)
    positions = positions if positions else address_in_kernel(on_stack(_SMALL_WORDS, np.int64))
    masses = positions + 8 * size
    for start in range(first, last, _BLOCK):
        stop = min(start + _BLOCK, last)
        if not _as_drawn(s, keys, start, stop, positions):
            if is_unbuilt(s):
                build_index(h)
            find_block(s, keys + 8 * start, stop - start, positions + 8 * start)
    if errors:
        params = params_of(s)
        for i in range(first, last):
            at(masses, np.float32)[i] = mass_of(params, at(errors, np.int32)[i])
        if is_last(job + 8 * 5, last - first):
            _apply(h, keys, positions, errors, masses, size)


@helper
def _apply(h: int, keys: int, found: int, given: int, masses: int, size: int) -> None:
    s, positions = unpack(h), at(found, np.int64)
    new, errors = at(given, np.int32), at(s.errors, np.int32)
    queued = 0
    for i in range(size):
        ahead = positions[min(i + 16, size - 1)]
        prefetch(s.errors + 4 * ahead)
        prefetch(s.masses + 4 * ahead)
        if at(keys, np.int64)[i] == EMPTY:
            continue
        finite = new[i] & MAGNITUDE < INFINITY
        if not finite:
            s.counters[NONFINITE] += 1
        if positions[i] >= 0:
            errors[positions[i]] = POISONED  # which any finite error replaces below
            queued = touch(s, positions[i], queued)
        elif finite:
            s.counters[DROPPED] += 1
    for i in range(size):
        position, bits = positions[i], new[i] & MAGNITUDE
        if position >= 0 and errors[position] < bits < INFINITY:
            errors[position] = bits
            at(s.masses, np.float32)[position] = at(masses, np.float32)[i]
    refresh(h, queued)
