"""Ranking rows by runs of consecutive steps, and cutting each lane to what its frames allow."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import Backend
from ..kernels.on_torch.evict import ages, by_lane
from ..kernels.spans import Plan
from ..kernels.state import State
from ..retention import Retention
from ..store.evict import move_rows
from .options import SharedFrames

# Of the pool's margin over one frame a row, the rest is left for the episodes' first frames.
_MARGIN_FOR_RUNS = 0.75
_LEAST_MARGIN = 0.05
_LEAST_RUNS = 8  # to a lane, so that a policy has something to choose from


def run_length(frames: SharedFrames, n_step: int, policy: Retention, slots: int) -> int:
    """The shortest runs whose frames fit the pool, when the policy keeps them all apart."""
    if frames.frames_per_row >= 2 * frames.stack:
        return 1
    extra = (frames.stack + n_step - 1) * (policy.fraction - policy.recent)
    margin = max(frames.frames_per_row - 1, _LEAST_MARGIN) * _MARGIN_FOR_RUNS
    return max(1, min(math.ceil(extra / margin), slots // _LEAST_RUNS))


def best_of_runs(kernels: Backend, state: State, by: int | Tensor, run: int) -> Tensor:
    """For each row, the highest score in its run, in the form that `Backend.rank` takes.

    A policy's scores promise only an order, so their maximum means something and a mean does not.
    """
    scores = (_ranks(kernels, state, by, 0) >> 32).int()
    # Empty slots have negative keys, and so a run of their own.
    runs, slots = (by_lane(state, state.keys) // (state.envs * run)).sort()
    numbers = (runs != runs.roll(1, 1)).cumsum(1) % state.slots
    best = scores.scatter_reduce(1, numbers, scores.gather(1, slots), "amax", include_self=False)
    return scores.scatter_(1, slots, best.gather(1, numbers))


def places(kernels: Backend, state: State, by: int | Tensor, recent: int) -> Tensor:
    """Each row's place in its lane, from 0 for the best. No empty slot comes before a row."""
    empty = by_lane(state, state.keys) < 0
    if state.ring:
        return ages(state).masked_fill_(empty, state.slots)
    ranks = _ranks(kernels, state, by, recent).masked_fill_(empty, -(2**63))
    order = ranks.argsort(dim=1, descending=True, stable=True)
    return ranks.scatter_(1, order, torch.arange(state.slots, device=state.device).expand_as(order))


def _ranks(kernels: Backend, state: State, by: int | Tensor, recent: int) -> Tensor:
    ranks = torch.empty(state.envs, state.slots, dtype=torch.int64, device=state.device)
    kernels.rank(state, by, recent, ranks)
    return ranks


def cut(kernels: Backend, state: State, places: Tensor, keep: Tensor) -> None:
    """Leave each lane its own number of best rows, or leave them all whole."""
    steps: list[Callable[[], object]] = []
    if not state.ring and state.slots > 1:
        plan = _plan(state, places < keep[:, None], keep)
        steps.append(lambda: move_rows(kernels, state, plan))
    state.journal.finish(*steps, lambda: state.lengths.copy_(keep), lambda: kernels.settle(state))


def _plan(state: State, kept: Tensor, keep: Tensor) -> Plan:
    """What `Backend.select` would give, if it took a `keep` for each lane."""
    below, pitch = torch.arange(state.slots, device=state.device) < keep[:, None], state.slots // 2
    sides = torch.stack([below & ~kept, kept & ~below], 1).to(torch.int8)
    pairs = sides.argsort(dim=2, descending=True, stable=True)[..., :pitch].int().reshape(-1)
    return Plan(pairs, sides[:, 0].sum(1, dtype=torch.int32), state.envs, state.slots, pitch, pitch)
