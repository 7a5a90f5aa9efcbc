"""A context costs hundreds of megabytes, so a process on `cuda:1` must make none on `cuda:0`."""

import subprocess
import sys

import pytest
import torch

PROGRAM = """
import torch, replaycompact as rc

torch.cuda.set_device(1)
for home in ("cuda:1", "cpu"):
    buffer = rc.ReplayBuffer(8, num_envs=2, device=home, sample_device="cuda:1")
    with rc.BackgroundWriter(buffer) as writer:
        for source in ("cuda:1", "cpu") * 4:
            writer.add(*[torch.ones(2, device=source)] * 5)
    with rc.Prefetcher(buffer, 2) as batches:
        assert next(batches).reward.tolist() == [1, 1]
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_threads_on_a_second_cuda_device_leave_the_first_alone():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert run.stdout == "[False, True]\n", run.stderr
