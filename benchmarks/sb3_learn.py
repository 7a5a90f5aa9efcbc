"""Whole `learn()` calls with `PrioritizedReplayBuffer`, against SB3's own uniform buffer.

Both agents have SB3's default networks and settings, and start from 20,000 stored transitions. The
ratio is the median over rounds. Adding and drawing together take about as long as SB3's do, and the
cost is in following the target, weighting its gradient and recording the errors.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.logger import Logger

from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

from .harness import Contender, Report, at_least

STOCK, OURS = "SB3, uniform", "replaycompact"
# The agent, its task, the env steps in one turn, and the least share of SB3's speed.
CASES = [(DQN, "CartPole-v1", 200, 0.98), (SAC, "Pendulum-v1", 10, 0.95)]


def run(report: Report) -> None:
    rounds, rows = (2, 200) if report.small else (120, 20_000)
    for agent, task, steps, target in CASES:
        case = f"{agent.__name__} on {task}, SB3's defaults"
        contenders = {
            name: learning(
                agent("MlpPolicy", task, replay_buffer_class=buffer, seed=0, device=report.device),
                rows,
                8 if report.small else steps,
            )
            for name, buffer in [(STOCK, None), (OURS, PrioritizedReplayBuffer)]
        }
        times = report.race(f"{case}, {steps} steps", contenders, rounds=rounds, warmup=2)
        for name, timing in times.items():
            report.figure(case, name, steps / timing.median, "steps/s")
        # Round by round, since both drift together with the machine's other work.
        ratio = np.median(np.divide(times[STOCK].seconds, times[OURS].seconds))
        report.figure(case, "steps per second over SB3's", float(ratio), "x", at_least(target))


def learning(model: Any, rows: int, steps: int) -> Contender:
    """Turns that continue one run, after `rows` steps of random play."""
    # SB3's default logger makes a folder at each call of learn().
    model.set_logger(Logger(None, []))
    model.learning_starts = rows
    model.learn(rows)
    return Contender(lambda: model.learn(steps, reset_num_timesteps=False))
