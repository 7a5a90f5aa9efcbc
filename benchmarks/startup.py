"""A new process: to its first compaction on an empty cache, and to a sample on a full one."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .harness import Report, Timing, at_most

_FIRST_SAMPLE = """
import sys, time
import torch

start = time.perf_counter()
import replaycompact as rc

device, capacity = sys.argv[1], int(sys.argv[2])
buffer = rc.ReplayBuffer(capacity, num_envs=32, device=device)
obs, action, reward = (torch.ones(32, *shape, device=device) for shape in ([64], [16], []))
step = obs, action, reward, obs, torch.zeros(32, dtype=torch.bool, device=device)
buffer.add(*step)
batch = buffer.sample(256)
assert batch.reward.tolist() == [1] * 256
print(time.perf_counter() - start)
"""

_FIRST_COMPACTION = """
buffer.update_priorities(batch.key, batch.reward)
for _ in range(capacity // 32):
    buffer.add(*step)
assert len(buffer) < capacity
print(time.perf_counter() - start)
"""


def run(report: Report) -> None:
    # The cold runs go first, so that they also fill a cache for the others.
    with tempfile.TemporaryDirectory() as folder:
        caches = [Path(folder, str(number)) for number in range(1 if report.small else 3)]
        _cold(report, caches)
        _cached(report, caches[0])


def _cold(report: Report, caches: list[Path]) -> None:
    program = _FIRST_SAMPLE + _FIRST_COMPACTION
    sampled, compacted = zip(*[_times(report, program, 32_000, c) for c in caches], strict=True)
    case, timing = "empty cache, 32,000 rows, 32 envs", Timing(compacted)
    rest = Timing(tuple(end - start for start, end in zip(sampled, compacted, strict=True)))
    report.timing(case, "new process", timing)
    target = None if report.on_gpu else at_most(5.5)
    report.figure(case, "first compaction after import torch", timing.median, "s", target)
    report.figure(case, "first compaction after the first sample", rest.median, "s", at_most(0.5))


def _cached(report: Report, cache: Path) -> None:
    # A GPU's kernels depend on the capacity, so the first process may still compile.
    warmup, rounds = (0, 1) if report.small else (1, 7)
    seconds = [_times(report, _FIRST_SAMPLE, 1_000_000, cache)[0] for _ in range(warmup + rounds)]
    case, timing = "1,000,000 rows, 32 envs", Timing(tuple(seconds[warmup:]))
    report.timing(case, "new process", timing)
    report.figure(case, "first sample after import torch", timing.median, "s", at_most(2))


def _times(report: Report, program: str, capacity: int, cache: Path) -> list[float]:
    """What the program prints in a new process, which keeps its kernels in `cache`."""
    command = [sys.executable, "-c", program, str(report.device), str(capacity)]
    variables = os.environ | {"NUMBA_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache)}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=variables)
    return [float(line) for line in printed.split()]
