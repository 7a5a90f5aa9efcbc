"""How many shared frames a dataset will take, and how many a buffer has free."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..frames.cells import in_use
from ..frames.codec import FrameCodec
from ..frames.layout import SharedLayout
from ..frames.options import SharedFrames
from ..frames.pool import guesses
from ..store import RowStore
from .source import Indices


def free_frames(store: RowStore, codec: FrameCodec) -> Indices:
    """For each lane. The room that a step must find before it is taken does not count."""
    cells = int(codec.stats(store)["frame_capacity"]) // store.envs - 2 * codec.frames.stack
    if store.layout is None:
        return np.full(store.envs, cells)
    return (cells - in_use(codec.pool, codec.users(store)).sum(1).cpu().numpy()).clip(0)


def frames_needed(
    pieces: Iterable[tuple[list[Tensor], Tensor]], layout: SharedLayout, frames: SharedFrames
) -> Indices:
    """For each lane, from each piece's columns and mask. Earlier rows may spare it a few."""
    stack, needed, last = frames.stack, np.zeros((), np.int64), None
    for columns, mask in pieces:
        obs, after = (
            np.concatenate([_planar(columns[s.columns[side]], frames) for s in layout.shared], 3)
            for side in (0, 1)
        )
        first = np.zeros_like(after[:, :1]) if last is None else last
        before, last = np.concatenate([first, after[:, :-1]], 1), after[:, -1:]
        known = [
            np.uint8(0),
            *(side[:, :, j] for side in (before, obs, after) for j in range(stack)),
        ]
        for frame, places in zip(known[1 + stack :], guesses(stack), strict=True):
            new = mask.numpy().copy()
            for place in dict.fromkeys(places):
                if new.any():
                    new &= (frame != known[place]).any(-1)
            needed = needed + new.sum(1)
    return needed


def _planar(stacks: Tensor, frames: SharedFrames) -> np.ndarray:
    """uint8 `[envs, steps, stack, bytes]`"""
    if frames.stack > 1:
        dim = 2 + frames.dim % (stacks.ndim - 2)
        stacks = stacks.unflatten(dim, (frames.stack, -1)).movedim(dim, 2)
    flat = stacks.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return flat.view(*stacks.shape[:2], frames.stack, -1).numpy()
