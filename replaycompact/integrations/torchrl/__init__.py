"""A storage, sampler and writer for TorchRL's own replay buffers, and a call that joins them."""

# ruff: noqa: E402
from __future__ import annotations

from typing import Any

import torch

from ...base import checks, optional
from ...checkpoint.archive import PathLike
from ...priority import Priority, Proportional
from ...retention import Retention, default_retention

optional.require("torchrl", "torchrl")

from torchrl.data import TensorDictReplayBuffer

from .buffer import CompactingReplayBuffer
from .sampler import CompactingSampler
from .slices import CompactingSliceSampler
from .storage import CompactingStorage
from .writer import CompactingWriter

__all__ = [
    "CompactingSampler",
    "CompactingSliceSampler",
    "CompactingStorage",
    "CompactingWriter",
    "make_replay_buffer",
]

_SLICE_OPTIONS = ("traj_key", "end_key", "truncated_key", "init_key", "strict_length", "pad_output")
# By default rows stay in runs of this many slices, so that most offsets outlast a compaction.
_SLICES_TO_A_RUN = 4


def make_replay_buffer(
    capacity: int,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    eps: float | None = None,
    priority: Priority | None = None,
    retention: Retention | None = None,
    reduction: str = "max",
    device: torch.device | str = "cpu",
    ndim: int = 1,
    slice_len: int | None = None,
    folder: PathLike | None = None,
    seed: int | None = None,
    backend: str | None = None,
    **options: Any,
) -> TensorDictReplayBuffer:
    """TorchRL's `TensorDictReplayBuffer`, prioritized, on a `CompactingStorage`.

    Args:
        alpha, beta, eps: As in TorchRL's `PrioritizedSampler`; 0.6, 0.4 and 1e-8 by default.
            Weights are normalized over the buffer. Assign `rb.sampler.beta` to anneal.
        priority: In place of those three, such as `rc.LossAdjusted()`.
        retention, device, ndim, folder, seed, backend: As for `CompactingStorage`.
        reduction: As for `CompactingSampler`.
        slice_len: Draw slices of this many consecutive steps. The default `retention` then has
            `run=4 * slice_len`.
        options: Those of `CompactingSliceSampler`, and for `TensorDictReplayBuffer`: `batch_size`,
            `prefetch`, `transform`, `generator` and so on.
    """
    given: dict[str, Any] = {"alpha": alpha, "beta": beta, "eps": eps}
    given = {name: value for name, value in given.items() if value is not None}
    if given and priority is not None:
        raise ValueError(
            f"priority is {priority}, but {given} is given too. Pass one or the other."
        )
    if given:
        priority = Proportional(**{"eps": 1e-8, **given}, normalize="buffer")
    slicing = {name: options.pop(name) for name in _SLICE_OPTIONS if name in options}
    if slice_len is not None:
        sampler: CompactingSampler = CompactingSliceSampler(
            slice_len, reduction=reduction, **slicing
        )
        checks.integer("capacity", capacity, slice_len, why=", which is slice_len")
        if retention is None:
            retention = default_retention(run=_SLICES_TO_A_RUN * slice_len)
    elif slicing:
        raise ValueError(f"{slicing} is given, but only slices use it. Pass slice_len too.")
    else:
        sampler = CompactingSampler(reduction=reduction)
    storage = CompactingStorage(
        capacity,
        device=device,
        ndim=ndim,
        priority=priority,
        retention=retention,
        folder=folder,
        seed=seed,
        backend=backend,
    )
    return CompactingReplayBuffer(
        storage=storage, sampler=sampler, writer=CompactingWriter(), **options
    )
