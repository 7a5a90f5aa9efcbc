"""Observation history and action delay, against clone-and-roll in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle

import torch
from torch import Tensor

import replaycompact as rc

from .harness import Contender, Report, at_least
from .workloads.plain import RolledDelay, RolledHistory

Step = Callable[[Tensor, Tensor], Tensor]


def run(report: Report) -> None:
    envs, length, width = (64 if report.small else 4096), 12, 6
    shape = f"{envs} envs, length {length}, width {width}"
    for case, resets in (("append + read", False), ("reset 1% + append + read", True)):
        steps = histories(length, envs, report.device, resets)
        compare(report, f"{case}, {shape}", steps, envs, width, 3)
    steps = delays(4, envs, width, report.device)
    compare(
        report, f"reset 1% + delay, {envs} envs, up to 4 steps, width {width}", steps, envs, width
    )


def compare(
    report: Report, case: str, steps: dict[str, Step], envs: int, width: int, due: float = 0
) -> None:
    frames = torch.randn(7, envs, width, device=report.device).unbind()
    ends = (torch.rand(7, envs, device=report.device) < 0.01).unbind()
    for inputs in zip(frames, ends, strict=True):
        ours, *theirs = (step(*inputs) for step in steps.values())
        assert all(torch.equal(ours, result) for result in theirs)

    def contender(step: Step) -> Contender:
        inputs = cycle(zip(frames, ends, strict=True))
        return Contender(lambda: step(*next(inputs)), calls=2 if report.small else 100)

    contenders = {name: contender(step) for name, step in steps.items()}
    times = report.race(case, contenders, rounds=2 if report.small else 31)
    ours_time = times["ours"].median
    rolled = min(timing.median for name, timing in times.items() if "roll" in name)
    target = at_least(due) if due else None
    report.figure(case, "speed-up over the faster roll", rolled / ours_time, "x", target)
    fastest = min(timing.median for name, timing in times.items() if "ours" not in name)
    report.figure(case, "speed-up over the fastest plain form", fastest / ours_time)


def histories(length: int, envs: int, device: torch.device, resets: bool) -> dict[str, Step]:
    """Each returns a contiguous `[envs, length, width]`, as a policy needs."""
    ours, copied = (rc.HistoryBuffer(length, envs, device) for _ in range(2))
    rolled = [RolledHistory(length, envs, device, time_major=major) for major in (False, True)]
    joined = RolledHistory(length, envs, device, by_cat=True)

    def step_of(history: rc.HistoryBuffer | RolledHistory, clone: bool) -> Step:
        def step(frame: Tensor, ended: Tensor) -> Tensor:
            if resets:
                history.reset(ended)
            history.append(frame)
            window = history.window()
            return window.clone(memory_format=torch.contiguous_format) if clone else window

        return step

    return {
        "ours": step_of(ours, False),
        "ours, with the window cloned": step_of(copied, True),
        "clone and roll": step_of(rolled[0], True),
        "clone and roll, time-major": step_of(rolled[1], True),
        "one cat, with no clone": step_of(joined, False),
    }


def delays(most: int, envs: int, width: int, device: torch.device) -> dict[str, Step]:
    lags, out = (
        torch.randint(most + 1, (envs,), device=device),
        torch.empty(envs, width, device=device),
    )

    def step_of(delay: rc.DelayBuffer | RolledDelay) -> Step:
        delay.set_delays(lags)

        def step(frame: Tensor, ended: Tensor) -> Tensor:
            delay.reset(ended)
            return delay.step(frame, out=own)

        own = torch.empty_like(out)
        return step

    return {
        "ours": step_of(rc.DelayBuffer(most, envs, device)),
        "roll and gather": step_of(RolledDelay(most, envs, device)),
    }
