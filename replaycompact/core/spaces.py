"""A buffer whose fields come from Gymnasium spaces. Importing this module imports Gymnasium."""

# ruff: noqa: E402
from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..base import optional

optional.require("gymnasium", "gymnasium")

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from .buffer import BaseBuffer, intake_of
from .intake import TransitionIntake

Buffer = TypeVar("Buffer", bound=BaseBuffer[Any, TransitionIntake])
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def buffer_for(
    cls: Callable[..., Buffer],
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    capacity: int,
    **options: Any,
) -> Buffer:
    """A buffer with the shapes and dtypes of one env's spaces, to which writes are cast.

    `options` are those of `ReplayBuffer`. The first `add` still fixes `extras`.
    """
    obs = _example("observation_space", observation_space)
    action = _example("action_space", action_space)
    buffer = cls(capacity, **options)
    intake_of(buffer).declare(obs, action)
    return buffer


def spaces_of(envs: Any, num_envs: int | None) -> tuple[spaces.Space[Any], spaces.Space[Any], int]:
    """One env's observation and action spaces, and the number of lanes to give them."""
    if hasattr(envs, "single_observation_space"):
        if num_envs not in (None, envs.num_envs):
            raise ValueError(
                f"num_envs is {num_envs!r}, but envs has {envs.num_envs}. Leave num_envs out."
            )
        return envs.single_observation_space, envs.single_action_space, envs.num_envs
    if not isinstance(envs, gymnasium.Env):
        raise TypeError(
            f"envs is {envs!r}. Pass a Gymnasium env, as gymnasium.make and gymnasium.make_vec "
            "return. For Stable-Baselines3, use replaycompact.integrations.sb3."
        )
    return envs.observation_space, envs.action_space, 1 if num_envs is None else num_envs


def _example(name: str, space: spaces.Space[Any]) -> Any:
    """A batch of one element of the space, with no data."""
    if isinstance(space, spaces.Dict):
        return {key: _example(f"{name}[{key!r}]", part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_example(f"{name}[{i}]", part) for i, part in enumerate(space.spaces))
    if not isinstance(space, _ARRAYS):
        raise TypeError(
            f"{name} is {space!r}, whose elements are not arrays of one fixed shape, as a row's "
            "must be. Wrap the env so that it uses Box, Discrete, MultiDiscrete or MultiBinary, "
            "or a Dict or Tuple of them."
        )
    dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
    return torch.empty(1, *(space.shape or ()), dtype=dtype, device="meta")
