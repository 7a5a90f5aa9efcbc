"""Prioritized replay for Stable-Baselines3's off-policy agents, through `replay_buffer_class`."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "replaycompact.integrations.sb3 needs Stable-Baselines3. In a clone of replaycompact, "
        'run: pip install ".[sb3]"',
        name="stable_baselines3",
    )

from .buffer import PrioritizedReplayBuffer
from .callback import PrioritizedReplayCallback

__all__ = ["PrioritizedReplayBuffer", "PrioritizedReplayCallback"]
