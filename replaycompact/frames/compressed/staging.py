"""A few frames for each lane, as they came, which a step's own are compared with."""

from __future__ import annotations

import torch
from torch import Tensor

from ...base.devices import zeros
from ..pool import Pool


class Staging(Pool):
    """A pool that a step is shared into as any other, and whose new frames are then compressed.

    It has room for each lane's last `next_obs` and one more step. All that it holds can be derived
    from the real pool, with `fill`.
    """

    def __init__(self, pool: Pool, size: int) -> None:
        """Frames are padded to `size` bytes."""
        envs, cells, device = pool.envs, 3 * pool.stack, pool.device
        super().__init__(envs, cells, pool.stack, pool.parts, zeros(0, torch.uint8, device))
        with torch.inference_mode(False):
            self.frames = zeros((1 + envs * cells) * size, torch.uint8, device).view(-1, size)
        self.frame_bytes = size
        self.real = zeros(1 + envs * cells, torch.int32, device)  # each cell's in the real pool
        self.list_free()

    def own_cells(self) -> Tensor:
        every = torch.arange(1, len(self.real), dtype=torch.int32, device=self.device)
        return every.view(self.envs, self.cells)

    def list_free(self) -> None:
        """Give each lane `2 * stack` free cells, none of which is in its last `next_obs`."""
        cells = self.own_cells()
        held = (cells[:, :, None] == self.sides[1][:, None]).any(2)
        self.free.copy_(cells.gather(1, held.to(torch.uint8).argsort(dim=1, stable=True)))
        self.room.fill_(2 * self.stack)

    def fill(self, cells: Tensor, frames: Tensor) -> None:
        """Take each lane's last `next_obs`: its real `[envs, stack]` cells, and their frames."""
        own = self.own_cells()[:, : self.stack]
        self.frames[own], self.real[own] = frames, cells
        self.sides[1].copy_(own)
        self.list_free()
