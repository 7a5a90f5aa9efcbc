"""Radix selection of each lane's threshold, and the pairing of holes with movers.

A short lane is one program's work, in one launch. A long one is cut into chunks, and then each
step that needs the whole lane's result is a launch: one for each byte of the scores, one to
count what is kept, and one to pair.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spans import Plan, Scores
from ..workspace import Workspace
from .launch import Kernel, cdiv, hide, reveal
from .rows import unsigned

SHORT_LANE = 16384  # slots
MANY_LANES = 256  # enough programs to fill a GPU, however long the lanes
BLOCK, WARPS = 2048, 8
CHUNKS = 1024  # to a lane, at most


def select(scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace) -> Plan:
    plan, span = Plan.empty(scores, keep, workspace), scores.span
    envs, slots, device = scores.envs, scores.slots, scores.device
    form = span.run, scores.signed, scores.infinity, scores.magnitude, span.slot_stride == span.run
    lanes = hide(*span[:3], slots), lengths, form
    pairing = keep, plan.pairs, plan.counts, plan.pitch
    if slots <= SHORT_LANE or envs >= MANY_LANES:
        block, warps = (BLOCK // 8, 1) if slots <= BLOCK // 4 else (BLOCK, WARPS)
        _whole_lane((envs,), device, *lanes, *pairing, block, warps=warps)
        return plan

    chunk = BLOCK * max(2, cdiv(slots, BLOCK * CHUNKS))
    grid = cdiv(slots, chunk), envs
    bins = workspace._take("bins", envs * span.run * 256, torch.int32, device).zero_()
    tallies = workspace._take("tallies", envs * grid[0] * 4, torch.int32, device)
    chunks = grid, device, *lanes, chunk, bins
    for digit in range(span.run):
        _chunk_histogram(*chunks, keep, digit, BLOCK, warps=WARPS)
    _chunk_tally(*chunks, tallies, keep, BLOCK, warps=WARPS)
    _chunk_pairs(*chunks, tallies, *pairing, BLOCK, CHUNKS, warps=WARPS)
    return plan


@triton.jit
def _open(
    place: tl.tuple, lengths: tl.tensor, env: tl.tensor
) -> tuple[tuple[tl.tensor, tl.tensor], tl.tensor]:
    """A lane, as its address and stride, and its length."""
    length = reveal(place[3])
    if lengths is not None:
        length = tl.maximum(tl.minimum(tl.load(lengths + env), length), 0)
    return (reveal(place[0]) + env * reveal(place[1]), reveal(place[2])), length


@triton.jit
def _load(lane: tl.tuple, slot: tl.tensor, live: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Scores as unsigned integers of the same order."""
    SIZE: tl.constexpr = FORM[0]
    RAW: tl.constexpr = unsigned(SIZE)
    if FORM[4]:
        value = tl.load(lane[0].to(tl.pointer_type(RAW)) + slot, live, other=0)
    else:
        value = tl.load((lane[0] + slot * lane[1]).to(tl.pointer_type(RAW)), live, other=0)
    if SIZE < 4:
        value = value.to(tl.uint32)
    half = tl.full((), 1 << (8 * SIZE - 1), value.dtype)
    bulk, negative = value & (half - 1), value >= half
    if FORM[2] > 0:
        value = half + bulk
        if not FORM[3]:
            value = tl.where(negative, half - bulk, value)
        value = tl.where(bulk > FORM[2], 0, value)
    elif FORM[1]:
        value = tl.where(negative, half - bulk, value) if FORM[3] else value ^ half
    return value


@triton.jit
def _no_digits(FORM: tl.constexpr) -> tl.tensor:
    return tl.zeros((), tl.uint64 if FORM[0] == 8 else tl.uint32)


@triton.jit
def _histogram(
    lane: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    found: tl.tensor,
    digit: tl.tensor,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Count the values of byte `digit`, from the top, among scores that begin with `found`."""
    shift = (8 * (FORM[0] - 1 - digit)).to(found.dtype)
    bins = tl.zeros((256,), tl.int32)
    while start < end:
        slot = start + tl.arange(0, BLOCK)
        value = _load(lane, slot, slot < end, FORM) >> shift
        running = (slot < end) & (value >> 8 == found)
        bins += tl.histogram((value & 255).to(tl.int32), 256, mask=running)
        start += BLOCK
    return bins


@triton.jit
def _pick(bins: tl.tensor, found: tl.tensor, need: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add the next byte of the `need`-th largest score to `found`, and rank it among its like."""
    at_least = tl.sum(bins) - tl.cumsum(bins, 0) + bins
    byte = tl.maximum(tl.sum((at_least >= need).to(tl.int32)) - 1, 0)
    need -= tl.sum(tl.where(tl.arange(0, 256) > byte, bins, 0))
    return found << 8 | byte.to(found.dtype), need


@triton.jit
def _replay(
    bins: tl.tensor, env: tl.tensor, keep: tl.tensor, digits: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What the first `digits` launches found. Every program works it out, so none must wait."""
    found, need, digit = _no_digits(FORM), keep.to(tl.int32), tl.zeros((), tl.int32)
    while digit < digits:
        counted = tl.load(bins + (env * FORM[0] + digit) * 256 + tl.arange(0, 256))
        found, need = _pick(counted, found, need)
        digit += 1
    return found, need


@triton.jit
def _tally(
    lane: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """How many scores lie above the threshold, and how many on it."""
    above, tied = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    while start < end:
        slot = start + tl.arange(0, BLOCK)
        value = _load(lane, slot, slot < end, FORM)
        above += ((slot < end) & (value > threshold)).to(tl.int32)
        tied += ((slot < end) & (value == threshold)).to(tl.int32)
        start += BLOCK
    return tl.sum(above), tl.sum(tied)


@triton.jit
def _pair(
    lane: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    ties: tl.tensor,
    above: tl.tensor,
    tied: tl.tensor,
    stay: tl.tensor,
    keep: tl.tensor,
    holes: tl.tensor,
    pitch: tl.tensor,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List holes and movers. `above` and `tied` count the slots before `start`; the first `ties`
    on the threshold are kept; and `stay` kept rows lie below `keep`."""
    while start < end:
        slot = start + tl.arange(0, BLOCK)
        live = slot < end
        value = _load(lane, slot, live, FORM)
        # Both running counts share one scan, in 16 bits each.
        mark = tl.where(live & (value > threshold), 1, 0)
        mark += tl.where(live & (value == threshold), 1 << 16, 0)
        before = tl.cumsum(mark, 0) - mark
        tied_before = tied + (before >> 16)
        kept = (mark == 1) | ((mark > 1) & (tied_before < ties))
        kept_before = above + (before & 0xFFFF) + tl.minimum(tied_before, ties)
        entry = tl.where(kept, pitch + kept_before - stay, slot - kept_before)
        tl.store(holes + entry, slot.to(tl.int32), live & (kept == (slot >= keep)))
        total = tl.sum(mark)
        above += total & 0xFFFF
        tied += total >> 16
        start += BLOCK


@Kernel
def _whole_lane(
    place: tl.tuple,
    lengths: tl.tensor,
    FORM: tl.constexpr,
    keep: tl.int64,
    pairs: tl.tensor,
    counts: tl.tensor,
    pitch: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64)
    lane, length = _open(place, lengths, env)
    start, none = tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    moves = none
    if length > keep:
        found, need, digit = _no_digits(FORM), keep.to(tl.int32), none
        while digit < FORM[0]:
            bins = _histogram(lane, start, length, found, digit, FORM, BLOCK)
            found, need = _pick(bins, found, need)
            digit += 1
        above, tied = _tally(lane, start, keep, found, FORM, BLOCK)
        stay = above + tl.minimum(tied, need)
        holes = pairs + 2 * env * pitch
        _pair(lane, start, length, found, need, none, none, stay, keep, holes, pitch, FORM, BLOCK)
        moves = keep.to(tl.int32) - stay
    tl.store(counts + env, moves)


@Kernel
def _chunk_histogram(
    place: tl.tuple,
    lengths: tl.tensor,
    FORM: tl.constexpr,
    chunk: tl.int64,
    bins: tl.tensor,
    keep: tl.int64,
    digit: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    env, start = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * chunk
    lane, length = _open(place, lengths, env)
    found, _ = _replay(bins, env, keep, digit, FORM)
    counted = _histogram(lane, start, tl.minimum(start + chunk, length), found, digit, FORM, BLOCK)
    totals = bins + (env * FORM[0] + digit) * 256 + tl.arange(0, 256)
    tl.atomic_add(totals, counted, counted > 0, sem="relaxed")


@Kernel
def _chunk_tally(
    place: tl.tuple,
    lengths: tl.tensor,
    FORM: tl.constexpr,
    chunk: tl.int64,
    bins: tl.tensor,
    tallies: tl.tensor,
    keep: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A chunk's four tallies: above and on the threshold, below `keep` and from there on."""
    env, start = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * chunk
    lane, length = _open(place, lengths, env)
    threshold, _ = _replay(bins, env, keep, FORM[0], FORM)
    end = tl.minimum(start + chunk, length)
    out = tallies + 4 * (env * tl.num_programs(0) + tl.program_id(0))
    above, tied = _tally(lane, start, tl.minimum(end, keep), threshold, FORM, BLOCK)
    tl.store(out, above)
    tl.store(out + 1, tied)
    above, tied = _tally(lane, tl.maximum(start, keep), end, threshold, FORM, BLOCK)
    tl.store(out + 2, above)
    tl.store(out + 3, tied)


@Kernel
def _chunk_pairs(
    place: tl.tuple,
    lengths: tl.tensor,
    FORM: tl.constexpr,
    chunk: tl.int64,
    bins: tl.tensor,
    tallies: tl.tensor,
    keep: tl.int64,
    pairs: tl.tensor,
    counts: tl.tensor,
    pitch: tl.int64,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    env, start = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * chunk
    lane, length = _open(place, lengths, env)
    moves = tl.zeros((), tl.int32)
    if length > keep:
        threshold, ties = _replay(bins, env, keep, FORM[0], FORM)
        other = tl.arange(0, CHUNKS)
        row, real = tallies + 4 * (env * tl.num_programs(0) + other), other < tl.num_programs(0)
        front_above, front_tied = tl.load(row, real, other=0), tl.load(row + 1, real, other=0)
        stay = tl.sum(front_above) + tl.minimum(tl.sum(front_tied), ties)
        earlier = other < tl.program_id(0)
        above = tl.sum(tl.where(earlier, front_above + tl.load(row + 2, real, other=0), 0))
        tied = tl.sum(tl.where(earlier, front_tied + tl.load(row + 3, real, other=0), 0))
        end, holes = tl.minimum(start + chunk, length), pairs + 2 * env * pitch
        _pair(lane, start, end, threshold, ties, above, tied, stay, keep, holes, pitch, FORM, BLOCK)
        moves = keep.to(tl.int32) - stay
    tl.store(counts + env, moves, tl.program_id(0) == 0)
