"""n-step returns: the stage in front of the row store, where a step waits for those after it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .kernels.state import Pending, Write, zeros
from .store.layout import Layout
from .store.rows import RowStore
from .transitions import FIRST, REWARD, TERMINATED, TRUNCATED
from .versions import add_note


class Folder:
    """Holds each lane's last `n - 1` steps, and writes a row once its return is known."""

    def __init__(self, store: RowStore, layout: Layout, n: int, gamma: float) -> None:
        store.warm_up(layout, "fold")
        envs, device = store.envs, store.device

        def make(dtype: torch.dtype, *shape: int) -> Tensor:
            return zeros(math.prod(shape), dtype, device).view(shape)

        first = sum(len(layout.fields[name].columns) for name in FIRST)
        self.store = store
        self.pending = p = Pending(
            envs,
            n,
            device,
            held=[
                make(torch.uint8, n if i < first else 1, envs, column.nbytes).transpose(0, 1)
                for i, column in enumerate(layout.columns[:REWARD])
            ],
            rewards=make(torch.float32, envs, n),
            errors=make(torch.int32, envs, n),
            heads=make(torch.int32, envs),
            counts=make(torch.int32, envs),
            powers=make(torch.float64, n + 1),
            returns=make(torch.float32, envs, n),
            discounts=make(torch.float32, envs, n),
            order=make(torch.int32, envs, n),
            journal=store.journal,
        )
        p.powers.copy_(p.powers.new_tensor([gamma**k for k in range(n + 1)]))
        sources = [*[held.expand(envs, n, -1) for held in p.held], p.returns, p.discounts]
        self.finished = Write(sources, n, p.errors.view(torch.float32), p.order)
        self._never = make(torch.bool, envs)

    def add(self, step: Write) -> None:
        """Take one step, whose sources end with its reward."""
        *held, reward = step.sources
        ends = held[TERMINATED - REWARD].contiguous(), held[TRUNCATED - REWARD].contiguous()
        self.store.begin_write()
        self._fold(Write(held, None, step.errors, step.order), reward.contiguous(), ends)

    def extend(self, write: Write) -> None:
        for step in write.one_by_one():
            self.add(step)

    def end_episodes(self, mask: Tensor | None) -> None:
        """Finish the waiting rows of these lanes, as if their last step had been truncated."""
        mask = ~self._never if mask is None else mask
        self.store.begin_write()
        self.pending.held[TRUNCATED - REWARD].view(-1).masked_fill_(mask, 1)
        self._fold(None, self.pending.returns, (self._never, mask))

    def _fold(self, step: Write | None, reward: Tensor, ends: tuple[Tensor, Tensor]) -> None:
        self.store.kernels.fold(self.pending, step, reward, ends)
        steps, masked = (0, True) if step is None else (1, step.order is not None)
        try:
            self.store.release(self.finished, steps, masked=masked)
        except Exception as error:
            add_note(error, "The step itself was taken, so do not add it again.")
            raise

    @property
    def nbytes(self) -> int:
        arrays = [*self.pending.held, *vars(self.pending).values()]
        return sum(array.nbytes for array in arrays if isinstance(array, Tensor))
