"""Which cells are in use, how many are free, and moving them to a pool of another size.

Nothing counts references: a *sweep* looks at all rows afresh, and frees every other cell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.state import State
from .layout import SharedLayout
from .pool import Pool


class Users(NamedTuple):
    """Everything that refers to a pool's cells."""

    state: State
    layout: SharedLayout
    pinned: Sequence[Tensor]  # int32 `[envs, ...]`: the cells of steps that are not yet rows

    def of_rows(self) -> Iterator[Tensor]:
        """For each frame of a row, its int64 cell at every position, or 0 where there is no row."""
        live = self.state.keys >= 0
        for side in self.layout.cells(self.state):
            for cells in side.unbind(1):
                yield cells.long().mul_(live)

    def offsets(self) -> list[int]:
        """The bytes from a row's start to its cells for `obs`, and to those for `next_obs`."""
        return [self.state.columns[i][0] for i in self.layout.shared[0].columns]

    def of_steps(self) -> Tensor:
        return torch.cat([cells.reshape(-1) for cells in self.pinned]).long()


def pinned_by(pool: Pool, users: Users) -> Tensor:
    """A bool for every cell, cell 0 included: whether a step that is not yet a row refers to it."""
    used = torch.zeros(1 + pool.envs * pool.cells, dtype=torch.bool, device=pool.device)
    return used.index_fill_(0, users.of_steps(), True)


def in_use(pool: Pool, users: Users) -> Tensor:
    """bool `[envs, cells]`: whether a row or a step refers to the cell."""
    used = pinned_by(pool, users)
    for cells in users.of_rows():
        used.index_fill_(0, cells, True)
    return used[1:].view(pool.envs, pool.cells)


def free_all_but(pool: Pool, used: Tensor, when: Tensor | None = None) -> None:
    """List the other cells as free, lowest on top, unless the one bool `when` is false."""
    passed = (~used).cumsum(1)
    room, number = passed[:, -1:], torch.arange(pool.cells, device=pool.device)
    cells = torch.arange(1, 1 + used.numel(), dtype=torch.int32, device=pool.device)
    places = torch.where(used, room + number - passed, room - passed)
    free, room = torch.empty_like(pool.free).scatter_(1, places, cells.view_as(used)), room[:, 0]
    if when is not None:
        free, room = torch.where(when, free, pool.free), torch.where(when, room, pool.room)
    # The list only grows, so if Ctrl-C comes in between, the old room covers free cells still.
    pool.free.copy_(free)
    pool.room.copy_(room)


def first_places(pool: Pool, users: Users, places: Tensor) -> Tensor:
    """For every cell, cell 0 included, the place of the best row that needs it, or else `slots`.

    `places` is `[envs, slots]`, and 0 for each lane's best row.
    """
    by_position = torch.nn.functional.pad(places.T.reshape(-1).int(), (0, 1))
    first = by_position.new_full((1 + pool.envs * pool.cells,), users.state.slots)
    for cells in users.of_rows():
        first.scatter_reduce_(0, cells, by_position, "amin")
    return first.index_fill_(0, users.of_steps(), 0)


def rows_that_fit(pool: Pool, users: Users, budget: int, places: Tensor) -> Tensor:
    """The most rows of each lane, in the order of `places`, that use `budget` cells at most."""
    lengths = users.state.lengths
    if budget >= pool.cells:
        return lengths.clone()
    # Sorted, entry `budget` is the first row that needs one cell too many, so those before it fit.
    first = first_places(pool, users, places)[1:].view(pool.envs, pool.cells)
    return first.sort().values[:, budget].minimum(lengths)


def move_frames(
    old: Pool, new: Pool, users: Users, copy: Callable[[Tensor, Tensor], None]
) -> list[tuple[Tensor, Tensor]]:
    """Copy the frames of `users`, which must fit, and give its rows their new cells.

    The old pool is only read. So are the `pinned` tensors, each returned with its new contents.
    `copy` is given the cells in use, and every cell's new number.
    """
    used, lanes = in_use(old, users), torch.arange(new.envs, device=new.device)[:, None]
    counted = used.cumsum(1)
    targets = torch.nn.functional.pad(((lanes * new.cells + counted) * used).view(-1), (1, 0))
    copy(used, targets)
    free_all_but(new, torch.arange(new.cells, device=new.device) < counted[:, -1:])
    for shared in users.layout.shared:
        for side in users.layout.cells(users.state, shared):
            for cells in side.unbind(1):
                cells.copy_(targets[cells])
    new.latest.copy_(targets[old.latest])
    return [(cells, targets[cells]) for cells in users.pinned if cells is not old.latest]
