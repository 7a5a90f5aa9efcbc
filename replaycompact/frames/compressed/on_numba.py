"""Frames into records, and out again. `on_torch` says what each call does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ...kernels.on_numba import cache
from ...kernels.on_numba.bundles import Bundle
from ...kernels.on_numba.machine import (
    address_in_kernel,
    address_of,
    at,
    copy_bytes,
    fence,
    on_stack,
    prefetch,
    prefetch_bytes,
    stream_bytes,
    words,
)
from ...kernels.on_numba.threads import fetch_and_add, parallel
from ...kernels.on_numba.translate import helper, subroutine
from ..on_numba import weave
from ..pool import Part, Pool
from .heap import Heap
from .records import ALIGN, GROUP_BYTES
from .slabs import OFFSET_MASK, SLAB_SHIFT, Slabs
from .staging import Staging

BUNDLE = Bundle("compression", __name__)
# The cache's key covers this module's numbers. `weave` is compiled in, so its file must count too.
WEAVE_SOURCE = int.from_bytes(cache.source_of(weave.__module__), "little")
_LARGE = 1 << 23  # bytes of a batch, beyond which it would only flush the cache
_PREFETCHED = 1024  # the most bytes that `prefetch_bytes` asks for
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_GROUP = ir.VectorType(_I32, 8)
# For each mask of a group and each word, which of the group's values it takes, or -1 for none.
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_RANKS = torch.from_numpy((_BITS * _BITS.cumsum(1) - 1).astype(np.int8))


def compress(pool: Pool, staging: Staging, heap: Heap, mask: Tensor | None) -> None:
    if pool.prepared is None:
        arrays = [pool.free, pool.room, pool.latest]
        arrays += staging.frames, staging.free, staging.room, staging.latest, staging.real
        arrays += heap.places, heap.sizes, heap.next_bases, heap.drift
        arrays += heap.slabs.addresses, heap.queue, heap.room
        sizes = *heap.form, heap.extent.span, pool.cells, pool.stack
        pool.prepared = [*sizes, *[array.data_ptr() for array in arrays]]
    _compress(pool.envs, 2 * pool.envs * heap.form.size, [*pool.prepared, address_of(mask)])


def assemble(pool: Pool, heap: Heap, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
    sides, count, stack = cells.shape
    size, header = heap.form[:2]
    work, workers = sides * count * stack * part.size, min(count, torch.get_num_threads())
    # Each thread's scratch: one frame, or for interleaving a stack of them, and then their numbers.
    each = ((1 if part.run == part.size else stack) * size + 4 * stack + 63) & -64
    scratch = pool.workspace.take("decoded", workers * each, torch.uint8, pool.device)
    job = [heap.places.data_ptr(), heap.slabs.addresses.data_ptr(), size, header, *part, stack]
    job += (cells.data_ptr(), count, sides, work >= _LARGE, workers, scratch.data_ptr(), each)
    _assemble(workers, work, job + [array.data_ptr() for array in (_RANKS, *outs)])


def copy(source: Slabs, places: Tensor, to: Slabs, targets: Tensor, sizes: Tensor) -> None:
    arrays = source.addresses, places, to.addresses, targets, sizes
    _copy(len(sizes), int(sizes.sum()), [array.data_ptr() for array in arrays])


def _load_group(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _GROUP.as_pointer()), align=1)


@intrinsic
def _differing(_: Any, a: Any, b: Any) -> Any:
    """A bit for each word in which the groups at two addresses differ."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        unlike = builder.icmp_unsigned("!=", *[_load_group(builder, at) for at in args])
        return builder.zext(builder.bitcast(unlike, ir.IntType(8)), _I64)

    return types.int64(types.int64, types.int64), build


@intrinsic
def _patch(_: Any, to: Any, base: Any, values: Any, ranks: Any) -> Any:
    """Store a base's group, with some of its words replaced as a row of `_RANKS` says.

    LLVM makes one permutation of this, where a loop over the words would mispredict its end. It
    loads eight `values`, however few it needs.
    """

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, base, values, ranks = args
        row = builder.inttoptr(ranks, ir.VectorType(ir.IntType(8), 8).as_pointer())
        ranks = builder.sext(builder.load(row, align=1), _GROUP)
        loaded = spread = _load_group(builder, values)
        places = builder.and_(ranks, _GROUP([7] * 8))
        for word in map(_I32, range(8)):
            value = builder.extract_element(loaded, builder.extract_element(places, word))
            spread = builder.insert_element(spread, value, word)
        kept = builder.icmp_signed("<", ranks, _GROUP([0] * 8))
        patched = builder.select(kept, _load_group(builder, base), spread)
        builder.store(patched, builder.inttoptr(to, _GROUP.as_pointer()), align=1)

    return types.void(*[types.int64] * 4), build


@intrinsic
def _bits_set(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def _lowest_bit(_: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), build


@helper
def _address(addresses: int, place: int) -> int:
    return at(addresses, np.int64)[place >> SLAB_SHIFT] + (place & OFFSET_MASK)


@helper
def _count(frame: int, other: int, size: int) -> tuple[int, int]:
    """The words in which two frames differ, and the groups that have any."""
    changed = groups = 0
    for group in range(size // GROUP_BYTES):
        mask = _differing(frame + group * GROUP_BYTES, other + group * GROUP_BYTES)
        changed += _bits_set(mask)
        groups += mask != 0
    return changed, groups


@helper
def _encode(to: int, frame: int, base: int, size: int, header: int, changed: int) -> None:
    """`to` must be zeros."""
    out, values, masks = at(to, np.uint32), at(frame, np.uint32), at(to + header, np.uint8)
    out[0], done, listed = changed, header // 4, 4 * changed
    for group in range(size // GROUP_BYTES):
        mask = _differing(frame + group * GROUP_BYTES, base + group * GROUP_BYTES)
        if mask:
            out[1 + (group >> 5)] |= 1 << (group & 31)
            masks[listed] = mask
            listed += 1
        while mask:
            out[done] = values[8 * group + _lowest_bit(mask)]
            done += 1
            mask &= mask - 1


@subroutine
def _decode(to: int, entry: int, addresses: int, size: int, header: int, ranks: int) -> None:
    """Write a frame's first `size` bytes, which must reach into its last group."""
    places = words(entry, 2)
    base, delta = _address(addresses, places[0]), _address(addresses, places[1])
    copy_bytes(to, base, size)
    head, values = at(delta, np.uint32), delta + header
    masks = values + 4 * np.int64(head[0])
    for word in range(header // 4 - 1):
        marked = np.int64(head[1 + word])
        while marked:
            mask = np.int64(at(masks, np.uint8)[0])
            group = (32 * word + _lowest_bit(marked)) * GROUP_BYTES
            if group + GROUP_BYTES <= size:
                _patch(to + group, base + group, values, ranks + 8 * mask)
            else:
                last = address_in_kernel(on_stack(8, np.uint32))
                _patch(last, base + group, values, ranks + 8 * mask)
                copy_bytes(to + group, last, size - group)
            values += 4 * _bits_set(mask)
            masks += 1
            marked &= marked - 1


@parallel(BUNDLE)
def _compress(first: int, last: int, job: int) -> None:
    size, header, largest, patience, span, lane_cells, stack = words(job, 7)
    free, rooms, latests, frames, spares, spare_rooms, stageds, reals = words(job + 8 * 7, 8)
    table, sizes, next_bases, drifts, addresses, queue, heap_room, mask = words(job + 8 * 15, 8)
    room, real, places = at(rooms, np.int32), at(reals, np.int32), at(table, np.int64)
    for env in range(first, last):
        if mask and not at(mask, np.uint8)[env]:
            continue
        staged = at(stageds + 8 * stack * env, np.int32)
        spare, top = at(spares + 12 * stack * env, np.int32), 2 * stack
        base, drift = at(next_bases, np.int64)[2 * env], at(drifts, np.int64)[env]
        for i in range(2 * stack):
            if staged[i] == spare[top - 1]:
                top -= 1
                frame, old = frames + staged[i] * size, _address(addresses, base)
                changed, groups = _count(frame, old, size)
                if i >= stack:
                    moved, _ = _count(frame, frames + staged[i - stack] * size, size)
                    drift = max(drift + changed - moved, 0)
                taken = (header + 4 * changed + groups + ALIGN - 1) & -ALIGN if changed else 0
                rebased, place = taken > largest or drift > patience, 0
                if rebased:
                    taken = size
                if taken:
                    fetch_and_add(heap_room + 8, -taken)
                    start = fetch_and_add(heap_room, -taken) - taken
                    place = (at(queue, np.int64)[start // span] << SLAB_SHIFT) + start % span
                    to = _address(addresses, place)
                    if rebased:
                        copy_bytes(to, frame, size)
                        base, drift, place, taken = place, 0, 0, 0
                    else:
                        copy_bytes(to, _address(addresses, 0), taken)
                        _encode(to, frame, old, size, header, changed)
                room[env] -= 1
                cell = real[staged[i]] = at(free, np.int32)[env * lane_cells + room[env]]
                places[2 * cell], places[2 * cell + 1] = base, place
                at(sizes, np.int32)[cell] = taken
            at(latests, np.int32)[2 * stack * env + i] = real[staged[i]]
        at(next_bases, np.int64)[2 * env], at(drifts, np.int64)[env] = base, drift

        listed = 0
        for own in range(1 + 3 * stack * env, 1 + 3 * stack * (env + 1)):
            held = False
            for j in range(stack):
                held |= staged[stack + j] == own
            if not held:
                spare[listed] = own
                listed += 1
        at(spare_rooms, np.int32)[env] = 2 * stack


@parallel(BUNDLE)
def _assemble(first: int, last: int, job: int) -> None:
    table, addresses, size, header, offset, part, run, stack = words(job, 8)
    numbers, count, sides, streams, workers, scratches, each, ranks = words(job + 8 * 8, 8)
    outs, cells, places = at(job + 8 * 16, np.int64), at(numbers, np.int32), at(table, np.int64)
    scratch, end = scratches + first * each, last * count // workers
    order = at(scratch + each - 4 * stack, np.int32)
    in_place = not streams and offset == 0 and part > size - GROUP_BYTES
    for row in range(first * count // workers, end):
        for side in range(sides):
            for at_row in range((side * count + row) * stack, (side * count + row + 1) * stack):
                if row + 2 < end:
                    prefetch(table + 16 * cells[at_row + 2 * stack])
                if row + 1 < end and (side == 0 or (at_row + 1) % stack == 0):
                    prefetch_bytes(
                        _address(addresses, places[2 * cells[at_row + stack] + 1]), _PREFETCHED
                    )

        if run < part:
            # `next_obs` mostly has the frames of `obs` but its first, so the scratch is a ring.
            for side in range(sides):
                own = (side * count + row) * stack
                for j in range(stack):
                    order[j] = (j + side) % stack
                    if side == 0 or cells[own + j] != cells[row * stack + order[j]]:
                        entry = table + 16 * cells[own + j]
                        _decode(scratch + order[j] * size, entry, addresses, size, header, ranks)
                to = outs[side] + row * stack * part
                weave(to, scratch + offset, size, order, (part, run, stack))
            continue
        # In this order, a frame that both stacks have comes twice running, and is decoded once.
        decoded, ready, fetched = -1, 0, 0
        coming = _address(addresses, places[2 * cells[min(row + 1, end - 1) * stack + stack - 1]])
        for time in range(stack + sides - 1):
            for side in range(max(time - stack + 1, 0), min(time + 1, sides)):
                cell = np.int64(cells[(side * count + row) * stack + time - side])
                to = outs[side] + (row * stack + time - side) * part
                # The next row's base arrives a piece at a time, while this one's frames are made.
                prefetch_bytes(coming + fetched, size - fetched)
                fetched += _PREFETCHED
                if cell != decoded:
                    decoded, ready = cell, to if in_place else scratch + offset
                    wanted = part if in_place else size
                    _decode(ready - offset, table + 16 * cell, addresses, wanted, header, ranks)
                if streams:
                    stream_bytes(to, ready, part)
                elif to != ready:
                    copy_bytes(to, ready, part)
    fence()


@parallel(BUNDLE)
def _copy(first: int, last: int, job: int) -> None:
    source, places, to, targets, sizes = words(job, 5)
    for i in range(first, last):
        target = _address(to, at(targets, np.int64)[i])
        copy_bytes(target, _address(source, at(places, np.int64)[i]), at(sizes, np.int64)[i])
