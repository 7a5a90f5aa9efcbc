"""Appending rows."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from ..state import (
    INFINITY,
    MAGNITUDE,
    NO_ERROR,
    NONFINITE,
    ONE,
    OVERFLOWS,
    UNMEASURED,
    State,
    Write,
)
from .bundles import ROWS
from .header import Store, header, unpack
from .machine import Pointer, at, copy_bytes, on_stack, prefetch_bytes, words
from .maths import compare_64, lowest_bit
from .threads import add_shared, is_last, parallel
from .translate import helper, subroutine
from .tree import FAN, mass_of, params_of, peak_of, refresh, touch

Orders = tuple[int, int, int]  # the address and itemsize of `Write.order`, and the steps
Block = tuple[Pointer, Pointer, Pointer, Pointer]  # each row's number, place, env and position

_BLOCK = 512
_AHEAD = 4  # how many rows before its copy a row's destination is prefetched
_WIDE = 256  # the least bytes in a row for which that pays even when the rows are neighbours
_data_ptr = Tensor.data_ptr


def write(state: State, write: Write) -> None:
    h, steps, order = header(state), write.steps or 1, write.order
    address, itemsize = (0, 0) if order is None else (order.data_ptr(), order.itemsize)
    errors, peaks, count = write.errors, write.peaks, state.envs * steps
    job = [address, itemsize, steps, h, write.discount_column, _bits(write.gamma)]
    job += 0 if errors is None else errors.data_ptr(), 0 if peaks is None else peaks.data_ptr()
    job += count, write.contiguous, *map(_data_ptr, write.sources)
    if not write.contiguous:
        job += write.known_strides or write.all_strides()
    _write(count, count * state.row_bytes, job)


@lru_cache
def _bits(gamma: float) -> int:
    return int(np.float32(gamma).view(np.int32))


@helper
def _wanted(orders: Orders, start: int, stop: int, numbers: Pointer, places: Pointer) -> int:
    """List the rows of a block that are not skipped, and each one's place in its lane's write.

    Masks are unpredictable, so no branch here depends on a single row.
    """
    address, itemsize, steps = orders
    count = 0
    # n-step returns skip all but one row in n.
    while itemsize == 4 and start + 64 <= stop:
        marked = compare_64(at(address, np.uint32), start, "!=", 0)
        while marked:
            number, marked = start + lowest_bit(marked), marked & (marked - 1)
            numbers[count], places[count] = number, at(address, np.int32)[number] - 1
            count += 1
        start += 64
    step = start % steps
    for number in range(start, stop):
        if itemsize == 4:
            order = at(address, np.int32)[number]
        elif itemsize == 1:
            order = min(at(address, np.uint8)[number], 1)
        else:
            order, step = step + 1, step + 1 if step + 1 < steps else 0
        numbers[count], places[count] = number, order - 1
        count += order != 0
    return count


@helper
def _env_of(number: int, steps: int) -> Any:
    return number if steps == 1 else np.int64(np.uint32(number) // np.uint32(steps))


@helper
def _slot(s: Store, env: int, place: int) -> int:
    return (s.counts[env] + place) % s.slots if s.ring else s.lengths[env] + place


@parallel(ROWS)
def _write(first: int, last: int, job: int) -> None:
    """Copy these rows. The last thread to finish advances the lanes and refreshes the tree."""
    orders = words(job, 3)
    h, discount_column, gamma, errors, peaks, _, contiguous = words(job + 8 * 3, 7)
    s, steps, sources = unpack(h), orders[2], at(job + 8 * 10, np.int64)
    numbers, places = on_stack(_BLOCK, np.int64), on_stack(_BLOCK, np.int64)
    envs, positions = on_stack(_BLOCK, np.int64), on_stack(_BLOCK, np.int64)
    in_step = steps == 1 and (orders[0] | errors | peaks) == 0 and _in_step(s)
    for start in range(first, last, _BLOCK):
        count = _wanted(orders, start, min(start + _BLOCK, last), numbers, places)
        for i in range(count):
            envs[i] = env = _env_of(numbers[i], steps)
            positions[i] = _slot(s, env, places[i]) * s.envs + env
        for i in range(count):
            # The hardware loses track at every row that is skipped, or that is in another slot.
            if i + _AHEAD < count and (s.row_bytes >= _WIDE or places[i + _AHEAD]):
                prefetch_bytes(s.rows + positions[i + _AHEAD] * s.row_bytes, s.row_bytes)
            if positions[i] >= s.capacity:
                continue
            env, row = envs[i], s.rows + positions[i] * s.row_bytes
            step = numbers[i] - env * steps
            for column in range(s.width):
                to, size = row + s.columns[2 * column], s.columns[2 * column + 1]
                if contiguous:
                    source = sources[column] + env * (1 if column == discount_column else size)
                else:
                    strides = s.width + 2 * column
                    source = sources[column] + env * sources[strides] + step * sources[strides + 1]
                if column == discount_column:
                    at(to, np.int32)[0] = 0 if at(source, np.uint8)[0] else gamma
                else:
                    copy_bytes(to, source, size)
        if not in_step:
            _label(job, first, last, (numbers, places, envs, positions), count)
    if is_last(job + 8 * 8, last - first):
        _commit(h, in_step)


@helper
def _peak(s: Store) -> np.int32:
    return peak_of(s.peaks + 4 * s.levels[s.depth - 1])


@helper
def _inherited(peak: Any) -> int:
    """The bits of an unmeasured row's error."""
    return (ONE if peak < 0 else peak) | UNMEASURED


@helper
def _in_step(s: Store) -> bool:
    """Whether every lane takes its next row in the same slot, and has room for it."""
    count, length, differs = s.counts[0], s.lengths[0], 0
    for env in range(s.envs):
        differs |= (s.counts[env] ^ count) | (s.lengths[env] ^ length)
    return differs == 0 and _slot(s, 0, 0) < s.slots


@helper
def _label_slot(s: Store, bits: int) -> int:
    """The usual step: its rows are neighbours with one error, so this is a few vector loops."""
    first, key = _slot(s, 0, 0) * s.envs, s.counts[0] * s.envs
    mass, queued = mass_of(params_of(s), bits), 0
    for env in range(s.envs):
        at(s.keys, np.int64)[first + env] = key + env
    for env in range(s.envs):
        at(s.errors, np.int32)[first + env] = bits
        at(s.masses, np.float32)[first + env] = mass
        s.taken[env] = 1
    for node in range(first // FAN, (first + s.envs - 1) // FAN + 1):
        queued = touch(s, node * FAN, queued)
    return queued


@subroutine
def _label(job: int, first: int, last: int, block: Block, count: int) -> None:
    """Give a block's rows their keys and masses, and count them in `taken`.

    `first` and `last` bound all the rows of this thread.
    """
    steps, h, _, _, errors, peaks = words(job + 8 * 2, 6)
    s, (numbers, places, envs, positions) = unpack(h), block
    peak, known, mass = _peak(s), INFINITY, np.float32(0)
    # Other threads may have rows of these two lanes too.
    low, high = _env_of(first, steps), _env_of(last - 1, steps)
    lows = highs = nonfinite = 0
    for i in range(count):
        env, position = envs[i], positions[i]
        if env == low:
            lows += 1
        elif env == high:
            highs += 1
        else:
            s.taken[env] += 1
        if position >= s.capacity:
            continue
        given = at(errors, np.int32)[numbers[i]] if errors else NO_ERROR
        bits = given & MAGNITUDE
        if bits >= INFINITY:
            nonfinite += given != NO_ERROR
            bits = _inherited(at(peaks, np.int32)[numbers[i] - env * steps] if peaks else peak)
        if bits != known:
            known, mass = bits, mass_of(params_of(s), bits)
        at(s.keys, np.int64)[position] = (s.counts[env] + places[i]) * s.envs + env
        at(s.errors, np.int32)[position] = bits
        at(s.masses, np.float32)[position] = mass
    if lows:
        add_shared(s.taken, low, lows)
    if highs:
        add_shared(s.taken, high, highs)
    if nonfinite:
        add_shared(s.counters, NONFINITE, nonfinite)


@helper
def _touch_taken(s: Store) -> int:
    """Queue the parents of the `taken` rows, and count those that had no room."""
    queued, node = 0, -1
    for env in range(s.envs):
        slot, taken = _slot(s, env, 0), s.taken[env]
        if not s.ring and taken > s.slots - slot:
            s.counters[OVERFLOWS] += taken - (s.slots - slot)
            s.taken[env] = taken = s.slots - slot
        if taken == 1:  # and most likely beside the row of the lane before
            position = slot * s.envs + env
            if position >> 4 != node:
                queued, node = touch(s, position, queued), position >> 4
            continue
        for _ in range(taken):
            queued = touch(s, slot * s.envs + env, queued)
            slot = 0 if slot + 1 == s.slots else slot + 1
    return queued


@helper
def _commit(h: int, in_step: bool) -> None:
    """Advance the lanes past the copied rows, and bring the tree up to date."""
    s = unpack(h)
    queued = _label_slot(s, _inherited(_peak(s))) if in_step else _touch_taken(s)
    for env in range(s.envs):
        s.counts[env] += s.taken[env]
        s.lengths[env] = min(s.lengths[env] + s.taken[env], s.slots)
        s.taken[env] = 0
    refresh(h, queued)
