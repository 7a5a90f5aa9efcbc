"""Copying the rows of one field, which every kernel that touches payload does alike."""

import math
from functools import lru_cache

import triton
import triton.language as tl

from ...base import versions
from .launch import cdiv

ROWS = 32  # to a program
_TILE = tl.constexpr(256)  # bytes of each row at a time: 16 lanes of 128 bits
_WHOLE = tl.constexpr(((0,),))


def stripes_for(tiles: int, widest: int) -> int:
    """How many programs share a tile of rows: enough that a few wide rows fill a GPU."""
    return max(1, min(cdiv(widest, 2 * _TILE.value), 2048 // tiles))


@lru_cache(maxsize=256)
def shapes_of(
    places: tuple[tuple[int, int], ...], row_bytes: int, misalignments: tuple[int, ...]
) -> tuple[tuple[int, int, int], ...]:
    """Each column's bytes, the alignment that its copies can count on, and its offset in a row."""
    pairs = zip(places, misalignments, strict=True)
    return tuple([(n, math.gcd(16, n, offset, row_bytes, at), offset) for (offset, n), at in pairs])


@versions.triton().constexpr_function
def unsigned(size: int) -> tl.dtype:
    return tl.dtype(f"uint{8 * int(size)}")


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
) -> None:
    """Copy rows of `BYTES` between two vectors of addresses, all multiples of `ALIGN`.

    Grid axis 1 stripes the rows. `RUNS[F]` is a strided row's `Span.run` and then its `Span.inner`.
    """
    SIZE: tl.constexpr = 4 if ALIGN >= 4 else ALIGN
    WORD: tl.constexpr = unsigned(SIZE)
    WORDS: tl.constexpr = BYTES // SIZE
    WIDTH: tl.constexpr = triton.next_power_of_2(WORDS if WORDS < _TILE // 4 else _TILE // 4)
    VECTOR: tl.constexpr = ALIGN // SIZE
    a = tl.multiple_of(to.to(tl.pointer_type(WORD)), ALIGN)[:, None]
    b = tl.multiple_of(source.to(tl.pointer_type(WORD)), ALIGN)[:, None]
    start = tl.program_id(1).to(tl.int64) * WIDTH
    while start < WORDS:
        word = tl.multiple_of(start + tl.arange(0, WIDTH), WIDTH)
        mask = live[:, None] & (word < WORDS)[None, :]
        offset = word
        if len(RUNS[F]) > 1:
            offset, rest = word % (RUNS[F][0] // SIZE), word // (RUNS[F][0] // SIZE)
            for axis in tl.static_range(1, len(RUNS[F]), 2):
                offset += rest % RUNS[F][axis] * (RUNS[F][axis + 1] // SIZE)
                rest //= RUNS[F][axis]
            offset = tl.max_contiguous(tl.multiple_of(offset, VECTOR), VECTOR)
        moved = tl.load(b + offset[None, :], mask)
        if EXCHANGE:
            evicted = tl.load(a + offset[None, :], mask)
            tl.debug_barrier()
            tl.store(b + offset[None, :], evicted, mask)
        tl.store(a + offset[None, :], moved, mask)
        start += tl.num_programs(1).to(tl.int64) * WIDTH
