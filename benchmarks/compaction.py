"""`compact_` against `topk` with `index_select` or `gather`, and against a plain copy."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .harness import Report, Timing, at_least, at_most
from .workloads.lanes import Lanes


def run(report: Report) -> None:
    lanes = Lanes(4, 512, report.device) if report.small else Lanes(32, 8192, report.device)
    case, gpu = lanes.label, report.on_gpu
    ours = {"discard": lanes.ours("discard"), "tail": lanes.ours("tail")}
    contenders = ours | lanes.baselines() | lanes.copies()
    times = report.race(case, contenders, rounds=2 if report.small else 41)
    discard, tail, topk = times["discard"].median, times["tail"].median, fastest(times, "topk")

    report.figure(
        case,
        "discard: speed-up over the faster topk",
        topk / discard,
        "x",
        at_least(3 if gpu else 8),
    )
    report.figure(
        case, "tail: speed-up over the faster topk", topk / tail, "x", at_least(2 if gpu else 5)
    )
    for mode in ours:
        ratio = times["topk"].median / times[mode].median
        report.figure(case, f"{mode}: speed-up over topk that allocates", ratio)
        ratio = times["topk, gather"].median / times[mode].median
        report.figure(case, f"{mode}: speed-up over topk with gather", ratio)
    floor = fastest(times, "copy")
    report.figure(
        case, "discard: time over a copy", discard / floor, "x", None if gpu else at_most(3)
    )
    h100 = gpu and "H100" in torch.cuda.get_device_name(report.device)
    rate = lanes.envs * lanes.slots / discard / 1e6
    report.figure(case, "discard: rate", rate, "M rows/s", at_least(2000) if h100 else None)


def fastest(times: Mapping[str, Timing], family: str) -> float:
    return min(timing.median for name, timing in times.items() if name.startswith(family))
