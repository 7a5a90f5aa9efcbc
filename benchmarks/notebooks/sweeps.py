"""The throughput notebook's measurements: a base case, and one size changed at a time."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from ..harness import Report, Timing, footprint, latencies, peak_bytes, race
from ..replay_step import Ours, peers_of, step_times
from ..workloads.lanes import Lanes
from ..workloads.peers import PRIORITIZED, SB3, Peer, PlainTorch
from ..workloads.steps import Workload

Times = dict[str, Timing]


@dataclass(frozen=True)
class Sweep:
    """`times[size][value][contender]`, with every other size as in `base`."""

    base: Mapping[str, float]
    times: dict[str, dict[float, Times]]


def sweep(
    measure: Callable[..., Times], base: Mapping[str, float], values: Mapping[str, Sequence[float]]
) -> Sweep:
    once = cache(measure)  # the base case is on every axis
    times = {
        size: {value: once(**{**base, size: value}) for value in sorted(along)}
        for size, along in values.items()
    }
    return Sweep(base, times)


def _fields(row_bytes: int) -> dict[str, Any]:
    """A state and an action, a quarter as wide, that make float32 rows of about this size."""
    action = max(row_bytes // 36, 1)
    return {"state": 4 * action, "action": action}


def _lanes(report: Report, envs: int, rows: int, row_bytes: int, keep: float) -> Lanes:
    slots, cold = rows // envs, not report.small
    return Lanes(envs, slots, report.device, share=keep, cold=cold, **_fields(row_bytes))


def compaction(
    report: Report, *, envs: int, rows: int, row_bytes: int, keep: float, rounds: int = 3
) -> Times:
    """Seconds to cut `rows` to the share `keep`, in every way. The floor is the faster copy."""
    lanes = _lanes(report, envs, rows, row_bytes, keep)
    ours = {"discard": lanes.ours("discard"), "tail": lanes.ours("tail")}
    contenders = ours | lanes.baselines() | (copies := lanes.copies())
    times = race(contenders, report.device, rounds=1 if report.small else rounds)
    times["copy"] = min((times.pop(name) for name in copies), key=lambda timing: timing.median)
    return times


def compaction_memory(
    report: Report, *, envs: int, rows: int, row_bytes: int, keep: float
) -> dict[str, int]:
    """Bytes beyond the data, at the peak. What a contender keeps between calls counts too."""

    def peak(name: str) -> int | None:
        lanes = _lanes(report, envs, rows, row_bytes, keep)
        ours = {"discard": lanes.ours("discard"), "tail": lanes.ours("tail")}
        lanes.refresh()
        return peak_bytes((ours | lanes.baselines())[name].run, report.device)

    names = "discard", "tail", "topk", "topk, preallocated", "topk, gather"
    for name in names:  # the first call of each loads code
        peak(name)
    return _measured(report, {name: peak(name) for name in names})


def _workload(report: Report, envs: int, rows: int, row_bytes: int, batch: int) -> Workload:
    gc.collect()  # some peers are in cycles, and would pile up by the gigabyte
    return Workload(rows, envs, batch, device=report.device, **_fields(row_bytes))


def _kinds(report: Report) -> list[type[Peer]]:
    return [*PRIORITIZED, SB3, *([PlainTorch] if report.on_gpu else [])]


def step(
    report: Report, *, envs: int, rows: int, row_bytes: int, batch: int, rounds: int = 3
) -> Times:
    """Seconds for add + sample + update on full buffers, our compactions included."""
    work = _workload(report, envs, rows, row_bytes, batch)
    rounds, calls = (1, 3) if report.small else (rounds, max(60_000 // (envs + batch), 5))
    peers = peers_of(report, work, _kinds(report))
    return step_times(Ours(work), peers, rounds=rounds, calls=calls)[0]


def step_latencies(report: Report, *, envs: int, rows: int, row_bytes: int, batch: int) -> Times:
    """Every single step's seconds, over as many steps as lie between two of our compactions."""
    work = _workload(report, envs, rows, row_bytes, batch)
    ours, peers = Ours(work), peers_of(report, work, _kinds(report))
    runs = {name: peer.step for name, peer in peers.items()} | {"ours": ours.step}
    rounds, before = 16, ours.buffer.stats()["compactions"]
    times = latencies(runs, report.device, calls=math.ceil(ours.period / rounds), rounds=rounds)
    if ours.buffer.stats()["compactions"] == before:
        raise RuntimeError(f"No compaction fell in the steps that were timed on {ours.buffer}.")
    return times


def step_memory(
    report: Report, *, envs: int, rows: int, row_bytes: int, batch: int
) -> dict[str, int]:
    """Bytes that each full buffer holds at the peak of its steps, and of one of our compactions."""
    work = _workload(report, envs, rows, row_bytes, batch)

    def steps(buffer: Peer | Ours) -> None:
        for _ in range(buffer.period if isinstance(buffer, Ours) else 10):
            buffer.step()

    def build(kind: type[Peer]) -> Peer:
        return peers_of(report, work, [kind])[kind.__name__]

    peaks = {"ours": footprint(partial(Ours, work), steps, report.device)}
    for kind in _kinds(report):
        if report.installed(kind.module):
            device = report.device if kind is PlainTorch else torch.device("cpu")
            peaks[kind.__name__] = footprint(partial(build, kind), steps, device)
    return _measured(report, peaks)


def _measured(report: Report, peaks: Mapping[str, int | None]) -> dict[str, int]:
    if None in peaks.values():
        report.skip("host memory", "this system has no high-water mark that can be reset")
    return {name: peak for name, peak in peaks.items() if peak is not None}
