"""Appending rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ..state import (
    EMPTY,
    INFINITY,
    MAGNITUDE,
    NO_ERROR,
    NONFINITE,
    ONE,
    OVERFLOWS,
    UNMEASURED,
    State,
    Write,
)
from .tree import mass_of, refresh
from .update import sorted_keys


def as_bytes(rows: Tensor, count: int) -> Tensor:
    """`count` rows as uint8 `[count, bytes]`; a view, if they are contiguous."""
    flat = rows.contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(count, rows.nbytes // count)


def write(state: State, write: Write) -> None:
    envs, steps, device = state.envs, write.steps or 1, state.device
    if not state.ring:
        sorted_keys(
            state
        )  # now, since memory taken during a capture is shared with its temporaries
    env = torch.arange(envs, device=device)[:, None]
    if write.order is None:
        order = torch.arange(1, steps + 1, device=device).expand(envs, steps)
    else:
        order = write.order.view(envs, steps).long()
    serial = state.counts[:, None] + order - 1
    slot = serial % state.slots if state.ring else state.lengths[:, None] + order - 1
    taken = (order > 0) & (slot < state.slots)
    state.counters[OVERFLOWS] += ((order > 0) & ~taken).sum()
    # Skipped rows land in the spare entry, which needs no boolean indexing.
    position = torch.where(taken, slot * envs + env, state.capacity).view(-1)

    peak = state.peak() if write.peaks is None else write.peaks
    errors = (torch.where(peak < 0, ONE, peak) | UNMEASURED).expand(envs, steps)
    if write.errors is not None:
        given = write.errors.view(torch.int32).view(envs, steps)
        finite = given & MAGNITUDE < INFINITY
        errors = torch.where(finite, given & MAGNITUDE, errors)
        state.counters[NONFINITE] += (taken & ~finite & (given != NO_ERROR)).sum()

    counts = state.counts + taken.sum(1)
    lengths = (state.lengths + taken.sum(1)).clamp(max=state.slots)

    sources = list(write.sources)
    if write.discount_column >= 0:
        sources[write.discount_column] = (~sources[write.discount_column]).float() * write.gamma
    # Copies, so that a step which is run late does not read what the caller has since changed.
    columns = [as_bytes(source, envs * steps).clone() for source in sources]

    def store() -> None:
        rows = state.rows.view(-1, state.row_bytes)
        for column, (offset, size) in zip(columns, state.columns, strict=True):
            rows[position, offset : offset + size] = column
        state.keys[position] = torch.where(taken, serial * envs + env, EMPTY).view(-1)
        state.errors[position] = torch.where(taken, errors, EMPTY).reshape(-1)
        state.masses[position] = torch.where(taken, mass_of(state, errors), 0).reshape(-1)
        state.counts.copy_(counts)
        state.lengths.copy_(lengths)
        refresh(state, position)

    state.journal.finish(store)
