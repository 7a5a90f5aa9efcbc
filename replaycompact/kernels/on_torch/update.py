"""From keys to rows, and new errors for them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import DROPPED, EMPTY, INFINITY, MAGNITUDE, NONFINITE, State
from .tree import mass_of, refresh


def sorted_keys(state: State) -> Tensor:
    """The keys as of the last rebuild, in order. Their positions are in `state.index`.

    They stand in for the hash table, whose chains need a loop. A CUDA graph may hold a search of
    them, so they stay at one address, and are searched even before there is anything to find.
    """
    return state.workspace.take("sorted keys", state.capacity, torch.int64, state.device)


def find(state: State, keys: Tensor) -> Tensor:
    if state.ring:
        position = keys % state.capacity
    else:
        env, serial = keys % state.envs, keys // state.envs
        position = (state.lengths[env] - state.counts[env] + serial) * state.envs + env
        at = torch.searchsorted(sorted_keys(state), keys).clamp(max=state.capacity - 1)
        position = torch.where(serial < state.settled[env], state.index[at], position)
        position = position.clamp(0, state.capacity)
    return torch.where((state.keys[position] == keys) & (keys >= 0), position, -1)


def update(state: State, keys: Tensor, errors: Tensor) -> None:
    position = find(state, keys)
    bits = errors.view(torch.int32) & MAGNITUDE
    finite = bits < INFINITY
    state.counters[NONFINITE] += (~finite).sum()
    state.counters[DROPPED] += (finite & (position < 0)).sum()
    lands = finite & (position >= 0)
    position = torch.where(lands, position, state.capacity)
    bits = torch.where(lands, bits, EMPTY)

    def store() -> None:
        state.errors.scatter_reduce_(0, position, bits, "amax", include_self=False)
        state.masses[position] = torch.where(lands, mass_of(state, state.errors[position]), 0)
        refresh(state, position)

    state.journal.finish(store)
