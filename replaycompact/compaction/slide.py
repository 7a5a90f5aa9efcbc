"""Sliding each lane's kept rows together, so that the result is contiguous."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.spans import Array
from ..kernels.workspace import Workspace

STAGING_BYTES = 1 << 21


def is_contiguous(array: Array) -> bool:
    return array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous


def slid_view(array: Any, keep: int) -> Any:
    """Where `slide_` leaves a contiguous array's kept rows."""
    envs, slots, *row = array.shape
    return array.reshape(envs * slots, *row)[: envs * keep].reshape(envs, keep, *row)


def slide_(array: Array, keep: int, workspace: Workspace) -> None:
    if isinstance(array, Tensor):
        flat = array.new_empty(0, dtype=torch.uint8).set_(
            array.untyped_storage(), array.storage_offset() * array.itemsize, (array.nbytes,), (1,)
        )
    else:
        flat = torch.from_numpy(np.asarray(array).reshape(-1).view(np.uint8))
    envs, slots = array.shape[:2]
    lanes = flat.view(envs, -1)
    block = lanes.shape[1] // slots * keep
    gap = lanes.shape[1] - block
    staging = workspace.take("staging", min(STAGING_BYTES, len(flat)), torch.uint8, flat.device)

    def shift(start: int, source: Tensor, clear: bool) -> None:
        if not clear:
            source = staging[: source.numel()].view(source.shape).copy_(source)
        flat[start : start + source.numel()].view(source.shape).copy_(source)

    # Lane e goes down by e gaps. Whatever fits in that distance is clear of its own source and
    # is copied straight; until the distance outgrows the staging buffer, copies go through it.
    env = 1
    while env < envs:
        distance = env * gap
        reach = max(distance, len(staging))
        if count := min(reach // block, envs - env):
            shift(env * block, lanes[env : env + count, :block], count * block <= distance)
        else:
            for done in range(0, block, reach):
                piece = lanes[env, done : min(done + reach, block)]
                shift(env * block + done, piece, len(piece) <= distance)
        env += count or 1
