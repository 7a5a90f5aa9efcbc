"""A compaction: ranking rows, choosing and moving those that stay, and rebuilding after it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..fading import DOUBLE_BIAS, DOUBLE_SHIFT, LOG_TERMS, POINT, RATE_POINT, Faded, Ranking
from ..spans import Plan, Scores, Span
from ..state import BY_ERROR, EMPTY, MAGNITUDE, POISONED, SALT, State
from ..workspace import Workspace
from .rows import random_word, refresh, sorted_keys, top_bits

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def select(scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace) -> Plan:
    values = ordered(scores)
    slot = torch.arange(scores.slots, device=scores.device)
    filled = slot < (scores.slots if lengths is None else lengths[: scores.envs, None])
    values = torch.where(filled, values, torch.iinfo(torch.int64).min)
    best = values.argsort(dim=1, descending=True, stable=True)[:, :keep]
    kept = torch.zeros_like(values, dtype=torch.int8).scatter_(1, best, 1)

    plan = Plan.empty(scores, keep, workspace)
    pairs = plan.pairs[: plan.envs * 2 * plan.pitch].view(plan.envs, 2, plan.pitch)
    holes = kept[:, :keep].argsort(dim=1, stable=True)
    movers = keep + kept[:, keep:].argsort(dim=1, descending=True, stable=True)
    pairs[:, 0, : plan.most] = holes[:, : plan.most]
    pairs[:, 1, : plan.most] = movers[:, : plan.most]
    plan.counts[: plan.envs] = kept[:, keep:].sum(1)
    return plan


def move(plan: Plan, spans: Sequence[Span], exchange: Sequence[bool]) -> None:
    holes, movers = plan.padded(0, plan.most)
    for span, both_ways in zip(spans, exchange, strict=True):
        words = _words(span, plan.envs, plan.slots)
        env = torch.arange(plan.envs, device=holes.device)[:, None]
        # `words` runs upwards in memory, which for a reversed NumPy axis is backwards.
        env = env.flip(0) if span.env_stride < 0 else env
        hole, mover = (plan.slots - 1 - s if span.slot_stride < 0 else s for s in (holes, movers))
        evicted = words[env, hole] if both_ways else None
        words[env, hole] = words[env, mover]
        if evicted is not None:
            words[env, mover] = evicted


def ordered(scores: Scores) -> Tensor:
    """The scores as int64 of the same order."""
    span, bits = scores.span, 8 * scores.span.run
    raw = _words(span, scores.envs, scores.slots).contiguous()
    raw = raw.view(-1).view(_WORDS[span.run]).view(scores.envs, scores.slots).long()
    raw = raw.flip([axis for axis, stride in enumerate(span[1:3]) if stride < 0])
    lowest = -(2 ** (bits - 1))
    if scores.infinity:
        size = raw & ~lowest
        value = size if scores.magnitude else torch.where(raw < 0, -size, size)
        return torch.where(size > scores.infinity, lowest, value)
    if not scores.signed:
        return raw ^ lowest
    return -1 - torch.where(raw < 0, raw, -raw) if scores.magnitude else raw


def _words(span: Span, envs: int, slots: int) -> Tensor:
    """The span's memory as `[envs, slots, ..., words]` integers."""
    low, high = span.bounds(envs, slots)
    if isinstance(span.owner, Tensor):
        storage = span.owner.untyped_storage()
    else:
        memory = (ctypes.c_char * (high - low)).from_address(low)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    offset = low - storage.data_ptr()
    word = math.gcd(8, span.alignment, offset)
    axes = [*span.axes(envs, slots), (span.run // word, word)]
    return torch.empty(0, dtype=_WORDS[word], device=storage.device).set_(
        storage, offset // word, [size for size, _ in axes], [abs(s) // word for _, s in axes]
    )


def by_lane(state: State, values: Tensor) -> Tensor:
    """A per-row array as an `[envs, slots]` view."""
    return values[: state.capacity].view(state.slots, state.envs).T


def ages(state: State) -> Tensor:
    """`[envs, slots]`: how many rows each row's lane has taken since it."""
    return state.counts[:, None] - 1 - by_lane(state, state.keys) // state.envs


def row_random_bits(state: State) -> Tensor:
    """Each row's own 32 random bits."""
    return top_bits(random_word(state.counters[SALT], by_lane(state, state.keys)), 32)


def live(state: State) -> Tensor:
    if state.ring:
        return (by_lane(state, state.keys) >= 0) & (ages(state) < state.lengths[:, None])
    return torch.arange(state.slots, device=state.device) < state.lengths[:, None]


def rank(state: State, by: Ranking, recent: int, ranks: Tensor) -> None:
    age = ages(state)
    if isinstance(by, Tensor):
        score = by.long()
    elif isinstance(by, Faded):
        lost = age.clamp(max=by.oldest).mul_(by.rate).bitwise_right_shift_(RATE_POINT)
        score = _log_score(state, by.by).sub_(lost).clamp_(min=-MAGNITUDE)
    elif by == BY_ERROR:
        score = (by_lane(state, state.errors) & MAGNITUDE).long()
    else:
        score = row_random_bits(state) - 2**31
    score = torch.where(by_lane(state, state.errors) == POISONED, -(2**31), score)
    score = torch.where(age < recent, MAGNITUDE, score)
    ranks.copy_(score * 2**32 + (2**32 - 1 - age).clamp(min=0))


def _log_score(state: State, by: int) -> Tensor:
    if by == BY_ERROR:
        return _log2((by_lane(state, state.errors) & MAGNITUDE).long())
    bits = (2**32 - row_random_bits(state)).double().view(torch.int64)
    return MAGNITUDE - _log2((bits >> DOUBLE_SHIFT) - DOUBLE_BIAS)


def _log2(bits: Tensor) -> Tensor:
    mantissa = bits & (2**POINT - 1)
    series = torch.full_like(mantissa, LOG_TERMS[0])
    for term in LOG_TERMS[1:]:
        series.mul_(mantissa).bitwise_right_shift_(POINT).add_(term)
    bulge = (2**POINT - mantissa).mul_(mantissa).bitwise_right_shift_(POINT)
    return bulge.mul_(series).bitwise_right_shift_(POINT).add_(bits)


def rebuild_index_and_tree(state: State) -> None:
    gone = ~live(state)
    by_lane(state, state.keys).masked_fill_(gone, EMPTY)
    by_lane(state, state.errors).masked_fill_(gone, EMPTY)
    by_lane(state, state.masses).masked_fill_(gone, 0)
    state.settled.copy_(state.counts)
    if not state.ring:
        torch.sort(state.keys[:-1], out=(sorted_keys(state), state.index))
    refresh(state, None)
