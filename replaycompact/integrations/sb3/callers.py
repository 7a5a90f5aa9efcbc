"""Telling the agent's batches from a callback's. SB3 tells a buffer nothing of who is drawing."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

_EVENTS = "on_step", "on_rollout_start", "on_rollout_end", "on_training_start", "on_training_end"
_NAMES = frozenset(("train", *_EVENTS))
# Agents' `train` methods by id, since reading a frame's `self` and hashing its code are both slow.
_TRAINS: dict[int, CodeType] = {}


def in_callback() -> bool:
    """Whether a callback is running, and not an agent's `train()` that it has called.

    One whose agent takes no gradient steps does not count, since it must be doing the training.
    """
    frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
    while frame is not None:
        if (code := frame.f_code).co_name in _NAMES:
            if id(code) in _TRAINS:
                return False
            owner = frame.f_locals.get("self")
            if isinstance(owner, BaseAlgorithm) and code.co_name == "train":
                _TRAINS[id(code)] = code
                return False
            if isinstance(owner, BaseCallback):
                return getattr(getattr(owner, "model", None), "gradient_steps", 1) != 0
        frame = frame.f_back
    return False
