"""DQN and TD3 for many runs at once.

The loss is the sum of the runs' own, and Adam treats every weight alone, so no run affects another.
Nothing here is random or waits for the device, so a whole turn can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from .envs import Spaces
from .networks import MinAtarNetwork, mlp
from .tasks import Training

# On the square of the actor's output before tanh. Without it, the first critics' guesses can push
# tanh to where it has no gradient, and the actor never recovers.
SATURATION_PENALTY = 0.01

# A draw of every run, as `[runs, rows, ...]` by field.
Rows = Mapping[str, Tensor]


class Trained:
    """A network with its target copy and its optimizer."""

    def __init__(self, network: nn.Module, training: Training, device: torch.device) -> None:
        self.online, self._share = network.to(device), training.target_share
        self.target = deepcopy(self.online).requires_grad_(False)
        self._weights = list(self.online.parameters())
        self._optimizer = torch.optim.Adam(
            self._weights, training.learning_rate, fused=True, capturable=device.type == "cuda"
        )

    def descend(self, loss: Tensor) -> None:
        self._optimizer.zero_grad()
        loss.backward(inputs=self._weights)
        self._optimizer.step()

    @torch.no_grad()
    def move_target(self) -> None:
        for target, weight in zip(self.target.parameters(), self._weights, strict=True):
            target.lerp_(weight, self._share)


def _minibatches(size: int, *fields: Tensor) -> zip[tuple[Tensor, ...]]:
    return zip(*(each.split(size, 1) for each in fields), strict=True)


class DQN:
    """With the Huber loss, as in MinAtar's paper."""

    def __init__(
        self, spaces: Spaces, training: Training, seeds: Sequence[int], device: torch.device
    ) -> None:
        rngs = [np.random.default_rng(seed) for seed in seeds]
        network = (
            MinAtarNetwork(rngs, spaces.channels, spaces.actions)
            if spaces.channels
            else mlp(rngs, spaces.width, training.units, training.units, spaces.actions)
        )
        self.critic, self._batch = Trained(network, training, device), training.batch

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.critic.online(obs).argmax(2)

    def learn(self, rows: Rows) -> Tensor:
        """A gradient step on each batch. Returns each row's |TD error| from before its step."""
        targets = rows["reward"] + rows["discount"] * self.critic.target(rows["next_obs"]).amax(2)
        fields = rows["obs"], rows["action"], targets, rows["weight"] / self._batch
        values = []
        for obs, action, target, weight in _minibatches(self._batch, *fields):
            value = self.critic.online(obs).gather(2, action[..., None]).squeeze(2)
            self.critic.descend((weight * smooth_l1_loss(value, target, reduction="none")).sum())
            values.append(value.detach())
        self.critic.move_target()
        return (torch.cat(values, 1) - targets).abs()


class TD3:
    """The stack of critics holds every run's first, and then every run's second."""

    def __init__(
        self, spaces: Spaces, training: Training, seeds: Sequence[int], device: torch.device
    ) -> None:
        rngs = [np.random.default_rng(seed) for seed in seeds]
        actor = mlp(rngs, spaces.width, training.units, training.units, spaces.actions)
        critics = mlp(rngs * 2, spaces.width + spaces.actions, training.units, training.units, 1)
        self.actor = Trained(actor, training, device)
        self.critic, self._batch = Trained(critics, training, device), training.batch

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.actor.online(obs).tanh()

    def learn(self, rows: Rows) -> Tensor:
        """A step of the critics on each batch, and of the actor on every other one.

        Returns the larger of each row's two |TD errors|, from before its step.
        """
        smoothing = (0.2 * rows["noise"]).clamp(-0.5, 0.5)
        next_action = (self.actor.target(rows["next_obs"]).tanh() + smoothing).clamp(-1, 1)
        ahead = self.critic.target(_twice(torch.cat([rows["next_obs"], next_action], 2)))
        targets = rows["reward"] + rows["discount"] * _by_twin(ahead).amin(0)
        pairs = _twice(torch.cat([rows["obs"], rows["action"]], 2))
        fields = rows["obs"], pairs, targets, rows["weight"] / self._batch
        errors = []
        for i, (obs, pair, target, weight) in enumerate(_minibatches(self._batch, *fields)):
            error = _by_twin(self.critic.online(pair)) - target
            self.critic.descend((weight * error.square()).sum())
            errors.append(error.detach())
            if i % 2:
                self._improve(obs)
        self.critic.move_target()
        self.actor.move_target()
        return torch.cat(errors, 2).abs().amax(0)

    def _improve(self, obs: Tensor) -> None:
        self.critic.online.requires_grad_(False)
        raw = self.actor.online(obs)
        value = self.critic.online(torch.cat([obs, raw.tanh()], 2))
        self.actor.descend((SATURATION_PENALTY * raw.square().sum() - value.sum()) / self._batch)
        self.critic.online.requires_grad_(True)


def _twice(x: Tensor) -> Tensor:
    return x.repeat(2, 1, 1)


def _by_twin(values: Tensor) -> Tensor:
    return values.view(2, -1, values.shape[1])
