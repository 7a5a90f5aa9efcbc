"""Real Atari steps: random play, as Stable-Baselines3's wrappers and `VecFrameStack` give it."""

from __future__ import annotations

from typing import Any, NamedTuple

import ale_py
import gymnasium
import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


class Step(NamedTuple):
    """One env's step, with an env axis, in the order of `rc.ReplayBuffer.add`."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    done: np.ndarray


def record(game: str, least: int) -> list[Step]:
    """Whole episodes, so that they can be played in a loop. Stacks are `[1, 84, 84, 4]`."""
    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env: Any = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=0), 4)
    rng, steps, obs = np.random.default_rng(0), list[Step](), env.reset().copy()
    while len(steps) < least or not steps[-1].done[0]:
        action = rng.integers(env.action_space.n, size=1)
        after, reward, done, infos = env.step(action)
        after = after.copy()
        last = infos[0]["terminal_observation"][None] if done[0] else after
        steps.append(Step(obs, action, reward, last, done))
        obs = after
    env.close()
    return steps


def channels_first(steps: list[Step]) -> list[Step]:
    """The same steps with contiguous `[1, 4, 84, 84]` stacks."""
    arrays = {id(stack): stack for step in steps for stack in (step.obs, step.next_obs)}
    turned = {key: np.ascontiguousarray(a.transpose(0, 3, 1, 2)) for key, a in arrays.items()}
    return [s._replace(obs=turned[id(s.obs)], next_obs=turned[id(s.next_obs)]) for s in steps]
