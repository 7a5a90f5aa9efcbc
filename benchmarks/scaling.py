"""Compaction of ten times the rows, in longer lanes and in more of them."""

from __future__ import annotations

from .harness import Report, at_most
from .workloads.lanes import Lanes


def run(report: Report) -> None:
    envs, slots = (2, 256) if report.small else (32, 8192)
    sizes = {
        "base": Lanes(envs, slots, report.device),
        "10x the slots": Lanes(envs, 10 * slots, report.device),
        "10x the envs": Lanes(10 * envs, slots, report.device),
    }
    case = sizes["base"].label
    contenders = {name: lanes.ours("discard") for name, lanes in sizes.items()}
    times = report.race(case, contenders, rounds=2 if report.small else 31)
    base = times.pop("base").median
    for name, timing in times.items():
        report.figure(case, f"{name}: time over base", timing.median / base, "x", at_most(12))
