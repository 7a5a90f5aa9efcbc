"""Loading a flat dataset from memory, against copying its arrays.

Each turn loads NumPy arrays into a new buffer, and its time includes allocating that buffer.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

import replaycompact as rc

from .harness import Contender, Report, at_most


def run(report: Report) -> None:
    """Every turn allocates what it fills, and the last turn's result is freed before it starts."""
    steps, held = 3000 if report.small else 1_000_000, list[object]()
    data = halfcheetah_like(steps)
    shorter = {name: array for name, array in data.items() if name != "next_observations"}
    load = partial(rc.ReplayBuffer.from_dataset, device=report.device)

    def copy() -> list[torch.Tensor]:
        # NumPy asks for huge pages, which makes its copy faster than torch's.
        arrays = [array if report.on_gpu else array.copy() for array in data.values()]
        return [torch.from_numpy(array).to(report.device) for array in arrays]

    def add(envs: int) -> rc.ReplayBuffer:
        buffer = rc.ReplayBuffer(2 * steps, num_envs=envs, device=report.device)
        buffer.add_dataset(data)
        return buffer

    loads = {
        "from_dataset": partial(load, data),
        "from_dataset, no next observations": partial(load, shorter),
        "from_dataset, n_step = 3": partial(load, data, n_step=3),
        "add_dataset, 16 envs": partial(add, 16),
        "add_dataset, 1024 envs": partial(add, 1024),
    }
    contenders = {
        name: Contender(partial(lambda work: held.append(work()), work), held.clear)
        for name, work in {"copy": copy, **loads}.items()
    }
    case = f"{steps} steps, state 17, action 6"
    times = report.race(case, contenders, rounds=2 if report.small else 15)
    for name in loads:
        ratio = times[name].median / times["copy"].median
        report.figure(case, f"{name}: time over a copy", ratio, "x", at_most(5))


def halfcheetah_like(steps: int) -> dict[str, Any]:
    """Random numbers in the shapes of D4RL's HalfCheetah, with its episodes of 1,000 steps."""
    random = np.random.default_rng(0)
    obs = random.standard_normal((steps + 1, 17), np.float32)
    return {
        "observations": obs[:-1],
        "actions": random.standard_normal((steps, 6), np.float32),
        "rewards": random.standard_normal(steps, np.float32),
        "next_observations": obs[1:].copy(),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % 1000 == 999,
    }
