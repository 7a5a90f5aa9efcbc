"""`PrioritizedHerReplayBuffer`: SB3's `HerReplayBuffer`, as `rc.Hindsight` on the same rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy
from torch import Tensor

from ...base import checks
from ...base.versions import Self
from ...batch import Batch
from ...buffer import ReplayBuffer
from ...retention import Retention
from ...samplers.hindsight import Hindsight
from . import options, overrides, stock
from .arrays import Array
from .attributes import ReadOnly
from .buffer import PrioritizedReplayBuffer
from .infos import Infos

_GOALS = "achieved_goal", "desired_goal"


class PrioritizedHerReplayBuffer(PrioritizedReplayBuffer, HerReplayBuffer):
    """Prioritized hindsight replay: pass it as `replay_buffer_class`, as for `HerReplayBuffer`.

    It takes the options of `PrioritizedReplayBuffer` too, but for `n_steps`. SB3 supplies `env`. As
    in SB3, the first env computes the rewards, `dones` are never relabelled, and `VecNormalize`
    applies afterwards. A relabelled row's error goes to the stored row.

    Unlike SB3's, it draws from unfinished episodes, a reset by a new `learn()` ends the episode,
    and a truncated last trajectory keeps its bootstrap, even with
    `handle_timeout_termination=False`. `ep_start`, `ep_length` and `infos` are read-only, and the
    first two read every row's flags at each access.

    Args:
        n_sampled_goal: Relabelled rows in a batch, for each row that keeps its own goal.
        goal_selection_strategy: `"future"`, `"final"`, `"episode"`, or SB3's enum of those.
        copy_info_dict: Keep a copy of each step's `info` on the host until its row is evicted, and
            pass it to the env's `compute_reward`. Each step is then written at once, and waits for
            a GPU that holds the rows. `save_replay_buffer` keeps the infos. A state dict does not,
            so its rows get empty ones, with a warning.
        retention: The default has `run="episode"`, and so has a dict that gives no other run. A
            policy object needs a `run=`, or to be `KeepNewest` or `KeepAll`.
    """

    _relabels = True
    _loads_seen = 0

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        retention: Retention | Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict) or {*_GOALS} - {*observation_space}:
            raise ValueError(
                f"observation_space is {observation_space}. Hindsight needs a Dict with the "
                f"entries {list(_GOALS)}. Without goals, use PrioritizedReplayBuffer."
            )
        _require_single_steps(others.get("n_steps", 1))
        self.env, self.copy_info_dict = env, copy_info_dict
        self.n_sampled_goal, self.goal_selection_strategy = n_sampled_goal, goal_selection_strategy
        self._infos = Infos()
        # Whether the loaded rows have an unfinished episode, and whether it is to be ended.
        self._saved_open, self._saved_cut = False, False
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            retention=options.policy("retention", retention, run="episode"),
            **others,
        )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        overrides.refuse_unused(cls, HerReplayBuffer)
        super().__init_subclass__(**kwargs)

    def _probe(self, chosen: dict[str, Any], seed: int) -> ReplayBuffer:
        _require_single_steps(chosen["n_step"])
        return Hindsight(super()._probe(chosen, seed), _unattached).buffer

    @classmethod
    def from_sb3(cls, buffer: buffers.ReplayBuffer, **kwargs: Any) -> Self:
        """A copy of a stock buffer. One that is no `HerReplayBuffer` needs `env=`."""
        if not isinstance(buffer, HerReplayBuffer):
            return super().from_sb3(buffer, **kwargs)
        names = "env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"
        new = super().from_sb3(buffer, **{name: getattr(buffer, name) for name in names} | kwargs)
        if "n_sampled_goal" not in kwargs:
            new.her_ratio = buffer.her_ratio
        if new.copy_info_dict:
            new._infos.adopt(new.flush(), buffer.infos[stock.oldest_first(buffer)])  # noqa: SLF001
        return new

    # SB3 reads these at each draw, so a callback may assign them.

    @property
    def n_sampled_goal(self) -> int:
        """It can be assigned at any time, which sets `her_ratio`."""
        return self._n_sampled_goal

    @n_sampled_goal.setter
    def n_sampled_goal(self, value: int) -> None:
        self.her_ratio = 1 - 1 / (checks.real("n_sampled_goal", value, 0) + 1)
        self._n_sampled_goal = value

    @property
    def her_ratio(self) -> float:
        """The share of each batch that is relabelled."""
        return self._her_ratio

    @her_ratio.setter
    def her_ratio(self, value: float) -> None:
        self._her_ratio = checks.real("her_ratio", value, 0, 1)

    @property
    def goal_selection_strategy(self) -> GoalSelectionStrategy:
        """It can be assigned at any time."""
        return self._strategy

    @goal_selection_strategy.setter
    def goal_selection_strategy(self, value: GoalSelectionStrategy | str) -> None:
        if not isinstance(value, GoalSelectionStrategy):
            name = value.lower() if isinstance(value, str) else value
            checks.one_of("goal_selection_strategy", name, ("future", "final", "episode"))
            value = GoalSelectionStrategy[name.upper()]
        self._strategy = value

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """As `PrioritizedReplayBuffer.add`. With `copy_info_dict`, `infos` are kept too."""
        if not self.copy_info_dict:
            return super().add(obs, next_obs, action, reward, done, infos)
        # The dicts go first, so that Ctrl-C leaves no row without its own.
        self._current_infos().expect(self.flush(), infos)
        super().add(obs, next_obs, action, reward, done, infos)
        self._infos.forget_evicted(self.flush())

    def _current_infos(self) -> Infos:
        """After `store.load_state_dict`, the same keys may name other rows."""
        replay = self.flush()
        if self._loads_seen != self._history.loads:
            self._infos = Infos()
            if self.copy_info_dict and len(replay):
                warnings.warn(
                    "store.load_state_dict brought rows without their infos, so although "
                    "copy_info_dict is True, compute_reward gets empty dicts for them. Use "
                    "model.save_replay_buffer and load_replay_buffer, which keep the infos.",
                    stacklevel=3,
                )
            self._loads_seen = self._history.loads
        return self._infos

    @cached_property
    def _sampler(self) -> Hindsight:
        return Hindsight(self.flush(), _unattached)

    def _draw(self, replay: ReplayBuffer, batch_size: int) -> Batch:
        sampler, size = self._sampler, checks.integer("batch_size", batch_size, 1)
        sampler.share = int(self._her_ratio * size) / size  # SB3 rounds down
        sampler.strategy = self._strategy.name.lower()
        infos = self._current_infos().copies if self.copy_info_dict else _empty_infos
        sampler.compute_reward = partial(_rewards, self.env, infos)
        return sampler.sample(size)

    def truncate_last_trajectory(self) -> None:
        """End each env's unfinished episode, so that no later step gives it a goal."""
        if not self._has_open_episode():
            return
        warnings.warn(
            "The last trajectory in the replay buffer will be truncated. If the envs go on from "
            "where it stopped, pass truncate_last_traj=False to load_replay_buffer.",
            stacklevel=2,
        )
        if "_writer" in vars(self):
            self.flush().end_episodes()
        else:
            # `load_replay_buffer` has yet to say which device the rows are for.
            self._saved_open, self._saved_cut = False, True

    def _has_open_episode(self) -> bool:
        if "_writer" not in vars(self):
            return self._saved_open
        replay = self.flush()
        last = replay.get(replay.newest_keys(), fields=("terminated", "truncated"))
        return bool((last.valid & ~last.terminated & ~last.truncated).any())

    def _load(self, replay: ReplayBuffer, saved: dict[str, Any]) -> None:
        super()._load(replay, saved)
        if self._saved_cut:
            replay.end_episodes()

    def reset(self) -> None:
        """Forget every transition, and its info."""
        super().reset()
        self._infos.forget_evicted(self.flush())

    def _episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's episode: its first slot, and its length, which is 0 until it has ended."""
        count = self.buffer_size
        slots, done = np.arange(count)[:, None], self.dones > 0
        starts = np.maximum.accumulate(np.where(done, slots + 1, 0))
        starts = np.concatenate([np.zeros_like(starts[:1]), starts])
        stops = np.minimum.accumulate(np.where(done, slots + 1, count + 1)[::-1])[::-1]
        return starts, np.where(stops > count, 0, stops - starts[:-1])

    def _table(self, name: str, values: np.ndarray) -> Array:
        refusal = f"{name} is read from the rows. To end episodes, call truncate_last_trajectory()."
        return Array(lambda slots, envs: values[slots, envs], values.shape, np.int64, refusal)

    def _info_array(self) -> Array:
        refusal = "infos is read-only. Change a row's dict, as in infos[slot, env].update(...)."
        shape = self.buffer_size, self.n_envs
        infos = self._current_infos()
        return Array(lambda *places: infos.of(self._keys_at(*places)), shape, object, refusal)

    ep_start: Any = ReadOnly(lambda self: self._table("ep_start", self._episodes()[0][:-1]))
    ep_length: Any = ReadOnly(lambda self: self._table("ep_length", self._episodes()[1]))
    _current_ep_start: Any = ReadOnly(lambda self: self._episodes()[0][-1] % self._slots())
    infos: Any = ReadOnly(_info_array)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"env": None, "_saved_open": self._has_open_episode()}
        state.pop("_sampler", None)
        if "_writer" in vars(self):
            self._infos.forget_evicted(self.flush())
            state["_saved_cut"] = False
        return state


def _require_single_steps(n_steps: Any) -> None:
    if n_steps != 1:
        raise ValueError(
            f"n_steps is {n_steps!r}, but a sum of rewards cannot be relabelled with another goal. "
            "Leave n_steps at 1."
        )


def _rewards(
    env: VecEnv | None, infos: Callable[[Any], Any], achieved: Tensor, desired: Tensor, rows: Batch
) -> np.ndarray:
    if env is None:
        return _unattached()
    # Copies, since an env may work in place. As in SB3, the first env answers for all.
    goals = (goal.cpu().numpy().copy() for goal in (achieved, desired))
    (rewards,) = env.env_method("compute_reward", *goals, infos(rows.key), indices=[0])
    return np.asarray(rewards, np.float32)


def _empty_infos(keys: Tensor) -> list[dict[str, Any]]:
    return [{} for _ in range(len(keys))]


def _unattached(*_: Any) -> Any:
    raise ValueError(
        "The buffer has no env to compute rewards with, since none is saved with it. Load it with "
        "model.load_replay_buffer, or call buffer.set_env(env)."
    )
