"""The store's work before and after a compaction."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import BY_ERROR, EMPTY, MAGNITUDE, SALT, State
from .chance import random_word, top_bits
from .tree import refresh
from .update import sorted_keys


def by_lane(state: State, values: Tensor) -> Tensor:
    """A per-row array as an `[envs, slots]` view."""
    return values[: state.capacity].view(state.slots, state.envs).T


def ages(state: State) -> Tensor:
    return state.counts[:, None] - 1 - by_lane(state, state.keys) // state.envs


def row_random_bits(state: State) -> Tensor:
    """Each row's own 32 random bits."""
    return top_bits(random_word(state.counters[SALT], by_lane(state, state.keys)), 32)


def live(state: State) -> Tensor:
    if state.ring:
        return (by_lane(state, state.keys) >= 0) & (ages(state) < state.lengths[:, None])
    return torch.arange(state.slots, device=state.device) < state.lengths[:, None]


def rank(state: State, by: int | Tensor, recent: int, ranks: Tensor) -> None:
    if isinstance(by, Tensor):
        score = by.long()
    elif by == BY_ERROR:
        score = (by_lane(state, state.errors) & MAGNITUDE).long()
    else:
        score = row_random_bits(state) - 2**31
    age = ages(state)
    score = torch.where(age < recent, MAGNITUDE, score)
    ranks.copy_(score * 2**32 + (2**32 - 1 - age).clamp(min=0))


def rebuild_index_and_tree(state: State) -> None:
    gone = ~live(state)
    by_lane(state, state.keys).masked_fill_(gone, EMPTY)
    by_lane(state, state.errors).masked_fill_(gone, EMPTY)
    by_lane(state, state.masses).masked_fill_(gone, 0)
    state.settled.copy_(state.counts)
    if not state.ring:
        torch.sort(state.keys[:-1], out=(sorted_keys(state), state.index))
    refresh(state, None)
