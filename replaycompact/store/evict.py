"""Compacting the store to the rows that rank highest."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import Backend
from ..kernels.fading import Ranking
from ..kernels.on_torch.compact import ages, by_lane
from ..kernels.spans import Plan, Scores, Span
from ..kernels.state import State


def slots_for(share: float, slots: int) -> int:
    # 0.29 * 100 is a shade under 29.
    return min(math.floor(share * slots * (1 + 1e-12)), slots - 1)


def plan_for(kernels: Backend, state: State, by: Ranking, keep: int, recent: int) -> Plan:
    """The moves that leave each lane's best `keep` rows in its first slots.

    The ranks take the key index's memory, so `rebuild_index_and_tree` must always follow.
    """
    ranks = state.index.view(state.envs, state.slots)
    kernels.rank(state, by, recent, ranks)
    scores = Scores(Span.of(ranks), state.envs, state.slots, state.device, signed=True, infinity=0)
    return kernels.select(scores, keep, state.lengths, state.workspace)


def compact(kernels: Backend, state: State, by: Ranking, keep: int, recent: int) -> None:
    """Cut every lane to `keep` rows, or leave them all whole. A ring just forgets its oldest."""

    def shorten() -> None:
        state.lengths.clamp_(max=keep)

    def evict() -> None:
        if keep and not state.ring:
            plan = plan_for(kernels, state, by, keep, recent)
            state.journal.finish(lambda: move_rows(kernels, state, plan), shorten)
        else:
            shorten()

    state.journal.attempt(evict, lambda: kernels.rebuild_index_and_tree(state))


def move_rows(kernels: Backend, state: State, plan: Plan) -> None:
    """Copy each mover over its hole. The movers stay, so it is safe to repeat."""
    spans = [
        Span(array.data_ptr(), size, size * state.envs, size, (), array)
        for array, size in state.per_row().values()
    ]
    kernels.move(plan, spans, [False] * len(spans))


def trim(
    kernels: Backend,
    state: State,
    by: Ranking,
    recent: int,
    rows_that_fit: Callable[[Tensor], Tensor],
) -> int:
    """`RowStore.trim`. It sorts each lane, which `compact` avoids by giving all one length."""
    places = _places(kernels, state, by, recent)
    keep = rows_that_fit(places)
    if lost := int((state.lengths - keep).sum()):
        steps: list[Callable[[], object]] = []
        if not state.ring and state.slots > 1:
            plan = _plan(state, places < keep[:, None], keep)
            steps.append(lambda: move_rows(kernels, state, plan))
        steps += lambda: state.lengths.copy_(keep), lambda: kernels.rebuild_index_and_tree(state)
        state.journal.finish(*steps)
    return lost


def _places(kernels: Backend, state: State, by: Ranking, recent: int) -> Tensor:
    """Each row's place in its lane, from 0 for the best. No empty slot comes before a row."""
    empty = by_lane(state, state.keys) < 0
    if state.ring:
        return ages(state).masked_fill_(empty, state.slots)
    ranks = ranks_of(kernels, state, by, recent).masked_fill_(empty, -(2**63))
    order = ranks.argsort(dim=1, descending=True, stable=True)
    return ranks.scatter_(1, order, torch.arange(state.slots, device=state.device).expand_as(order))


def ranks_of(kernels: Backend, state: State, by: Ranking, recent: int) -> Tensor:
    ranks = torch.empty(state.envs, state.slots, dtype=torch.int64, device=state.device)
    kernels.rank(state, by, recent, ranks)
    return ranks


def _plan(state: State, kept: Tensor, keep: Tensor) -> Plan:
    """What `Backend.select` would give, if it took a `keep` for each lane."""
    below, pitch = torch.arange(state.slots, device=state.device) < keep[:, None], state.slots // 2
    sides = torch.stack([below & ~kept, kept & ~below], 1).to(torch.int8)
    pairs = sides.argsort(dim=2, descending=True, stable=True)[..., :pitch].int().reshape(-1)
    return Plan(pairs, sides[:, 0].sum(1, dtype=torch.int32), state.envs, state.slots, pitch, pitch)
