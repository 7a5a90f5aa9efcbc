"""A cohort: many runs of one task, trained side by side by one learner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ..harness.machine import describe
from . import envs
from .agents import DQN, TD3
from .arms import Arm
from .exchange import Exchange
from .learner import Learner
from .tasks import Task
from .worker import Workers

REPORT_EVERY = 20  # seconds


@dataclass(frozen=True)
class Cohort:
    """
    Args:
        runs: The name of an arm and a seed, for each.
    """

    trial: str
    task: Task
    arms: Mapping[str, Arm]
    runs: Sequence[tuple[str, int]]

    @property
    def work(self) -> float:
        """The predicted CPU seconds of its envs and buffers."""
        return len(self.runs) * self.task.steps * self.task.cost / 1e6

    def by_seed(self) -> list[Cohort]:
        seeds = dict.fromkeys(seed for _, seed in self.runs)
        return [replace(self, runs=[run for run in self.runs if run[1] == seed]) for seed in seeds]

    @property
    def setup(self) -> dict[str, Any]:
        return {"env": self.task.env, "steps": self.task.steps, **asdict(self.task.training)}


def train(cohort: Cohort, device_name: str, workers: int, graphs: bool = True) -> dict[str, Any]:
    """The cohort's record, as it is saved."""
    task, training, device = cohort.task, cohort.task.training, torch.device(device_name)
    start, spaces = perf_counter(), envs.make(task.env).spaces
    exchange = Exchange(len(cohort.runs), spaces, training)
    runs = [(cohort.arms[arm], seed) for arm, seed in cohort.runs]
    with closing(Workers(min(workers, len(runs)), task, runs, exchange)) as pool:
        random_return = envs.random_return(task.env)
        seeds = [seed for _, seed in runs]
        agent = (DQN if spaces.discrete else TD3)(spaces, training, seeds, device)
        learner = Learner(agent, exchange, device, graphs=graphs)
        replies = pool.wait()
        began = reported = perf_counter()
        in_learner = 0.0
        for turn in range(training.warmup + 1, task.turns + 1):
            before = perf_counter()
            learner.turn()
            in_learner += perf_counter() - before
            pool.release()
            in_envs, in_buffers = map(sum, zip(*replies, strict=True))
            replies = pool.wait()
            if (now := perf_counter()) > reported + REPORT_EVERY or turn == task.turns:
                reported, learning = now, in_learner / (now - began)
                stepping = (1 - learning) * in_envs / max(in_envs + in_buffers, 1e-9)
                rate = (turn - training.warmup) * training.envs * len(runs) / (now - began)
                print(
                    f"{cohort.trial}: {turn / task.turns:.0%} of {len(runs)} runs in "
                    f"{now - start:.0f} s, {rate:,.0f} steps/s; envs {stepping:.0%}, "
                    f"buffers {1 - learning - stepping:.0%}, learner {learning:.0%}",
                    flush=True,
                )
    records = {i: record for reply in replies for i, record in reply.items()}
    seconds = {
        "wall": perf_counter() - start,
        "start": began - start,
        "learner": in_learner,
        "envs_cpu": in_envs,
        "buffers_cpu": in_buffers,
    }
    return {
        "trial": cohort.trial,
        "setup": cohort.setup,
        "arms": {arm: str(cohort.arms[arm]) for arm, _ in cohort.runs},
        "machine": describe(device),
        "seconds": {name: round(value, 1) for name, value in seconds.items()},
        "random_return": float(np.round(random_return, 3)),
        "runs": [
            {"arm": arm, "seed": seed, **records[i]} for i, (arm, seed) in enumerate(cohort.runs)
        ],
    }


def train_alone(cohort: Cohort, device_name: str, workers: int, graphs: bool) -> dict[str, Any]:
    """`train`, in a process whose settings are the study's to change."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of dead units would slow a CPU severalfold
    torch.set_float32_matmul_precision("high" if device_name == "cuda" else "highest")  # TF32
    return train(cohort, device_name, workers, graphs)


def warm_up(env: str, device_name: str) -> None:
    """Do the imports and start the device, which takes a new learner some seconds."""
    envs.make(env)
    torch.optim.Adam([torch.zeros(1, device=device_name)])
