"""A storage, sampler and writer for TorchRL's own replay buffers, and a call that joins them."""

# ruff: noqa: E402
from __future__ import annotations

from typing import Any

import torch

from ...base import optional
from ...priority import Priority, Proportional
from ...retention import Retention

optional.require("torchrl", "torchrl")

from torchrl.data import TensorDictReplayBuffer

from .sampler import CompactingSampler
from .storage import CompactingStorage
from .writer import CompactingWriter

__all__ = ["CompactingSampler", "CompactingStorage", "CompactingWriter", "make_replay_buffer"]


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
    seed: int | None = None,
    backend: str | None = None,
    **options: Any,
) -> TensorDictReplayBuffer:
    """TorchRL's `TensorDictReplayBuffer`, prioritized, on a `CompactingStorage`.

    Args:
        alpha, beta, eps: As in TorchRL's `PrioritizedSampler`; 0.6, 0.4 and 1e-8 by default.
        priority: In place of those three, such as `rc.LossAdjusted()`.
        retention, device, ndim, seed, backend: As for `CompactingStorage`.
        reduction: As for `CompactingSampler`.
        options: For `TensorDictReplayBuffer`: `batch_size`, `prefetch`, `transform` and so on.
    """
    given: dict[str, Any] = {"alpha": alpha, "beta": beta, "eps": eps}
    given = {name: value for name, value in given.items() if value is not None}
    if given and priority is not None:
        raise ValueError(
            f"priority is {priority}, but {given} is given too. Pass one or the other."
        )
    if given:
        priority = Proportional(**{"eps": 1e-8, **given}, normalize="buffer")
    storage = CompactingStorage(
        capacity,
        device=device,
        ndim=ndim,
        priority=priority,
        retention=retention,
        seed=seed,
        backend=backend,
    )
    sampler = CompactingSampler(reduction=reduction)
    return TensorDictReplayBuffer(
        storage=storage, sampler=sampler, writer=CompactingWriter(), **options
    )
