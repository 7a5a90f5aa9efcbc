"""Stacks into the pool of frames, and out again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..kernels.on_torch.rows import as_bytes
from .cells import free_all_but, in_use
from .pool import GUESSES, Part, Pool, Stacks

__all__ = ["assemble", "free_all_but", "in_use", "planar", "share", "share_steps"]


def planar(pool: Pool, part: Part, stacks: Stacks) -> Tensor:
    """The stacks as `[envs, stack, ...]`, with each frame's bytes together."""
    tensor, run = stacks.tensor, stacks.run // stacks.tensor.itemsize
    shape = pool.envs, pool.stack, part.size // stacks.run, run
    return tensor.as_strided(shape, (tensor.stride(0), run, pool.stack * run, 1)).contiguous()


def share(pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
    envs, stack = pool.envs, pool.stack
    cells = pool.latest.new_zeros(envs, 1 + 3 * stack, dtype=torch.int64)
    cells[:, 1 : 1 + stack] = pool.sides[1]
    frames = pool.frames[cells]
    new = frames[:, 1 + stack :]
    for part, pair in zip(pool.parts, sources, strict=True):
        both = torch.cat([as_bytes(planar(pool, part, stacks), envs) for stacks in pair], 1)
        new[..., part.offset : part.offset + part.size] = both.view(envs, 2 * stack, -1)
    active = torch.ones_like(pool.room, dtype=torch.bool) if mask is None else mask
    new *= active[:, None, None]

    same = (new[:, :, None] == frames[:, pool.guesses]).all(-1)
    choice = torch.where(same, torch.arange(GUESSES, device=pool.device), GUESSES).amin(-1)
    fresh = choice == GUESSES
    room = pool.room[:, None] - fresh.cumsum(1)
    taken = pool.free.gather(1, room.clamp(0, pool.cells - 1))
    seen = pool.guesses[torch.arange(2 * stack, device=pool.device), choice % GUESSES].long()
    for i in range(2 * stack):
        known = cells.gather(1, seen[:, i, None])[:, 0]
        cells[:, 1 + stack + i] = torch.where(fresh[:, i], taken[:, i], known)

    # A frame that was known is written over itself, which needs no boolean indexing.
    cells = cells[:, 1 + stack :]
    pool.room.copy_(torch.where(active, room[:, -1], pool.room))
    pool.frames[cells] = new
    pool.latest.copy_(torch.where(active[:, None], cells, pool.latest))


def share_steps(
    pool: Pool,
    sources: Sequence[Sequence[Stacks]],
    mask: Tensor | None,
    out: Tensor,
    share: Callable[[Pool, Sequence[Sequence[Stacks]], Tensor | None], None] = share,
) -> None:
    masks = None if mask is None else mask.T.contiguous()
    for step, cells in enumerate(out.unbind(1)):
        stacks = [[Stacks(tensor[:, step], run) for tensor, run in pair] for pair in sources]
        share(pool, stacks, None if masks is None else masks[step])
        cells.copy_(pool.latest)


def assemble(pool: Pool, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
    for side, out in zip(cells, outs, strict=True):
        frames = pool.frames[side, part.offset : part.offset + part.size]
        stacks = as_bytes(out, len(side)).view(len(side), -1, pool.stack, part.run)
        stacks.copy_(frames.view(len(side), pool.stack, -1, part.run).transpose(1, 2))
