"""The buffer of CleanRL's Rainbow script."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.inputs import as_tensor, cast
from ...buffer import ReplayBuffer
from ...frames.options import SharedFrames
from ...priority import Proportional
from ...retention import KeepNewest, Retention
from .adapter import Adapter, device_for


class PrioritizedBatch(NamedTuple):
    observations: Tensor
    actions: Tensor  # int64 [batch, 1]
    rewards: Tensor  # float32 [batch, 1], summed over the row's k steps
    next_observations: Tensor
    dones: Tensor  # bool [batch, 1]
    indices: Tensor  # int64 [batch], for `update_priorities`
    weights: Tensor  # float32 [batch, 1]
    discounts: Tensor  # float32 [batch, 1]: gamma^k, and 0 after termination


class PrioritizedReplayBuffer(Adapter):
    """The class in `rainbow_atari.py`: one env, n-step returns, and by default a ring on the host.

    Observations keep the dtype of the first, except that float64 becomes float32.

    Args:
        device: Where samples are served.
        retention, frames, seed: As for `rc.ReplayBuffer`.
        storage_device: Where the rows are kept.
    """

    def __init__(
        self,
        capacity: int,
        obs_shape: Sequence[int],
        device: torch.device | str,
        n_step: int,
        gamma: float,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        retention: Retention | None = None,
        frames: SharedFrames | None = None,
        storage_device: torch.device | str = "cpu",
        seed: int | None = None,
    ) -> None:
        self._shape = tuple(obs_shape)
        buffer = ReplayBuffer(
            capacity,
            device=storage_device,
            sample_device=device_for(device),
            priority=Proportional(alpha, beta, eps),
            retention=KeepNewest() if retention is None else retention,
            n_step=n_step,
            gamma=gamma,
            frames=frames,
            seed=seed,
        )
        super().__init__(buffer)

    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, truncated: Any = None
    ) -> None:
        """Store one step, with or without an env axis. `truncated` ends the n-step return too."""
        obs, next_obs = _row("obs", obs, self._shape), _row("next_obs", next_obs, self._shape)
        action = cast("action", _row("action", action, ()), torch.int64)
        self.buffer.add(obs, action, reward, next_obs, done, truncated=truncated)

    def sample(self, batch_size: int) -> PrioritizedBatch:
        batch = self._draw(batch_size)
        return PrioritizedBatch(
            batch.obs,
            batch.action[:, None],
            batch.reward[:, None],
            batch.next_obs,
            batch.terminated[:, None],
            batch.key,
            batch.weight[:, None],
            batch.discount[:, None],
        )

    @property
    def capacity(self) -> int:
        return self.buffer.capacity

    @property
    def size(self) -> int:
        return len(self)


def _row(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """One env's value as `[1, *shape]`, with float64 narrowed to float32."""
    tensor = as_tensor(name, value)
    if tensor.shape not in (shape, (1, *shape)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}. Pass one env's {list(shape)}; for several "
            "envs, use rc.ReplayBuffer."
        )
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).reshape(1, *shape)
