"""Reading a lane's scores and listing its moves, which short and long lanes do alike."""

import triton
import triton.language as tl

from .launch import decode_unspecialized
from .rows import unsigned


@triton.jit
def open_lane(
    place: tl.tuple, lengths: tl.tensor, env: tl.tensor
) -> tuple[tuple[tl.tensor, tl.tensor], tl.tensor]:
    """A lane, as its address and stride, and its length."""
    length = decode_unspecialized(place[3])
    if lengths is not None:
        length = tl.maximum(tl.minimum(tl.load(lengths + env), length), 0)
    return (
        decode_unspecialized(place[0]) + env * decode_unspecialized(place[1]),
        decode_unspecialized(place[2]),
    ), length


@triton.jit
def load_scores(lane: tl.tuple, slot: tl.tensor, live: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Scores as unsigned integers of the same order.

    `FORM` is their bytes, then `Scores`' `signed`, `infinity` and `magnitude`, and last whether a
    lane's scores are contiguous.
    """
    SIZE: tl.constexpr = FORM[0]
    RAW: tl.constexpr = unsigned(SIZE)
    if FORM[4]:
        value = tl.load(lane[0].to(tl.pointer_type(RAW)) + slot, live, other=0)
    else:
        value = tl.load((lane[0] + slot * lane[1]).to(tl.pointer_type(RAW)), live, other=0)
    if SIZE < 4:
        value = value.to(tl.uint32)
    half = tl.full((), 1 << (8 * SIZE - 1), value.dtype)
    absolute, negative = value & (half - 1), value >= half
    if FORM[2] > 0:
        value = half + absolute
        if not FORM[3]:
            value = tl.where(negative, half - absolute, value)
        value = tl.where(absolute > FORM[2], 0, value)
    elif FORM[1]:
        value = tl.where(negative, half - absolute, value) if FORM[3] else value ^ half
    return value


@triton.jit
def block_of(BLOCK: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """`range(BLOCK)` as `[turns, warps, 32]`, so that each warp holds consecutive slots.

    A running sum then crosses between warps once, where in a flat block it does so at every turn.
    """
    EACH: tl.constexpr = BLOCK // WARPS
    turn, warp = tl.arange(0, EACH // 32)[:, None, None], tl.arange(0, WARPS)[None, :, None]
    return warp * EACH + turn * 32 + tl.arange(0, 32)[None, None, :]


@triton.jit
def _sum_before(values: tl.tensor) -> tl.tensor:
    """For each slot of a `block_of`, the sum over the slots before it."""
    turns = tl.sum(values, 2)
    warps = tl.sum(turns, 0)
    start = (tl.cumsum(warps, 0) - warps)[None, :] + tl.cumsum(turns, 0) - turns
    return start[:, :, None] + tl.cumsum(values, 2) - values


@triton.jit
def marks(above: tl.tensor, tied: tl.tensor) -> tl.tensor:
    """Which scores are above the threshold and which on it, in 16 bits each, for one shared sum."""
    return tl.where(above, 1, tl.where(tied, 1 << 16, 0))


@triton.jit
def list_moves(
    slot: tl.tensor,
    live: tl.tensor,
    mark: tl.tensor,
    earlier: tl.tuple,
    ties: tl.tensor,
    stay: tl.tensor,
    keep: tl.tensor,
    holes: tl.tensor,
    pitch: tl.tensor,
) -> None:
    """List the holes among a block of slots, and `pitch` entries further on, the movers.

    `earlier` counts the lane's scores above and on the threshold before this block. The lane's
    first `ties` on the threshold are kept, and `stay` of its kept rows lie below `keep`.
    """
    before = _sum_before(mark)
    tied_before = earlier[1] + (before >> 16)
    kept = (mark == 1) | ((mark > 1) & (tied_before < ties))
    kept_before = earlier[0] + (before & 0xFFFF) + tl.minimum(tied_before, ties)
    entry = tl.where(kept, pitch + kept_before - stay, slot - kept_before)
    moves = live & (kept == (slot >= keep))
    # Flat, or some versions of Triton spread a warp's stores along the wrong axis.
    SIZE: tl.constexpr = slot.numel
    tl.store(holes + entry.reshape(SIZE), slot.reshape(SIZE).to(tl.int32), moves.reshape(SIZE))
