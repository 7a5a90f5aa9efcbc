"""A store's live rows as streams, in order of position, with a bounded amount in hand."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.state import State
from .snapshot import PART_BYTES, Array, Stream

_BLOCK_ROWS = 1 << 16


def tables(state: State) -> dict[str, Tensor]:
    """Everything that travels with a row, with the position as the first axis."""
    return {
        name: array.view(-1, size) if name == "rows" else array
        for name, (array, size) in state.per_row().items()
        if size
    }


def blocks(state: State) -> Iterator[slice | Tensor]:
    """The live positions, rising. They follow from `counts` and `lengths` alone."""
    envs, step = state.envs, max(1, _BLOCK_ROWS // state.envs)
    shortest, longest = (int(length) for length in state.lengths.aminmax())
    # Below `solid`, every lane has a row. A ring that is not full may have its gap anywhere.
    solid = 0 if state.ring and shortest < state.slots else shortest
    end = min(int(state.counts.max()), state.slots) if state.ring else longest
    for start in range(0, solid, step):
        yield slice(start * envs, min(start + step, solid) * envs)
    for start in range(solid, end, step):
        slot = torch.arange(start, min(start + step, end), device=state.device)[:, None]
        place = (state.counts - 1 - slot) % state.slots if state.ring else slot
        live = (place < state.lengths).view(-1)
        if live.all():
            yield slice(start * envs, start * envs + len(live))
        elif live.any():
            yield live.nonzero().view(-1) + start * envs


def gathered(state: State, table: Tensor, count: int) -> Array:
    def parts() -> Iterator[Tensor]:
        for block in blocks(state):
            if isinstance(block, slice):
                yield table[block].view(-1)
            else:
                yield from (table.index_select(0, at).view(-1) for at in _split(block, table))

    return Array(table.dtype, (count, *table.shape[1:]), parts())


def scatter(state: State, table: Tensor, stream: Stream) -> None:
    for block in blocks(state):
        if isinstance(block, slice):
            stream.fill(table[block])
        else:
            for at in _split(block, table):
                table.index_copy_(0, at, stream.fill(table.new_empty(len(at), *table.shape[1:])))


def _split(positions: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    return positions.split(max(1, PART_BYTES // table[0].nbytes))
