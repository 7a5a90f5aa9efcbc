"""Stratified draws by descent of the tree."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..state import BETA, DRAWS, MARGIN, SEED, SHUFFLE_ROUNDS, State
from .chance import random_word, shuffled, top_bits
from .write import as_bytes


def sample(
    state: State, columns: Sequence[Tensor], weight: Tensor, key: Tensor, beta: float
) -> None:
    size = len(key)
    position = _draw(state, size)
    rows = state.rows.view(-1, state.row_bytes)[position]
    for column, (offset, width) in zip(columns, state.columns, strict=True):
        as_bytes(column, size).copy_(rows[:, offset : offset + width])
    key.copy_(state.keys[position])
    mass = state.masses[position].double()
    low = state.lows[state.levels[-1] :].amin() if state.by_buffer else mass.amin()
    weight.copy_((low / mass).clamp(max=1) ** (state.params[BETA] if beta < 0 else beta))
    state.counters[DRAWS] += 1


def _draw(state: State, size: int) -> Tensor:
    stream = random_word(state.counters[SEED], state.counters[DRAWS])
    words = random_word(stream, SHUFFLE_ROUNDS + torch.arange(size, device=state.device))
    share = (shuffled(stream, size) + top_bits(words, 53).double() * 2.0**-53) / size
    target = share[:, None] * state.sums[state.levels[-1] :].sum()
    node = torch.zeros(size, dtype=torch.int64, device=state.device)
    levels = [state.masses, *(state.sums[start:] for start in state.levels)]
    for fan, level in zip(reversed(state.fans), reversed(levels), strict=True):
        child = torch.arange(fan, device=state.device)
        masses = level[node[:, None] * fan + child].double()
        upto = masses.cumsum(1)
        margin = upto[:, -1:] * MARGIN
        # A GPU's scan need not be monotone, so the child is the last real one that starts at
        # or below the target, and the first real one if none does.
        real = masses > margin
        before = upto - masses
        chosen = torch.where(real & (before <= target), child, -1).amax(1, keepdim=True)
        first = torch.where(real, child, fan - 1).amin(1, keepdim=True)
        chosen = chosen.maximum(first)
        target = target - before.gather(1, chosen)
        node = node * fan + chosen[:, 0]
    return node.clamp(max=state.capacity)
