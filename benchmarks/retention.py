"""What `half_life=` and `run=` add to a buffer's compaction."""

from __future__ import annotations

import torch

import replaycompact as rc

from .harness import Contender, Report, at_most
from .workloads.steps import Workload

EPISODE = 200  # steps, on average


def run(report: Report) -> None:
    rows, shapes = (4096, (4,)) if report.small else (1_000_000, (1, 1000))
    for envs in shapes:
        work = Workload(rows, envs, 0, 17, 6, report.device)
        policies = {
            "KeepTop": rc.KeepTop(),
            "KeepTop, half_life=1": rc.KeepTop(half_life=1),
            "KeepTop, run=16": rc.KeepTop(run=16),
            "KeepTop, run='episode'": rc.KeepTop(run="episode"),
            "KeepRandom": rc.KeepRandom(),
            "KeepRandom, half_life=1": rc.KeepRandom(half_life=1),
        }
        case = f"{rows} rows, {envs} env{'s' * (envs > 1)}, state 17, action 6"
        contenders = {name: compacting(work, policy) for name, policy in policies.items()}
        times = report.race(case, contenders, rounds=2 if report.small else 15, warmup=4)
        for name, timing in times.items():
            plain, _, option = name.partition(", ")
            if option:
                target = at_most(1.2) if option.startswith("half_life") else None
                ratio = timing.median / times[plain].median
                report.figure(case, f"{name}: time over {plain}", ratio, "x", target)


def compacting(work: Workload, policy: rc.Retention) -> Contender:
    """A full buffer compacts to three quarters. Between turns, new rows fill it again."""
    buffer = rc.ReplayBuffer(
        work.rows, num_envs=work.envs, device=work.device, retention=policy, seed=0
    )
    steps, chance = work.slots // 4, torch.Generator().manual_seed(0)
    fields = work.transitions(work.envs, steps)[:4]

    def fill() -> None:
        while len(buffer) < buffer.capacity:
            ends, errors = torch.rand(2, work.envs, steps, generator=chance).to(work.device)
            buffer.extend(*fields, ends < 1 / EPISODE, td_error=errors)

    return Contender(lambda: buffer.compact(3 * steps * work.envs), fill)
