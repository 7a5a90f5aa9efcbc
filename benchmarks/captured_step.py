"""add + sample + update as one CUDA graph, beside the same calls made one by one."""

from __future__ import annotations

import torch

from .harness import Contender, Report, at_most
from .replay_step import Ours
from .workloads.steps import Workload


def run(report: Report) -> None:
    if not report.on_gpu:
        return report.skip("the captured step", "CUDA graphs need a GPU")
    rows, envs, size, steps = (4096, 4, 32, 5) if report.small else (4_000_000, 4096, 4096, 200)
    work = Workload(rows, envs, size, 64, 16, report.device)
    buffer, fields, errors = Ours(work).buffer, work.transitions(envs), work.errors(size)
    batch = buffer.sample(size)

    def step() -> None:
        buffer.add(*fields)
        buffer.sample(size, out=batch)
        buffer.update_priorities(batch.key, errors)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    # `reserve` keeps compactions out of the turns. `replay_step` gives their cost.
    contenders = {
        name: Contender(call, lambda: buffer.reserve(steps), steps)
        for name, call in {"captured": graph.replay, "one by one": step}.items()
    }
    case = f"{envs} envs, batch {size}, state 64, action 16"
    times = report.race(case, contenders, rounds=15)
    target = at_most(30) if "H100" in torch.cuda.get_device_name(report.device) else None
    report.figure(case, "a captured step", times["captured"].median * 1e6, "us", target)
