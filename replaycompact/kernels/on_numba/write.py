"""Appending rows."""

from __future__ import annotations

import struct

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
from .machine import (
    address_of,
    at,
    copy_bytes,
    helper,
    kernel,
    words,
)
from .threads import Parallel
from .tree import law_of, mass_of, peak_of, refresh, touch


def write(state: State, write: Write) -> None:
    h, steps, order = header(state), write.steps or 1, write.order
    orders = address_of(order), 0 if order is None else order.itemsize, steps
    job = [*orders, h, write.gate, *struct.unpack("i", struct.pack("f", write.value))]
    for source in write.sources:
        job += (source.data_ptr(), *write.strides(source))
    count = state.envs * steps
    _copy(count, count * state.row_bytes, job)
    _commit(h, orders, address_of(write.errors), address_of(write.peaks))


@helper
def _order(orders: tuple[int, int, int], env: int, step: int) -> int:
    address, itemsize, steps = orders
    if itemsize == 0:
        return step + 1
    if itemsize == 1:
        return 1 if at(address, np.uint8)[env] else 0
    return at(address, np.int32)[env * steps + step]


@helper
def _slot(s: Store, env: int, order: int) -> int:
    return (s.counts[env] + order - 1) % s.slots if s.ring else s.lengths[env] + order - 1


@Parallel
def _copy(first: int, last: int, job: int) -> None:
    orders = words(job, 3)
    h, gate, value = words(job + 8 * 3, 3)
    s, steps, sources = unpack(h), orders[2], at(job + 8 * 6, np.int64)
    env, step = first // steps, first % steps - 1
    for _ in range(first, last):
        step += 1
        if step == steps:
            env, step = env + 1, 0
        order = _order(orders, env, step)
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
                at(to, np.int32)[0] = 0 if at(source, np.uint8)[0] else value
            else:
                copy_bytes(to, source, s.columns[2 * column + 1])


@kernel
def _commit(h: int, orders: tuple[int, int, int], errors: int, peaks: int) -> None:
    """Give the copied rows their keys and masses, and advance the lanes."""
    s, steps = unpack(h), orders[2]
    peak = peak_of(s.peaks + 4 * s.levels[s.depth - 1])
    queued, known, mass = 0, INFINITY, np.float32(0)
    for env in range(s.envs):
        taken = 0
        for step in range(steps):
            order = _order(orders, env, step)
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
                known, mass = bits, mass_of(law_of(s), bits)
            position = slot * s.envs + env
            at(s.keys, np.int64)[position] = (s.counts[env] + order - 1) * s.envs + env
            at(s.errors, np.int32)[position] = bits
            at(s.masses, np.float32)[position] = mass
            queued = touch(s, position, queued)
            taken += 1
        s.counts[env] += taken
        s.lengths[env] = min(s.lengths[env] + taken, s.slots)
    refresh(h, queued)
