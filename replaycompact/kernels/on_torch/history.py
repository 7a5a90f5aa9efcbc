"""Each env's last few frames, kept in order."""

from __future__ import annotations

import torch
from torch import Tensor


def shift(frames: Tensor, lengths: Tensor, data: Tensor | None, mask: Tensor | None) -> None:
    """In the envs of `mask`, drop the oldest of `frames[envs, length, ...]` and append `data`.

    An env whose `lengths` is 0 takes the new frame in every place. With no `data`, the envs are
    emptied instead. The rows of `data` are contiguous, and lie outside `frames`.
    """
    envs, length = frames.shape[:2]
    old = frames.view(envs, length, -1).view(torch.uint8)
    chosen = torch.ones_like(lengths, dtype=torch.bool) if mask is None else mask
    if data is None:
        old.masked_fill_(chosen[:, None, None], 0)
        lengths.masked_fill_(chosen, 0)
        return
    newest = frames.new_empty(data.shape).copy_(data).view(envs, 1, -1).view(torch.uint8)
    new = torch.where(lengths[:, None, None] == 0, newest, torch.cat([old[:, 1:], newest], 1))
    torch.where(chosen[:, None, None], new, old, out=old)
    lengths.add_(chosen).clamp_(max=length)
