"""Cutting windows on a CPU, in one native call."""

from __future__ import annotations

import struct

import numpy as np

from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.machine import address_of, at, copy_bytes, words
from ..kernels.on_numba.threads import parallel
from ..kernels.on_numba.translate import helper
from .open_windows import OpenWindows, Step

BUNDLE = Bundle("windows", __name__)


def append(w: OpenWindows, step: Step) -> None:
    if w.prepared is None:
        arrays = (w.rows, w.states, w.sides, w.fills, w.starts, w.breaks, w.discounts, w.order)
        tracks = [*w.obs, *w.obs, *w.entries, *w.state]
        header = [tensor.data_ptr() for tensor in arrays]
        header += (w.length, w.overlap, w.rows.shape[2], *w.states.shape[1:])
        header += (
            w.truncated_offset,
            w.start_offset,
            *struct.unpack("i", struct.pack("f", w.gamma)),
        )
        header += (len(w.obs), len(w.entries), len(w.state))
        w.prepared = header, tracks, w.envs * sum(track.size for track in tracks)
    header, tracks, work = w.prepared
    job = [*header, step.terminated.data_ptr(), step.truncated.data_ptr(), address_of(step.mask)]
    sources = *step.obs, *step.next_obs, *step.entries, *step.state
    for track, source in zip(tracks, sources, strict=True):
        job += (*track, source.data_ptr(), source.stride(0) * source.itemsize)
    _append(w.envs, work, job)


@helper
def _track(job: int, number: int, env: int) -> tuple[int, int, int, int]:
    """A `Track`, and the address of this env's source for it."""
    offset, size, ring_offset, source, stride = words(job + 8 * (22 + 5 * number), 5)
    return offset, size, ring_offset, source + env * stride


@helper
def _differs(a: int, b: int, size: int) -> bool:
    first, second, bits = at(a, np.uint8), at(b, np.uint8), np.uint8(0)
    for i in range(size):
        bits = np.uint8(bits | (first[i] ^ second[i]))
    return bool(bits)


@helper
def _zero(address: int, size: int) -> None:
    target = at(address, np.uint8)
    for i in range(size):
        target[i] = 0


@parallel(BUNDLE)
def _append(first: int, last: int, job: int) -> None:
    rows, states, sides, fills, starts, breaks, discounts, orders = words(job, 8)
    length, overlap, pitch, ring, state_bytes, truncated_at, start_at, gamma = words(job + 8 * 8, 8)
    n_obs, n_entries, n_state, terminated, truncated, mask = words(job + 8 * 16, 6)
    stride = length - overlap
    for env in range(first, last):
        order = at(orders + 8 * env, np.int32)
        order[0] = order[1] = 0
        if mask and not at(mask, np.uint8)[env]:
            continue
        side, fill = at(sides, np.int64)[env], at(fills, np.int64)[env]
        start, closed = at(starts, np.int64)[env], 0
        # The three steps that `open_windows` lists. Tracks are numbered through `obs`, `next_obs`,
        # `entries` and `state`.
        old = rows + (2 * env + side) * pitch
        for number in range(n_obs if fill else 0):
            offset, size, _, source = _track(job, number, env)
            if _differs(old + offset + fill * size, source, size):
                if fill < length:
                    at(old + truncated_at, np.uint8)[fill - 1] = order[side] = closed = 1
                at(breaks, np.int64)[env] += 1
                fill = 0
                break

        begins, slides = fill == 0, fill == length
        if begins or slides:
            side, fill, start = side ^ 1, overlap * slides, (start + stride) * slides
        new = rows + (2 * env + side) * pitch
        terminal = at(terminated, np.uint8)[env] != 0
        at(discounts, np.int32)[env] = 0 if terminal else gamma
        for number in range(n_obs if begins else 0):
            offset, size, _, source = _track(job, number, env)
            copy_bytes(new + offset, source, size)
        for number in range(n_obs, 2 * n_obs + n_entries):
            offset, size, _, source = _track(job, number, env)
            entry = fill + (number < 2 * n_obs)
            if slides:
                copy_bytes(new + offset, old + offset + stride * size, entry * size)
            copy_bytes(new + offset + entry * size, source, size)

        for number in range(2 * n_obs + n_entries, 2 * n_obs + n_entries + n_state):
            offset, size, ring_offset, source = _track(job, number, env)
            lane = states + env * ring * state_bytes + ring_offset
            if (start + fill) % stride == 0:
                copy_bytes(lane + (start + fill) // stride % ring * state_bytes, source, size)
            if begins or slides:
                copy_bytes(new + offset, lane + start // stride % ring * state_bytes, size)
        if begins or slides:
            for number in range(n_obs, 2 * n_obs + n_entries):
                offset, size, _, _ = _track(job, number, env)
                used = fill + 1 + (number < 2 * n_obs)
                _zero(new + offset + used * size, (length - fill - 1) * size)
        at(new + start_at, np.int64)[0] = start

        ended = terminal or at(truncated, np.uint8)[env] != 0
        if ended or fill + 1 == length:
            order[side] = closed + 1
        at(sides, np.int64)[env], at(starts, np.int64)[env] = side, start
        at(fills, np.int64)[env] = 0 if ended else fill + 1
