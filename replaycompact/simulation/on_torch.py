"""Each env's last few frames, kept in order."""

from __future__ import annotations

import torch
from torch import Tensor

# Few of torch's operations take these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def shift(frames: Tensor, lengths: Tensor, data: Tensor | None, mask: Tensor | None) -> None:
    """In the envs of `mask`, drop the oldest of `frames[envs, length, ...]` and append `data`.

    An env whose `lengths` is 0 takes the new frame in every place. With no `data`, the envs are
    emptied instead. The rows of `data` are contiguous, and lie outside `frames`.
    """
    chosen = torch.ones_like(lengths, dtype=torch.bool) if mask is None else mask
    if (signed := _SIGNED.get(frames.dtype)) is not None:
        frames, data = frames.view(signed), None if data is None else data.view(signed)
    each = (-1, *[1] * (frames.ndim - 1))
    if data is None:
        new, counts = torch.zeros_like(frames), torch.zeros_like(lengths)
    else:
        newest, counts = data[:, None], (lengths + 1).clamp(max=frames.shape[1])
        new = torch.where(lengths.view(each) == 0, newest, torch.cat([frames[:, 1:], newest], 1))
    frames.copy_(torch.where(chosen.view(each), new, frames))
    lengths.copy_(torch.where(chosen, counts, lengths))
