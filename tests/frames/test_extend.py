"""`extend` writes in bulk, and leaves what `add` would."""

import pytest

import replaycompact as rc
from tests.frames.streams import Stream, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:An env's .* frames are taken")


@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
@pytest.mark.parametrize(("stack", "n_step"), [(1, 1), (1, 3), (2, 4)])
@pytest.mark.parametrize("messy", [False, True])
def test_the_same_rows_stay(fast_backend, policy, stack, n_step, messy):
    options = {"num_envs": 2, "frames": rc.SharedFrames(stack), "retention": policy}
    ours = fast_backend.buffer(400, n_step=n_step, **options)
    twin = rc.ReplayBuffer(400, n_step=n_step, seed=0, **options)
    first, second = (Stream(2, stack=stack, messy=messy) for _ in "ab")
    for count in (30, 1, 250, 17, 200):
        ours.extend(**first.steps(count))
        second.feed(count, twin)
        assert_same(ours.contents(), twin.contents())
        assert all(ours.stats()[n] == twin.stats()[n] for n in ("frames", "frame_evictions"))


def test_a_rollout_that_fits_is_one_write(monkeypatch):
    buffer, stream = rc.ReplayBuffer(800, num_envs=2, frames=rc.SharedFrames(1)), Stream(2, stack=1)
    stream.feed(1, buffer)
    writes, kernels = [], buffer._store.kernels
    write = kernels.write
    monkeypatch.setattr(kernels, "write", lambda *args: writes.append(write(*args)))
    buffer.extend(**stream.steps(200))
    assert (len(writes), len(buffer)) == (1, 402)
