"""The buffer of CleanRL's DQN, C51, SAC, TD3 and DDPG scripts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ... import buffer as buffers
from ...base import checks
from ...base.inputs import as_tensor
from ...checkpoint.archive import PathLike
from ...core.buffer import intake_of
from ...core.spaces import buffer_for
from ...frames.options import SharedFrames
from ...priority import Priority, Uniform
from ...retention import KeepNewest, Retention, is_ring
from .adapter import BY_KEY, FILL, MAKE_ANOTHER, RESIZE, Adapter, device_for

_SETTINGS = ("n_envs", "observation_space", "action_space", "optimize_memory_usage")
_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class ReplayBufferSamples(NamedTuple):
    """What `ReplayBuffer.sample` gives: CleanRL's fields, then `weights` and `indices`."""

    observations: Any
    actions: Tensor  # [batch, action_dim]
    next_observations: Any
    dones: Tensor  # float32 [batch, 1], and 0 after a timeout
    rewards: Tensor  # float32 [batch, 1]
    weights: Tensor  # float32 [batch], like the scripts' losses
    indices: Tensor  # int64 [batch], for `update_priorities`


class ReplayBuffer(Adapter):
    """`cleanrl_utils.buffers.ReplayBuffer`: like it, by default a uniform ring on the host.

    Args:
        buffer_size: Rows of all envs together.
        device: Where samples are served.
        optimize_memory_usage: Store each observation once: `frames=rc.SharedFrames(stack=1)`.
            It takes 15% more memory than CleanRL's, and keeps timeouts and final observations.
        handle_timeout_termination: Read `"TimeLimit.truncated"` from `infos`.
        priority, retention, frames, folder, seed: As for `rc.ReplayBuffer`, but the first two
            default to `rc.Uniform()` and `rc.KeepNewest()`.
        storage_device: Where the rows are kept.
    """

    _FIXED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(_SETTINGS, MAKE_ANOTHER),
        **dict.fromkeys(_ARRAYS, BY_KEY),
        **dict.fromkeys(("pos", "full"), FILL),
        "buffer_size": RESIZE,
    }

    _forgotten = 0  # the steps that came before the last `reset()`

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        priority: Priority | None = None,
        retention: Retention | None = None,
        frames: SharedFrames | None = None,
        storage_device: torch.device | str = "cpu",
        folder: PathLike | None = None,
        seed: int | None = None,
    ) -> None:
        self.n_envs = checks.integer("n_envs", n_envs, 1)
        slots = max(checks.integer("buffer_size", buffer_size, 1) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self.handle_timeout_termination = handle_timeout_termination
        if action_space.shape is None:
            raise TypeError(
                f"action_space is {action_space!r}. Pass a Box, Discrete, MultiDiscrete or "
                "MultiBinary, or use rc.ReplayBuffer, which takes nested actions."
            )
        self.optimize_memory_usage = optimize_memory_usage
        if optimize_memory_usage and frames is None:
            frames = SharedFrames(stack=1)
        if action_space.dtype == np.float64:
            action_space = spaces.Box(-np.inf, np.inf, action_space.shape, np.float32)
        buffer = buffer_for(
            buffers.ReplayBuffer,
            observation_space,
            action_space,
            slots * self.n_envs,
            num_envs=self.n_envs,
            device=storage_device,
            sample_device=device_for(device),
            priority=Uniform() if priority is None else priority,
            retention=KeepNewest() if retention is None else retention,
            frames=frames,
            folder=folder,
            seed=seed,
        )
        super().__init__(buffer)
        self._action_shape = torch.Size((self.n_envs, *(action_space.shape or ())))

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one step of every env."""
        action = as_tensor("action", action)
        if action.shape != self._action_shape and action.numel() == self._action_shape.numel():
            action = action.reshape(self._action_shape)
        timeouts = self._timeouts(infos) if self.handle_timeout_termination else None
        if timeouts is not None:
            done = as_tensor("done", done)
            if done.numel() == self.n_envs:
                done = done.reshape(-1) * ~timeouts.to(done.device)
        obs, next_obs = self._by_env("obs", obs), self._by_env("next_obs", next_obs)
        self._add(obs, action, reward, next_obs, done, timeouts)

    def _by_env(self, name: str, obs: Any) -> Any:
        """As `[envs, ...]`. CleanRL also takes one env's with no axis, and `Discrete` columns."""
        if (shape := self.observation_space.shape) is None:
            return obs
        obs = as_tensor(name, obs)
        if self.n_envs == 1 and obs.shape == shape:
            return obs[None]
        return obs[:, 0] if not shape and obs.shape[1:] == (1,) else obs

    def _timeouts(self, infos: Any) -> Tensor | None:
        key = "TimeLimit.truncated"
        if isinstance(infos, Mapping):
            flags = infos.get(key)
        elif isinstance(infos, list | tuple):
            flags = [bool(info.get(key, False)) for info in infos]
        else:
            raise TypeError(
                f"infos is {infos!r}. Pass the env's infos, or handle_timeout_termination=False."
            )
        if flags is None:
            return None
        timeouts = as_tensor(f"infos[{key!r}]", flags).reshape(-1).bool()
        if len(timeouts) != self.n_envs:
            raise ValueError(
                f"infos has {len(timeouts)} entries. Pass n_envs={self.n_envs} of them."
            )
        return timeouts

    def extend(self, *steps: Any) -> None:
        """`add` for each step, from its six arguments with a leading axis of steps."""
        for step in zip(*steps, strict=True):
            self.add(*step)

    def sample(self, batch_size: int) -> ReplayBufferSamples:
        """Draw transitions: uniformly, unless the buffer was given a `priority`."""
        batch = self._draw(batch_size)
        obs, next_obs = batch.obs, batch.next_obs
        if isinstance(self.observation_space, spaces.Discrete):
            obs, next_obs = obs[:, None], next_obs[:, None]
        return ReplayBufferSamples(
            obs,
            batch.action.view(len(batch), -1),
            next_obs,
            batch.terminated.float()[:, None],
            batch.reward[:, None],
            batch.weight,
            batch.key,
        )

    def size(self) -> int:
        """The rows that each env has. `len(rb)` counts those of all."""
        return len(self) // self.n_envs

    def reset(self) -> None:
        """Forget every row."""
        self.buffer.compact(0)
        self._forgotten = self._steps_taken()

    def _steps_taken(self) -> int:
        return int(intake_of(self.buffer).store.state.counts.min())

    @property
    def buffer_size(self) -> int:
        """The rows that each env can have."""
        return self.buffer.capacity // self.n_envs

    @property
    def full(self) -> bool:
        """As in the original, it stays true until `reset()`, though a compaction frees slots."""
        if is_ring(self.buffer.retention) and self.buffer.frames is None:
            return self.size() == self.buffer_size
        return self._steps_taken() - self._forgotten >= self.buffer_size
