"""One run's envs, buffer and records: everything but its networks."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import replaycompact as rc

from .arms import Arm
from .envs import Envs, random_actions
from .tasks import Task

BINS = 20
LATE_BINS = 5  # over which the buffer is compared with the stream
EXPLORING, LEAST_RANDOMNESS = 0.1, 0.1  # randomness falls from 1 over that share of the run
SHARED_FIELDS = "obs", "action", "reward", "next_obs", "discount", "weight"


class Run:
    """
    Args:
        shared: This run's part of each array that is exchanged with the learner.
    """

    def __init__(self, task: Task, arm: Arm, seed: int, shared: Mapping[str, Tensor]) -> None:
        self._task, self._training, self._shared = task, task.training, shared
        self._arrays = {name: tensor.numpy() for name, tensor in shared.items()}
        self._rng = np.random.default_rng([seed, 1])  # the networks have `seed` alone
        self._envs = Envs(task.env, task.training.envs, self._rng)
        self._buffer = rc.ReplayBuffer(
            arm.rows,
            num_envs=task.training.envs,
            priority=arm.priority,
            retention=deepcopy(arm.retention),
            gamma=task.training.gamma,
            seed=seed,
        )
        self._batch: rc.Batch | None = None
        self._turn, self._stamp = 0, torch.zeros(task.training.envs, dtype=torch.int32)
        self._curve: list[float | None] = []
        self._stream: list[tuple[NDArray, NDArray]] = []
        self._held: list[dict[str, float]] = []

    def step_envs(self) -> None:
        self._step = self._envs.step(self._actions())
        self._arrays["current_obs"][:] = self._envs.obs
        self._turn += 1

    def use_buffer(self) -> None:
        """Record the last draw's errors, store the step, and draw for the learner."""
        buffer, step, turns = self._buffer, self._step, self._task.turns
        if self._batch is not None:
            buffer.update_priorities(self._batch.key, self._shared["error"])
        *fields, truncated = map(torch.from_numpy, step)
        obs, action, reward, next_obs, terminated = fields
        extras = {"turn": self._stamp.fill_(self._turn)}
        buffer.add(obs, action, reward, next_obs, terminated, truncated=truncated, extras=extras)
        if self._turn >= self._training.warmup:
            self._draw()
        late = len(self._curve) >= BINS - LATE_BINS
        if late:
            self._stream.append((step.reward, step.terminated))
        if self._turn * BINS // turns > len(self._curve):
            returns = self._envs.returns
            self._curve.append(_short(np.mean(returns)) if returns else None)
            returns.clear()
            if late:
                self._held.append(self._holdings())

    def record(self) -> dict[str, Any]:
        """`curve` has the mean return of the episodes that ended in each bin, or None."""
        held = {key: np.mean([each[key] for each in self._held]) for key in self._held[0]}
        stream = _makeup(*map(np.concatenate, zip(*self._stream, strict=True)))
        return {
            "curve": self._curve,
            "held": {key: _short(value) for key, value in held.items()},
            "stream": {key: _short(value) for key, value in stream.items()},
        }

    def _actions(self) -> NDArray:
        spaces, greedy, rng = self._envs.spaces, self._arrays["greedy"], self._rng
        if self._batch is None:
            return random_actions(spaces, len(greedy), rng)
        randomness = max(1 - self._turn / (EXPLORING * self._task.turns), LEAST_RANDOMNESS)
        if spaces.discrete:
            explores = rng.random(len(greedy)) < randomness
            return np.where(explores, random_actions(spaces, len(greedy), rng), greedy)
        return (greedy + randomness * rng.standard_normal(greedy.shape, np.float32)).clip(-1, 1)

    def _draw(self) -> None:
        size, beta = self._training.draw, 0.4 + 0.6 * self._turn / self._task.turns
        if self._batch is None:
            in_shared_memory = {name: self._shared[name] for name in SHARED_FIELDS}
            self._batch = replace(self._buffer.sample(size), **in_shared_memory)
        self._buffer.sample(size, beta=beta, out=self._batch)
        if "noise" in self._arrays:  # for TD3's targets, drawn here so that it is the run's own
            self._rng.standard_normal(dtype=np.float32, out=self._arrays["noise"])

    def _holdings(self) -> dict[str, float]:
        """Ages are in capacities, so a ring's lie evenly between 0 and 1."""
        rows = self._buffer.contents()
        slots = self._buffer.capacity / self._training.envs
        ages = (self._turn - rows.extras["turn"].numpy()) / slots
        quantiles = {f"age {share}%": float(np.percentile(ages, share)) for share in (50, 90, 99)}
        return _makeup(rows.reward.numpy(), rows.terminated.numpy()) | quantiles


def _makeup(reward: NDArray, terminated: NDArray) -> dict[str, float]:
    return {"terminal": terminated.mean(), "rewarded": (reward > 0).mean(), "reward": reward.mean()}


def _short(value: Any) -> float:
    return float(f"{value:.4g}")
