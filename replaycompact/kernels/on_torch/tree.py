"""The tree of sums, peaks and lows."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import ALPHA, EPS, FLOOR, HUGE, MAGNITUDE, TINY, State


def fans(leaves: int) -> tuple[int, ...]:
    """Three wide levels, which a GPU block scans in one go each."""
    bits = max((leaves - 1).bit_length(), 4)
    top = (bits + 4) // 3
    middle = (bits - top + 1) // 2
    return 2 ** (bits - top - middle), 2**middle, 2**top


def mass_of(state: State, errors: Tensor) -> Tensor:
    error = (errors & MAGNITUDE).view(torch.float32).double()
    mass = (error.maximum(state.params[FLOOR]) + state.params[EPS]) ** state.params[ALPHA]
    return mass.clamp(TINY, HUGE).float()


def refresh(state: State, positions: Tensor | None) -> None:
    """Recompute the ancestors of `positions`, or every node, each from its children."""
    sums, peaks, lows = state.masses, state.errors, state.masses
    ends = [*state.levels[1:], len(state.sums)]
    for fan, start, end in zip(state.fans, state.levels, ends, strict=False):
        count = len(sums) // fan
        if positions is None or len(positions) >= count:
            nodes = torch.arange(count, device=state.device)
        else:
            nodes = positions // fan
        low = lows.view(-1, fan)[nodes]
        state.sums[start + nodes] = sums.view(-1, fan)[nodes].sum(1, dtype=torch.float64)
        state.peaks[start + nodes] = peaks.view(-1, fan)[nodes].amax(1)
        state.lows[start + nodes] = torch.where(low > TINY, low, HUGE).amin(1)
        sums, peaks, lows = state.sums[start:end], state.peaks[start:end], state.lows[start:end]
        positions = nodes
