"""`compact_` against `topk` with `index_select` or `gather`, and against a plain copy."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import patch

import torch

from replaycompact.compaction import compact
from replaycompact.kernels.choice import backend_name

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
        case, "discard: time over a copy", discard / floor, "x", None if gpu else at_most(1.4)
    )
    h100 = gpu and "H100" in torch.cuda.get_device_name(report.device)
    rate = lanes.envs * lanes.slots / discard / 1e6
    report.figure(case, "discard: rate", rate, "M rows/s", at_least(2000) if h100 else None)
    if backend_name(None, report.device) == "triton":
        ratio = checking_over_launching(lanes, 3 if report.small else 200)
        report.figure(case, "host time checking, over launching", ratio, "x", at_most(1))


def checking_over_launching(lanes: Lanes, calls: int) -> float:
    """Of a warm call's time on the host, the share that finds and checks the arrays, over the
    share that launches kernels."""
    from replaycompact.kernels.on_triton.launch import Kernel

    spent = {"checking": 0.0, "launching": 0.0}

    def timed(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **options)
            spent[kind] += time.perf_counter() - start
            return result

        return call

    with (
        patch.object(compact, "arrays_in", timed("checking", compact.arrays_in)),
        patch.object(compact, "checked", timed("checking", compact.checked)),
        patch.object(Kernel, "__call__", timed("launching", Kernel.__call__)),
    ):
        for _ in range(calls):
            lanes.compact("discard")
    return spent["checking"] / spent["launching"]


def fastest(times: Mapping[str, Timing], family: str) -> float:
    return min(timing.median for name, timing in times.items() if name.startswith(family))
