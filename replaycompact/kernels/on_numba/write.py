"""Appending rows."""

from __future__ import annotations

import numpy as np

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
from .header import Store, header, unpack
from .machine import address_of, at, copy_bytes, helper, kernel, share, table
from .threads import parts_for, spread
from .tree import mass_of, peak_of, refresh, touch


def write(state: State, write: Write) -> None:
    h, steps, order = header(state), write.steps or 1, write.order
    numbers = [steps, address_of(order), 0 if order is None else order.itemsize, write.gate]
    for source in write.sources:
        numbers += (source.data_ptr(), *write.strides(source))
    job = table(numbers)
    parts = parts_for(state.envs * steps * state.row_bytes)
    if parts > 1:
        spread(_copy, parts, h, job, write.value)
    _commit(h, job, write.value, address_of(write.errors), address_of(write.peaks), parts == 1)


@helper
def _order(job: np.ndarray, env: int, step: int) -> int:
    if job[2] == 0:
        return step + 1
    if job[2] == 1:
        return 1 if at(job[1], np.uint8)[env] else 0
    return at(job[1], np.int32)[env * job[0] + step]


@helper
def _slot(s: Store, env: int, order: int) -> int:
    return (s.counts[env] + order - 1) % s.slots if s.ring else s.lengths[env] + order - 1


@kernel
def _copy(h: np.ndarray, job: np.ndarray, value: float, part: int, parts: int) -> None:
    s, steps, gate = unpack(h), job[0], job[3]
    sources = at(np.int64(job.ctypes.data) + 8 * 4, np.int64)
    first, last = share(s.envs * steps, part, parts)
    env, step = first // steps, first % steps - 1
    for _ in range(first, last):
        step += 1
        if step == steps:
            env, step = env + 1, 0
        order = _order(job, env, step)
        if order == 0:
            continue
        slot = _slot(s, env, order)
        if slot >= s.slots:
            continue
        row = s.rows + (slot * s.envs + env) * s.row_bytes
        for column in range(s.width):
            to, entry = row + s.columns[2 * column], 3 * column
            source = sources[entry] + env * sources[entry + 1] + step * sources[entry + 2]
            if column == gate:
                at(to, np.float32)[0] = 0.0 if at(source, np.uint8)[0] else value
            else:
                copy_bytes(to, source, s.columns[2 * column + 1])


@kernel
def _commit(
    h: np.ndarray, job: np.ndarray, value: float, errors: int, peaks: int, with_copy: bool
) -> None:
    """Give the copied rows their keys and masses, and advance the lanes."""
    if with_copy:
        _copy(h, job, value, np.int64(0), np.int64(1))
    s, steps = unpack(h), job[0]
    peak = peak_of(s.peaks + 4 * s.levels[s.depth - 1])
    queued, known, mass = 0, INFINITY, np.float32(0)
    for env in range(s.envs):
        taken = 0
        for step in range(steps):
            order = _order(job, env, step)
            if order == 0:
                continue
            slot = _slot(s, env, order)
            if slot >= s.slots:
                s.counters[OVERFLOWS] += 1
                continue
            given = at(errors, np.int32)[env * steps + step] if errors else NO_ERROR
            bits = given & MAGNITUDE
            if bits >= INFINITY:
                s.counters[NONFINITE] += given != NO_ERROR
                bits = at(peaks, np.int32)[step] if peaks else peak
                bits = (ONE if bits < 0 else bits) | UNMEASURED
            if bits != known:
                known, mass = bits, mass_of(s, bits)
            position = slot * s.envs + env
            at(s.keys, np.int64)[position] = (s.counts[env] + order - 1) * s.envs + env
            at(s.errors, np.int32)[position] = bits
            at(s.masses, np.float32)[position] = mass
            queued = touch(s, position, queued)
            taken += 1
        s.counts[env] += taken
        s.lengths[env] = min(s.lengths[env] + taken, s.slots)
    refresh(h, queued)
