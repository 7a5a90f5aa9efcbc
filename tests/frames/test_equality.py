"""A buffer with shared frames beside one without, under seeded random operations."""

import copy
import pickle

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.frames.streams import Stream, assert_among, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:An env's .* frames are taken")


class ByPixel(rc.Retention):
    def score(self, rows):
        return rows.next_obs.flatten(2)[..., -1]


class ByReward(rc.Retention):
    def score(self, rows):
        return rows.reward.double()


# A frame's shape, the stack, dim, dtype, n_step and the policy.
CASES = {
    "planes": ((1, 3, 7), 4, 0, "uint8", 1, rc.KeepTop()),
    "channel-last": ((6, 7, 1), 4, -1, "uint8", 3, rc.KeepNewest()),
    "rgb-last": ((5, 4, 3), 3, 2, "uint8", 2, ByPixel()),
    "one": ((6,), 1, 0, "float32", 1, rc.KeepNewest()),
    "middle": ((3, 2, 4), 2, -2, "float32", 5, rc.KeepRandom(0.5, 0)),
    "vector": ((3,), 5, 0, "float16", 1, ByReward(0.9, 0.5)),
}


def reloaded(buffer, rng, path):
    way = rng.integers(4)
    if way == 0:
        buffer.save(path)
        return rc.ReplayBuffer.load(path, retention=buffer.retention)
    if way == 1:
        buffer.load_state_dict(buffer.state_dict())
        return buffer
    return copy.deepcopy(buffer) if way == 2 else pickle.loads(pickle.dumps(buffer))


SHARES = [0.25, 0.35, 0.05, 0.02, 0.05, 0.08, 0.2]


def operations(backend, stream, rng):
    """Calls that suit any buffer of the stream."""
    kinds = ["add", "extend", "end", "compact", "resize", "reload", "sample"]
    if backend.interpreted:
        chosen = ["extend", "sample", "compact", "end", "resize", "reload", "add", "sample"]
    else:
        count = 80 if backend.name == "numba" else 8
        chosen = [*rng.choice(kinds, count, p=SHARES), *rng.permutation(kinds), "extend", "sample"]
    for kind in chosen:
        if kind == "add":
            yield "add", stream.step()
        elif kind == "extend":
            yield "extend", stream.steps(4 if backend.interpreted else rng.integers(1, 20))
        elif kind == "end":
            yield "end_episodes", {"mask": rng.random(stream.envs) < 0.5}
        elif kind == "compact":
            yield "compact", {"keep": stream.envs * rng.integers(backend.interpreted, 4)}
        elif kind == "resize":
            yield "resize", {"capacity": stream.envs * rng.choice([3, 9, 24, 40])}
        else:
            yield kind, {}


def skip_most_in_the_interpreter(backend, case, wanted):
    if backend.interpreted and case not in wanted:
        pytest.skip("the interpreter is slow")


@pytest.mark.parametrize("case", CASES)
def test_with_an_ample_pool_nothing_differs(backend, case, tmp_path):
    skip_most_in_the_interpreter(backend, case, ["rgb-last"])
    frame, stack, dim, dtype, n, policy = CASES[case]
    stream, rng = Stream(3, frame, stack, dim, dtype=dtype, messy=True), np.random.default_rng(1)
    frames = rc.SharedFrames(stack, dim=dim, frames_per_row=4 * stack + 2)
    options = {"num_envs": 3, "n_step": n, "retention": policy}
    ours, plain = backend.buffer(30, frames=frames, **options), backend.buffer(30, **options)
    for name, arguments in operations(backend, stream, rng):
        if name == "reload":
            ours = reloaded(ours, rng, tmp_path / "buffer.zip")
        elif name != "sample":
            getattr(ours, name)(**arguments), getattr(plain, name)(**arguments)
        elif len(plain):
            size = rng.integers(1, 9)
            assert_same(batch := ours.sample(size), plain.sample(size))
            errors = rng.random(size)
            ours.update_priorities(batch.key, errors), plain.update_priorities(batch.key, errors)
        if not backend.interpreted or name == "sample":
            assert_same(ours.contents(), plain.contents())
    assert ours.stats()["frame_evictions"] == 0 < ours.stats()["evictions"]


@pytest.mark.parametrize("case", CASES)
def test_with_a_tight_pool_every_row_is_right_and_a_reload_goes_on_alike(backend, case, tmp_path):
    skip_most_in_the_interpreter(backend, case, ["channel-last"])
    frame, stack, dim, dtype, n, policy = CASES[case]
    stream, rng = Stream(2, frame, stack, dim, dtype=dtype, messy=True), np.random.default_rng(2)
    options = {"num_envs": 2, "n_step": n, "retention": policy}
    ours = backend.buffer(64, frames=rc.SharedFrames(stack, dim=dim, frames_per_row=1), **options)
    # The twin never stops. In the interpreter it is another back end, which must agree too.
    twin = rc.ReplayBuffer(64, frames=ours.frames, seed=0, **options)
    twin = twin if backend.interpreted else copy.deepcopy(ours)
    everything = rc.ReplayBuffer(8000, num_envs=2, n_step=n)
    for name, arguments in operations(backend, stream, rng):
        if name == "reload":
            ours = reloaded(ours, rng, tmp_path / "buffer.zip")
        elif name != "sample":
            getattr(ours, name)(**arguments), getattr(twin, name)(**arguments)
            if name not in ("compact", "resize"):
                getattr(everything, name)(**arguments)
        elif len(ours):
            assert_among(batch := ours.sample(16), everything)
            assert torch.equal(batch.key, twin.sample(16).key)
            assert_same(ours.contents(), twin.contents())
            assert_among(rc.cat(ours.chunks(7)), everything)
    stats, expected = ours.stats(), twin.stats()
    assert all(stats[name] == expected[name] for name in stats if name.startswith("frame"))
    assert stats["frame_evictions"] > 0 or backend.name != "numba"


@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_extend_is_add_for_each_step(fast_backend, policy):
    frames = rc.SharedFrames(4)
    a, b = (fast_backend.buffer(64, num_envs=2, frames=frames, retention=policy) for _ in "ab")
    a.extend(**Stream(2, messy=True).steps(100))
    Stream(2, messy=True).feed(100, b)
    assert_same(a.contents(), b.contents())
    assert a.stats()["frame_evictions"] == b.stats()["frame_evictions"] > 0
