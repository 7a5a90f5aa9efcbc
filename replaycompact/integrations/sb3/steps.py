"""From SB3's steps to the store's."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from torch.utils._pytree import tree_leaves, tree_map

from ...buffer import ReplayBuffer
from . import stock

_GATHERED_STEPS, _GATHERED_BYTES = 64, 1 << 20


def stored_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> tuple[Any, Any]:
    """Spaces with the shapes and dtypes that SB3's own buffers serve. The bounds mean nothing."""

    def box(space: Any) -> spaces.Box:
        if isinstance(space, spaces.Dict):
            raise TypeError(
                f"observation_space is {observation_space}, but SB3 does not support nested Dict "
                "spaces. Flatten it with a wrapper."
            )
        return spaces.Box(0, 1, get_obs_shape(space), space.dtype)  # type: ignore[arg-type]

    dtype: Any = buffers.ReplayBuffer._maybe_cast_dtype(action_space.dtype)
    action = spaces.Box(0, 1, (get_action_dim(action_space),), dtype)
    if isinstance(observation_space, spaces.Dict):
        return spaces.Dict([(k, box(part)) for k, part in observation_space.items()]), action
    return box(observation_space), action


@dataclass
class History:
    """What n-step returns need to know of earlier steps."""

    next_obs: np.ndarray | None = None
    largest_reward: float = 0.0


class Writer:
    """Gathers steps in arrays, and gives them to the store in one call when it is next needed.

    One call for each step would cost a small DQN several percent of its speed, and a GPU store
    as many transfers. The result is the same, since `extend` equals a series of `add`.
    """

    def __init__(
        self, store: ReplayBuffer, obs: Any, action: spaces.Box, history: History, *, gathers: bool
    ) -> None:
        self._history = history
        self._store, self._lock, self._count = store, threading.RLock(), 0
        fitting = _GATHERED_BYTES // (store.num_envs * stock.row_bytes(store))
        # Shared frames are compared a step at a time, and best where they lie: SB3's images are
        # transposed views, which take longer to copy than to store.
        self._in_place = store.frames is not None and store.n_step == 1
        gathers = gathers and store.n_step == 1 and not self._in_place
        self.limit = max(1, min(fitting, _GATHERED_STEPS)) if gathers else 1
        lead = (self.limit, store.num_envs)
        self._arrays = (
            *(stock.zeros(lead, space) for space in (obs, action, None, obs)),
            *np.zeros((2, *lead), bool),
        )
        self._views: dict[int, Any] = {}

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, out: Any) -> None:
        """Take one step. `out` lists the envs that ran out of time, or is None if none did."""
        all_obs, actions, rewards, all_next_obs, terminated, truncated = self._arrays
        with self._lock:
            step = self._count
            as_given = self._in_place and _alike(all_obs, obs) and _alike(all_obs, next_obs)
            if not as_given:
                _put("obs", all_obs, step, obs)
                _put("next_obs", all_next_obs, step, next_obs)
            _put("action", actions, step, action, any_shape=True)
            _put("reward", rewards, step, reward, any_shape=True)
            _put("done", terminated, step, done, any_shape=True)
            truncated[step] = False if out is None else out
            if out is not None:
                terminated[step] &= ~truncated[step]
            if as_given:
                rest = rewards[0], next_obs, terminated[0]
                return self._store.add(obs, actions[0], *rest, truncated=truncated[0])
            if self._store.n_step > 1:
                self._follow(_raw(all_obs), _raw(all_next_obs), rewards[0])
            self._count += 1
            if self._count >= self.limit:
                self.flushed()

    def _follow(self, obs: np.ndarray, next_obs: np.ndarray, reward: np.ndarray) -> None:
        # SB3 resets its envs for a new learn() and tells no buffer, but the jump shows.
        history = self._history
        if history.next_obs is not None and (jumped := (history.next_obs != obs).any(1)).any():
            self._store.end_episodes(jumped)
        history.next_obs = next_obs
        history.largest_reward = max(history.largest_reward, float(abs(reward).max()))

    def flushed(self) -> ReplayBuffer:
        """The store, with every step so far."""
        with self._lock:
            count, self._count = self._count, 0
            if count:
                if count not in self._views:
                    self._views[count] = tree_map(lambda a: _by_env(a, count), self._arrays)
                *fields, truncated = self._views[count]
                write = self._store.add if count == 1 else self._store.extend
                write(*fields, truncated=truncated)
        return self._store


def _by_env(array: np.ndarray, count: int) -> torch.Tensor:
    return torch.from_numpy(array[0] if count == 1 else array[:count].swapaxes(0, 1))


def _alike(array: Any, value: Any) -> bool:
    """Whether `value` is one step of `array` with no cast or reshape."""
    if type(array) is dict:
        entries = isinstance(value, dict) and array.keys() == value.keys()
        return entries and all(_alike(part, value[key]) for key, part in array.items())
    return type(value) is np.ndarray and (value.dtype, value.shape) == (
        array.dtype,
        array.shape[1:],
    )


def _put(name: str, array: Any, step: int, value: Any, *, any_shape: bool = False) -> None:
    """Cast as the stock buffers do, but never broadcast."""
    if type(array) is dict:
        if not hasattr(value, "keys") or not array.keys() <= value.keys():
            found = f"has {list(value)}" if hasattr(value, "keys") else "is no dict"
            raise ValueError(f"{name} {found}. Pass a dict with the entries {list(array)}.")
        for key, part in array.items():
            _put(f"{name}[{key!r}]", part, step, value[key])
        return
    value, shape = np.asarray(value), array.shape[1:]
    if value.shape != shape:
        # Discrete values come without their last axis, and a single env's may lack the first.
        flexible = any_shape or not value.ndim or shape in ((*value.shape, 1), (1, *value.shape))
        if not flexible or value.size != array[step].size:
            raise ValueError(f"{name} has shape {list(value.shape)}. Pass {list(shape)}.")
        value = value.reshape(shape)
    array[step] = value


def _raw(arrays: Any) -> np.ndarray:
    """A copy of the first step, as a row of bytes for each env, in which NaN equals itself."""
    rows = [array[0].reshape(array.shape[1], -1).view(np.uint8) for array in tree_leaves(arrays)]
    return np.concatenate(rows, axis=1)
