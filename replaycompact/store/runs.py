"""Ranking consecutive rows together, so that a compaction keeps or evicts them together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kernels.on_torch.compact import by_lane
from ..kernels.state import State


def of_length(state: State, scores: Tensor, length: int) -> Tensor:
    """Give each row the score of its run. Each lane's rows are counted off from its first ever."""
    # Empty slots have negative keys, and so a run of their own.
    runs, slots = (by_lane(state, state.keys) // (state.envs * length)).sort()
    return _best(state, scores, slots, runs != runs.roll(1, 1))


def of_episodes(state: State, scores: Tensor, ends: Tensor, *, repeated: bool) -> Tensor:
    """Give each row the score of its episode, or of as much of it as has no gap.

    Args:
        ends: bool `[envs, slots]`: whether the row holds an episode's end.
        repeated: Whether several consecutive rows may hold one end, as n-step rows do.
    """
    serials, slots = (by_lane(state, state.keys) // state.envs).sort()
    ends = ends.gather(1, slots)
    after_end = ends.roll(1, 1) & ~ends if repeated else ends.roll(1, 1)
    after_gap = (serials != serials.roll(1, 1) + 1) | (serials == 0)
    return _best(state, scores, slots, after_end | after_gap)


def episode_ends(fields: Mapping[str, Any]) -> Tensor:
    ends: Tensor = fields["terminated"] | fields["truncated"]
    return ends.view(*ends.shape[:2], -1).any(2)


def _best(state: State, scores: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
    """A policy's scores promise only an order, so their maximum means something, unlike a mean.

    Args:
        scores: int64 `[envs, slots]`, within the range of int32.
        slots: Each lane's slots, with those of a run side by side.
        starts: Which of those begin a run.
    """
    # An unmeasured row has only inherited its error, so any measured one outranks it. The bit that
    # says so is lost in the conversion to int32.
    measured = by_lane(state, state.errors) >= 0
    claims = scores.add(measured, alpha=2**32).gather(1, slots)
    numbers = starts.cumsum(1) % state.slots
    best = claims.scatter_reduce(1, numbers, claims, "amax", include_self=False)
    out = torch.empty(scores.shape, dtype=torch.int32, device=state.device)
    return out.scatter_(1, slots, best.gather(1, numbers).int())
