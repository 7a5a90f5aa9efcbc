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
from .pool import GUESSES, Part, Pool, Stacks

BUNDLE = Bundle("frames", __name__)
_LARGE = 1 << 23  # bytes of a batch, beyond which it would only flush the cache
# Short runs are copied this many bytes at a time. The next run overwrites the excess.
_WIDE = 16
_ENTRY = 8  # words that describe a part: offset, size, and each side's address, stride and run


def share(pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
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
    job = [*pool.prepared, address_of(mask)]
    for part, pair in zip(pool.parts, sources, strict=True):
        job += part[:2]
        for tensor, run in pair:
            job += (tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, run)
    _share(job[0], pool.envs * job[6], job)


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
def _weave(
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
    frames, free, rooms, latests, table, scratch, mask = words(job + 8 * 8, 7)
    entries, room, guesses = job + 8 * 15, at(rooms, np.int32), at(table, np.int32)
    planar = scratch + first * each
    cells, starts = at(planar + planes, np.int64), at(planar + planes + 8 + 24 * stack, np.int64)
    for env in range(first * envs // workers, last * envs // workers):
        if mask and not at(mask, np.uint8)[env]:
            continue
        for p in range(parts):
            offset, size = words(entries + 8 * _ENTRY * p, 2)
            for side in range(2):
                address, stride, run = words(entries + 8 * (_ENTRY * p + 2 + 3 * side), 3)
                starts[2 * p + side] = address + env * stride
                if run < size:
                    starts[2 * p + side] = planar + stack * (2 * offset + side * size)
                    _split(starts[2 * p + side], address + env * stride, size, run, stack)

        latest = at(latests + 8 * stack * env, np.int32)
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
                    frame = starts[2 * p + side] + j * size
                    same = same and _memcmp(frames + cell * frame_bytes + offset, frame, size) == 0
            if not same:
                room[env] -= 1
                cell = at(free, np.int32)[env * lane_cells + room[env]]
                for p in range(parts):
                    offset, size = words(entries + 8 * _ENTRY * p, 2)
                    copy_bytes(
                        frames + cell * frame_bytes + offset, starts[2 * p + side] + j * size, size
                    )
            cells[1 + stack + i] = latest[i] = cell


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
                _weave(to, frames, frame_bytes, cells, (size, run, stack))
                continue
            for j in range(stack):
                if streams:
                    stream_bytes(to + j * size, frames + cells[j] * frame_bytes, size)
                else:
                    copy_bytes(to + j * size, frames + cells[j] * frame_bytes, size)
    fence()
