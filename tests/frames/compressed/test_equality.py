"""A compressed buffer beside one with raw frames, which it must equal in all but size."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.datasets import source
from replaycompact.frames.compressed.heap import Heap
from tests.frames.compressed.scenes import Scenes, compressed
from tests.frames.streams import Stream, assert_among, assert_same
from tests.frames.test_equality import ByPixel, operations, reloaded, skip_most_in_the_interpreter

pytestmark = pytest.mark.filterwarnings("ignore:An env's .* frames are taken")

# A frame's shape, the stack, dim, dtype, n_step and the policy.
CASES = {
    "planes": ((1, 12, 20), 4, 0, "uint8", 1, rc.KeepTop()),
    "channel-last": ((13, 11, 1), 4, -1, "uint8", 3, rc.KeepNewest()),
    "rgb-last": ((7, 9, 3), 3, 2, "uint8", 2, ByPixel()),
    "one": ((301,), 1, 0, "float32", 1, rc.KeepNewest()),
    "middle": ((3, 2, 4), 2, -2, "float64", 5, rc.KeepRandom(0.5, 0)),
    "tiny": ((3,), 5, 0, "float16", 1, rc.KeepTop(run="episode")),
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_but_the_size_differs_from_raw_frames(backend, case, tmp_path):
    skip_most_in_the_interpreter(backend, case, ["rgb-last"])
    frame, stack, dim, dtype, n, policy = CASES[case]
    stream, rng = Scenes(2, frame, stack, dim, dtype=dtype, messy=True), np.random.default_rng(1)
    options = {"num_envs": 2, "n_step": n, "retention": policy}
    ours = backend.buffer(64, frames=compressed(stack, dim=dim), **options)
    twin = rc.ReplayBuffer(64, frames=rc.SharedFrames(stack, dim=dim), seed=0, **options)
    for name, arguments in operations(backend, stream, rng):
        if name == "reload":
            ours = reloaded(ours, rng, tmp_path / "buffer.zip")
        elif name != "sample":
            getattr(ours, name)(**arguments), getattr(twin, name)(**arguments)
        elif len(twin):
            assert_among(ours.sample(5), twin)
        if not backend.interpreted or name == "sample":
            assert_same(ours.contents(), twin.contents())
    stats, expected = ours.stats(), twin.stats()
    assert all(stats[name] == expected[name] for name in expected if name.startswith("frame"))


@pytest.mark.parametrize("case", CASES)
def test_under_max_bytes_every_row_is_right_and_a_reload_goes_on_alike(
    fast_backend, case, tmp_path
):
    frame, stack, dim, dtype, n, policy = CASES[case]
    stream = Scenes(2, frame, stack, dim, dtype=dtype, messy=True, cuts=0.5)
    size = -(-stream.new().nbytes // 32) * 32 + 32
    most = (30 + 6 * stack * (5 + n)) * size
    options = {"num_envs": 2, "n_step": n, "retention": policy}
    frames = compressed(stack, dim=dim, frames_per_row=2 * stack, max_bytes=most)
    ours, rng = fast_backend.buffer(1000, frames=frames, **options), np.random.default_rng(2)
    twin = rc.ReplayBuffer(1000, frames=frames, seed=0, **options)
    everything = rc.ReplayBuffer(8000, num_envs=2, n_step=n)
    while fast_backend.name == "numba" and not ours.stats()["frame_evictions"]:
        steps = stream.steps(20)
        for buffer in (ours, twin, everything):
            buffer.extend(**steps)
    for name, arguments in operations(fast_backend, stream, rng):
        if name == "reload":
            ours = reloaded(ours, rng, tmp_path / "buffer.zip")
        elif name in ("compact", "resize"):
            for buffer in (ours, twin):
                getattr(buffer, name)(*[20 * int(count) for count in arguments.values()])
        elif name != "sample":
            for buffer in (ours, twin, everything):
                getattr(buffer, name)(**arguments)
        elif len(ours):
            assert_among(ours.contents(), everything)
            assert_same(ours.contents(), twin.contents())
        assert ours.stats()["compressed_pool_bytes"] <= most


def test_the_entries_of_a_dict_are_compressed_together(backend):
    shapes = {"flags": ((3,), "uint8"), "camera": ((1, 9, 13), "uint8"), "arm": ((8,), "float32")}
    streams = {
        key: Scenes(1, shape, 2, dtype=dtype, ends=0) for key, (shape, dtype) in shapes.items()
    }
    ours, plain = backend.buffer(8, frames=compressed(2)), rc.ReplayBuffer(8)
    for _ in range(3):
        steps = {key: stream.step() for key, stream in streams.items()}
        sides = {s: {key: step[s] for key, step in steps.items()} for s in ("obs", "next_obs")}
        for buffer in (ours, plain):
            buffer.add(**steps["arm"] | sides)
    assert_same(ours.contents(), plain.contents())
    keys = torch.tensor([[2, -1], [0, 99]])
    for fields in (("obs",), ("next_obs",)):
        found, expected = (getattr(b.get(keys, fields), *fields) for b in (ours, plain))
        assert_same(found, expected)


@pytest.mark.parametrize("dim", [0, -1])
def test_frames_and_batches_large_enough_for_tiles_and_threads(fast_backend, dim):
    frame = (1, 210, 160) if dim == 0 else (210, 160, 1)
    ours, plain = (
        fast_backend.buffer(72, num_envs=18, frames=frames)
        for frames in (compressed(dim=dim), None)
    )
    Scenes(18, frame, dim=dim).feed(2, ours, plain)
    assert_same(ours.sample(33), plain.sample(33))


def test_a_step_that_keep_all_refuses_leaves_no_trace(fast_backend):
    stream = Scenes(2, (1, 300), 2, cuts=0.5)
    ours = fast_backend.buffer(
        4000, num_envs=2, frames=compressed(2, max_bytes=30_000), retention=rc.KeepAll()
    )
    stream.feed(3, ours, plain := rc.ReplayBuffer(4000, num_envs=2))
    with pytest.raises(ValueError, match=r"max_bytes is 30,000.*KeepAll"):
        ours.extend(**copy.deepcopy(stream).steps(200))
    assert_same(ours.contents(), plain.contents())
    frames = ours.stats()["frames"]
    stream.ends = 0
    stream.feed(3, ours, plain)
    assert_same(ours.contents(), plain.contents())
    assert ours.stats()["frames"] <= frames + 8


@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_random_bytes_cost_no_row_and_little_memory(policy):
    ours, raw = (
        rc.ReplayBuffer(4000, frames=frames, retention=policy, seed=0)
        for frames in (compressed(), rc.SharedFrames(4))
    )
    stream = Stream(1, (1, 2048), ends=0.2)  # short episodes, so that the pool is full
    steps = stream.steps(1000)
    for _ in range(7):
        ours.extend(**steps), raw.extend(**steps)
        assert len(ours) == len(raw)
        assert ours.nbytes < 1.05 * raw.nbytes
    assert_same(ours.contents(), raw.contents())
    assert raw.stats()["frame_evictions"] > 0


SAMPLERS = {
    "slices": lambda buffer: rc.Slices(buffer, 3),
    "returns": lambda buffer: rc.Returns(buffer, 3, 0.9),
    "mix": lambda buffer: rc.Mix([buffer]),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_samplers(fast_backend, kind):
    ours, plain = (
        fast_backend.buffer(32, num_envs=2, frames=frames, retention=rc.KeepNewest())
        for frames in (compressed(frames_per_row=3), None)
    )
    Scenes(2, (1, 100)).feed(20, ours, plain)
    assert_same(*[SAMPLERS[kind](buffer).sample(8) for buffer in (ours, plain)])


def test_a_dataset_fits_exactly_or_says_that_max_bytes_is_too_small():
    steps = {name: array[0] for name, array in Scenes(1, (1, 400)).steps(600).items()}
    del steps["td_error"]
    ours = rc.ReplayBuffer.from_dataset(steps, frames=compressed())
    raw = rc.ReplayBuffer.from_dataset(steps, frames=rc.SharedFrames(4))
    assert_same(ours.contents(), raw.contents())
    assert len(ours) == 600 and ours.nbytes < 0.7 * raw.nbytes
    with pytest.raises(ValueError, match="max_bytes is 40,000"):
        rc.ReplayBuffer.from_dataset(steps, frames=compressed(max_bytes=40_000))


def test_in_a_folder(tmp_path):
    ours, raw = (
        rc.ReplayBuffer(200, num_envs=2, frames=frames, seed=0, folder=folder)
        for frames, folder in ((compressed(), tmp_path), (rc.SharedFrames(4), None))
    )
    Scenes(2, (1, 1000)).feed(300, ours, raw)
    ours.resize(300), raw.resize(300)
    ours.save(path := tmp_path / "buffer.zip")
    assert_same(rc.ReplayBuffer.load(path, folder=tmp_path).contents(), raw.contents())
    if (maps := Path("/proc/self/maps")).exists():
        assert maps.read_text().count(str(tmp_path)) > 10  # a file for each slab


def test_every_back_end_moves_and_evicts_alike(fast_backend, monkeypatch):
    moves, real = [], Heap._evacuate
    monkeypatch.setattr(Heap, "_evacuate", lambda *given: moves.append(given[0]) or real(*given))
    frames = compressed(2, frames_per_row=3, max_bytes=14_000)
    options = {"num_envs": 2, "frames": frames, "retention": rc.KeepRandom(0.5, 0)}
    ours, twin = fast_backend.buffer(200, **options), rc.ReplayBuffer(200, seed=0, **options)
    Scenes(2, (1, 128), 2, cuts=0.6).feed(80, ours, twin)
    assert_same(ours.contents(), twin.contents())
    assert ours.stats()["frame_evictions"] == twin.stats()["frame_evictions"] > 0
    assert len(set(moves)) == 2


@pytest.mark.parametrize(("n_step", "earlier"), [(1, 3), (3, 4), (1, 0)])
def test_a_dataset_that_passes_max_bytes_leaves_no_trace(n_step, earlier, monkeypatch):
    monkeypatch.setattr(source, "PIECE_BYTES", 12_000)  # so that some pieces fit
    options = {"num_envs": 2, "n_step": n_step, "retention": rc.KeepAll(), "seed": 0}
    ours = rc.ReplayBuffer(4000, frames=compressed(2, max_bytes=40_000), **options)
    stream, plain = Scenes(2, (1, 300), 2, ends=0), rc.ReplayBuffer(4000, **options)
    stream.feed(earlier, ours, plain)
    steps = {name: array[0] for name, array in Stream(1, (1, 300), 2).steps(300).items()}
    with pytest.raises(ValueError, match=r"max_bytes is 40,000.*KeepAll") as caught:
        ours.add_dataset(steps)
    assert len(ours) == len(plain) and not hasattr(caught.value, "__notes__")
    stream.feed(3, ours, plain)
    for buffer in (ours, plain):
        buffer.add_dataset({name: array[:30] for name, array in steps.items()})
    assert_same(ours.contents(), plain.contents())
    assert_same(ours.sample(16), plain.sample(16))
