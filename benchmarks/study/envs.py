"""MinAtar's and Gymnasium's envs behind one interface, and a run's group of them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from .tasks import MINATAR


class Spaces(NamedTuple):
    """
    Args:
        width: The length of an observation as it is stored.
        actions: How many there are to choose from, or the length of a continuous one.
        channels: Of a MinAtar screen, which is stored eight cells to a byte. Otherwise 0.
    """

    width: int
    actions: int
    discrete: bool
    channels: int = 0


class MinAtarEnv:
    """With its default sticky actions and rising difficulty, and the game's minimal action set."""

    def __init__(self, game: str, seed: int) -> None:
        import minatar

        self._env = minatar.Environment(game)
        self._env.seed(seed)
        self._actions, channels = self._env.minimal_action_set(), self._env.n_channels
        self.spaces = Spaces(math.ceil(100 * channels / 8), len(self._actions), True, channels)
        self.limit = 2500 if game == "freeway" else None

    def reset(self) -> NDArray:
        self._env.reset()
        return self._env.state()

    def step(self, action: int) -> tuple[NDArray, float, bool, bool]:
        reward, terminated = self._env.act(self._actions[action])
        return self._env.state(), reward, terminated, False

    def commands(self, actions: NDArray) -> Sequence[Any]:
        return actions.tolist()

    def stored(self, observations: Sequence[NDArray]) -> NDArray:
        return np.packbits(np.array(observations).reshape(len(observations), -1), axis=1)


class GymnasiumEnv:
    """Observations are flattened, and continuous actions are in [-1, 1]."""

    def __init__(self, name: str, seed: int) -> None:
        if name in gym.registry and "mujoco" in str(gym.registry[name].entry_point):
            _redirect_mujoco_warnings()
        self._env: gym.Env = gym.make(name, disable_env_checker=True)
        self._seed: int | None = seed
        self.limit = self._env.spec.max_episode_steps if self._env.spec else None
        obs, action = self._env.observation_space, self._env.action_space
        if not isinstance(obs, gym.spaces.Box):
            raise ValueError(f"{name} observes {obs}. The study needs a Box: wrap it in one.")
        width = math.prod(obs.shape)
        if isinstance(action, gym.spaces.Discrete):
            self.spaces = Spaces(width, int(action.n), True)
        elif isinstance(action, gym.spaces.Box) and action.is_bounded() and len(action.shape) == 1:
            self.spaces = Spaces(width, action.shape[0], False)
        else:
            raise ValueError(
                f"{name} acts in {action}. The study needs Discrete, or a bounded Box of one axis."
            )

    def reset(self) -> NDArray:
        obs, _ = self._env.reset(seed=self._seed)
        self._seed = None
        return np.array(obs)

    def step(self, action: Any) -> tuple[NDArray, Any, bool, bool]:
        obs, reward, terminated, truncated, _ = self._env.step(action)
        return obs, reward, terminated, truncated

    def commands(self, actions: NDArray) -> Sequence[Any]:
        space: Any = self._env.action_space
        if self.spaces.discrete:
            return (actions + space.start).tolist()
        return list((space.low + (actions + 1) / 2 * (space.high - space.low)).astype(space.dtype))

    def stored(self, observations: Sequence[NDArray]) -> NDArray:
        return np.array(observations, np.float32).reshape(len(observations), -1)


def _redirect_mujoco_warnings() -> None:
    """It would write a log file, and a note on Gymnasium's models for each of a thousand envs."""
    import mujoco

    mujoco.set_mju_user_warning(
        lambda text: None if "deprecated" in text else warnings.warn(text, stacklevel=1)
    )


def make(name: str, seed: int = 0) -> MinAtarEnv | GymnasiumEnv:
    if name.startswith(MINATAR):
        return MinAtarEnv(name.removeprefix(MINATAR), seed)
    return GymnasiumEnv(name, seed)


def random_actions(spaces: Spaces, count: int, rng: Generator) -> NDArray:
    if spaces.discrete:
        return rng.integers(spaces.actions, size=count)
    return rng.uniform(-1, 1, (count, spaces.actions)).astype(np.float32)


class Step(NamedTuple):
    obs: NDArray
    action: NDArray
    reward: NDArray
    next_obs: NDArray
    terminated: NDArray
    truncated: NDArray


class Envs:
    """Envs that reset themselves. `returns` gains each whole episode's as it ends."""

    def __init__(self, name: str, count: int, rng: Generator) -> None:
        self._envs = [make(name, seed) for seed in rng.integers(2**31, size=count).tolist()]
        self._first = self._envs[0]
        self.spaces = self._first.spaces
        self.obs = self._first.stored([env.reset() for env in self._envs])
        self.returns: list[float] = []
        self._sums, self._steps = np.zeros(count), 0
        # Episodes in step would leave a short ring with only their beginnings, or only their ends.
        # So first episodes are cut short, each by a different amount, and then are not scored.
        limit = self._first.limit
        self._cuts = np.arange(count) * (limit or 0) // count

    def step(self, action: NDArray) -> Step:
        first, commands = self._first, self._first.commands(action)
        results = [env.step(each) for env, each in zip(self._envs, commands, strict=True)]
        seen, rewards, terminations, truncations = zip(*results, strict=True)
        self._steps += 1
        terminated, truncated = np.array(terminations, bool), np.array(truncations, bool)
        whole, cut = terminated | truncated, self._cuts == self._steps
        reward, next_obs = np.array(rewards, np.float32), first.stored(seen)
        step = Step(self.obs, action, reward, next_obs, terminated, truncated | cut)
        self._sums += reward
        self.obs = next_obs.copy()
        if len(over := np.flatnonzero(whole | cut)):
            self.returns += self._sums[whole].tolist()
            self._sums[over] = self._cuts[over] = 0
            self.obs[over] = first.stored([self._envs[i].reset() for i in over])
        return step


def random_return(name: str, steps: int = 6000) -> float:
    """The mean return of random actions, over the episodes that end within so many steps."""
    rng = np.random.default_rng(0)
    envs = Envs(name, 1, rng)
    for action in random_actions(envs.spaces, steps, rng):
        envs.step(action[None])
    if not envs.returns:
        raise ValueError(
            f"{name} ended no episode in {steps} random steps, and runs are scored by episodes. "
            "Register it with a smaller max_episode_steps."
        )
    return float(np.mean(envs.returns))
