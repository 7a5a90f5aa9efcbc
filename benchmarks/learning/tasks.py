"""Small control tasks, as NumPy functions of `[..., state]`, so that all seeds step at once."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray
Shape = tuple[int, ...]


class Task(ABC):
    actions = 0  # the number of choices, or 0 for one real number in [-1, 1]
    limit: int  # steps until an episode is cut off
    span: tuple[float, float]  # returns of an agent that has learned nothing, and of a good one
    gamma = 0.99

    @abstractmethod
    def start(self, shape: Shape, rng: Generator) -> Array: ...

    @abstractmethod
    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        """The next state, the reward that the agent is judged by, and whether it terminated."""

    def observe(self, state: Array) -> Array:
        """What the agent sees, scaled to about [-1, 1]."""
        return state

    def taught(self, reward: Array, terminated: Array, rng: Generator) -> Array:
        """The reward that the agent learns from."""
        return reward


class CartPole(Task):
    """Gymnasium's CartPole-v1."""

    actions, limit, span = 2, 500, (20, 500)

    def start(self, shape: Shape, rng: Generator) -> Array:
        return rng.uniform(-0.05, 0.05, (*shape, 4))

    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        angle, spin = state[..., 2], state[..., 3]
        sin, cos = np.sin(angle), np.cos(angle)
        push = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
        swing = (9.8 * sin - cos * push) / (2 / 3 - cos**2 / 22)
        state = state + 0.02 * np.stack([state[..., 1], push - swing * cos / 22, spin, swing], -1)
        fell = (abs(state[..., 0]) > 2.4) | (abs(state[..., 2]) > np.pi / 15)
        return state, np.ones(fell.shape), fell

    def observe(self, state: Array) -> Array:
        return state / (2.4, 2, 0.2, 2)


class NoisyCartPole(CartPole):
    """CartPole, taught with zero-mean noise: one reward in ten is off by N(0, 10^2)."""

    def taught(self, reward: Array, terminated: Array, rng: Generator) -> Array:
        return reward + (rng.random(reward.shape) < 0.1) * rng.normal(0, 10, reward.shape)


class SparseAcrobot(Task):
    """Gymnasium's Acrobot-v1, with each action held for `hold` of its steps.

    The agent is taught by a reward at the goal alone, and judged by Gymnasium's: -1 a step.
    """

    actions, limit, span, gamma, hold = 3, 250, (-500, -80), 0.98, 2
    _FASTEST = np.array([4 * np.pi, 9 * np.pi])

    def start(self, shape: Shape, rng: Generator) -> Array:
        return rng.uniform(-0.1, 0.1, (*shape, 4))

    @staticmethod
    def _slope(state: Array, torque: Array) -> Array:
        upper, lower, upper_spin, lower_spin = (state[..., i] for i in range(4))
        sin, cos = np.sin(lower), np.cos(lower)
        inertia, coupling = 3.5 + cos, 1.25 + cos / 2
        on_lower = 4.9 * np.sin(upper + lower)
        on_upper = (
            on_lower + 14.7 * np.sin(upper) - sin * lower_spin * (lower_spin / 2 + upper_spin)
        )
        net = torque + coupling / inertia * on_upper - sin * upper_spin**2 / 2 - on_lower
        bend = net / (1.25 - coupling**2 / inertia)
        return np.stack([upper_spin, lower_spin, -(coupling * bend + on_upper) / inertia, bend], -1)

    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        torque, up, reward = action - 1.0, np.zeros(action.shape, bool), np.zeros(action.shape)
        for _ in range(self.hold):
            a = self._slope(state, torque)
            b = self._slope(state + 0.1 * a, torque)
            c = self._slope(state + 0.1 * b, torque)
            d = self._slope(state + 0.2 * c, torque)
            state = state + (a + 2 * (b + c) + d) / 30
            state[..., 2:] = state[..., 2:].clip(-self._FASTEST, self._FASTEST)
            up |= np.cos(state[..., 0]) + np.cos(state[..., 0] + state[..., 1]) < -1
            reward -= ~up
        return state, reward, up

    def observe(self, state: Array) -> Array:
        angles = state[..., :2]
        return np.concatenate([np.cos(angles), np.sin(angles), state[..., 2:] / (3, 6)], -1)

    def taught(self, reward: Array, terminated: Array, rng: Generator) -> Array:
        return 1.0 * terminated


class Pendulum(Task):
    """Gymnasium's Pendulum-v1."""

    limit, span, gamma = 200, (-1250, -150), 0.98

    def start(self, shape: Shape, rng: Generator) -> Array:
        return rng.uniform((-np.pi, -1), (np.pi, 1), (*shape, 2))

    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        angle, spin, torque = state[..., 0], state[..., 1], 2 * action
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + spin**2 / 10 + torque**2 / 1000
        spin = (spin + 0.75 * np.sin(angle) + 0.15 * torque).clip(-8, 8)
        return np.stack([angle + spin / 20, spin], -1), -cost, np.zeros(cost.shape, bool)

    def observe(self, state: Array) -> Array:
        return np.stack([np.cos(state[..., 0]), np.sin(state[..., 0]), state[..., 1] / 4], -1)

    def taught(self, reward: Array, terminated: Array, rng: Generator) -> Array:
        return reward / 10


class SparseMountainCar(Task):
    """Gymnasium's MountainCar-v0, with each action held for `hold` of its steps.

    The agent is taught by a reward at the flag alone, and judged by Gymnasium's: -1 a step.
    """

    actions, limit, span, gamma, hold = 3, 100, (-600, -110), 0.95, 6

    def start(self, shape: Shape, rng: Generator) -> Array:
        return rng.uniform((-0.6, 0), (-0.4, 0), (*shape, 2))

    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        x, speed, push = state[..., 0], state[..., 1], (action - 1) / 1000
        there, reward = np.zeros(x.shape, bool), np.zeros(x.shape)
        for _ in range(self.hold):
            reward -= ~there
            speed = (speed + push - np.cos(3 * x) / 400).clip(-0.07, 0.07)
            x = (x + speed).clip(-1.2, 0.6)
            speed[(x == -1.2) & (speed < 0)] = 0
            there |= (x >= 0.5) & (speed >= 0)
        return np.stack([x, speed], -1), reward, there

    def observe(self, state: Array) -> Array:
        return (state + np.array([0.5, 0])) / (0.5, 0.04)

    def taught(self, reward: Array, terminated: Array, rng: Generator) -> Array:
        return 1.0 * terminated


class FrozenLake(Task):
    """Gymnasium's FrozenLake-v1: sparse, and slippery, so that errors never fall to zero."""

    actions, limit, span = 4, 100, (0, 0.74)

    def start(self, shape: Shape, rng: Generator) -> Array:
        return np.zeros((*shape, 1), int)

    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        way = (action + rng.integers(-1, 2, action.shape)) % 4
        row = (state[..., 0] // 4 + (way == 1) - (way == 3)).clip(0, 3)
        cell = 4 * row + (state[..., 0] % 4 + (way == 2) - (way == 0)).clip(0, 3)
        return cell[..., None], 1.0 * (cell == 15), np.isin(cell, (5, 7, 11, 12, 15))

    def observe(self, state: Array) -> Array:
        return state == np.arange(16)


class PuddleWorld(Task):
    """Steer across a unit square to its far corner, around two costly puddles, on noisy steps."""

    limit, span, gamma = 100, (-200, -25), 0.97

    def start(self, shape: Shape, rng: Generator) -> Array:
        return rng.uniform(0, 0.9, (*shape, 2))

    def step(self, state: Array, action: Array, rng: Generator) -> tuple[Array, Array, Array]:
        heading = np.pi * (action + 0.25)
        move = 0.05 * np.stack([np.cos(heading), np.sin(heading)], -1)
        state = (state + move + rng.normal(0, 0.01, state.shape)).clip(0, 1)
        depth = sum(
            (0.1 - np.linalg.norm(state - state.clip(*ends), axis=-1)).clip(0)
            for ends in (((0.1, 0.75), (0.45, 0.75)), ((0.45, 0.4), (0.45, 0.8)))
        )
        return state, -1 - 400 * np.asarray(depth), state.sum(-1) >= 1.9

    def observe(self, state: Array) -> Array:
        return 4 * state - 2

    def taught(self, reward: Array, terminated: Array, rng: Generator) -> Array:
        return reward / 10
