"""Stacks into the pool of frames, and out again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.machine import (
    Pointer,
    address_of,
    at,
    copy_bytes,
    fence,
    prefetch_bytes,
    stream_bytes,
    transfer_fixed,
    words,
)
from ..kernels.on_numba.threads import parallel
from ..kernels.on_numba.translate import helper
from .cells import Users, pinned_by
from .pool import GUESSES, Part, Pool, Stacks

BUNDLE = Bundle("frames", __name__)
_LARGE = 1 << 23  # bytes of a batch, beyond which it would only flush the cache
# Short runs are copied this many bytes at a time. The next run overwrites the excess.
_WIDE = 16
_ENTRY = 10  # words that describe a part: offset, size, and each side's address, strides and run
_LANES = 256


def share(pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
    share_steps(pool, sources, mask, None)


def share_steps(
    pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None, out: Tensor | None
) -> None:
    """Without `out`, there is one step and no axis for it."""
    if pool.prepared is None:
        workers = min(pool.envs, torch.get_num_threads())
        # Each thread's scratch: a step's frames with the interleaving undone, then the cells of the
        # known frames (see `guesses`), then the address of each stack.
        planes = -(-2 * pool.stack * pool.frame_bytes // 64) * 64
        each = planes + -(-(1 + 3 * pool.stack + 2 * len(pool.parts)) // 8) * 64
        scratch = pool.workspace.take("planes", workers * each, torch.uint8, pool.device)
        arrays = pool.frames, pool.free, pool.room, pool.latest, pool.guesses, scratch
        sizes = workers, pool.envs, pool.cells, pool.stack, pool.frame_bytes, len(pool.parts)
        pool.prepared = [*sizes, planes, each, *[array.data_ptr() for array in arrays]]
    steps = 1 if out is None else out.shape[1]
    # A lane's next step reads these frames. Within one call it finds them in the cache.
    streams = steps == 1 and pool.envs * pool.frame_bytes >= _LARGE
    job = [*pool.prepared, address_of(mask), steps, address_of(out), streams]
    for part, pair in zip(pool.parts, sources, strict=True):
        job += part[:2]
        for tensor, run in pair:
            strides, unit = tensor.stride(), tensor.itemsize
            by_step = 0 if out is None else strides[1] * unit
            job += (tensor.data_ptr(), strides[0] * unit, by_step, run)
    _share(job[0], pool.envs * steps * job[6], job)


def in_use(pool: Pool, users: Users) -> Tensor:
    used, state = pinned_by(pool, users), users.state
    job = [state.envs, state.slots, pool.stack, state.keys.data_ptr(), state.rows.data_ptr()]
    job += (state.row_bytes, *users.offsets(), used.data_ptr())
    _mark(state.envs, 64 * state.capacity, job)
    return used[1:].view(pool.envs, pool.cells)


def free_all_but(pool: Pool, used: Tensor, when: Tensor | None = None) -> None:
    if when is None or when:
        job = [pool.cells, used.data_ptr(), pool.free.data_ptr(), pool.room.data_ptr()]
        _list_free(pool.envs, 8 * used.numel(), job)


def assemble(pool: Pool, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
    sides, count, stack = cells.shape
    work = sides * count * stack * part.size
    job = [pool.frames.data_ptr() + part.offset, pool.frame_bytes, part.size, part.run, stack]
    job += (cells.data_ptr(), count, sides, work >= _LARGE, *[out.data_ptr() for out in outs])
    _assemble(count, work, job)


@intrinsic
def _memcmp(_: Any, a: Any, b: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = ir.IntType(8).as_pointer()
        shape = ir.FunctionType(ir.IntType(32), [pointer, pointer, ir.IntType(64)])
        function = cgutils.get_or_insert_function(builder.module, shape, "memcmp")
        return builder.call(function, [*(builder.inttoptr(x, pointer) for x in args[:2]), args[2]])

    return types.int32(types.int64, types.int64, types.int64), build


@helper
def _wide_runs(size: int, run: int) -> int:
    """How many of a frame's runs can move `_WIDE` bytes at once without passing its end."""
    return max(size - _WIDE, 0) // run if run <= _WIDE else 0


@helper
def _byte(address: int, i: int) -> np.uint32:
    return np.uint32(at(address, np.uint8)[i])


@helper
def _split(to: int, source: int, size: int, run: int, stack: int) -> None:
    """Copy an interleaved stack so that each frame's bytes lie together."""
    if run == 1 and stack == 4:
        pixels, planes = at(source, np.uint32), at(to, np.uint8)
        for j in range(4):
            for i in range(size):
                planes[j * size + i] = pixels[i] >> np.uint32(8 * j)
        return
    wide = _wide_runs(size, run)
    for j in range(stack):
        plane, first = to + j * size, source + j * run
        for i in range(wide):
            transfer_fixed(plane + i * run, first + i * stack * run, _WIDE, False)
        for i in range(wide, size // run):
            copy_bytes(plane + i * run, first + i * stack * run, run)


@helper
def weave(
    to: int, frames: int, frame_bytes: int, cells: Pointer, shape: tuple[int, int, int]
) -> None:
    """The reverse of `_split`, from the frames in `cells`."""
    size, run, stack = shape
    wide = _wide_runs(size, run)
    if stack == 4 and run <= 4:
        a, b = frames + cells[0] * frame_bytes, frames + cells[1] * frame_bytes
        c, d = frames + cells[2] * frame_bytes, frames + cells[3] * frame_bytes
        if run == 1:
            for i in range(size):
                low = _byte(a, i) | _byte(b, i) << 8
                at(to, np.uint32)[i] = low | _byte(c, i) << 16 | _byte(d, i) << 24
            return
        for i in range(0, wide * run, run):
            transfer_fixed(to + 4 * i, a + i, 4, False)
            transfer_fixed(to + 4 * i + run, b + i, 4, False)
            transfer_fixed(to + 4 * i + 2 * run, c + i, 4, False)
            transfer_fixed(to + 4 * i + 3 * run, d + i, 4, False)
    else:
        for i in range(wide):
            for j in range(stack):
                source = frames + cells[j] * frame_bytes + i * run
                transfer_fixed(to + (i * stack + j) * run, source, _WIDE, False)
    for i in range(wide, size // run):
        for j in range(stack):
            copy_bytes(to + (i * stack + j) * run, frames + cells[j] * frame_bytes + i * run, run)


@parallel(BUNDLE)
def _share(first: int, last: int, job: int) -> None:
    workers, envs, lane_cells, stack, frame_bytes, parts, planes, each = words(job, 8)
    frames, free, rooms, latests, table, scratch, mask, steps, out, streams = words(job + 8 * 8, 10)
    entries, room, guesses = job + 8 * 18, at(rooms, np.int32), at(table, np.int32)
    planar = scratch + first * each
    cells, starts = at(planar + planes, np.int64), at(planar + planes + 8 + 24 * stack, np.int64)
    for number in range(first * envs // workers * steps, last * envs // workers * steps):
        env, step = divmod(number, steps)
        latest = at(latests + 8 * stack * env, np.int32)
        if not mask or at(mask, np.uint8)[number]:
            for p in range(parts):
                offset, size = words(entries + 8 * _ENTRY * p, 2)
                for side in range(2):
                    source, by_env, by_step, run = words(
                        entries + 8 * (_ENTRY * p + 2 + 4 * side), 4
                    )
                    starts[2 * p + side] = source = source + env * by_env + step * by_step
                    if run < size:
                        starts[2 * p + side] = planar + stack * (2 * offset + side * size)
                        _split(starts[2 * p + side], source, size, run, stack)

            cells[0] = 0
            for j in range(stack):
                cells[1 + j] = latest[stack + j]
            for i in range(2 * stack):
                side, j = i // stack, i % stack
                cell, same = -1, False
                for guess in range(GUESSES):
                    if same or cell == cells[guesses[GUESSES * i + guess]]:
                        continue
                    cell, same = cells[guesses[GUESSES * i + guess]], True
                    for p in range(parts):
                        offset, size = words(entries + 8 * _ENTRY * p, 2)
                        known = frames + cell * frame_bytes + offset
                        same = same and _memcmp(known, starts[2 * p + side] + j * size, size) == 0
                if not same:
                    room[env] -= 1
                    cell = at(free, np.int32)[env * lane_cells + room[env]]
                    for p in range(parts):
                        offset, size = words(entries + 8 * _ENTRY * p, 2)
                        to = frames + cell * frame_bytes + offset
                        if streams:
                            stream_bytes(to, starts[2 * p + side] + j * size, size)
                        else:
                            copy_bytes(to, starts[2 * p + side] + j * size, size)
                cells[1 + stack + i] = latest[i] = cell
        if out:
            for i in range(2 * stack):
                at(out, np.int32)[2 * stack * number + i] = latest[i]
    if streams:
        fence()


@parallel(BUNDLE)
def _mark(first: int, last: int, job: int) -> None:
    envs, slots, stack, keys, rows, row_bytes, obs, after, flags = words(job, 9)
    used = at(flags, np.uint8)
    # A few lanes at a time, whose flags stay in the cache while their rows go by.
    for start in range(first, last, _LANES):
        for slot in range(slots):
            for position in range(slot * envs + start, slot * envs + min(start + _LANES, last)):
                if at(keys, np.int64)[position] >= 0:
                    row = rows + position * row_bytes
                    for j in range(stack):
                        used[at(row + obs, np.int32)[j]] = 1
                        used[at(row + after, np.int32)[j]] = 1


@parallel(BUNDLE)
def _list_free(first: int, last: int, job: int) -> None:
    lane_cells, flags, lists, rooms = words(job, 4)
    for env in range(first, last):
        free, room = at(lists + 4 * env * lane_cells, np.int32), 0
        for i in range(lane_cells):
            cell = (env + 1) * lane_cells - i
            free[room] = cell  # the next overwrites it if it is in use, which spares a branch
            room += 1 - np.int64(at(flags, np.uint8)[cell - 1])
        at(rooms, np.int32)[env] = room


@parallel(BUNDLE)
def _assemble(first: int, last: int, job: int) -> None:
    frames, frame_bytes, size, run, stack, table, count, sides, streams = words(job, 9)
    outs = at(job + 8 * 9, np.int64)
    # A row's two stacks are made together, while the frames that they share are in the cache.
    for row in range(first, last):
        for side in range(sides):
            cells = at(table + 4 * stack * (side * count + row), np.int32)
            to = outs[side] + row * stack * size
            if row + 1 < last:
                for j in range(stack):
                    prefetch_bytes(frames + cells[stack + j] * frame_bytes, min(size, 256))
            if run < size:
                weave(to, frames, frame_bytes, cells, (size, run, stack))
                continue
            for j in range(stack):
                if streams:
                    stream_bytes(to + j * size, frames + cells[j] * frame_bytes, size)
                else:
                    copy_bytes(to + j * size, frames + cells[j] * frame_bytes, size)
    fence()
