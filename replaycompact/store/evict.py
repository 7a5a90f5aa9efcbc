"""Choosing the rows that stay, and compacting the store to them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..compaction.targets import score_format
from ..kernels import Backend
from ..kernels.on_torch.compact import ordered
from ..kernels.spans import Plan, Scores, Span
from ..kernels.state import BY_ERROR, BY_RANDOM, State
from ..retention import KeepRandom, KeepTop, Retention, Rows
from .inputs import as_tensor
from .layout import Layout

# Scores that the ranking kernel works out itself, with no tensor in between.
_IN_KERNEL: dict[Any, int] = {KeepTop.score: BY_ERROR, KeepRandom.score: BY_RANDOM}


def slots_for(share: float, slots: int) -> int:
    # 0.29 * 100 is a shade under 29.
    return min(math.floor(share * slots * (1 + 1e-12)), slots - 1)


def scores_of(state: State, layout: Layout, policy: Retention) -> int | Tensor:
    """The policy's scores, in the form that `Backend.rank` takes."""
    if (known := _IN_KERNEL.get(getattr(policy.score, "__func__", None))) is not None:
        return known
    lead, name = (state.envs, state.slots), f"{type(policy).__name__}.score(rows)"
    rows = state.rows[: -state.row_bytes].view(state.slots, state.envs, -1).transpose(0, 1)
    with torch.no_grad():
        scores = as_tensor(name, policy.score(Rows(state, layout.nested(layout.views(rows), lead))))
    if scores.shape not in (lead, (*lead, 1)):
        raise ValueError(f"{name} has shape {list(scores.shape)}. Return [envs, slots]: {[*lead]}.")
    scores = scores.to(state.device).contiguous()
    values = ordered(Scores(Span.of(scores), *lead, state.device, *score_format(name, scores)))
    if scores.itemsize > 4:
        # The other half of a rank breaks ties by age, so wide scores give way to their places.
        values = torch.searchsorted(values.sort().values, values)
    return values.int()


def plan_for(kernels: Backend, state: State, by: int | Tensor, keep: int, recent: int) -> Plan:
    """The moves that leave each lane's best `keep` rows in its first slots.

    The ranks take the key index's memory, so `settle` must follow, whatever happens.
    """
    ranks = state.index.view(state.envs, state.slots)
    kernels.rank(state, by, recent, ranks)
    scores = Scores(Span.of(ranks), state.envs, state.slots, state.device, signed=True, infinity=0)
    return kernels.select(scores, keep, state.lengths, state.workspace)


def compact(kernels: Backend, state: State, by: int | Tensor, keep: int, recent: int) -> None:
    """Cut every lane to `keep` rows, or leave them all whole. A ring just forgets its oldest."""

    def shorten() -> None:
        state.lengths.clamp_(max=keep)

    def evict() -> None:
        if keep and not state.ring:
            plan = plan_for(kernels, state, by, keep, recent)
            state.journal.finish(lambda: move_rows(kernels, state, plan), shorten)
        else:
            shorten()

    state.journal.attempt(evict, lambda: kernels.settle(state))


def move_rows(kernels: Backend, state: State, plan: Plan) -> None:
    """Copy each mover over its hole. The movers stay, so it is safe to repeat."""
    spans = [
        Span(array.data_ptr(), size, size * state.envs, size, (), array)
        for array, size in state.per_row().values()
    ]
    kernels.move(plan, spans, [False] * len(spans))
