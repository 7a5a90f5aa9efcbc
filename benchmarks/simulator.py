"""The many-env TD3 program, against the same program on buffers written in plain torch.

"Plain torch" also prioritizes and keeps the top rows, by `cumsum` and `topk`. The uniform ring does
neither. On a CPU most of a step is the networks and the envs.

Set PLOT to a file's name to draw the reward curves there, as `PLOT=docs/images/simulator.png`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import replaycompact as rc
from integrations.cleanrl import td3_many_envs as program

from .harness import Report, at_least
from .harness.timer import synchronize
from .workloads import plain

OURS, SAME, UNIFORM = "ours", "plain torch", "plain torch, uniform ring"
SEEDS = (1,)
_TURN = 50  # steps


def _uniform(capacity: int, *, retention: rc.Retention, **options: Any) -> plain.Ring:
    return plain.Ring(capacity, prioritized=False, retention=None, **options)


@contextmanager
def buffers(name: str) -> Iterator[None]:
    """Put a contender's classes under the names that the program uses."""
    if name == OURS:
        yield
        return
    library = SimpleNamespace(
        HistoryBuffer=partial(plain.RolledHistory, by_cat=True),
        DelayBuffer=plain.RolledDelay,
        ReplayBuffer=partial(plain.Ring, prioritized=True) if name == SAME else _uniform,
        KeepTop=rc.KeepTop,
    )
    with mock.patch.multiple(program, rc=library, Recorder=plain.Recorder):
        yield


@dataclass
class Run:
    steps: Iterator[program.Progress]
    seconds: list[float] = field(default_factory=list)
    rewards: list[Tensor] = field(default_factory=list)
    reached: float = 0.0


def train(args: program.Args) -> dict[str, Run]:
    """Every contender's run of one seed. They take turns, so that a busy spell slows them all."""
    runs, device = {name: Run(program.train(args)) for name in (OURS, SAME, UNIFORM)}, args.device
    for start in range(0, args.steps, _TURN):
        for name, run in runs.items():
            # So that no contender's random numbers depend on how many another has taken.
            torch.manual_seed(args.seed * args.steps + start)
            with buffers(name):
                for _ in range(min(_TURN, args.steps - start)):
                    begun = time.perf_counter()
                    now = next(run.steps)
                    run.seconds.append(time.perf_counter() - begun)
                    run.rewards.append(now.reward.mean())
                # Steps are the host's time, since a GPU works behind it. The last pays the rest.
                begun = time.perf_counter()
                synchronize(torch.device(device))
                run.seconds[-1] += time.perf_counter() - begun
            if start + _TURN >= args.steps:
                run.reached = program.evaluate(now.actor, args)
    return runs


def run(report: Report) -> None:
    args, threads = program.Args(device=str(report.device)), torch.get_num_threads()
    if report.small:
        args = replace(args, num_envs=8, slots=16, steps=_TURN + 10, eval_episodes=2)
    torch.set_num_threads(1)  # as the program does
    try:
        seeds = [train(replace(args, seed=seed)) for seed in SEEDS]
    finally:
        torch.set_num_threads(threads)

    case, rates = f"{args.num_envs} envs, {args.slots} slots, {args.steps} steps", {}
    for name in seeds[0]:
        # The first turn compiles kernels, and has steps with no update.
        seconds = np.concatenate([runs[name].seconds[_TURN:] for runs in seeds])
        rates[name] = args.num_envs / seconds.mean()
        report.figure(case, f"{name}: env steps", rates[name], "a second")
        for label, share in (("median", 0.5), ("99th percentile", 0.99)):
            report.figure(case, f"{name}: {label}", 1e3 * np.quantile(seconds, share), "ms")
        for seed, runs in enumerate(seeds, 1):
            report.figure(case, f"{name}: return, seed {seed}", runs[name].reached, "an episode")
    report.figure(case, f"speed over {SAME}", rates[OURS] / rates[SAME], "x", at_least(1))
    report.figure(case, f"speed over {UNIFORM}", rates[OURS] / rates[UNIFORM])
    if path := os.environ.get("PLOT"):
        draw(seeds, path)


def draw(seeds: list[dict[str, Run]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 3), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for seed, runs in enumerate(seeds):
        for color, (name, run) in enumerate(runs.items()):
            rewards = torch.stack(run.rewards).cpu().numpy()
            style: dict[str, Any] = {"color": f"C{color}", "linewidth": 1}
            by_step.plot(rewards, label=None if seed else name, **style)
            by_time.plot(np.cumsum(run.seconds[_TURN:]), rewards[_TURN:], **style)
    by_step.set(xlabel="steps of all envs", ylabel="mean reward, with exploration noise")
    by_time.set(xlabel="seconds")
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=80)
