"""Giving each row the best score of its run."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import State
from .compact import by_lane


def best_of_runs(state: State, scores: Tensor, length: int) -> Tensor:
    # Empty slots have negative keys, and so a run of their own.
    runs, slots = (by_lane(state, state.keys) // (state.envs * length)).sort()
    return best_of_groups(state, scores, slots, runs != runs.roll(1, 1))


def best_of_groups(state: State, scores: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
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
