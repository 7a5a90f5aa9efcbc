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
        for rows, positions in _pieces(state, table):
            if positions is not None:
                torch.index_select(table, 0, positions, out=rows)
            yield rows.view(-1)

    return Array(table.dtype, (count, *table.shape[1:]), parts())


def scatter(state: State, table: Tensor, stream: Stream) -> None:
    for rows, positions in _pieces(state, table):
        stream.fill(rows)
        if positions is not None:
            table.index_copy_(0, positions, rows)


def _pieces(state: State, table: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Runs of live rows as views, and for scattered ones, a stage and their positions."""
    stage = table.new_empty(
        min(max(1, PART_BYTES // table[0].nbytes), len(table)), *table.shape[1:]
    )
    for block in blocks(state):
        if isinstance(block, slice):
            yield table[block], None
        else:
            yield from ((stage[: len(at)], at) for at in block.split(len(stage)))
