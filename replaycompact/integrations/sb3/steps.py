"""From SB3's steps to the store's."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape


def stored_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> tuple[Any, Any]:
    """Spaces with the shapes and dtypes that SB3's own buffers serve. The bounds mean nothing."""

    def box(space: Any) -> spaces.Box:
        if isinstance(space, spaces.Dict):
            raise TypeError(
                f"observation_space is {observation_space}, but SB3 does not support nested Dict "
                "spaces. Flatten it with a wrapper."
            )
        return spaces.Box(0, 1, get_obs_shape(space), space.dtype)  # type: ignore[arg-type]

    dtype: Any = ReplayBuffer._maybe_cast_dtype(action_space.dtype)
    action = spaces.Box(0, 1, (get_action_dim(action_space),), dtype)
    if isinstance(observation_space, spaces.Dict):
        return spaces.Dict([(k, box(part)) for k, part in observation_space.items()]), action
    return box(observation_space), action


def observations(space: Any, value: Any) -> Any:
    """`[envs, ...]` arrays, cast as the stock buffers cast them. The store checks their shapes."""
    if type(space) is spaces.Dict:
        return {key: observations(part, value[key]) for key, part in space.spaces.items()}
    array = np.asarray(value, space.dtype)
    # A Discrete observation comes without the axis that it is served with.
    return array[:, None] if array.ndim == 1 and space.shape == (1,) else array


def raw(obs: Any) -> np.ndarray:
    """A copy of each env's observation as a row of bytes, in which NaN equals itself."""
    leaves = obs.values() if isinstance(obs, dict) else [obs]
    rows = [np.ascontiguousarray(leaf).reshape(len(leaf), -1).view(np.uint8) for leaf in leaves]
    return np.concatenate(rows, axis=1)
