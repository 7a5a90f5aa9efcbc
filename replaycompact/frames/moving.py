"""Moving the frames that are in use into a pool of another size."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.pool import Pool
from .cells import Users, free_all_but, in_use

_CHUNK_BYTES = 1 << 22
_CHUNK_CELLS = 1 << 18


def chunks(pool: Pool, used: Tensor) -> Iterator[Tensor]:
    """The cells in use, rising, with a few megabytes of frames to a chunk."""
    for number, block in enumerate(used.view(-1).split(_CHUNK_CELLS)):
        if len(cells := block.nonzero().view(-1) + (1 + number * _CHUNK_CELLS)):
            yield from cells.split(max(1, _CHUNK_BYTES // pool.frame_bytes))


def move_frames(old: Pool, new: Pool, users: Users) -> list[tuple[Tensor, Tensor]]:
    """Copy the frames of `users`, which must fit, and give its rows their new cells.

    The old pool is only read. So are the pinned cells, which are returned beside their new values.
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
