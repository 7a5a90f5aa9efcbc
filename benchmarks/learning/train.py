"""One cell of the study: one task, one kind of buffer, and many seeds in step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

import replaycompact as rc

from .agents import BATCH, TD3, Agent, DoubleDQN, Transitions
from .tasks import Task

ENVS, EPISODES = 16, 5
PERIOD, UPDATES = 2, 4  # steps of all envs between draws, and gradient steps that share a draw


@dataclass(frozen=True)
class Arm:
    """A kind of buffer.

    Args:
        memory: Its capacity, as a multiple of the others'.
        refresh: Measure every row's error again just before each compaction.
    """

    retention: rc.Retention
    priority: rc.Proportional | rc.Uniform = field(default_factory=rc.Proportional)
    memory: int = 1
    refresh: bool = False


def observe(task: Task, state: NDArray) -> NDArray:
    return task.observe(state).astype(np.float32)


class Envs:
    """`[seeds, ENVS]` envs that reset themselves."""

    def __init__(self, task: Task, seeds: int, rng: Generator) -> None:
        self.task, self.rng, self.state = task, rng, task.start((seeds, ENVS), rng)
        # Episodes in step would leave a short ring with only their beginnings, or only their ends.
        self.clock = np.tile(np.arange(ENVS) * task.limit // ENVS, (seeds, 1))

    def step(self, agent: Agent, randomness: float) -> tuple[NDArray, ...]:
        """The transitions, in the order of `add`'s arguments, and then `truncated`."""
        task, rng = self.task, self.rng
        obs = observe(task, self.state)
        action = agent.explore(obs, randomness, rng)
        self.state, reward, terminated = task.step(self.state, action, rng)
        next_obs, reward = observe(task, self.state), task.taught(reward, terminated, rng)
        self.clock += 1
        truncated = self.clock == task.limit
        if (over := terminated | truncated).any():
            self.state[over], self.clock[over] = task.start((over.sum(),), rng), 0
        return obs, action, reward.astype(np.float32), next_obs, terminated, truncated


def evaluate(task: Task, agent: Agent, seeds: int, rng: Generator) -> NDArray:
    """Each seed's mean return over greedy episodes."""
    state = task.start((seeds, EPISODES), rng)
    returns, running = np.zeros((seeds, EPISODES)), np.ones((seeds, EPISODES), bool)
    for _ in range(task.limit):
        moved, reward, terminated = task.step(state, agent.act(observe(task, state)), rng)
        returns += reward * running
        running &= ~terminated
        if not running.any():
            break
        state = np.where(running[..., None], moved, state)
    return returns.mean(1)


def refresh(agent: Agent, buffers: Sequence[rc.ReplayBuffer]) -> None:
    contents = [buffer.contents() for buffer in buffers]
    errors = agent.errors(Transitions.of(contents))
    for buffer, rows, error in zip(buffers, contents, errors, strict=True):
        buffer.update_priorities(rows.key, error)


@torch.inference_mode()
def train(
    task: Task, arm: Arm, *, rows: int, steps: int, seeds: range, points: int, device: torch.device
) -> NDArray:
    """Returns, `[seeds, points]`, at even intervals of a run of `steps` transitions a seed."""
    count, rng = len(seeds), np.random.default_rng(list(seeds))
    envs = Envs(task, count, rng)
    inputs = observe(task, envs.state).shape[-1]
    agent = (
        DoubleDQN(count, inputs, task.actions, rng, device)
        if task.actions
        else TD3(count, inputs, rng, device)
    )
    buffers = [
        rc.ReplayBuffer(
            rows * arm.memory,
            num_envs=ENVS,
            device=device,
            priority=arm.priority,
            retention=arm.retention,
            gamma=task.gamma,
            seed=seed,
        )
        for seed in seeds
    ]
    turns = steps // ENVS
    returns: list[NDArray] = []
    for turn in range(1, turns + 1):
        if arm.refresh and len(buffers[0]) == buffers[0].capacity:
            refresh(agent, buffers)
        step = envs.step(agent, 1 - turn * ENVS / (8 * rows))
        for buffer, *fields, truncated in zip(buffers, *map(torch.from_numpy, step), strict=True):
            buffer.add(*fields, truncated=truncated)
        if turn * ENVS >= rows // 2 and turn % PERIOD == 0:
            beta = 0.4 + 0.6 * turn / turns
            batches = [buffer.sample(UPDATES * BATCH, beta=beta) for buffer in buffers]
            errors = agent.learn(Transitions.of(batches))
            for buffer, batch, error in zip(buffers, batches, errors, strict=True):
                buffer.update_priorities(batch.key, error)
        if turn * points // turns > len(returns):
            returns.append(evaluate(task, agent, count, rng))
    return np.stack(returns, 1)
