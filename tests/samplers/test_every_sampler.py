"""What holds for all samplers: seeds, checkpoints, devices, threads and the buffers they refuse."""

import copy
import pickle
import threading
from itertools import islice

import pytest
import torch

import replaycompact as rc
from replaycompact import precompile
from tests.interrupting import interrupted
from tests.samplers.model import World, policies

pytestmark = pytest.mark.filterwarnings("ignore:An env's")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def distance(achieved, desired, rows):
    return (desired - achieved)[:, 0], (desired == achieved)[:, 0]


SAMPLERS = {
    "slices": lambda buffer: rc.Slices(buffer, 4),
    "returns": lambda buffer: rc.Returns(buffer, 4, 0.8),
    "hindsight": lambda buffer: rc.Hindsight(buffer, distance, "episode"),
    "mix": lambda buffer: rc.Mix([rc.Hindsight(buffer, distance), buffer], [0.3, 0.7]),
}


@pytest.fixture(params=SAMPLERS)
def make(request):
    return SAMPLERS[request.param]


def assert_same(batch, expected):
    torch.testing.assert_close(vars(batch.to("cpu")), vars(expected.to("cpu")), rtol=1e-6, atol=0)


def small(make_buffer=rc.ReplayBuffer, policy="ring", **options):
    return World(make_buffer(48, num_envs=2, seed=3, **policies()[policy] | options))


def test_a_seed_gives_the_same_draws_on_every_back_end(backend, make):
    worlds = small(backend.buffer), small()
    samplers = [make(world.buffer) for world in worlds]
    for _ in range(3):
        for world in worlds:
            world.add(13)
        assert_same(*[sampler.sample(9) for sampler in samplers])


@pytest.mark.parametrize("policy", ["ring", "runs"])
def test_a_batch_that_threads_share_equals_the_torch_statement(make, policy):
    worlds = [small(policy=policy, backend=name).add(70) for name in ("numba", "torch")]
    assert_same(*[make(world.buffer).sample(3001) for world in worlds])


def test_ctrl_c_leaves_the_sampler_right(fast_backend, make):
    world = small(fast_backend.buffer).add(9)
    sampler = make(world.buffer)
    for point in range(1, 10_000, 2 if fast_backend.name == "numba" else 11):
        world.add(2)
        stopped = interrupted(lambda: sampler.sample(5), point)
        fresh = make(copy.deepcopy(world.buffer))
        assert_same(sampler.sample(16), fresh.sample(16))
        if not stopped:
            break
    assert not stopped and point > 20


@pytest.mark.parametrize("policy", ["ring", "runs", "frames"])
def test_a_checkpoint_resumes_exactly(make, policy, tmp_path):
    world = small(policy=policy)
    sampler = make(world.buffer)
    for _ in range(30):
        world.add(2)
        sampler.sample(5)
    world.buffer.save(tmp_path / "rows.zip")
    others = [make(rc.ReplayBuffer.load(tmp_path / "rows.zip"))]
    others += copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))
    for _ in range(3):
        expected = sampler.sample(9)
        for other in others:
            assert_same(other.sample(9), expected)


def test_a_prefetcher_gives_the_samplers_own_batches(fast_backend, make):
    worlds = [small(fast_backend.buffer) for _ in range(2)]
    direct, ahead = (make(world.buffer) for world in worlds)
    with rc.Prefetcher(ahead, 9) as batches:
        with pytest.raises(ValueError, match="is empty"):
            next(batches)
        for world in worlds:
            world.add(20)
        for batch in islice(batches, 4):
            assert_same(batch, direct.sample(9))


def test_other_threads_may_write_compact_and_resize(make):
    world = small(policy="runs")
    world.masked, buffer, stop = 0, world.buffer, threading.Event()
    sampler = make(world.add(5).buffer)

    def write():
        while not stop.is_set():
            world.add(7)
            buffer.resize(world.chance.choice([32, 48]))

    (writer := threading.Thread(target=write)).start()
    try:
        with rc.Prefetcher(sampler, 16) as ahead:
            batches = [batch for _ in range(150) for batch in (next(ahead), sampler.sample(16))]
    finally:
        stop.set()
        writer.join()
    assert buffer.stats()["compactions"] > 0
    for batch in batches:
        # Each row names two steps, which must be one env's, with no end between them.
        for step, last, goal in zip(*steps_named(batch), strict=True):
            for other in (last, goal or step):
                low, high = sorted((step, other))
                assert (high - low) % 2 == 0 and not any(map(world.ends.get, range(low, high, 2)))


def steps_named(batch):
    first = batch.action if batch.key.ndim == 1 else batch.action[:, :1].expand_as(batch.key)
    named = first, batch.next_obs["state"][..., 0], batch.obs["desired_goal"][..., 0].clamp(min=0)
    return [values[batch.valid].long().tolist() for values in named]


def test_buffers_whose_neighbours_would_be_biased_are_refused(make):
    for policy in (rc.KeepTop(half_life=1), rc.KeepTop(run=1), rc.KeepRandom()):
        with pytest.raises(ValueError, match=r"retention=Keep.*run='episode'"):
            make(rc.ReplayBuffer(64, retention=policy))
    folded = rc.ReplayBuffer(64, retention=rc.KeepNewest(), n_step=3)
    with pytest.raises(ValueError, match="n_step=3"):
        make(folded)
    with pytest.raises(TypeError, match="buffer is a SequenceBuffer"):
        make(rc.SequenceBuffer(8, length=4, overlap=0))
    assert len(make(small(retention=rc.KeepAll()).add(9).buffer).sample(3)) == 3

    sampler = make(buffer := small().add(9).buffer)
    sampler.sample(3)
    buffer.load_state_dict(small(retention=rc.KeepTop()).add(9).buffer.state_dict())
    with pytest.raises(ValueError, match="retention=KeepTop"):
        sampler.sample(3)


def test_kernels_are_loaded_when_the_sampler_is_made(make, monkeypatch):
    [bundle] = [bundle for bundle in precompile.ALL if bundle.name == "samplers"]
    monkeypatch.setattr(bundle, "addresses", {})
    buffer = small().buffer
    assert not bundle.addresses
    make(buffer)
    assert bundle.addresses


def test_inference_mode_does_not_stick(make):
    world = small(backend="torch")
    sampler = make(world.add(5).buffer)
    with torch.inference_mode():
        sampler.sample(4)
    world.add(5)
    assert not sampler.sample(4).reward.is_inference()


@needs_cuda
@pytest.mark.parametrize("policy", ["ring", "runs", "frames"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_host_never_waits_for_a_cuda_batch(make, device, policy):
    worlds = small(policy=policy, device=device, sample_device="cuda"), small(policy=policy)
    sampler, on_host = (make(world.buffer) for world in worlds)
    for _ in range(3):
        for world in worlds:
            world.add(12).buffer.sample(1)  # it waits if the buffer may have no rows
        torch.cuda.set_sync_debug_mode("error")
        try:
            batch = sampler.sample(9)
            if device == "cuda":
                sampler.update_priorities(batch.key, batch.reward)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        expected = on_host.sample(9)
        if device == "cuda":
            on_host.update_priorities(expected.key, expected.reward)
        assert batch.reward.is_cuda
        assert_same(batch, expected)


@needs_cuda
def test_a_cuda_store_serves_the_host(make):
    worlds = small(device="cuda", sample_device="cpu"), small()
    batch, expected = (make(world.add(20).buffer).sample(9) for world in worlds)
    assert batch.reward.is_cpu
    assert_same(batch, expected)


@needs_cuda
@pytest.mark.parametrize("captured", [False, True])
def test_rows_that_a_cuda_graph_adds_are_followed(make, captured):
    world, twin = small(device="cuda"), small()
    sampler, on_host = (make(each.add(4).buffer) for each in (world, twin))
    step = torch.utils._pytree.tree_map(torch.Tensor.cuda, world.steps())
    world.buffer.add(**step)
    twin.add()
    assert_same(sampler.sample(9), on_host.sample(9))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        world.buffer.add(**step)
        batch = sampler.sample(9) if captured else None
    for number in range(6):
        for _ in range(1 if captured else 5):
            twin.buffer.add(**(new := twin.steps()))
            torch.utils._pytree.tree_map(torch.Tensor.copy_, step, new)
            graph.replay()
        found, expected = batch if captured else sampler.sample(9), on_host.sample(9)
        torch.cuda.synchronize()
        if number or captured:  # one batch may be drawn before the replays are noticed
            assert_same(found, expected)


def test_a_run_that_is_taken_away_after_a_draw_is_refused(make):
    buffer = small(retention=rc.KeepTop(run="episode")).add(13).buffer
    sampler = make(buffer)
    sampler.sample(8)
    buffer.retention.run = None
    with pytest.raises(ValueError, match="consecutive rows"):
        sampler.sample(8)
    buffer.retention.run = 4
    assert len(sampler.sample(8)) == 8
