"""An `add` that folds n-step returns, against a plain one."""

from __future__ import annotations

from itertools import cycle

import torch

import replaycompact as rc

from .harness import Contender, Report, at_most
from .workloads.steps import Workload


def run(report: Report) -> None:
    rows, envs = (4096, 32) if report.small else (1_000_000, 4096)
    for state, action in [(64, 16), (17, 6)]:
        work = Workload(rows, envs, 0, state, action, report.device)
        case = f"{envs} envs, state {state}, action {action}"
        buffers = {
            f"n = {n}": rc.ReplayBuffer(rows, num_envs=envs, device=work.device, n_step=n)
            for n in (1, 3, 8)
        }
        contenders = {name: adding(buffer, work) for name, buffer in buffers.items()}
        times = report.race(case, contenders, rounds=2 if report.small else 21)
        plain = times.pop("n = 1").median
        for name, timing in times.items():
            ratio = timing.median / plain
            report.figure(case, f"{name}: time over a plain add", ratio, "x", at_most(2))


def adding(buffer: rc.ReplayBuffer, work: Workload) -> Contender:
    """Turns that start empty and stop short of a compaction, whose cost would dilute the ratio."""
    # Reusing the few steps' own flags would end the same envs again and again.
    ends = cycle((torch.rand(97, work.envs, device=work.device) < 0.01).unbind())
    steps = cycle(work.steps())
    return Contender(
        lambda: buffer.add(*next(steps)[:4], next(ends)),
        setup=lambda: buffer.compact(0),
        calls=work.slots * 3 // 4,
    )
