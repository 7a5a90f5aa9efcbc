"""A subclass's versions of the methods through which SB3's buffers make their samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils._pytree import tree_map

from ...batch import Batch

# HerReplayBuffer's own. They work on slots of whole episodes, and `rc.Hindsight` does their work.
_NEVER_CALLED = "_get_real_samples", "_get_virtual_samples", "_sample_goals"


@dataclass
class Draw:
    """The rows that `sample` has drawn, while a subclass's `_get_samples` is asked for them."""

    slots: np.ndarray
    serve: Callable[[VecNormalize | None], Any]
    asked: bool = False  # whether the subclass has called ours


def refuse_unused(kind: type, stock: type) -> None:
    for name in _NEVER_CALLED:
        if getattr(kind, name) is not getattr(stock, name):
            raise TypeError(
                f"{kind.__name__} overrides {name}, which this buffer never calls. Override "
                "_get_samples, and change what super()._get_samples(batch_inds, env) returns."
            )


def converts(buffer: Any) -> bool:
    """Whether it has its own way to normalize rows or make them tensors."""
    return (
        buffer._normalize_obs is not BaseBuffer._normalize_obs  # noqa: SLF001
        or buffer._normalize_reward is not BaseBuffer._normalize_reward  # noqa: SLF001
        or getattr(buffer.to_torch, "__func__", None) is not BaseBuffer.to_torch
    )


def convert(buffer: Any, batch: Batch, env: VecNormalize | None) -> None:
    """Pass the batch through those methods, as the arrays that SB3's buffers give them."""
    host = batch.to("cpu")
    for name in ("obs", "next_obs"):
        arrays = tree_map(torch.Tensor.numpy, getattr(host, name))
        normalized = buffer._normalize_obs(arrays, env)  # noqa: SLF001
        setattr(batch, name, tree_map(buffer.to_torch, normalized))
    rewards = buffer._normalize_reward(host.reward.numpy()[:, None], env)  # noqa: SLF001
    batch.reward = buffer.to_torch(rewards).reshape(-1)
    batch.action = buffer.to_torch(host.action.numpy())
    batch.terminated = buffer.to_torch(host.terminated.float().numpy()[:, None]).reshape(-1)
