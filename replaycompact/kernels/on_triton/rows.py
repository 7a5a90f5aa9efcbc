"""Copying rows, which every kernel that touches payload does alike."""

import triton
import triton.language as tl

from ...base import versions
from .launch import cdiv

ROWS = 32  # to a program
_TILE = tl.constexpr(256)  # bytes of each row at a time: 16 lanes of 128 bits
_TOGETHER = tl.constexpr(8)  # fields whose tiles are held in registers at once
_WHOLE = tl.constexpr(((0,),))


def stripes_for(tiles: int, widest: int) -> int:
    """How many programs share a tile of rows: enough that a few wide rows fill a GPU."""
    return max(1, min(cdiv(widest, 2 * _TILE.value), 2048 // tiles))


@versions.triton().constexpr_function
def unsigned(size: int) -> tl.dtype:
    return tl.dtype(f"uint{8 * int(size)}")


@versions.triton().constexpr_function
def _word_bytes(align: int) -> int:
    return min(int(align), 4)


@versions.triton().constexpr_function
def _tile_words(size: int, align: int) -> int:
    return triton.next_power_of_2(min(int(size) // min(int(align), 4), _TILE.value // 4))


@triton.jit
def _tile(
    rows: tl.tensor,
    live: tl.tensor,
    number: tl.tensor,
    BYTES: tl.constexpr,
    ALIGN: tl.constexpr,
    RUNS: tl.constexpr,
    F: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to that tile of the rows at these addresses, and which of them are real.

    `RUNS[F]` is a strided row's `Span.run` and then its `Span.inner`.
    """
    SIZE: tl.constexpr = _word_bytes(ALIGN)
    WIDTH: tl.constexpr = _tile_words(BYTES, ALIGN)
    VECTOR: tl.constexpr = ALIGN // SIZE
    first = tl.multiple_of(rows.to(tl.pointer_type(unsigned(SIZE))), ALIGN)[:, None]
    word = tl.multiple_of(number.to(tl.int64) * WIDTH + tl.arange(0, WIDTH), WIDTH)
    offset = word
    if len(RUNS[F]) > 1:
        offset, rest = word % (RUNS[F][0] // SIZE), word // (RUNS[F][0] // SIZE)
        for axis in tl.static_range(1, len(RUNS[F]), 2):
            offset += rest % RUNS[F][axis] * (RUNS[F][axis + 1] // SIZE)
            rest //= RUNS[F][axis]
        offset = tl.max_contiguous(tl.multiple_of(offset, VECTOR), VECTOR)
    return first + offset[None, :], live[:, None] & (word < BYTES // SIZE)[None, :]


@triton.jit
def copy_rows(
    to: tl.tensor,
    source: tl.tensor,
    live: tl.tensor,
    BYTES: tl.constexpr,
    ALIGN: tl.constexpr,
    EXCHANGE: tl.constexpr = False,
    RUNS: tl.constexpr = _WHOLE,
    F: tl.constexpr = 0,
    DONE: tl.constexpr = 0,
) -> None:
    """Copy rows of `BYTES` between two vectors of addresses, all multiples of `ALIGN`.

    Grid axis 1 stripes the rows. Each program has already copied `DONE` of its tiles.
    """
    WIDTH: tl.constexpr = _tile_words(BYTES, ALIGN) * _word_bytes(ALIGN)
    if DONE * WIDTH < BYTES:
        number = tl.program_id(1).to(tl.int64) + DONE * tl.num_programs(1)
        while number * WIDTH < BYTES:
            a, mask = _tile(to, live, number, BYTES, ALIGN, RUNS, F)
            b, _ = _tile(source, live, number, BYTES, ALIGN, RUNS, F)
            moved = tl.load(b, mask)
            if EXCHANGE:
                evicted = tl.load(a, mask)
                tl.debug_barrier()
                tl.store(b, evicted, mask)
            tl.store(a, moved, mask)
            number += tl.num_programs(1)


@triton.jit
def copy_fields(
    to: tl.tuple,
    source: tl.tuple,
    live: tl.tensor,
    SHAPES: tl.constexpr,
    RUNS: tl.constexpr = _WHOLE,
    MOVING: tl.constexpr = False,
) -> None:
    """`copy_rows` for several fields. `SHAPES` has each one's bytes and alignment, and if `MOVING`,
    whether to exchange it; only then does each have its `RUNS`.

    The compiler moves no load past a store, so fields that were copied in turn would each wait for
    memory. Here the first tiles of several are all loaded before any is stored.
    """
    stripe = tl.program_id(1)
    for first in tl.static_range(0, len(to), _TOGETHER):
        stores: tl.tuple = ()
        for f in tl.static_range(first, first + _TOGETHER):
            if f < len(to):
                a, mask = _tile(to[f], live, stripe, SHAPES[f][0], SHAPES[f][1], RUNS, f * MOVING)
                b, _ = _tile(source[f], live, stripe, SHAPES[f][0], SHAPES[f][1], RUNS, f * MOVING)
                stores += (a, tl.load(b, mask), mask)
                if SHAPES[f][2] * MOVING:
                    stores += (b, tl.load(a, mask), mask)
        if MOVING:
            tl.debug_barrier()
        for i in tl.static_range(0, len(stores), 3):
            tl.store(stores[i], stores[i + 1], stores[i + 2])
    for f in tl.static_range(len(to)):
        copy_rows(
            to[f],
            source[f],
            live,
            SHAPES[f][0],
            SHAPES[f][1],
            SHAPES[f][2] * MOVING,
            RUNS,
            f * MOVING,
            1,
        )
