"""Cutting windows on a GPU: one launch moves the cursors, and one copies."""

import math
from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from ..kernels.on_triton.launch import Kernel, cdiv, decode_unspecialized, encode_unspecialized
from ..kernels.on_triton.rows import unsigned
from .open_windows import OpenWindows, Step, Track

_WORDS = tl.constexpr(512)  # that a program moves at a time
Numbers = tuple[tuple[int, ...], ...]


def append(w: OpenWindows, step: Step) -> None:
    obs, obs_tracks = _described(w.obs, step.obs)
    next_obs, next_obs_tracks = _described(w.obs, step.next_obs)
    entries, tracks = _described(w.entries, step.entries)
    state, state_tracks = _described(w.state, step.state)
    rows, device, shape = (w.rows.data_ptr(), w.rows.device, (w.length, w.overlap))
    w.calls += 1
    advance = partial(
        _advance,
        (w.envs,),
        device,
        *(rows, w.sides, w.fills, w.starts, w.breaks, w.discounts, w.order, w.cursors, obs),
        *(step.terminated, step.truncated, step.mask, w.gamma, w.calls, obs_tracks),
        *(*shape, w.rows.shape[2], w.truncated_offset, w.start_offset),
    )
    widest = max(track.size for track in (*w.obs, *w.entries, *w.state))
    copy = partial(
        _copy_step,
        (w.envs, max(1, min(cdiv(widest, 4 * _WORDS.value), 2048 // w.envs))),
        device,
        *(rows, w.states.data_ptr(), w.sides, w.starts, w.cursors, w.calls),
        *(obs, next_obs + entries, state),
        *(
            obs_tracks,
            next_obs_tracks + tracks,
            state_tracks,
            *shape,
            w.rows.shape[2],
            *w.states.shape[1:],
        ),
    )
    call, sources_valid = w.calls, True

    def copy_or_abandon() -> None:
        if sources_valid:
            copy()
        else:
            # After Ctrl-C the journal may run this in a later call, when the step's tensors may be
            # gone. The windows that lack the step can then only be dropped.
            w.fills.masked_fill_((w.cursors[:, 0] >= 0) & (w.cursors[:, 1] // 2 == call), 0)

    try:
        w.journal.attempt(advance, copy_or_abandon)
    finally:
        sources_valid = False


def _described(tracks: Sequence[Track], sources: Sequence[Tensor]) -> tuple[Numbers, Numbers]:
    """Each source's address and stride, and each track with the widest word that can copy it."""
    places = [(source.data_ptr(), source.stride(0) * source.itemsize) for source in sources]
    pairs = zip(tracks, places, strict=True)
    constants = tuple([(*track, math.gcd(4, *track, *place)) for track, place in pairs])
    return tuple([encode_unspecialized(*place) for place in places]), constants


@triton.jit
def _source(place: tl.tuple, env: tl.tensor) -> tl.tensor:
    return decode_unspecialized(place[0]) + env * decode_unspecialized(place[1])


@triton.jit
def _copy(to: tl.tensor, source: tl.tensor, copied: int, total: int, WORD: tl.constexpr) -> None:
    """Write `total` bytes: the first `copied` from `source`, and then zeros."""
    a, b = to.to(tl.pointer_type(unsigned(WORD))), source.to(tl.pointer_type(unsigned(WORD)))
    start = tl.program_id(1).to(tl.int64) * _WORDS
    while start * WORD < total:
        word = start + tl.arange(0, _WORDS)
        tl.store(a + word, tl.load(b + word, word * WORD < copied, other=0), word * WORD < total)
        start += tl.num_programs(1).to(tl.int64) * _WORDS


@triton.jit
def _differs(a: tl.tensor, b: tl.tensor, SIZE: tl.constexpr, WORD: tl.constexpr) -> tl.tensor:
    first, second = a.to(tl.pointer_type(unsigned(WORD))), b.to(tl.pointer_type(unsigned(WORD)))
    found = tl.zeros((_WORDS,), tl.int32)
    for start in range(0, SIZE // WORD, _WORDS):
        word = start + tl.arange(0, _WORDS)
        inside = word < SIZE // WORD
        unlike = tl.load(first + word, inside, other=0) != tl.load(second + word, inside, other=0)
        found |= unlike.to(tl.int32)
    return tl.max(found) > 0


@Kernel
def _advance(
    rows: tl.int64,
    sides: tl.tensor,
    fills: tl.tensor,
    starts: tl.tensor,
    breaks: tl.tensor,
    discounts: tl.tensor,
    orders: tl.tensor,
    cursors: tl.tensor,
    obs: tl.tuple,
    terminated: tl.tensor,
    truncated: tl.tensor,
    mask: tl.tensor,
    gamma: tl.float32,
    call: tl.int64,
    OBS: tl.constexpr,
    LENGTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    PITCH: tl.constexpr,
    TRUNCATED_AT: tl.constexpr,
    START_AT: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64)
    side, fill, start = tl.load(sides + env), tl.load(fills + env), tl.load(starts + env)
    active = env >= 0
    if mask is not None:
        active = tl.load(mask + env) != 0
    old, broken, seen = rows + (2 * env + side) * PITCH, env < 0, tl.load(breaks + env)
    for c in tl.static_range(len(OBS)):
        last = old + OBS[c][0] + fill * OBS[c][1]
        broken |= _differs(last, _source(obs[c], env), OBS[c][1], OBS[c][3])
    broken &= active & (fill > 0)
    closed = broken & (fill < LENGTH)
    tl.debug_barrier()
    tl.store((old + TRUNCATED_AT + fill - 1).to(tl.pointer_type(tl.int8)), 1, closed)
    tl.store(breaks + env, seen + 1, broken)

    begins = broken | (fill == 0)
    slides = (fill == LENGTH) & ~broken
    new = tl.where(begins | slides, 1 - side, side)
    start = tl.where(begins, 0, tl.where(slides, start + (LENGTH - OVERLAP), start))
    fill = tl.where(begins, 0, tl.where(slides, OVERLAP, fill))
    terminal = tl.load(terminated + env) != 0
    ended = terminal | (tl.load(truncated + env) != 0)
    finished = active & (ended | (fill + 1 == LENGTH))
    tl.store(orders + 2 * env + new, tl.where(finished, closed.to(tl.int32) + 1, 0))
    tl.store(orders + 2 * env + 1 - new, closed.to(tl.int32))
    tl.store(cursors + 2 * env, tl.where(active, fill, -1))
    tl.store(cursors + 2 * env + 1, 2 * call + (begins | slides).to(tl.int64))
    tl.store(discounts + env, tl.where(terminal, 0.0, gamma))
    row = rows + (2 * env + new) * PITCH
    tl.store((row + START_AT).to(tl.pointer_type(tl.int64)), start, active)
    tl.store(sides + env, new, active)
    tl.store(starts + env, start, active)
    tl.store(fills + env, tl.where(ended, 0, fill + 1), active)


@Kernel
def _copy_step(
    rows: tl.int64,
    states: tl.int64,
    sides: tl.tensor,
    starts: tl.tensor,
    cursors: tl.tensor,
    call: tl.int64,
    obs: tl.tuple,
    entries: tl.tuple,
    state: tl.tuple,
    OBS: tl.constexpr,
    ENTRIES: tl.constexpr,  # those of `next_obs` come first
    STATE: tl.constexpr,
    LENGTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    PITCH: tl.constexpr,
    RING: tl.constexpr,
    STATE_BYTES: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = LENGTH - OVERLAP
    env = tl.program_id(0).to(tl.int64)
    fill, mark = tl.load(cursors + 2 * env), tl.load(cursors + 2 * env + 1)
    began = mark % 2 != 0
    side, start = tl.load(sides + env), tl.load(starts + env)
    new, old = rows + (2 * env + side) * PITCH, rows + (2 * env + 1 - side) * PITCH
    # If Ctrl-C came before `_advance` was launched, the cursors are those of an earlier call.
    if (fill >= 0) & (mark // 2 == call):
        if began & (start == 0):
            for c in tl.static_range(len(OBS)):
                _copy(new + OBS[c][0], _source(obs[c], env), OBS[c][1], OBS[c][1], OBS[c][3])
        for c in tl.static_range(len(ENTRIES)):
            before = (fill + (1 if c < len(OBS) else 0)) * ENTRIES[c][1]
            if began & (start > 0):
                shared = old + ENTRIES[c][0] + STRIDE * ENTRIES[c][1]
                _copy(new + ENTRIES[c][0], shared, before, before, ENTRIES[c][3])
            rest = tl.where(began, LENGTH - fill, 1) * ENTRIES[c][1]
            to = new + ENTRIES[c][0] + before
            _copy(to, _source(entries[c], env), ENTRIES[c][1], rest, ENTRIES[c][3])
        for c in tl.static_range(len(STATE)):
            lane, given = states + env * RING * STATE_BYTES + STATE[c][2], _source(state[c], env)
            if (start + fill) % STRIDE == 0:
                cell = lane + (start + fill) // STRIDE % RING * STATE_BYTES
                _copy(cell, given, STATE[c][1], STATE[c][1], STATE[c][3])
            if began:
                # The entry that was just written is never read back, which would be a race.
                first = tl.where(fill == 0, given, lane + start // STRIDE % RING * STATE_BYTES)
                _copy(new + STATE[c][0], first, STATE[c][1], STATE[c][1], STATE[c][3])
