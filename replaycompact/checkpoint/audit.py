"""What must hold of loaded numbers. Kernels take raw addresses and trust them all."""

from __future__ import annotations

import torch

from ..kernels import Backend
from ..kernels.state import BETA, DRAWS, HUGE, INFINITY, MAGNITUDE, OVERFLOWS, TINY, State
from . import live
from .snapshot import Snapshot


def lanes(snapshot: Snapshot, state: State) -> None:
    """Before any position is worked out from them."""
    counts, lengths, require = state.counts, state.lengths, snapshot.require
    require((counts >= 0) & (counts < 2**62 // state.envs), "a lane's count is out of range")
    require(
        (lengths >= 0) & (lengths <= counts.clamp(max=state.slots)),
        f"a lane's length is negative, or beyond its count or its {state.slots} slots",
    )
    require(state.counters[DRAWS:] >= 0, "a counter is negative")
    require(state.counters[OVERFLOWS] == 0, "its counters record rows that were lost")
    require(
        state.params.isfinite() & (state.params >= 0),
        "the priority's law is negative or not finite",
    )
    require(state.params[BETA] <= 1, "beta is above 1")


def rows(snapshot: Snapshot, state: State) -> None:
    """Before the key index and the tree are built from them."""
    require, envs = snapshot.require, state.envs
    every = torch.arange(envs, device=state.device)
    for block in live.blocks(state):
        # A slice holds whole slots, so its lanes need no division to find.
        env = every if isinstance(block, slice) else block % envs
        keys, counts = state.keys[block].view(-1, len(env)), state.counts[env]
        own = (keys.amin(0) >= 0) & (keys.amax(0) < counts * envs) & (keys.fmod(envs) == env)
        require(own, "a key is not of its lane")
        if state.ring:
            placed = keys.fmod(state.capacity) == _positions(state, block).view_as(keys)
            recent = keys.amin(0) >= (counts - state.lengths[env]) * envs
            require(placed & recent, "a key is out of place in the ring")
        require((state.errors[block] & MAGNITUDE).max() < INFINITY, "an error is NaN or infinite")
        least, most = state.masses[block].aminmax()
        require((least >= TINY) & (most <= HUGE), "a mass is not positive and finite")


def keys(snapshot: Snapshot, state: State, kernels: Backend) -> None:
    """Once the key index is built."""
    for block in live.blocks(state):
        found = kernels.find(state, state.keys[block])
        snapshot.require(found == _positions(state, block), "two rows have the same key")


def _positions(state: State, block: slice | torch.Tensor) -> torch.Tensor:
    if isinstance(block, slice):
        return torch.arange(block.start, block.stop, device=state.device)
    return block
