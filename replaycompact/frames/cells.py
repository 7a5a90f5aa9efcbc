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

_CHUNK_BYTES = 1 << 22
_CHUNK_CELLS = 1 << 18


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

    def of_steps(self) -> Tensor:
        return torch.cat([cells.reshape(-1) for cells in self.pinned]).long()


def in_use(pool: Pool, users: Users) -> Tensor:
    """bool `[envs, cells]`: whether a row or a step refers to the cell."""
    used = torch.zeros(len(pool.frames), dtype=torch.bool, device=pool.device)
    used.index_fill_(0, users.of_steps(), True)
    for cells in users.of_rows():
        used.index_fill_(0, cells, True)
    return used[1:].view(pool.envs, pool.cells)


def free_all_but(pool: Pool, used: Tensor) -> None:
    """List the other cells as free, so that the lowest is taken first."""
    passed = (~used).cumsum(1)
    room, number = passed[:, -1:], torch.arange(pool.cells, device=pool.device)
    cells = torch.arange(1, len(pool.frames), dtype=torch.int32, device=pool.device)
    # No cell counts as free while the list is rewritten, in case Ctrl-C comes in between.
    pool.room.zero_()
    pool.free.scatter_(
        1, torch.where(used, room + number - passed, room - passed), cells.view_as(used)
    )
    pool.room.copy_(room[:, 0])


def rows_that_fit(pool: Pool, users: Users, budget: int, places: Tensor) -> Tensor:
    """The most rows of each lane, taken in the order of `places`, that use `budget` cells at most.

    `places` is `[envs, slots]`, and 0 for each lane's best row.
    """
    state = users.state
    if budget >= pool.cells:
        return state.lengths.clone()
    by_position = torch.nn.functional.pad(places.T.reshape(-1).int(), (0, 1))
    # For each cell, the place of the best row needing it. Sorted, entry `budget` is the first row
    # that needs one cell too many, so the rows before it fit.
    first = by_position.new_full((len(pool.frames),), state.slots)
    for cells in users.of_rows():
        first.scatter_reduce_(0, cells, by_position, "amin")
    first.index_fill_(0, users.of_steps(), 0)
    return first[1:].view(pool.envs, pool.cells).sort().values[:, budget].minimum(state.lengths)


def chunks(pool: Pool, used: Tensor) -> Iterator[Tensor]:
    """The cells in use, rising, with a few megabytes of frames to a chunk."""
    for number, block in enumerate(used.view(-1).split(_CHUNK_CELLS)):
        if len(cells := block.nonzero().view(-1) + (1 + number * _CHUNK_CELLS)):
            yield from cells.split(max(1, _CHUNK_BYTES // pool.frame_bytes))


def move_frames(old: Pool, new: Pool, users: Users) -> list[tuple[Tensor, Tensor]]:
    """Copy the frames of `users`, which must fit, and give its rows their new cells.

    The old pool is only read. So are the `pinned` tensors, each returned with its new contents.
    """
    used, lanes = in_use(old, users), torch.arange(new.envs, device=new.device)[:, None]
    counted = used.cumsum(1)
    targets = torch.nn.functional.pad(((lanes * new.cells + counted) * used).view(-1), (1, 0))
    for cells in chunks(old, used):
        new.frames.index_copy_(0, targets[cells], old.frames.index_select(0, cells))
    free_all_but(new, torch.arange(new.cells, device=new.device) < counted[:, -1:])
    for shared in users.layout.shared:
        for side in users.layout.cells(users.state, shared):
            for cells in side.unbind(1):
                cells.copy_(targets[cells])
    new.latest.copy_(targets[old.latest])
    return [(cells, targets[cells]) for cells in users.pinned if cells is not old.latest]


class RoomEstimate:
    """A lower bound on every lane's free cells, so that `add` need not wait for a GPU to ask.

    Each step is counted as taking the most that it could. When the bound has halved, a copy of the
    true number to the host is started, which has long arrived when the bound runs out. The bound
    only says when to look: what is evicted never depends on it.
    """

    def __init__(self, per_step: int) -> None:
        self._per_step = per_step  # the most cells that one step can take
        self.reset(0)

    def reset(self, least: int) -> None:
        self._fetching: tuple[Callable[[], int], int] | None = None  # with `least` at that time
        self.least, self._halfway = least, least // 2

    def has_room(self) -> bool:
        if self.least < self._per_step and self._fetching is not None:
            arrived, then = self._fetching
            self.reset(arrived() - (then - self.least))
        return self.least >= self._per_step

    def count_step(self, room: Tensor) -> None:
        """Count a step that is about to take its cells from `room`."""
        if self._fetching is None and 2 * self._per_step <= self.least <= self._halfway:
            self._fetching = _start_fetch(room.min()), self.least
        self.least -= self._per_step


def _start_fetch(number: Tensor) -> Callable[[], int]:
    """Start a copy to the host. Reading it waits for that, and not for the work queued since."""
    if number.is_cpu:
        return number.__int__
    copy = number.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(number.device).record_event()

    def arrived() -> int:
        done.synchronize()
        return int(copy)

    return arrived
