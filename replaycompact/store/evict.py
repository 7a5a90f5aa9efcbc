"""Choosing the rows that stay, and compacting the store to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.inputs import as_tensor
from ..compaction.targets import score_format
from ..kernels import Backend
from ..kernels.on_torch.compact import ages, by_lane, ordered
from ..kernels.spans import Plan, Scores, Span
from ..kernels.state import BY_ERROR, BY_RANDOM, State
from ..retention import KeepRandom, KeepTop, Retention, Rows, half_life_of
from .layout import Layout

# Scores that the ranking kernel works out itself, with no tensor in between.
_IN_KERNEL: dict[Any, int] = {KeepTop.score: BY_ERROR, KeepRandom.score: BY_RANDOM}


def slots_for(share: float, slots: int) -> int:
    # 0.29 * 100 is a shade under 29.
    return min(math.floor(share * slots * (1 + 1e-12)), slots - 1)


def fields_of(state: State, layout: Layout) -> Mapping[str, Any]:
    """The stored fields, as `[envs, slots, ...]` views."""
    rows = state.rows[: -state.row_bytes].view(state.slots, state.envs, -1).transpose(0, 1)
    return layout.nested(layout.views(rows), (state.envs, state.slots))


def scores_of(state: State, layout: Layout, policy: Retention) -> int | Tensor:
    """The policy's scores, in the form that `Backend.rank` takes."""
    if (
        half_life_of(policy) is None
        and (known := _IN_KERNEL.get(getattr(policy.score, "__func__", None))) is not None
    ):
        return known
    lead, name = (state.envs, state.slots), f"{type(policy).__name__}.score(rows)"
    with torch.no_grad():
        scores = as_tensor(name, policy.score(Rows(state, fields_of(state, layout))))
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

    The ranks take the key index's memory, so `rebuild_index_and_tree` must always follow.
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
    by: int | Tensor,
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


def _places(kernels: Backend, state: State, by: int | Tensor, recent: int) -> Tensor:
    """Each row's place in its lane, from 0 for the best. No empty slot comes before a row."""
    empty = by_lane(state, state.keys) < 0
    if state.ring:
        return ages(state).masked_fill_(empty, state.slots)
    ranks = ranks_of(kernels, state, by, recent).masked_fill_(empty, -(2**63))
    order = ranks.argsort(dim=1, descending=True, stable=True)
    return ranks.scatter_(1, order, torch.arange(state.slots, device=state.device).expand_as(order))


def ranks_of(kernels: Backend, state: State, by: int | Tensor, recent: int) -> Tensor:
    ranks = torch.empty(state.envs, state.slots, dtype=torch.int64, device=state.device)
    kernels.rank(state, by, recent, ranks)
    return ranks


def _plan(state: State, kept: Tensor, keep: Tensor) -> Plan:
    """What `Backend.select` would give, if it took a `keep` for each lane."""
    below, pitch = torch.arange(state.slots, device=state.device) < keep[:, None], state.slots // 2
    sides = torch.stack([below & ~kept, kept & ~below], 1).to(torch.int8)
    pairs = sides.argsort(dim=2, descending=True, stable=True)[..., :pitch].int().reshape(-1)
    return Plan(pairs, sides[:, 0].sum(1, dtype=torch.int32), state.envs, state.slots, pitch, pitch)
