"""The work that the GPU targets time gives the right results. The slow cases are at full size."""

import pytest
import torch

import replaycompact as rc
from benchmarks.workloads.lanes import Lanes
from benchmarks.workloads.steps import Workload
from tests.integrations import main_job
from tests.integrations.main_job import OPTIONS, SLOTS, needs_cuda, on_triton

pytestmark = needs_cuda
CUDA = torch.device("cuda")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Plain:
    """No adapter: the library's own buffer."""

    envs = 2

    def __init__(self, device):
        buffer = self._buffer = rc.ReplayBuffer(2 * SLOTS, num_envs=2, device=device, **OPTIONS)
        self.add, self.update, self.stats = buffer.add, buffer.update_priorities, buffer.stats

    def sample(self, size):
        b = self._buffer.sample(size)
        return b.obs, b.action, b.reward, b.next_obs, b.terminated, b.weight, b.key


def test_the_main_job_on_cuda():
    main_job.check_the_main_job(Plain(CUDA))


@pytest.mark.parametrize(("envs", "slots"), [(4, 512), full(32, 8192), full(32, 27 * 8192)])
def test_a_compaction_on_cuda_keeps_the_best_rows_whole(envs, slots):
    lanes = Lanes(envs, slots, CUDA, cold=False)
    fields = [field.view(envs, slots, -1) for field in lanes.fields]
    offsets = [torch.rand(field.shape[2], device=CUDA) for field in fields]
    for _ in range(2):  # a warm call takes another path
        lanes.refresh()
        for field, offset in zip(fields, offsets, strict=True):
            torch.add(lanes.scores[..., None], offset, out=field)
        best = lanes.scores.sort().values[:, -lanes.keep :]
        with on_triton():
            lanes.compact("discard")
        kept = lanes.scores[:, : lanes.keep]
        assert torch.equal(kept.sort().values, best)
        for field, offset in zip(fields, offsets, strict=True):
            assert torch.equal(field[:, : lanes.keep], kept[..., None] + offset)


@pytest.mark.parametrize(("rows", "envs", "size"), [(4096, 4, 32), full(4_000_000, 4096, 4096)])
def test_a_captured_step_on_cuda_adds_draws_and_updates(rows, envs, size):
    work = Workload(rows, envs, size, 64, 16, CUDA)
    buffer = rc.ReplayBuffer(work.capacity, num_envs=envs, device=CUDA)
    fields, batch = work.transitions(envs), None
    names = torch.arange(envs, device=CUDA)

    def step():
        """Every field but the flag holds its row's key, and the error is one more."""
        nonlocal batch
        for field in fields[:4]:
            field.view(envs, -1).copy_(names[:, None])
        names.add_(envs)
        buffer.add(*fields)
        batch = buffer.sample(size, out=batch)
        buffer.update_priorities(batch.key, batch.reward + 1)

    step()
    with on_triton(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    buffer.reserve(5)
    for _ in range(5):
        graph.replay()
    assert len(buffer) == 6 * envs and batch.key.max() >= 5 * envs
    for field in (batch.obs, batch.action, batch.reward, batch.next_obs):
        assert (field.view(size, -1) == batch.key[:, None]).all()
    assert torch.equal(buffer.priorities(batch.key), batch.reward + 1)
