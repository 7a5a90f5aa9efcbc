"""From keys to rows, and new errors for them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import DROPPED, EMPTY, INFINITY, MAGNITUDE, NONFINITE, State
from .tree import mass_of, refresh


def find(state: State, keys: Tensor) -> Tensor:
    if state.ring:
        position = keys % state.capacity
    else:
        env, serial = keys % state.envs, keys // state.envs
        position = (state.lengths[env] - state.counts[env] + serial) * state.envs + env
        if state.bound is not None:
            # A sorted copy of the keys stands in for the hash table, whose chains need a loop.
            known, places = state.bound
            at = torch.searchsorted(known, keys).clamp(max=state.capacity)
            position = torch.where(serial < state.settled[env], places[at], position)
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
    state.errors.scatter_reduce_(0, position, bits, "amax", include_self=False)
    state.masses[position] = torch.where(lands, mass_of(state, state.errors[position]), 0)
    refresh(state, position)
