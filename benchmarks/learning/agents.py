"""Double DQN and TD3 for many seeds at once. Seeds share no weights and no data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

import replaycompact as rc

from .networks import Networks

BATCH = 64


class Transitions(NamedTuple):
    """Each is `[seeds, features, batch]`."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor
    weight: Tensor

    @classmethod
    def of(cls, batches: Sequence[rc.Batch]) -> Transitions:
        fields = (torch.stack([getattr(batch, name) for batch in batches]) for name in cls._fields)
        return cls(*(torch.atleast_3d(each).mT.contiguous() for each in fields))


class Agent(ABC):
    critic: Networks

    @abstractmethod
    def act(self, obs: NDArray) -> NDArray:
        """The greedy actions, for `[seeds, envs, features]`."""

    @abstractmethod
    def explore(self, obs: NDArray, randomness: float, rng: Generator) -> NDArray:
        """Actions to learn from. `randomness` falls from 1 to 0 early in a run."""

    @abstractmethod
    def errors(self, rows: Transitions) -> Tensor:
        """|TD errors|, `[seeds, batch]`."""

    @abstractmethod
    def learn(self, rows: Transitions) -> Tensor:
        """Take a gradient step on each `BATCH` rows, and return their errors from before it."""


def _outputs(networks: Networks, obs: NDArray) -> NDArray:
    return networks(torch.from_numpy(obs).to(networks.values.device).mT).cpu().numpy()


def _minibatches(*fields: Tensor) -> zip[tuple[Tensor, ...]]:
    return zip(*(each.split(BATCH, 2) for each in fields), strict=True)


class DoubleDQN(Agent):
    def __init__(self, seeds: int, inputs: int, actions: int, rng: Generator, device: torch.device):
        self.critic = Networks(seeds, inputs, actions, rng, device)
        self.actions, self.draws = actions, 0

    def act(self, obs: NDArray) -> NDArray:
        return _outputs(self.critic, obs).argmax(1)

    def explore(self, obs: NDArray, randomness: float, rng: Generator) -> NDArray:
        random = rng.random(obs.shape[:2]) < max(randomness, 0.05)
        return np.where(random, rng.integers(self.actions, size=random.shape), self.act(obs))

    def _targets(self, rows: Transitions) -> Tensor:
        best = self.critic(rows.next_obs).max(1, keepdim=True).indices
        return rows.reward + rows.discount * self.critic(rows.next_obs, target=True).gather(1, best)

    def errors(self, rows: Transitions) -> Tensor:
        return (self.critic(rows.obs).gather(1, rows.action) - self._targets(rows)).abs()[:, 0]

    def learn(self, rows: Transitions) -> Tensor:
        errors, fields = [], (rows.obs, rows.action, self._targets(rows), rows.weight * (2 / BATCH))
        for obs, action, target, weight in _minibatches(*fields):
            trace = self.critic.trace(obs)
            errors.append(error := trace[-1].gather(1, action) - target)
            slope = torch.zeros_like(trace[-1]).scatter_(1, action, weight * error)
            self.critic.descend(trace, slope)
        self.draws += 1
        if self.draws % 8 == 0:
            self.critic.move_target(1)
        return torch.cat(errors, 2).abs()[:, 0]


class TD3(Agent):
    """For one action in [-1, 1]. The twin critics are the two heads of one network."""

    def __init__(self, seeds: int, inputs: int, rng: Generator, device: torch.device):
        self.critic = Networks(seeds, inputs + 1, 2, rng, device)
        self.actor = Networks(seeds, inputs, 1, rng, device)
        self.noise = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def act(self, obs: NDArray) -> NDArray:
        return np.tanh(_outputs(self.actor, obs)[:, 0])

    def explore(self, obs: NDArray, randomness: float, rng: Generator) -> NDArray:
        noise = rng.normal(0, max(randomness, 0.1), obs.shape[:2]).astype(np.float32)
        return (self.act(obs) + noise).clip(-1, 1)

    def _targets(self, rows: Transitions) -> Tensor:
        action = self.actor(rows.next_obs, target=True).tanh()
        noise = torch.empty_like(action).normal_(0, 0.2, generator=self.noise).clamp(-0.5, 0.5)
        inputs = torch.cat([rows.next_obs, (action + noise).clamp(-1, 1)], 1)
        return rows.reward + rows.discount * self.critic(inputs, target=True).amin(1, keepdim=True)

    def errors(self, rows: Transitions) -> Tensor:
        values = self.critic(torch.cat([rows.obs, rows.action], 1))
        return (values - self._targets(rows)).abs().amax(1)

    def learn(self, rows: Transitions) -> Tensor:
        errors, pairs = [], torch.cat([rows.obs, rows.action], 1)
        fields = pairs, self._targets(rows), rows.weight * (2 / BATCH)
        for inputs, target, weight in _minibatches(*fields):
            trace = self.critic.trace(inputs)
            errors.append(error := trace[-1] - target)
            self.critic.descend(trace, weight * error)
        self._improve(rows.obs[..., : 2 * BATCH])
        self.critic.move_target(0.15)
        self.actor.move_target(0.15)
        return torch.cat(errors, 2).abs().amax(1)

    def _improve(self, obs: Tensor) -> None:
        """Move the actor up the first critic."""
        acting = self.actor.trace(obs)
        action = acting[-1].tanh()
        judging = self.critic.trace(torch.cat([obs, action], 1))
        slope = torch.zeros_like(judging[-1])
        slope[:, 0] = -1 / obs.shape[2]
        slope = self.critic.input_slope(judging, slope)[:, -1:]
        self.actor.descend(acting, slope * (1 - action.square()))
