"""From importing torch to the first sample, in a new process with the kernels cached."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from .harness import Report, Timing, at_most

_PROGRAM = """
import sys, time
import torch

start = time.perf_counter()
import replaycompact as rc

device = sys.argv[1]
buffer = rc.ReplayBuffer(1_000_000, num_envs=32, device=device)
obs, action, reward = (torch.ones(32, *shape, device=device) for shape in ([64], [16], []))
buffer.add(obs, action, reward, obs, torch.zeros(32, dtype=torch.bool, device=device))
assert buffer.sample(256).reward.tolist() == [1] * 256
print(time.perf_counter() - start)
"""


def run(report: Report) -> None:
    command = [sys.executable, "-c", _PROGRAM, str(report.device)]
    root = Path(__file__).parents[1]
    # The first process fills the kernel cache, which a small run does without.
    warmup, rounds = (0, 1) if report.small else (1, 7)
    seconds = [float(subprocess.check_output(command, cwd=root)) for _ in range(warmup + rounds)]
    case, timing = "1,000,000 rows, 32 envs", Timing(tuple(seconds[warmup:]))
    report.timing(case, "new process", timing)
    report.figure(case, "first sample after import torch", timing.median, "s", at_most(2))
