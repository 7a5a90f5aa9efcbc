"""Frames into records in one launch, and out again in one. `on_torch` says what each call does.

A program takes a whole frame, a tile of groups at a time, since where a word lies in a delta
depends on all the words before it.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ...kernels.on_triton.launch import Kernel, power_of_two
from ..pool import Part, Pool
from . import records, slabs
from .heap import Heap
from .slabs import Slabs
from .staging import Staging

_SHIFT, _OFFSET = tl.constexpr(slabs.SLAB_SHIFT), tl.constexpr(slabs.OFFSET_MASK)
_ALIGN = tl.constexpr(records.ALIGN)


def _tile(heap: Heap) -> int:
    """Groups at a time. A tile fills whole words of a delta's header."""
    return min(max(power_of_two(heap.form.groups), 32), 256)


def compress(pool: Pool, staging: Staging, heap: Heap, mask: Tensor | None) -> None:
    if pool.prepared is None:
        arrays = [pool.free, pool.room, pool.latest]
        arrays += staging.frames, staging.free, staging.room, staging.latest, staging.real
        arrays += heap.places, heap.sizes, heap.drift, heap.slabs.addresses, heap.queue, heap.room
        sizes = pool.envs, pool.cells, heap.extent.span, pool.stack, power_of_two(3 * pool.stack)
        pool.prepared = (*[array.data_ptr() for array in arrays], *sizes, *heap.form, _tile(heap))
    _compress((pool.envs,), pool.device, mask, *pool.prepared, warps=8)


def assemble(pool: Pool, heap: Heap, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
    sides, count, stack = cells.shape
    places = outs[0].data_ptr(), outs[-1].data_ptr()
    align = math.gcd(16, part.offset, part.run, *places)
    tables = heap.places.data_ptr(), heap.slabs.addresses.data_ptr()
    sizes = count, sides, stack, *heap.form[:2], *part, align, _tile(heap)
    _decompress((sides * count * stack,), pool.device, cells, *tables, *places, *sizes)


def copy(source: Slabs, places: Tensor, to: Slabs, targets: Tensor, sizes: Tensor) -> None:
    if len(sizes):
        tables = source.addresses.data_ptr(), to.addresses.data_ptr()
        _copy_records((len(sizes),), sizes.device, places, targets, sizes, *tables, 256, warps=2)


@triton.jit
def _array(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(TYPE))


@triton.jit
def _record(addresses: tl.tensor, place: tl.tensor) -> tl.tensor:
    """A pointer to its words."""
    address = tl.load(_array(addresses, tl.int64) + (place >> _SHIFT)) + (place & _OFFSET)
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), _ALIGN)


@triton.jit
def _staged(frames: tl.tensor, cell: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    address = frames + cell.to(tl.int64) * SIZE
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), _ALIGN)


@triton.jit
def _words(start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The numbers of the words in the groups from `start`, as `[TILE, 8]`."""
    return (start + tl.arange(0, TILE))[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def _ranks(changed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a tile of ones and zeros, the ones before each, and their number."""
    each = tl.sum(changed, 1)
    return (tl.cumsum(each, 0) - each)[:, None] + tl.cumsum(changed, 1) - changed, tl.sum(each, 0)


@triton.jit
def _count(
    frame: tl.tensor, base: tl.tensor, before: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The words that differ from the base, their groups, and those that differ from `before`."""
    changed, moved = tl.zeros((TILE, 8), tl.int32), tl.zeros((TILE, 8), tl.int32)
    groups = tl.zeros((TILE,), tl.int32)
    for start in range(0, SIZE // 32, TILE):
        word = _words(start, TILE)
        inside = word < SIZE // 4
        values = tl.load(frame + word, inside, other=0)
        unlike = (values != tl.load(base + word, inside, other=0)).to(tl.int32)
        changed += unlike
        groups += tl.max(unlike, 1)
        moved += (values != tl.load(before + word, inside, other=0)).to(tl.int32)
    return tl.sum(tl.sum(changed, 1), 0), tl.sum(groups, 0), tl.sum(tl.sum(moved, 1), 0)


@triton.jit
def _encode(
    to: tl.tensor,
    frame: tl.tensor,
    base: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    HEADER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tl.store(to, count)
    masks = (to + HEADER // 4 + count).to(tl.pointer_type(tl.uint8))
    words, groups = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in range(0, SIZE // 32, TILE):
        word = _words(start, TILE)
        values = tl.load(frame + word, word < SIZE // 4, other=0)
        changed = (values != tl.load(base + word, word < SIZE // 4, other=0)).to(tl.int32)
        ranks, found = _ranks(changed)
        tl.store(to + HEADER // 4 + words + ranks, values, changed != 0)
        mask = tl.sum(changed << tl.arange(0, 8)[None, :], 1)
        marked = (mask != 0).to(tl.int32)
        tl.store(masks + groups + tl.cumsum(marked, 0) - 1, mask.to(tl.uint8), mask != 0)
        bits = tl.sum(tl.reshape(marked, (TILE // 32, 32)) << tl.arange(0, 32)[None, :], 1)
        head = 1 + start // 32 + tl.arange(0, TILE // 32)
        tl.store(to + head, bits, head < HEADER // 4)
        words += found
        groups += tl.sum(marked, 0)
    padding = tl.arange(0, _ALIGN)
    tl.store(masks + groups + padding, 0, padding < (-(HEADER + 4 * count + groups) & (_ALIGN - 1)))


@Kernel
def _compress(
    mask: tl.tensor,
    free: tl.int64,
    rooms: tl.int64,
    latest: tl.int64,
    frames: tl.int64,
    spares: tl.int64,
    spare_rooms: tl.int64,
    stageds: tl.int64,
    reals: tl.int64,
    table: tl.int64,
    sizes: tl.int64,
    drifts: tl.int64,
    addresses: tl.int64,
    queue: tl.int64,
    heap_room: tl.int64,
    envs: tl.int64,
    lane_cells: tl.int64,
    span: tl.int64,
    STACK: tl.constexpr,
    KNOWN: tl.constexpr,
    SIZE: tl.constexpr,
    HEADER: tl.constexpr,
    LARGEST: tl.constexpr,
    PATIENCE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64)
    if mask is not None:  # noqa: SIM102, since the first is decided as it compiles
        if tl.load(mask + env) == 0:
            return
    staged = _array(stageds, tl.int32) + env * 2 * STACK
    spare = _array(spares, tl.int32) + env * 3 * STACK
    real, places = _array(reals, tl.int32), _array(table, tl.int64)
    next_base = places + 2 * (1 + envs * lane_cells + env)
    base, drift = tl.load(next_base), tl.load(_array(drifts, tl.int64) + env)
    room, top = tl.load(_array(rooms, tl.int32) + env), tl.full((), 2 * STACK, tl.int32)
    known = tl.arange(0, KNOWN)
    own, held = (1 + env * 3 * STACK + known).to(tl.int32), known >= 3 * STACK
    for i in range(2 * STACK):
        number = tl.load(staged + i)
        held |= (own == number) & (i >= STACK)
        if number == tl.load(spare + top - 1):
            top -= 1
            frame, old = _staged(frames, number, SIZE), _record(addresses, base)
            before = _staged(frames, tl.load(staged + i % STACK), SIZE)
            changed, groups, moved = _count(frame, old, before, SIZE, TILE)
            drift = tl.where(i >= STACK, tl.maximum(drift + changed - moved, 0), drift)
            size = tl.where(changed > 0, (HEADER + 4 * changed + groups + _ALIGN - 1) & -_ALIGN, 0)
            rebased = (size > LARGEST) | (drift > PATIENCE)
            taken, place = tl.where(rebased, SIZE, size).to(tl.int64), tl.zeros((), tl.int64)
            if taken > 0:
                tl.atomic_add(_array(heap_room, tl.int64) + 1, -taken, sem="relaxed")
                start = tl.atomic_add(_array(heap_room, tl.int64), -taken, sem="relaxed") - taken
                place = (tl.load(_array(queue, tl.int64) + start // span) << _SHIFT) + start % span
                to = _record(addresses, place)
                if rebased:
                    for first in range(0, SIZE // 32, TILE):
                        word = _words(first, TILE)
                        inside = word < SIZE // 4
                        tl.store(to + word, tl.load(frame + word, inside), inside)
                else:
                    _encode(to, frame, old, changed, SIZE, HEADER, TILE)
            base, drift = tl.where(rebased, place, base), tl.where(rebased, 0, drift)
            room -= 1
            cell = tl.load(_array(free, tl.int32) + env * lane_cells + room).to(tl.int64)
            tl.store(real + number, cell.to(tl.int32))
            tl.store(places + 2 * cell, base)
            tl.store(places + 2 * cell + 1, tl.where(rebased, 0, place))
            tl.store(_array(sizes, tl.int32) + cell, tl.where(rebased, 0, size))
        tl.debug_barrier()
    cells = tl.load(real + tl.load(staged + known, known < 2 * STACK, other=0))
    tl.store(_array(latest, tl.int32) + env * 2 * STACK + known, cells, known < 2 * STACK)
    tl.store(spare + tl.cumsum((~held).to(tl.int32), 0) - 1, own, ~held)
    tl.store(_array(spare_rooms, tl.int32) + env, 2 * STACK)
    tl.store(_array(rooms, tl.int32) + env, room)
    tl.store(next_base, base)
    tl.store(_array(drifts, tl.int64) + env, drift)


@Kernel
def _decompress(
    cells: tl.tensor,
    table: tl.int64,
    addresses: tl.int64,
    obs: tl.int64,
    after: tl.int64,
    count: tl.int64,
    SIDES: tl.constexpr,
    STACK: tl.constexpr,
    SIZE: tl.constexpr,
    HEADER: tl.constexpr,
    OFFSET: tl.constexpr,
    PART: tl.constexpr,
    RUN: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # A row's frames go to neighbouring programs, so their base comes from the cache.
    number = tl.program_id(0).to(tl.int64)
    row, side, j = number // (SIDES * STACK), number // STACK % SIDES, number % STACK
    cell = tl.load(cells + (side * count + row) * STACK + j).to(tl.int64)
    base = _record(addresses, tl.load(_array(table, tl.int64) + 2 * cell))
    delta = _record(addresses, tl.load(_array(table, tl.int64) + 2 * cell + 1))
    masks = (delta + HEADER // 4 + tl.load(delta)).to(tl.pointer_type(tl.uint8))
    to = tl.where(side == 0, obs, after) + row * STACK * PART + j * RUN
    words, groups = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in range(0, (OFFSET + PART + 31) // 32, TILE):
        group, word = start + tl.arange(0, TILE), _words(start, TILE)
        marked = tl.load(delta + 1 + group // 32, group < SIZE // 32, other=0) >> group % 32 & 1
        mask = tl.load(masks + groups + tl.cumsum(marked, 0) - 1, marked != 0, other=0)
        changed = mask.to(tl.int32)[:, None] >> tl.arange(0, 8)[None, :] & 1
        ranks, found = _ranks(changed)
        values = tl.load(delta + HEADER // 4 + words + ranks, changed != 0, other=0)
        values = tl.where(changed != 0, values, tl.load(base + word, word < SIZE // 4, other=0))
        words += found
        groups += tl.sum(marked, 0)
        if ALIGN >= 4:
            at = word - OFFSET // 4
            inside = (word >= OFFSET // 4) & (word < (OFFSET + PART) // 4)
            if RUN < PART:
                at = (at // (RUN // 4)).to(tl.int64) * (STACK * RUN // 4) + at % (RUN // 4)
            tl.store(tl.multiple_of(to.to(tl.pointer_type(tl.int32)), ALIGN) + at, values, inside)
        else:
            for byte in tl.static_range(4):
                at = 4 * word + (byte - OFFSET)
                inside = (at >= 0) & (at < PART)
                at = (at // RUN).to(tl.int64) * (STACK * RUN) + at % RUN
                tl.store(_array(to, tl.uint8) + at, (values >> 8 * byte).to(tl.uint8), inside)


@Kernel
def _copy_records(
    places: tl.tensor,
    targets: tl.tensor,
    sizes: tl.tensor,
    sources: tl.int64,
    addresses: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    source = _record(sources, tl.load(places + number))
    to = _record(addresses, tl.load(targets + number))
    words, start = tl.load(sizes + number) // _ALIGN * (_ALIGN // 4), tl.zeros((), tl.int64)
    while start < words:
        word = tl.multiple_of(start + tl.arange(0, BLOCK), BLOCK)
        tl.store(to + word, tl.load(source + word, word < words), word < words)
        start += BLOCK
