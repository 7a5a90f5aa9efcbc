"""How the pool grows, what it wins back, and what happens when it cannot grow."""

import errno
import shutil

import numpy as np
import pytest
import torch

import replaycompact as rc
from benchmarks.harness import peak_bytes
from replaycompact.store import memory
from tests.frames.compressed.scenes import Scenes, compressed
from tests.frames.streams import Stream, assert_among, assert_same


@pytest.mark.parametrize(
    ("policy", "envs"), [(rc.KeepNewest(), 1), (rc.KeepNewest(), 8), (rc.KeepRandom(), 8)], ids=repr
)
def test_holes_do_not_add_up_over_many_laps(policy, envs):
    buffer = rc.ReplayBuffer(1600, num_envs=envs, frames=compressed(), retention=policy, seed=0)
    steps, rng = Scenes(envs, (1, 1000), ends=0.01).steps(1700 // envs), np.random.default_rng(0)
    del steps["td_error"]
    pools, most = [], 0
    for _ in range(20):
        for start in range(0, 1700 // envs, 100 // envs):
            part = {name: array[:, start : start + 100 // envs] for name, array in steps.items()}
            buffer.extend(**part, mask=rng.random(part["reward"].shape) < 0.98)
            most = max(most, buffer.stats()["compressed_bytes"])
        pools.append(buffer.stats()["compressed_pool_bytes"])
    assert max(pools) < 1.2 * most + envs * 8 * 1024
    assert max(pools[10:]) <= 1.1 * max(pools[2:10])


def test_the_slab_that_moving_records_takes_is_given_back():
    """Scattered survivors leave no slab empty, so every collection needs one to begin with."""
    frames, policy = compressed(1, frames_per_row=5), rc.KeepRandom(0.5, 0)
    buffer = rc.ReplayBuffer(1000, frames=frames, retention=policy, seed=0)
    # No step overlaps another, so the live bytes are the same whenever the buffer is full.
    obs, flat, pools = torch.arange(2000.0).view(2, 1, 1000, 1) + 1, torch.zeros(1, 1000), []
    before, after = obs.expand(-1, -1, -1, 64)
    for _ in range(6):
        buffer.extend(before, flat, flat, after, flat)
        pools.append(buffer.stats()["compressed_pool_bytes"])
    assert max(pools) < 1.1 * 2 * 1000 * 256


def test_a_base_is_replaced_as_the_scene_drifts_and_not_for_what_passes():
    def bases(lasting):
        rng, buffer = np.random.default_rng(0), rc.ReplayBuffer(600, frames=compressed(1))
        scene = obs = rng.integers(256, size=(1, 4096), dtype=np.uint8)
        for _ in range(500):
            after = scene.copy()
            after[0, rng.integers(4096, size=8)] += 1
            buffer.add(obs, [0], [0.0], after, [False])
            obs, scene = after, after if lasting else scene
        assert buffer.stats()["compressed_bytes"] < 500 * 4096 / 5
        return buffer.state_dict()["settings"]["frames"]["bases"]

    assert bases(lasting=False) == 1 and 10 < bases(lasting=True) < 40


def test_memory_goes_back_once_the_rows_have():
    buffer, stream = rc.ReplayBuffer(1000, frames=compressed()), Stream(1, (1, 1000), ends=0)
    buffer.extend(**stream.steps(1000))
    before = buffer.nbytes
    buffer.compact(10)
    buffer.extend(**stream.steps(60))
    assert buffer.nbytes < before / 3


def test_growing_needs_no_second_copy_and_a_capacity_no_room_for_raw_frames(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 50_000_000)
    frames = torch.arange(1.0, 402)[None, :, None].expand(-1, -1, 25_000)
    flat = torch.zeros(1, 400)
    steps = frames[:, :-1], flat, flat, frames[:, 1:], flat
    rc.ReplayBuffer(2, frames=compressed(1)).extend(*[array[:, :4] for array in steps])
    buffer = rc.ReplayBuffer(2000, frames=compressed(1))

    def fill():
        for t in range(400):
            buffer.add(*[array[:, t] for array in steps])

    if (peak := peak_bytes(fill, torch.device("cpu"))) is None:
        pytest.skip("this system has no high-water mark that can be reset")
    assert 39e6 < peak < 48e6


@pytest.mark.parametrize("on_disk", [False, True])
def test_when_the_pool_cannot_grow_nothing_is_lost(monkeypatch, tmp_path, on_disk):
    buffer = rc.ReplayBuffer(500, frames=compressed(), folder=tmp_path if on_disk else None)
    stream, plain = Scenes(1, (1, 1000)), rc.ReplayBuffer(500)
    stream.feed(20, buffer, plain)
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=0)
        patch.setattr(shutil, "disk_usage", lambda folder: usage)
        patch.setattr(memory, "free_bytes", lambda device: 1000)
        with pytest.raises(OSError if on_disk else MemoryError, match="No row is lost") as caught:
            stream.feed(400, buffer, plain)
    assert not on_disk or caught.value.errno == errno.ENOSPC
    assert_same(buffer.contents(), plain.contents())
    stream.feed(50, buffer, plain)
    assert_same(buffer.contents(), plain.contents())


@pytest.mark.parametrize(
    "policy", [rc.KeepNewest(), rc.KeepTop(recent=0, half_life=None)], ids=repr
)
def test_at_max_bytes_the_lowest_ranked_rows_go_and_most_of_it_is_used(policy):
    frames = compressed(1, frames_per_row=2, max_bytes=2_000_000)
    buffer = rc.ReplayBuffer(20_000, num_envs=2, frames=frames, retention=policy)
    everything, stream = rc.ReplayBuffer(20_000, num_envs=2), Stream(2, (1024,), 1, ends=0)
    steps = stream.steps(3000)
    for each in (buffer, everything):
        each.extend(**steps)
    stats, rows = buffer.stats(), buffer.contents()
    assert 0.65 * 2e6 < stats["compressed_bytes"] < stats["compressed_pool_bytes"] <= 2e6
    assert stats["frame_evictions"] == 6000 - len(buffer)
    assert_among(rows, everything)
    if isinstance(policy, rc.KeepNewest):
        assert sorted(rows.key.tolist()) == list(range(6000 - len(buffer), 6000))
    else:
        best = np.flatnonzero(steps["td_error"].T.reshape(-1) > 0.9)
        assert set(best) <= set(rows.key.tolist())


@pytest.mark.parametrize(("capacity", "kept"), [(300, True), (5000, False)])
def test_a_recent_window_that_passes_max_bytes_leaves_no_room_for_ranked_rows(
    capacity, kept, recwarn
):
    buffer = rc.ReplayBuffer(5000, frames=compressed(1, max_bytes=300_000))
    buffer.resize(capacity)
    steps = Stream(1, (1024,), 1, ends=0).steps(600)
    steps["td_error"][0, 10] = 1e6
    buffer.extend(**steps)
    assert buffer.stats()["frame_evictions"] > 0
    assert buffer.get(torch.tensor([10])).valid.item() == kept
    assert sum("as a ring would" in str(each.message) for each in recwarn) == (not kept)


def test_a_max_bytes_that_is_too_small_names_one_that_works():
    step = Stream(3, (1, 500)).step()
    buffer = rc.ReplayBuffer(300, num_envs=3, n_step=3, frames=compressed(max_bytes=5000))
    with pytest.raises(ValueError, match=r"max_bytes is 5,000.*Pass at least") as caught:
        buffer.add(**step)
    least = int(str(caught.value).split("at least ")[1].split(", ")[0].replace(",", ""))
    buffer = rc.ReplayBuffer(300, num_envs=3, n_step=3, frames=compressed(max_bytes=least))
    Stream(3, (1, 500), messy=True).feed(100, buffer)
    assert len(buffer) > 3 and buffer.stats()["compressed_pool_bytes"] <= least


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"compress": "zstd"}, TypeError, "compress is 'zstd'"),
        ({"max_bytes": 10**9}, ValueError, "max_bytes is 1,000,000,000, but compress is False"),
        ({"compress": True, "max_bytes": 0}, ValueError, "max_bytes is 0"),
        ({"compress": True, "max_bytes": "1 GB"}, TypeError, "max_bytes is '1 GB'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        rc.SharedFrames(4, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_captured_sample_on_cuda_follows_the_pool_as_it_grows():
    buffer = rc.ReplayBuffer(48, frames=compressed(), device="cuda", retention=rc.KeepNewest())
    stream, everything = Scenes(1, (1, 200), cuts=0.3), rc.ReplayBuffer(200)
    stream.feed(2, buffer, everything)
    batch, before = buffer.sample(8), buffer.nbytes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.sample(8, out=batch)
    stream.feed(70, buffer, everything)
    graph.replay()
    assert buffer.nbytes > before and batch.key.min() >= 24
    assert_among(batch, everything)
