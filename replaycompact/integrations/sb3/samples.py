"""From an `rc.Batch` to SB3's samples."""

from __future__ import annotations

from typing import Any

import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor
from torch.utils._pytree import tree_map

from ...base.devices import moved
from ...batch import Batch
from . import tracing


class _Prioritized:
    """Attributes beside the tuple's fields, so that SB3's samples unpack as before."""

    rewards: Tensor
    keys: Tensor  # int64 [batch], for `update_priorities`
    _weights: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """The importance weights, float32 `[batch, 1]`, for an agent that applies them itself."""
        if self._weights is None:
            raise AttributeError(
                "auto_priorities is True, so the buffer weights the critic's gradients, and a loss "
                "that used weights would apply them twice. To apply them yourself, pass "
                "replay_buffer_kwargs={'auto_priorities': False}."
            )
        return self._weights.view(-1, 1)

    @weights.setter
    def weights(self, weights: Tensor) -> None:
        self._weights = weights

    def _replace(self, **fields: Any) -> Any:
        # While one of these stays, the rows have kept their order.
        if "rewards" in fields and {"observations", "actions", "next_observations"} - {*fields}:
            fields["rewards"] = tracing.in_place_of(self.rewards, fields["rewards"])
        changed = super()._replace(**fields)  # type: ignore[misc]
        vars(changed).update(vars(self))
        return changed


class Samples(_Prioritized, ReplayBufferSamples):
    pass


class DictSamples(_Prioritized, DictReplayBufferSamples):
    pass


def adopted(theirs: Any, ours: Any) -> Any:
    """A subclass's own samples of the same rows, with our trace, keys and weights."""
    rewards = tracing.in_place_of(ours.rewards, theirs.rewards)
    if type(theirs) in (ReplayBufferSamples, DictReplayBufferSamples):
        return ours._replace(**theirs._asdict() | {"rewards": rewards})
    return theirs._replace(rewards=rewards)


def normalize(batch: Batch, env: VecNormalize, *, clip_reward: bool) -> None:
    """Apply the env's current statistics, by its own methods, which need the host."""
    for name in ("obs", "next_obs") if env.norm_obs else ():
        arrays = tree_map(lambda tensor: tensor.cpu().numpy(), getattr(batch, name))
        setattr(batch, name, tree_map(torch.from_numpy, env.normalize_obs(arrays)))
    if env.norm_reward and clip_reward:
        batch.reward = torch.from_numpy(env.normalize_reward(batch.reward.cpu().numpy()))
    elif env.norm_reward:
        batch.reward = batch.reward / reward_scale(env)


def reward_scale(env: VecNormalize) -> float:
    return float(env.unnormalize_reward(1.0))  # type: ignore[arg-type]


def move(batch: Batch, device: torch.device) -> None:
    """Put what the agent computes with on its device. The keys stay with the rows."""
    for name in ("obs", "action", "reward", "next_obs", "terminated", "discount", "weight"):
        setattr(batch, name, tree_map(lambda tensor: moved(tensor, device), getattr(batch, name)))


def samples_of(batch: Batch, *, discounts: bool) -> Samples | DictSamples:
    """This gives the batch's numbers SB3's shape, `[batch, 1]`, in place, and its weights too."""
    dones = batch.terminated  # which a subclass's `to_torch` has made floats already
    if dones.dtype is torch.bool:
        dones = dones.float()
    for numbers in (dones, batch.reward, batch.weight):
        numbers.unsqueeze_(1)
    # Any value here would override the agent's own gamma.
    discount = batch.discount.unsqueeze_(1) if discounts else None
    kind = DictSamples if isinstance(batch.obs, dict) else Samples
    samples = kind(batch.obs, batch.action, batch.next_obs, dones, batch.reward, discount)
    samples.keys = batch.key
    return samples
