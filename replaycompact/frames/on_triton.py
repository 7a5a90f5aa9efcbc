"""Stacks into the pool of frames, in three launches, and out again in one.

`_compare` flags each guess that differs from its frame, `_assign` gives each frame a known cell or
a free one, and `_keep` copies the new frames in. `_stack` or `_weave` puts a batch together.
For one array that is not stacked, `_share_single` does all three, for any number of steps.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..kernels.on_triton.launch import Kernel, cdiv, power_of_two
from ..kernels.on_triton.rows import ROWS, copy_rows, stripes_for, unsigned
from . import on_torch
from .cells import free_all_but, in_use
from .on_torch import planar
from .pool import GUESSES, Part, Pool, Stacks

__all__ = ["assemble", "free_all_but", "in_use", "share", "share_steps"]

_GUESSES = tl.constexpr(GUESSES)
_TILE = tl.constexpr(64)  # words of each frame that are compared at a time
_BLOCK = tl.constexpr(1024)  # words of an interleaved stack that a program fills at a time
# `_share_single` gives a frame to one program, so a larger one is better spread over many.
_LARGEST_SINGLE = 1 << 16


def _is_single(pool: Pool) -> bool:
    return pool.stack == 1 and len(pool.parts) == 1 and 0 < pool.parts[0].size <= _LARGEST_SINGLE


def _launch_single(
    pool: Pool, pair: Sequence[Stacks], mask: Tensor | None, out: Tensor | None
) -> None:
    size, place = pool.parts[0].size, [pool.frames.data_ptr()]
    for tensor, _ in pair:
        strides, unit = tensor.stride(), tensor.itemsize
        place += tensor.data_ptr(), strides[0] * unit, 0 if out is None else strides[1] * unit
    align = math.gcd(16, size, *place)
    width = min(power_of_two(size // min(align, 4)), 1024)
    lanes, steps = min(1024 // width, 128), 1 if out is None else out.shape[1]
    arrays = pool.latest, pool.free, pool.room, mask, out
    sizes = pool.envs, steps, pool.cells, pool.frame_bytes, size, align, lanes, width
    _share_single((cdiv(pool.envs, lanes),), pool.device, *arrays, *place, *sizes)


def share_steps(
    pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None, out: Tensor
) -> None:
    if _is_single(pool):
        return _launch_single(pool, sources[0], mask, out)
    on_torch.share_steps(pool, sources, mask, out, share)


def share(pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
    if _is_single(pool):
        return _launch_single(pool, sources[0], mask, None)
    envs, stack, device = pool.envs, pool.stack, pool.device
    count = envs * 2 * stack
    if pool.prepared is None:
        # `_assign` clears the flags. If Ctrl-C leaves one set, a frame is merely stored twice.
        differs = pool.workspace.take("differs", count * GUESSES, torch.int32, device)
        pool.prepared = differs.zero_(), pool.workspace.take("fresh", count, torch.int32, device)
    differs, fresh = pool.prepared

    places, copies = [], []
    for part, pair in zip(pool.parts, sources, strict=True):
        tensors = [s.tensor if s.run == part.size else planar(pool, part, s) for s in pair]
        copies.append(tensors)  # kept alive until the last launch that reads them
        place = [n for t in tensors for n in (t.data_ptr(), t.stride(0) * t.itemsize)]
        align = math.gcd(16, part.offset, part.size, pool.frame_bytes, *place)
        frames = pool.frames.data_ptr() + part.offset
        places.append((frames, *place, envs, stack, pool.frame_bytes, part.size, align, ROWS))

    tiles = cdiv(count * GUESSES, ROWS)
    for part, arguments in zip(pool.parts, places, strict=True):
        grid = tiles, stripes_for(tiles, part.size)
        _compare(grid, device, pool.latest, pool.guesses, differs, *arguments)
    known = power_of_two(1 + 3 * stack)
    lanes = max(1, 512 // known)
    arrays = pool.latest, pool.guesses, differs, fresh, pool.free, pool.room, mask
    _assign((cdiv(envs, lanes),), device, *arrays, envs, pool.cells, stack, known, lanes)
    tiles = cdiv(count, ROWS)
    for part, arguments in zip(pool.parts, places, strict=True):
        _keep((tiles, stripes_for(tiles, part.size)), device, fresh, *arguments)


def assemble(pool: Pool, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
    sides, count, stack = cells.shape
    places = outs[0].data_ptr(), outs[-1].data_ptr()
    align = math.gcd(16, part.offset, part.run, pool.frame_bytes, *places)
    frames = pool.frames.data_ptr() + part.offset
    arguments = cells, frames, *places, count, sides, stack, pool.frame_bytes, part.size, align
    if part.run == part.size:
        tiles = cdiv(sides * count * stack, ROWS)
        _stack((tiles, stripes_for(tiles, part.size)), pool.device, *arguments, ROWS)
    else:
        words = stack * part.size // min(align, 4)
        stripes = max(1, min(cdiv(words, _BLOCK.value), 2048 // (sides * count)))
        _weave((sides * count, stripes), pool.device, *arguments, part.run)


@triton.jit
def _incoming(
    obs: tl.tensor, after: tl.tensor, i: tl.tensor, STACK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """The address of frame `i` of a step, whose two stacks lie at these addresses."""
    return tl.where(i < STACK, obs + i * SIZE, after + (i - STACK) * SIZE)


@Kernel
def _compare(
    latest: tl.tensor,
    guesses: tl.tensor,
    differs: tl.tensor,
    frames: tl.int64,
    obs: tl.int64,
    obs_stride: tl.int64,
    after: tl.int64,
    after_stride: tl.int64,
    envs: tl.int64,
    STACK: tl.constexpr,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    env, pair = number // (2 * STACK * _GUESSES), number % (2 * STACK * _GUESSES)
    live, guess = env < envs, tl.load(guesses + pair).to(tl.int64)
    stored = guess <= STACK
    cell = tl.load(latest + (2 * env + 1) * STACK + guess - 1, live & stored & (guess > 0), other=0)
    before, later = obs + env * obs_stride, after + env * after_stride
    new = _incoming(before, later, pair // _GUESSES, STACK, SIZE)
    old = _incoming(before, later, guess - 1 - STACK, STACK, SIZE)
    old = tl.where(stored, frames + cell.to(tl.int64) * PITCH, old)

    UNIT: tl.constexpr = 4 if ALIGN >= 4 else ALIGN
    WORD: tl.constexpr = unsigned(UNIT)
    a = tl.multiple_of(new.to(tl.pointer_type(WORD)), ALIGN)[:, None]
    b = tl.multiple_of(old.to(tl.pointer_type(WORD)), ALIGN)[:, None]
    unlike = tl.zeros((ROWS, _TILE), tl.int32)
    start = tl.program_id(1).to(tl.int64) * _TILE
    while start < SIZE // UNIT:
        word = tl.multiple_of(start + tl.arange(0, _TILE), _TILE)[None, :]
        inside = live[:, None] & (word < SIZE // UNIT)
        found = tl.load(a + word, inside, other=0) != tl.load(b + word, inside, other=0)
        unlike |= found.to(tl.int32)
        start += tl.num_programs(1).to(tl.int64) * _TILE
    flag = tl.max(unlike, 1)
    tl.atomic_max(differs + number, flag, flag > 0, sem="relaxed")


@Kernel
def _assign(
    latest: tl.tensor,
    guesses: tl.tensor,
    differs: tl.tensor,
    fresh: tl.tensor,
    free: tl.tensor,
    rooms: tl.tensor,
    mask: tl.tensor,
    envs: tl.int64,
    lane_cells: tl.int64,
    STACK: tl.constexpr,
    KNOWN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    real = env < envs
    active = real
    if mask is not None:
        active &= tl.load(mask + env, real, other=0) != 0
    room = tl.load(rooms + env, real, other=0)
    known, guess = tl.arange(0, KNOWN)[None, :], tl.arange(0, _GUESSES)[None, :]
    own = env[:, None] * 2 * STACK + known - 1
    cells = tl.load(latest + own + STACK, real[:, None] & (known > 0) & (known <= STACK), other=0)
    for i in range(2 * STACK):
        frame = env * 2 * STACK + i
        flags = differs + frame[:, None] * _GUESSES + guess
        choice = tl.min(tl.where(tl.load(flags, real[:, None], other=0) == 0, guess, _GUESSES), 1)
        tl.debug_barrier()
        tl.store(flags, 0, real[:, None])
        new = active & (choice == _GUESSES)
        room -= new.to(tl.int32)
        taken = tl.load(free + env * lane_cells + room, new, other=0)
        tl.store(fresh + frame, taken, real)
        seen = tl.load(guesses + i * _GUESSES + choice % _GUESSES)
        cell = tl.where(new, taken, tl.sum(tl.where(known == seen[:, None], cells, 0), 1))
        cells = tl.where(known == 1 + STACK + i, cell[:, None], cells)
    tl.debug_barrier()
    tl.store(latest + own - STACK, cells, active[:, None] & (known > STACK) & (known <= 3 * STACK))
    tl.store(rooms + env, room, real)


@Kernel
def _keep(
    fresh: tl.tensor,
    frames: tl.int64,
    obs: tl.int64,
    obs_stride: tl.int64,
    after: tl.int64,
    after_stride: tl.int64,
    envs: tl.int64,
    STACK: tl.constexpr,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    env, i = number // (2 * STACK), number % (2 * STACK)
    cell = tl.load(fresh + number, env < envs, other=0).to(tl.int64)
    source = _incoming(obs + env * obs_stride, after + env * after_stride, i, STACK, SIZE)
    copy_rows(frames + cell * PITCH, source, cell > 0, SIZE, ALIGN)


@triton.jit
def _words_at(address: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    WORD: tl.constexpr = unsigned(4 if ALIGN >= 4 else ALIGN)
    return tl.multiple_of(address.to(tl.pointer_type(WORD)), ALIGN)[:, None]


@Kernel
def _share_single(
    latest: tl.tensor,
    free: tl.tensor,
    rooms: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    frames: tl.int64,
    obs: tl.int64,
    obs_by_env: tl.int64,
    obs_by_step: tl.int64,
    after: tl.int64,
    after_by_env: tl.int64,
    after_by_step: tl.int64,
    envs: tl.int64,
    steps: tl.int64,
    lane_cells: tl.int64,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With `stack=1`, each frame has two guesses: the frame before it, and then zeros."""
    WORDS: tl.constexpr = SIZE // (4 if ALIGN >= 4 else ALIGN)
    env = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    real = env < envs
    room = tl.load(rooms + env, real, other=0)
    first = tl.load(latest + 2 * env, real, other=0)
    second = tl.load(latest + 2 * env + 1, real, other=0)
    step = tl.zeros((), tl.int64)
    while step < steps:
        active = real
        if mask is not None:
            active &= tl.load(mask + env * steps + step, real, other=0) != 0
        last = _words_at(frames + second.to(tl.int64) * PITCH, ALIGN)
        before = _words_at(obs + env * obs_by_env + step * obs_by_step, ALIGN)
        later = _words_at(after + env * after_by_env + step * after_by_step, ALIGN)
        # Bits 0 and 1: `obs` differs from its first guess, and from zeros. 2 and 3: `next_obs`.
        unlike = tl.zeros((LANES, WIDTH), tl.int32)
        for start in range(0, WORDS, WIDTH):
            word = tl.multiple_of(start + tl.arange(0, WIDTH), WIDTH)[None, :]
            inside = active[:, None] & (word < WORDS)
            a, b = tl.load(before + word, inside, other=0), tl.load(later + word, inside, other=0)
            unlike |= tl.where(a != tl.load(last + word, inside, other=0), 1, 0)
            unlike |= tl.where(a != 0, 2, 0) | tl.where(b != a, 4, 0) | tl.where(b != 0, 8, 0)
        changed, filled = tl.max(unlike & 1, 1) > 0, tl.max(unlike & 2, 1) > 0
        new_obs = changed & filled
        room -= new_obs.to(tl.int32)
        taken = tl.load(free + env * lane_cells + room, new_obs, other=0)
        first = tl.where(active, tl.where(changed, taken, second), first)
        changed, filled = tl.max(unlike & 4, 1) > 0, tl.max(unlike & 8, 1) > 0
        new_after = changed & filled
        room -= new_after.to(tl.int32)
        taken = tl.load(free + env * lane_cells + room, new_after, other=0)
        second = tl.where(active, tl.where(changed, taken, first), second)

        tl.debug_barrier()
        obs_cell = _words_at(frames + first.to(tl.int64) * PITCH, ALIGN)
        after_cell = _words_at(frames + second.to(tl.int64) * PITCH, ALIGN)
        for start in range(0, WORDS, WIDTH):
            word = tl.multiple_of(start + tl.arange(0, WIDTH), WIDTH)[None, :]
            inside = new_obs[:, None] & (word < WORDS)
            tl.store(obs_cell + word, tl.load(before + word, inside), inside)
            inside = new_after[:, None] & (word < WORDS)
            tl.store(after_cell + word, tl.load(later + word, inside), inside)
        if out is not None:
            tl.store(out + 2 * (env * steps + step), first, real)
            tl.store(out + 2 * (env * steps + step) + 1, second, real)
        tl.debug_barrier()
        step += 1
    tl.store(latest + 2 * env, first, real)
    tl.store(latest + 2 * env + 1, second, real)
    tl.store(rooms + env, room, real)


@Kernel
def _stack(
    cells: tl.tensor,
    frames: tl.int64,
    obs: tl.int64,
    after: tl.int64,
    count: tl.int64,
    SIDES: tl.constexpr,
    STACK: tl.constexpr,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # A tile holds both stacks of a row, so the frames that they share come from the cache.
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, i = number // (SIDES * STACK), number % (SIDES * STACK)
    live = row < count
    cell = tl.load(cells + (i // STACK * count + row) * STACK + i % STACK, live, other=0)
    to = _incoming(obs + row * STACK * SIZE, after + row * STACK * SIZE, i, STACK, SIZE)
    copy_rows(to, frames + cell.to(tl.int64) * PITCH, live, SIZE, ALIGN)


@Kernel
def _weave(
    cells: tl.tensor,
    frames: tl.int64,
    obs: tl.int64,
    after: tl.int64,
    count: tl.int64,
    SIDES: tl.constexpr,
    STACK: tl.constexpr,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    UNIT: tl.constexpr = 4 if ALIGN >= 4 else ALIGN
    WORD: tl.constexpr = unsigned(UNIT)
    number = tl.program_id(0).to(tl.int64)
    row, side = number // SIDES, number % SIDES
    to = tl.where(side == 0, obs, after) + row * STACK * SIZE
    start = tl.program_id(1).to(tl.int64) * _BLOCK
    while start < STACK * SIZE // UNIT:
        byte = (start + tl.arange(0, _BLOCK)) * UNIT
        inside, run = byte < STACK * SIZE, byte // RUN
        cell = tl.load(cells + (side * count + row) * STACK + run % STACK).to(tl.int64)
        source = frames + cell * PITCH + run // STACK * RUN + byte % RUN
        word = tl.load(source.to(tl.pointer_type(WORD)), inside)
        tl.store((to + byte).to(tl.pointer_type(WORD)), word, inside)
        start += tl.num_programs(1).to(tl.int64) * _BLOCK
