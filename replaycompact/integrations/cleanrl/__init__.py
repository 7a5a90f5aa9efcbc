"""Buffers with the signatures and samples of CleanRL's, so that its scripts change one import."""

from importlib.util import find_spec

if find_spec("gymnasium") is None:
    raise ModuleNotFoundError(
        'The CleanRL adapter needs gymnasium. In a clone, run: pip install ".[cleanrl]"',
        name="gymnasium",
    )

from .rainbow import PrioritizedBatch, PrioritizedReplayBuffer
from .replay import ReplayBuffer, ReplayBufferSamples

__all__ = ["PrioritizedBatch", "PrioritizedReplayBuffer", "ReplayBuffer", "ReplayBufferSamples"]
