"""Radix selection in lanes that are too long for one program, and so are cut into chunks.

Each step that needs the whole lane's result is a launch: one for each byte of the scores, one to
count what is kept, and one to pair holes with movers.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...base import versions
from ..spans import Plan, Scores
from ..workspace import Workspace
from .launch import Kernel, cdiv
from .scores import block_of, list_moves, load_scores, marks, open_lane

BLOCK, WARPS = 2048, 8
CHUNKS = 1024  # to a lane, at most
_MASKS = tl.constexpr(versions.triton().masks_histograms)


def select_long(
    scores: Scores, lanes: tuple[Any, ...], keep: int, plan: Plan, workspace: Workspace
) -> None:
    envs, device, digits = scores.envs, scores.device, scores.span.run
    chunk = BLOCK * max(2, cdiv(scores.slots, BLOCK * CHUNKS))
    grid = envs, cdiv(scores.slots, chunk)
    bins = workspace.take("bins", envs * digits * 256, torch.int32, device).zero_()
    tallies = workspace.take("tallies", envs * grid[1] * 4, torch.int32, device)
    chunks = *lanes, chunk, bins
    for digit in range(digits):
        _chunk_histogram(grid, device, *chunks, keep, digit, BLOCK, warps=WARPS)
    _chunk_tally(grid, device, *chunks, tallies, keep, BLOCK, warps=WARPS)
    pairs = plan.pairs, plan.counts, plan.pitch
    _chunk_pairs(grid, device, *chunks, tallies, keep, *pairs, BLOCK, WARPS, CHUNKS, warps=WARPS)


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
        value = load_scores(lane, slot, slot < end, FORM) >> shift
        running = (slot < end) & (value >> 8 == found)
        if _MASKS:
            bins += tl.histogram((value & 255).to(tl.int32), 256, mask=running)
        else:  # the other scores count as 0, the one bin whose size `_pick` never needs
            bins += tl.histogram(tl.where(running, value & 255, 0).to(tl.int32), 256)
        start += BLOCK
    return bins


@triton.jit
def _pick(bins: tl.tensor, found: tl.tensor, need: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add the next byte of the `need`-th largest score to `found`, and give its rank among ties."""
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
        value = load_scores(lane, slot, slot < end, FORM)
        above += ((slot < end) & (value > threshold)).to(tl.int32)
        tied += ((slot < end) & (value == threshold)).to(tl.int32)
        start += BLOCK
    return tl.sum(above), tl.sum(tied)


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
    env, start = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * chunk
    lane, length = open_lane(place, lengths, env)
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
    env, start = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * chunk
    lane, length = open_lane(place, lengths, env)
    threshold, _ = _replay(bins, env, keep, FORM[0], FORM)
    end = tl.minimum(start + chunk, length)
    out = tallies + 4 * (env * tl.num_programs(1) + tl.program_id(1))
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
    WARPS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    env, start = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * chunk
    lane, length = open_lane(place, lengths, env)
    moves = tl.zeros((), tl.int32)
    if length > keep:
        threshold, ties = _replay(bins, env, keep, FORM[0], FORM)
        other = tl.arange(0, CHUNKS)
        row, real = tallies + 4 * (env * tl.num_programs(1) + other), other < tl.num_programs(1)
        front_above, front_tied = tl.load(row, real, other=0), tl.load(row + 1, real, other=0)
        stay = tl.sum(front_above) + tl.minimum(tl.sum(front_tied), ties)
        earlier = other < tl.program_id(1)
        above = tl.sum(tl.where(earlier, front_above + tl.load(row + 2, real, other=0), 0))
        tied = tl.sum(tl.where(earlier, front_tied + tl.load(row + 3, real, other=0), 0))
        end, holes = tl.minimum(start + chunk, length), pairs + 2 * env * pitch
        while start < end:
            slot = start + block_of(BLOCK, WARPS)
            value, live = load_scores(lane, slot, slot < end, FORM), slot < end
            mark = marks(live & (value > threshold), live & (value == threshold))
            list_moves(slot, live, mark, (above, tied), ties, stay, keep, holes, pitch)
            total = tl.sum(mark)
            above += total & 0xFFFF
            tied += total >> 16
            start += BLOCK
        moves = keep.to(tl.int32) - stay
    tl.store(counts + env, moves, tl.program_id(1) == 0)
