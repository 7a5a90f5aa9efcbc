"""Shared frames with the buffer's other features, and with input as users have it."""

import threading
import weakref

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.frames.streams import Stream, assert_among, assert_same

FOUR = rc.SharedFrames(4)


def pair(make, frames=FOUR, **options):
    return make(60, num_envs=2, frames=frames, **options), make(60, num_envs=2, **options)


def with_obs(step, change):
    return step | {name: change(step[name]) for name in ("obs", "next_obs")}


@pytest.mark.parametrize(
    ("frame", "dim", "view"),
    [
        ((6, 7, 1), -1, lambda x: x.transpose(0, 3, 1, 2)),
        ((6, 7, 3), -1, lambda x: x.transpose(0, 3, 1, 2)),
        ((1, 6, 7), 0, lambda x: x[..., ::2]),
        ((1, 6, 7), 0, lambda x: np.repeat(x, 3, 0)[::3]),
        ((1, 6, 7), 0, np.asfortranarray),
        ((1, 6, 7), 0, lambda x: torch.from_numpy(x[:1]).expand(2, -1, -1, -1)),
    ],
    ids=["transposed", "transposed-rgb", "sliced", "env-stride", "fortran", "expanded"],
)
def test_strided_stacks_are_shared_as_contiguous_ones_are(fast_backend, frame, dim, view):
    (ours, plain), stream = (
        pair(fast_backend.buffer),
        Stream(2, frame, 4, dim, dtype="int16", ends=0),
    )
    for _ in range(6):
        step = with_obs(stream.step(), view)
        ours.add(**step), plain.add(**step)
    assert_same(ours.contents(), plain.contents())
    assert ours.stats()["frames"] == 2 * 7


@pytest.mark.parametrize("frame", [(1, 84, 84), (84, 84, 1), (84, 84, 3)], ids=str)
def test_large_batches(frame):
    dim = 0 if frame[0] == 1 else -1
    ours, plain = pair(rc.ReplayBuffer, rc.SharedFrames(4, dim=dim), seed=0)
    Stream(2, frame, 4, dim).feed(10, ours, plain)
    assert_same(ours.sample(151), plain.sample(151))


def test_a_batchs_memory_is_used_again_only_when_nothing_refers_to_it():
    buffer = rc.ReplayBuffer(20, frames=FOUR, seed=0)
    Stream(1, (1, 84, 84)).feed(10, buffer)
    for keep in (lambda x: x[1:], torch.Tensor.numpy, torch.Tensor.detach, torch.from_dlpack):
        kept = keep(buffer.sample(8).obs)
        before = np.asarray(kept).copy()
        assert len({buffer.sample(8).obs.data_ptr() for _ in range(3)}) == 1
        assert np.array_equal(kept, before)


def test_autograd_keeps_a_large_batch_and_takes_it_for_an_ordinary_tensor():
    buffer, weight = rc.ReplayBuffer(20, frames=FOUR, seed=0), torch.ones(7056, requires_grad=True)
    buffer.extend(**with_obs(Stream(1, (1, 7056)).steps(10), np.float32))
    obs = buffer.sample(8).obs.detach_()
    loss, expected = (obs * weight).sum(), obs.sum((0, 1))
    del obs
    buffer.sample(8)
    loss.backward()
    assert torch.equal(weight.grad, expected)


def test_a_batch_that_is_held_at_exit_keeps_its_memory(monkeypatch):
    """Exit handlers and daemon threads may still sample."""
    monkeypatch.setattr(weakref.finalize, "_registry", {})
    monkeypatch.setattr(weakref.finalize, "_shutdown", False)
    buffer = rc.ReplayBuffer(20, frames=FOUR)
    Stream(1, (1, 84, 84)).feed(2, buffer)
    held = buffer.sample(8)
    weakref.finalize._exitfunc()
    assert buffer.sample(8).obs.data_ptr() != held.obs.data_ptr()


def test_chosen_keys_of_a_nested_observation(backend):
    frames = rc.SharedFrames(2, dim=-1, keys=["camera", "arm"])
    ours, plain = pair(backend.buffer, frames, n_step=2)
    cameras, depths = Stream(2, (3, 1), 2, -1, ends=0), Stream(2, (2,), 2, dtype="float64", ends=0)
    for t in range(count := 3 if backend.interpreted else 20):
        step, depth, speed = cameras.step(), depths.step(), np.full((2, 3), t)
        step["obs"] = {"speed": speed, "camera": step["obs"], "arm": (depth["obs"],)}
        step["next_obs"] = {"arm": (depth["next_obs"],), "camera": step["next_obs"], "speed": speed}
        ours.add(**step, extras={"t": speed}), plain.add(**step, extras={"t": speed})
    assert_same(ours.sample(5), plain.sample(5))
    assert ours.stats()["frames"] == 2 * (count + 1)
    ours.resize(50)
    assert_same(ours.contents(), plain.contents())


def test_one_entry_that_does_not_overlap_costs_frames_and_is_right():
    (ours, plain), stream = pair(rc.ReplayBuffer), Stream(2, ends=0)
    for _ in range(3):
        step = with_obs(stream.step(), lambda x: {"a": x, "b": stream.rng.random((2, 4))})
        ours.add(**step), plain.add(**step)
    assert_same(ours.contents(), plain.contents())
    assert ours.stats()["frames"] == 2 * 3 * 8


def test_narrowed_frames_and_out(fast_backend):
    ours, plain = pair(fast_backend.buffer, storage_dtypes={"obs": torch.bfloat16})
    stream = Stream(2, ends=0)
    for _ in range(9):
        step = with_obs(stream.step(), lambda x: x / 255)
        ours.add(**step), plain.add(**step)
    assert ours.stats()["frames"] == 2 * 10
    assert_same(out := ours.sample(7), plain.sample(7))
    assert out.obs.dtype == torch.float64
    assert_same(ours.sample(7, out=out), plain.sample(7))


def test_out_is_filled_in_place_and_batches_alias_nothing(fast_backend):
    ours, plain = pair(fast_backend.buffer)
    with torch.inference_mode():
        Stream(2).feed(9, ours, plain)
        ours.sample(7), plain.sample(7)
    assert_same(out := ours.sample(7), plain.sample(7))
    address = out.obs.zero_().data_ptr()
    assert ours.sample(7, out=out) is out and out.obs.data_ptr() == address
    assert_same(out, plain.sample(7))
    assert_same(ours.contents(), plain.contents())


def test_batches_are_served_on_the_sample_device():
    buffer = rc.ReplayBuffer(20, frames=FOUR, sample_device="meta")
    Stream(1).feed(3, buffer)
    for batch in (buffer.sample(3), buffer.contents()):
        assert (batch.obs.device.type, batch.next_obs.shape) == ("meta", (3, 4, 5))


def test_from_env_with_gymnasiums_stacks():
    gymnasium = pytest.importorskip("gymnasium", "1.0")
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 4)
    ours, plain = (rc.ReplayBuffer.from_env(env, 100, frames=f, n_step=2) for f in (FOUR, None))
    assert ours.contents().obs.shape == (0, 4, 4)
    obs, resets = env.reset(seed=0)[0], 1
    for t in range(60):
        after, reward, terminated, _, _ = env.step(0)
        for buffer in (ours, plain):
            buffer.add(obs[None], [0], reward, after[None], terminated, extras={"t": [t]})
        obs, resets = env.reset()[0] if terminated else after, resets + (terminated and t < 59)
    assert_same(ours.contents(), plain.contents())
    assert ours.stats()["frames"] == 60 + resets > 62
    assert "frames=SharedFrames(stack=4," in repr(ours) and "obs: float32[4, 4]" in repr(ours)


def test_a_policy_assembles_only_the_stacks_that_it_reads(monkeypatch):
    class ByEntry(rc.Retention):
        name = "speed"

        def score(self, rows):
            return rows.obs[self.name].flatten(2)[..., 0]

    buffer = rc.ReplayBuffer(8, frames=rc.SharedFrames(4, keys="camera"), retention=ByEntry(0.5, 0))
    stream = Stream(1)
    for speed in [5, 9, 1, 7]:
        buffer.add(**with_obs(stream.step(), lambda x, s=speed: {"camera": x, "speed": [[s]]}))
    monkeypatch.setattr("replaycompact.store.memory.free_bytes", lambda device: 100)
    buffer.compact(2)
    assert buffer.contents().key.tolist() == [1, 3]
    buffer.retention.name = "camera"
    with pytest.raises(MemoryError, match=r"reads rows.obs\['camera'\].*160 bytes.*extras"):
        buffer.compact(1)
    assert len(buffer) == 2


@pytest.mark.slow
def test_a_compiled_sample():
    ours, plain = pair(rc.ReplayBuffer, seed=0)
    Stream(2).feed(9, ours, plain)
    sample = torch.compile(lambda: ours.sample(5), fullgraph=True, backend="eager")
    assert_same(sample(), plain.sample(5))


def test_a_background_writer_and_a_prefetcher():
    ours, plain = pair(rc.ReplayBuffer)
    with rc.BackgroundWriter(ours) as writer:
        Stream(2).feed(9, writer, plain)
    assert_same(ours.contents(), plain.contents())
    with rc.Prefetcher(ours, 5) as batches:
        assert_among(next(batches), plain)


def test_one_thread_adds_and_resizes_while_another_samples():
    buffer, everything = (
        rc.ReplayBuffer(128, num_envs=2, frames=FOUR),
        rc.ReplayBuffer(2000, num_envs=2),
    )
    stream, batches = Stream(2, (1, 16, 16)), []
    stream.feed(1, buffer, everything)

    def write():
        for turn in range(10):
            stream.feed(60, everything, buffer)
            buffer.resize(128 - turn)

    (thread := threading.Thread(target=write)).start()
    while thread.is_alive() and len(batches) < 300:
        batches += [buffer.sample(4), next(buffer.chunks(4))]
    thread.join()
    assert buffer.stats()["added"] == 1202
    assert_among(rc.cat(batches), everything)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stack": 0}, ValueError, "stack is 0"),
        ({"stack": 2.5}, TypeError, "stack is 2.5"),
        ({"stack": 4, "dim": "last"}, TypeError, "dim is 'last'"),
        ({"stack": 4, "keys": []}, TypeError, r"keys is \[\]"),
        ({"stack": 4, "keys": [None]}, TypeError, "keys is"),
        ({"stack": 4, "frames_per_row": 0.5}, ValueError, "frames_per_row is 0.5.*at least 1"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        rc.SharedFrames(**options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frames": 4}, TypeError, r"frames is 4. Pass rc.SharedFrames\("),
        ({"frames": rc.SharedFrames(3)}, ValueError, r"\[4, 5\], which is not stack=3.*dim=0"),
        ({"frames": rc.SharedFrames(4, dim=2)}, ValueError, "along dim=2"),
        ({"frames": rc.SharedFrames(4, keys="a")}, ValueError, "key 'a', but obs is one array"),
        ({"frames": rc.SharedFrames(4, frames_per_row=1e12)}, MemoryError, "capacity is 9"),
        ({"frames": FOUR, "storage_dtypes": {"next_obs": torch.bfloat16}}, TypeError, "one dtype"),
    ],
)
def test_frames_that_do_not_suit_the_observation(options, error, message):
    with pytest.raises(error, match=message):
        rc.ReplayBuffer(9, **options).add(**Stream(1, dtype="float32").step())


def test_a_refused_step_changes_nothing():
    buffer, stream = rc.ReplayBuffer(9, frames=FOUR), Stream(1)
    with pytest.raises(ValueError, match="not stack=4"):
        buffer.add(**with_obs(stream.step(), lambda x: x[:, :3]))
    stream.feed(2, buffer)
    before = buffer.stats()
    with pytest.raises(ValueError, match=r"obs has shape \[1, 4\]. Pass \[1, 4, 5\]"):
        buffer.add(**with_obs(stream.step(), lambda x: x[..., 0]))
    assert buffer.stats() == before


def test_a_cuda_graph_can_sample_but_not_add(backend):
    if backend.name != "triton":
        pytest.skip("graphs hold Triton's launches")
    from tests.core.test_captured import captured

    (ours, plain), stream = pair(backend.buffer), Stream(2)
    stream.feed(1, ours, plain)
    out = ours.sample(3)
    plain.sample(3)
    step = {name: torch.as_tensor(x, device=backend.device) for name, x in stream.step().items()}
    with pytest.raises(RuntimeError, match=r"reserve is for.*shared frames"):
        ours.reserve(1)
    with captured(backend) as graph:
        with pytest.raises(RuntimeError, match=r"With shared frames, add.*outside the graph"):
            ours.add(**step)
        ours.sample(3, out=out)
    ours.add(**step), plain.add(**step)
    graph.replay()
    assert_same(out, plain.sample(3))
