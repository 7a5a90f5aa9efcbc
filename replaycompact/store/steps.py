"""Writing many steps at once, with the result of writing them one by one."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.state import EMPTY, INFINITY, MAGNITUDE, State, Write
from .protocols import Run


def stretch(state: State, write: Write, start: int, stop: int, *, wraps: bool) -> Write:
    """Steps `start` to `stop` of a write whose `order` is a mask. They must fit their lanes.

    Args:
        wraps: Whether they may replace rows of a ring.
    """
    write = write.part(start, stop)
    errors, mask, peaks = write.errors, write.order, None
    order = None if mask is None else (mask.cumsum(1, dtype=torch.int32) * mask).contiguous()
    if stop - start > 1 and (wraps or errors is not None):
        peaks = _peaks(state, stop - start, errors, order, wraps)
    if write.peaks is not None:  # errors that are stored elsewhere, as in other shards
        peaks = write.peaks.maximum(state.peak() if peaks is None else peaks)
    return write._replace(order=order, peaks=peaks)


def run_as_write(state: State, run: Run, *, wraps: bool) -> Write:
    """A collector's run as one write. Its rows must fit their lanes."""
    write = stretch(state, run.rows, 0, len(run.first_column), wraps=wraps)
    if write.peaks is None:
        return write
    # Rows that one step finishes are stored together, so none inherits from another.
    return write._replace(peaks=write.peaks.index_select(0, run.first_column))


def next_places(state: State, rows: Write) -> tuple[int, int, int]:
    """How many of each lane's `rows` one write can take, with the result of taking them singly.

    Also the most that any lane has, and how long that write makes the longest lane. On a GPU,
    this waits.
    """
    assert rows.order is not None
    # At these sizes NumPy's calls cost a fraction of torch's.
    lengths, order = _on_host(state.lengths)[:, None], _on_host(rows.order)
    after = lengths + order
    places = last = _largest(order)
    if (longest := _largest(after)) > state.slots:
        places = int(order[after > state.slots].min()) - 1
    if places > 1 and rows.errors is not None:
        measured = np.count_nonzero(np.isfinite(_on_host(rows.errors)) & (order > 0))
        if 0 < measured < np.count_nonzero(order):  # a later row may inherit from an earlier one
            places = 1
    if 0 < places < last:
        longest = _largest(lengths + order * (order <= places))
    return places, last, longest


def split(order: Tensor, places: int) -> tuple[Tensor, Tensor]:
    """An `order` for each lane's first `places` rows, and one for the rest."""
    values: Any = order.numpy() if order.is_cpu else order
    first, rest = values * (values <= places), (values - places) * (values > places)
    return (torch.from_numpy(first), torch.from_numpy(rest)) if order.is_cpu else (first, rest)


def _on_host(values: Tensor) -> NDArray[Any]:
    return (values if values.is_cpu else values.cpu()).numpy()


def _largest(values: NDArray[Any]) -> int:
    return int(values.item(values.argmax()))  # `max` has several times the fixed cost


def renumbered(order: Tensor) -> Tensor:
    """The same order with no gaps. Older checkpoints have them where some rows were stored."""
    skipped = (order == 0).sum(1, keepdim=True)
    return (order.argsort(1).argsort(1) + 1 - skipped).clamp_(min=0)


def _peaks(
    state: State, steps: int, errors: Tensor | None, order: Tensor | None, wraps: bool
) -> Tensor | None:
    """The largest measured error stored before each step, which its unmeasured rows take.

    None if that is the tree's throughout.
    """
    peak = state.peak()
    if order is None:
        order = torch.arange(1, steps + 1, device=state.device)
    if wraps:
        env = torch.arange(state.envs, device=state.device)[:, None]
        position = ((state.counts[:, None] + order - 1) * state.envs + env) % state.capacity
        position = torch.where(order > 0, position, state.capacity)
        leaving = state.errors[position].amax(0)
        # Only if the peak itself leaves must all rows be scanned. A GPU scans rather than waits.
        wraps = not peak.is_cpu or 0 <= int(peak) == int(leaving.amax())
    if wraps:
        peaks = leaving.flip(0).cummax(0).values.flip(0).maximum(_peak_without(state, position))
    elif errors is None:
        return None
    else:
        peaks = peak.repeat(steps)
    if errors is not None:
        bits = errors.view(torch.int32) & MAGNITUDE
        arrived = torch.where((order > 0) & (bits < INFINITY), bits, EMPTY).amax(0).cummax(0).values
        peaks[1:] = peaks[1:].maximum(arrived[:-1])
    return peaks


def _peak_without(state: State, position: Tensor) -> Tensor:
    """The largest error of the other rows. These are blanked for a moment, which spares a copy."""
    position, peak = position.view(-1), state.errors.new_empty(())
    errors = state.errors[position]
    state.journal.attempt(
        lambda: torch.amax(state.errors.index_fill_(0, position, EMPTY), 0, out=peak),
        lambda: state.errors.index_copy_(0, position, errors),
    )
    return peak
