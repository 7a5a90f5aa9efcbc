"""Prioritized replay for Stable-Baselines3's off-policy agents, through `replay_buffer_class`."""

# ruff: noqa: E402
from ...base import optional

optional.require("stable_baselines3", "sb3")

from .buffer import PrioritizedReplayBuffer
from .callback import PrioritizedReplayCallback
from .hindsight import PrioritizedHerReplayBuffer

__all__ = ["PrioritizedHerReplayBuffer", "PrioritizedReplayBuffer", "PrioritizedReplayCallback"]
