"""Buffers with the signatures and samples of CleanRL's, so that its scripts change one import."""

# ruff: noqa: E402
from ...base import optional

optional.require("gymnasium", "cleanrl")

from .rainbow import PrioritizedBatch, PrioritizedReplayBuffer
from .replay import ReplayBuffer, ReplayBufferSamples

__all__ = ["PrioritizedBatch", "PrioritizedReplayBuffer", "ReplayBuffer", "ReplayBufferSamples"]
