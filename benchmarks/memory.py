"""The extra peak memory of a warm compaction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .harness import Report, at_most, peak_bytes
from .workloads.lanes import Lanes


def run(report: Report) -> None:
    lanes = Lanes(8 if report.small else 32, 8192, report.device)
    case = lanes.label
    works: dict[str, Callable[[], None]] = {
        "discard": partial(lanes.compact, "discard"),
        "tail": partial(lanes.compact, "tail"),
        "topk": partial(lanes.topk, preallocated=False),
        "topk, gather": lanes.gather,
    }
    peaks = {}
    for name, work in works.items():
        work()
        lanes.refresh()
        peak = peak_bytes(work, report.device)
        if peak is None:
            report.skip("peak memory", "this system has no high-water mark that can be reset")
            return
        peaks[name] = peak
    # topk stages at least its widest field. A probe that misses that would pass anything.
    if peaks["topk"] < lanes.fields[0][:, : lanes.keep].nbytes / 2:
        raise RuntimeError(f"The probe saw only {peaks['topk']} bytes of topk's staging.")

    report.figure(case, "data", lanes.nbytes / 1e6, "MB")
    report.figure(case, "workspace, held between calls", lanes.workspace.nbytes / 1e6, "MB")
    for name, peak in peaks.items():
        ours, share = not name.startswith("topk"), 100 * peak / lanes.nbytes
        on_gpu, on_cpu = ours and report.on_gpu, ours and not report.on_gpu
        report.figure(case, f"{name}: extra peak", peak, "bytes", at_most(0) if on_gpu else None)
        report.figure(
            case, f"{name}: share of the data", share, "%", at_most(1) if on_cpu else None
        )
