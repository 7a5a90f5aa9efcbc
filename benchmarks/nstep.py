"""What n-step returns cost: in `add`, in a long `extend`, and with short lanes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import cycle, product

import torch

import replaycompact as rc

from .harness import Contender, Report, at_most
from .workloads.steps import Workload


def run(report: Report) -> None:
    many_envs(report)
    long_extend(report)
    short_lanes(report)


def many_envs(report: Report) -> None:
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


def long_extend(report: Report) -> None:
    """Each turn starts empty, in memory that an untimed round has already touched."""
    steps = 2000 if report.small else 200_000
    for state, action in [(64, 16), (17, 6)]:
        work = Workload(2 * steps, 1, 0, state, action, report.device)
        case, data = (
            f"extend by {steps} steps, state {state}, action {action}",
            work.transitions(1, steps),
        )
        contenders = {}
        for n in (1, 3):
            buffer = rc.ReplayBuffer(work.rows, device=work.device, n_step=n)
            contenders[f"n = {n}"] = Contender(
                partial(buffer.extend, *data), partial(buffer.compact, 0)
            )
        times = report.race(case, contenders, rounds=2 if report.small else 21)
        ratio = times["n = 3"].median / times["n = 1"].median
        report.figure(case, "n = 3: time over a plain extend", ratio, "x", at_most(4))


def short_lanes(report: Report) -> None:
    """Compactions are timed. One frees 8 of 32 slots, and an episode's end needs up to 10."""
    for envs, ending in product((4,) if report.small else (1, 32, 1024), (0, 0.01)):
        case = f"n = 10, {envs} env{'s' * (envs > 1)}, {ending:.0%} of steps end an episode"
        contenders = {}
        for slots in (128, 32):
            work = Workload(envs * slots, envs, 0, 17, 6, report.device)
            buffer = rc.ReplayBuffer(work.rows, num_envs=envs, device=work.device, n_step=10)
            contenders[f"{slots} slots"] = Contender(stepper(buffer, work, ending), calls=291)
        times = report.race(case, contenders, rounds=2 if report.small else 21)
        ratio = times["32 slots"].median / times["128 slots"].median
        report.figure(case, "32 slots: time over 128", ratio, "x", at_most(1.5))


def adding(buffer: rc.ReplayBuffer, work: Workload) -> Contender:
    """Turns that start empty and stop short of a compaction, whose cost would dilute the ratio."""
    return Contender(stepper(buffer, work), lambda: buffer.compact(0), calls=work.slots * 3 // 4)


def stepper(buffer: rc.ReplayBuffer, work: Workload, ending: float = 0.01) -> Callable[[], None]:
    # Reusing the few steps' own flags would end the same envs again and again.
    chance = torch.Generator().manual_seed(0)
    ends = cycle((torch.rand(291, work.envs, generator=chance) < ending).to(work.device).unbind())
    steps = cycle(work.steps())
    return lambda: buffer.add(*next(steps)[:4], next(ends))
