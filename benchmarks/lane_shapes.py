"""Compaction at both extremes: thousands of short lanes, and one long one."""

from __future__ import annotations

from .compaction import fastest
from .harness import Report
from .workloads.lanes import Lanes


def run(report: Report) -> None:
    if report.small:
        short, long = (64, 16), 10_000
    else:
        short, long = (4096, 256), 40_000_000 if report.on_gpu else 10_000_000
    compare(report, Lanes(*short, report.device))
    # Narrow rows, so that selection is most of the work.
    compare(report, Lanes(1, long, report.device, state=4, action=1))


def compare(report: Report, lanes: Lanes) -> None:
    contenders = {"discard": lanes.ours("discard")} | lanes.baselines() | lanes.copies()
    times = report.race(lanes.label, contenders, rounds=1 if report.small else 9)
    discard = times["discard"].median
    report.figure(lanes.label, "speed-up over topk", fastest(times, "topk") / discard)
    report.figure(lanes.label, "time over a copy", discard / fastest(times, "copy"))
    report.figure(lanes.label, "rate", lanes.envs * lanes.slots / discard / 1e6, "M rows/s")
