"""A GPU that runs behind the host is waited for only when the pool needs room."""

import pytest
import torch

import replaycompact as rc
from replaycompact.frames.compressed.heap import Heap
from tests.conftest import triton_or_skip
from tests.frames.compressed.scenes import Scenes, compressed
from tests.frames.streams import assert_same
from tests.frames.test_waits import LateGpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_with_triton_on_cuda_only_a_collection_waits(monkeypatch):
    triton_or_skip()
    ours = rc.ReplayBuffer(20_000, frames=compressed(), device="cuda", backend="triton")
    stream, plain = Scenes(1, (1, 200), cuts=0.5), rc.ReplayBuffer(400)
    stream.feed(1, ours, plain)
    ours.sample(4)
    gpu, collected, waited, real = LateGpu(monkeypatch, 4), [], [], Heap.collect
    monkeypatch.setattr(Heap, "collect", lambda *given: collected.append(t) or real(*given))
    for t in range(300):
        plain.add(**(step := stream.step()))
        step, before = {name: torch.as_tensor(a).cuda() for name, a in step.items()}, gpu.waits
        with gpu.counting():
            ours.add(**step)
            if t % 50 == 0:
                ours.sample(4)
        waited += [t] * (gpu.waits > before)
    assert 1 <= len(collected) <= 3 and set(collected) <= set(waited)
    assert len(waited) <= 2 * len(collected)
    assert_same(ours.contents(), plain.contents())


def test_without_triton_a_capture_on_cuda_is_refused():
    buffer = rc.ReplayBuffer(8, frames=compressed(), device="cuda", backend="torch")
    Scenes(1, (1, 200)).feed(2, buffer)
    batch = buffer.sample(4)
    with (
        pytest.raises(RuntimeError, match="Without Triton"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        buffer.sample(4, out=batch)
