"""A store's live rows as streams, and what must hold of them once they are loaded.

Kernels take raw addresses and trust every number, so a damaged one must be caught here.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels import Backend
from ..kernels.state import BETA, DRAWS, HUGE, INFINITY, MAGNITUDE, OVERFLOWS, TINY, State
from .snapshot import PART_BYTES, Array, Snapshot, Stream

_BLOCK_ROWS = 1 << 16


def tables(state: State) -> dict[str, Tensor]:
    """Everything that travels with a row, with the position as the first axis."""
    return {
        name: array.view(-1, size) if name == "rows" else array
        for name, (array, size) in state.per_row().items()
        if size
    }


def blocks(state: State) -> Iterator[slice | Tensor]:
    """The positions that hold a row, rising, in blocks. `counts` and `lengths` alone tell them."""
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
    """The `count` live rows of one of `tables`, read a part at a time."""

    def parts() -> Iterator[Tensor]:
        for rows, positions in _pieces(state, table):
            if positions is not None:
                torch.index_select(table, 0, positions, out=rows)
            yield rows.view(-1)

    return Array(table.dtype, (count, *table.shape[1:]), parts())


def scatter(state: State, table: Tensor, stream: Stream) -> None:
    """The reverse of `gathered`."""
    for rows, positions in _pieces(state, table):
        stream.fill(rows)
        if positions is not None:
            table.index_copy_(0, positions, rows)


def _pieces(state: State, table: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Runs of live rows as views, and for scattered ones, scratch and their positions."""
    scratch = table.new_empty(
        min(max(1, PART_BYTES // table[0].nbytes), len(table)), *table.shape[1:]
    )
    for block in blocks(state):
        if isinstance(block, slice):
            yield table[block], None
        else:
            yield from ((scratch[: len(at)], at) for at in block.split(len(scratch)))


def check_lanes(snapshot: Snapshot, state: State) -> None:
    """Check the lanes' counts and the counters, before any position is worked out from them."""
    counts, lengths, require = state.counts, state.lengths, snapshot.require
    require((counts >= 0) & (counts < 2**62 // state.envs), "an env's count is out of range")
    require(
        (lengths >= 0) & (lengths <= counts.clamp(max=state.slots)),
        f"an env's length is negative, or beyond its count or its {state.slots} slots",
    )
    require(state.counters[DRAWS:] >= 0, "a counter is negative")
    require(state.counters[OVERFLOWS] == 0, "its counters record rows that were lost")
    require(
        state.params.isfinite() & (state.params >= 0),
        "the priority's parameters are negative or not finite",
    )
    require(state.params[BETA] <= 1, "beta is above 1")


def check_rows(snapshot: Snapshot, state: State) -> None:
    """Check keys, errors and masses, before the key index and the tree are built from them."""
    require, envs = snapshot.require, state.envs
    every = torch.arange(envs, device=state.device)
    for block in blocks(state):
        # A slice holds whole slots, so its lanes need no division to find.
        env = every if isinstance(block, slice) else block % envs
        keys, counts = state.keys[block].view(-1, len(env)), state.counts[env]
        own = (keys.amin(0) >= 0) & (keys.amax(0) < counts * envs) & (keys.fmod(envs) == env)
        require(own, "a key is not of its env")
        if state.ring:
            placed = keys.fmod(state.capacity) == _positions(state, block).view_as(keys)
            recent = keys.amin(0) >= (counts - state.lengths[env]) * envs
            require(placed & recent, "a key is out of place in the ring")
        require((state.errors[block] & MAGNITUDE).max() < INFINITY, "an error is NaN or infinite")
        least, most = state.masses[block].aminmax()
        require((least >= TINY) & (most <= HUGE), "a priority is not positive and finite")


def check_keys(snapshot: Snapshot, state: State, kernels: Backend) -> None:
    """Check that no key repeats, once the key index is built."""
    for block in blocks(state):
        found = kernels.find(state, state.keys[block])
        snapshot.require(found == _positions(state, block), "two rows have the same key")


def _positions(state: State, block: slice | torch.Tensor) -> torch.Tensor:
    if isinstance(block, slice):
        return torch.arange(block.start, block.stop, device=state.device)
    return block
