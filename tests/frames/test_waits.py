"""How often `add` waits for a GPU that runs some steps behind the host."""

import warnings
from contextlib import contextmanager

import pytest
import torch

import replaycompact as rc
from tests.conftest import BACKENDS, triton_or_skip
from tests.frames.streams import Stream, assert_same

ON_CUDA = [b for b in BACKENDS if b.device == "cuda"]
pytestmark = pytest.mark.skipif(not ON_CUDA, reason="needs a GPU")


class LateGpu:
    """Reports each event as done `lag` steps after it was recorded, however fast the GPU is."""

    def __init__(self, monkeypatch, lag):
        self.step, self.waits, recorded = 0, 0, {}
        record, query = torch.cuda.Event.record, torch.cuda.Event.query

        def stamped(event, *stream):
            recorded[id(event)] = self.step
            record(event, *stream)

        def late(event):
            return self.step > recorded.get(id(event), -1) + lag and query(event)

        def counted(event, synchronize=torch.cuda.Event.synchronize):
            self.waits += not late(event)  # torch's own count leaves events out
            synchronize(event)

        monkeypatch.setattr(torch.cuda.Event, "record", stamped)
        monkeypatch.setattr(torch.cuda.Event, "query", late)
        monkeypatch.setattr(torch.cuda.Event, "synchronize", counted)

    @contextmanager
    def counting(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.waits += sum("called a synchronizing" in str(each.message) for each in caught)
        torch.cuda.synchronize()
        self.step += 1


def run(backend, monkeypatch, policy, lag, *, stack=1, slots=256, steps=400, ends=0.005, **options):
    """The waits, sweeps and compactions. The rows must be those of a CPU, which never lags."""
    if backend.name == "triton":
        triton_or_skip()
    options |= {"num_envs": 2, "frames": rc.SharedFrames(stack), "retention": policy}
    ours, twin = backend.buffer(2 * slots, **options), rc.ReplayBuffer(2 * slots, seed=0, **options)
    stream, sweeps = Stream(2, (1, 8), stack, ends=ends), 0
    stream.feed(1, ours, twin)
    with monkeypatch.context() as patch:
        gpu, room = LateGpu(patch, lag), ours._store.codec.pool.room
        for _ in range(steps):
            twin.add(**(step := stream.step()))
            step, before = {k: torch.as_tensor(v).cuda() for k, v in step.items()}, room.clone()
            with gpu.counting():
                ours.add(**step)
            sweeps += bool((room > before).any())
            assert room.tolist() == twin._store.codec.pool.room.tolist()
    assert_same(ours.contents(), twin.contents())
    return gpu.waits, sweeps, ours.stats()


@pytest.mark.parametrize("backend", ON_CUDA, ids="-".join)
@pytest.mark.parametrize(("lag", "options"), [(0, {}), (4, {}), (4, {"n_step": 3})], ids=str)
def test_a_compaction_costs_no_wait(backend, monkeypatch, lag, options):
    waits, sweeps, stats = run(backend, monkeypatch, rc.KeepTop(), lag, **options)
    assert sweeps == stats["compactions"] == 3
    # With n-step returns, a buffer without shared frames waits once for each compaction too.
    assert waits <= (sweeps if options else 0)


@pytest.mark.parametrize("backend", ON_CUDA, ids="-".join)
@pytest.mark.parametrize(("lag", "stack"), [(0, 1), (4, 1), (1, 4)])
def test_a_ring_waits_once_for_each_sweep(backend, monkeypatch, lag, stack):
    waits, sweeps, _ = run(backend, monkeypatch, rc.KeepNewest(), lag, stack=stack)
    assert sweeps >= 3
    assert 0 < waits <= sweeps + 1  # the run may end between a wait and its sweep


@pytest.mark.parametrize("backend", ON_CUDA, ids="-".join)
@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_a_gpu_that_never_catches_up_costs_three_waits_at_most(backend, monkeypatch, policy):
    waits, sweeps, _ = run(backend, monkeypatch, policy, 10**6, steps=450)
    first_lap = 3  # in which the room halves from one wait to the next
    assert 0 < waits <= 3 * sweeps + first_lap


@pytest.mark.filterwarnings("ignore:An env's .* frames are taken")
@pytest.mark.parametrize("backend", ON_CUDA, ids="-".join)
@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
@pytest.mark.parametrize("lag", [0, 3])
def test_lag_never_moves_an_eviction(backend, monkeypatch, policy, lag):
    *_, stats = run(backend, monkeypatch, policy, lag, slots=64, steps=150, ends=0.25)
    assert stats["frame_evictions"] > 0
