"""`compact_` with a gigabyte to move, where launch costs no longer hide how memory is used."""

from __future__ import annotations

from .compaction import fastest
from .harness import Report, at_least
from .workloads.lanes import Lanes


def run(report: Report) -> None:
    if not report.on_gpu:
        return report.skip("bandwidth", "on a CPU, `compaction` is already bound by memory")
    compare(report)


def compare(report: Report) -> None:
    lanes = Lanes(4, 2048, report.device) if report.small else Lanes(32, 27 * 8192, report.device)
    case = lanes.label
    contenders = {"discard": lanes.ours("discard")} | lanes.copies()
    times = report.race(case, contenders, rounds=2 if report.small else 21)
    report.figure(case, "moved", lanes.moved_bytes / 1e9, "GB")
    share = 100 * fastest(times, "copy") / times["discard"].median
    report.figure(case, "discard: share of copy bandwidth", share, "%", at_least(70))
