"""`KeepAll` refuses whatever would evict, and changes nothing."""

import copy
import itertools
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.conftest import Backend
from tests.interrupting import interrupted
from tests.store.model import add, filled, names


@contextmanager
def refused(buffer, message="Call resize"):
    before = buffer.state_dict()["arrays"]
    with pytest.raises(ValueError, match=message) as caught:
        yield
    assert not getattr(caught.value, "__notes__", None)
    after = buffer.state_dict()["arrays"]
    assert before.keys() == after.keys()
    for name in before.keys() - {"frames.room"}:  # a search for room frees unused cells
        assert torch.equal(before[name], after[name]), name


def test_against_lists(backend):
    envs, slots, rng = 3, 6, np.random.default_rng(0)
    buffer = backend.buffer(envs * slots, num_envs=envs, retention=rc.KeepAll())
    add(buffer, [0] * envs, mask=[False] * envs)
    lanes, refusals = [[] for _ in range(envs)], 0
    for turn in range(12 if backend.interpreted else 120):
        steps = int(rng.integers(1, 9))
        new = rng.integers(1000, size=(envs, steps))
        mask = rng.random(new.shape) < 0.5 if rng.random() < 0.7 else None
        arriving = [row[... if mask is None else mask[env]].tolist() for env, row in enumerate(new)]
        call = (new, "extend") if steps > 1 else (new[:, 0], "add")
        if any(len(a) + len(b) > slots for a, b in zip(lanes, arriving, strict=True)):
            with refused(buffer):
                add(buffer, *call, mask=mask)
            refusals += 1
            if turn % 2:
                buffer.resize(envs * (slots := slots + 5))
        else:
            add(buffer, *call, mask=mask)
            lanes = [a + b for a, b in zip(lanes, arriving, strict=True)]
        assert names(buffer) == [name for lane in lanes for name in lane]
    assert refusals > 1
    assert buffer.stats()["evictions"] == 0


def test_only_emptying_takes_rows_away(backend):
    buffer = filled(backend, np.ones(5), 8, retention=rc.KeepAll())
    with refused(buffer, "keep is 4, but an env has 5 rows.*at least 5"):
        buffer.compact(4)
    with refused(buffer, "capacity is 4, but an env has 5 rows.*at least 5"):
        buffer.resize(4)
    buffer.compact(5)
    buffer.resize(5)
    assert names(buffer) == [0, 1, 2, 3, 4]
    buffer.compact(0)
    add(buffer, [[5, 6, 7, 8, 9]], "extend")
    assert names(buffer) == [5, 6, 7, 8, 9]


def test_reserve_is_refused_beyond_the_room(backend):
    buffer = filled(backend, np.ones(5), 8, retention=rc.KeepAll())
    for steps in (4, 100):
        with refused(buffer):
            buffer.reserve(steps)
    buffer.reserve(3)
    add(buffer, [[5, 6, 7]], "extend")
    buffer.reserve(0)
    assert names(buffer) == list(range(8))


@pytest.mark.parametrize("slots", [2, 7, 50])
@pytest.mark.parametrize("n_step", [2, 4])
def test_n_step_rows_fill_every_slot(fast_backend, n_step, slots):
    buffer = fast_backend.buffer(slots, n_step=n_step, retention=rc.KeepAll())
    steps = np.arange(slots)[None]
    add(buffer, steps, "extend", steps == slots // 3)
    buffer.end_episodes()
    assert names(buffer) == list(range(slots))
    with refused(buffer):
        add(buffer, [slots], terminated=[True])
    assert names(buffer) == list(range(slots))


def test_a_full_pool_of_frames_refuses_a_step(fast_backend):
    buffer = fast_backend.buffer(20, retention=rc.KeepAll(), frames=rc.SharedFrames(2))
    stacks = torch.arange(1.0, 81).view(20, 2, 1, 2, 1)

    def take(t):
        buffer.add(stacks[t, 0], [t], [0.0], stacks[t, 1], [False])

    for t in range(7):
        take(t)
    with refused(buffer, "shared frames are taken.*Call resize.*frames_per_row"):
        take(7)
    with refused(buffer, "capacity is 7, which has room for 17 shared frames"):
        buffer.resize(7)
    buffer.resize(20)
    buffer = copy.deepcopy(buffer)
    buffer.resize(30)
    take(7)
    assert torch.equal(buffer.contents().next_obs.cpu(), stacks[:8, 1, 0])


def test_torchrls_extend_is_refused_whole():
    pytest.importorskip("torchrl")
    from tensordict import TensorDict

    from replaycompact.integrations.torchrl import make_replay_buffer

    buffer = make_replay_buffer(8, retention=rc.KeepAll())
    rows = TensorDict({"step": torch.arange(9)}, [9])
    first = buffer.extend(rows[:5])
    with pytest.raises(ValueError, match="Call resize"):
        buffer.extend(rows[5:])
    assert buffer.extend(rows[5:8])[0] == first[-1] + 1
    assert buffer[:]["step"].tolist() == list(range(8))


def test_a_keep_of_less_than_a_row_an_env_does_not_empty_it():
    buffer = rc.ReplayBuffer(8, num_envs=4, retention=rc.KeepAll())
    add(buffer, [0, 1, 2, 3])
    with refused(buffer, "keep is 3"):
        buffer.compact(3)


def make(backend, kind, slots):
    options = {"num_envs": 2, "retention": rc.KeepAll(), "seed": 0}
    options |= {"backend": backend.name, "device": backend.device}
    if kind == "sequences":
        return rc.SequenceBuffer(2 * slots, 3, 1, **options)
    frames = rc.SharedFrames(2) if "frames" in kind else None
    return rc.ReplayBuffer(2 * slots, n_step=3 if "n_step" in kind else 1, frames=frames, **options)


@pytest.mark.parametrize("kind", ["n_step", "frames", "n_step and frames", "sequences"])
def test_a_refused_call_can_be_made_again_after_a_resize(fast_backend, kind):
    rng, refusals = np.random.default_rng(0), 0
    buffer, roomy = make(fast_backend, kind, 4), make(fast_backend, kind, 2000)
    for turn in range(30):
        steps = int(rng.choice([1, 1, 3, 20])) if turn else 1
        # Observations that jump take many frames, and break windows.
        times = rng.choice([1, 1, 1, 9], (2, steps)).cumsum(1) + 100.0 * turn
        obs = times[..., None] + [0, 1]
        ends, mask = rng.random((2, 2, steps)) < [[[0.1]], [[0.8]]]
        fields = [obs, times, times, obs + 1, ends, times, mask]
        method = "end_episodes" if turn % 7 == 6 else "add" if steps == 1 else "extend"
        *fields, errors, mask = [field[:, 0] for field in fields] if steps == 1 else fields

        def call(target):
            if method == "end_episodes":  # noqa: B023
                return target.end_episodes()
            getattr(target, method)(*fields, td_error=errors, mask=mask)  # noqa: B023

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "obs was not the next_obs")
            while not fits(call, copy.deepcopy(buffer)):
                with refused(buffer):
                    call(buffer)
                refusals += 1
                buffer.resize(buffer.capacity + 6)
            call(buffer)
            call(roomy)
        torch.testing.assert_close(vars(buffer.contents()), vars(roomy.contents()), rtol=0, atol=0)
    assert refusals > 5


def fits(call, buffer):
    try:
        call(buffer)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("kind", ["n_step", "n_step and frames"])
def test_ctrl_c_during_a_refusal_leaves_whole_rows_in_order(kind):
    times = torch.arange(9.0).expand(2, -1)
    obs = times[..., None] + torch.tensor([0, 1])
    fields = obs, times, times * 0 + 1, obs + 1, times < 0
    start = make(Backend("numba", "cpu"), kind, 3)
    start.extend(*[field[:, :4] for field in fields])

    def overfill():
        with pytest.raises(ValueError, match="Call resize"):
            buffer.extend(*[field[:, 4:] for field in fields])

    for point in itertools.count(1, 5):
        buffer = copy.deepcopy(start)
        stopped = interrupted(overfill, point)
        buffer = copy.deepcopy(buffer)
        buffer.resize(40)
        buffer.end_episodes()
        rows = buffer.contents()
        steps = rows.action.view(2, -1).tolist()
        assert steps[0] == steps[1] == sorted({0, 1, *steps[0]})
        assert torch.equal(rows.obs[:, 0], rows.action)
        if not stopped:
            break
    assert len(rows) == 8


@pytest.mark.parametrize("policy", [rc.KeepAll(), rc.KeepTop(run=4)], ids=str)
def test_a_sharded_buffer_refuses_what_it_cannot_keep(policy):
    pytest.importorskip("ray")
    from replaycompact.integrations.ray import ShardedReplayBuffer

    with pytest.raises(ValueError, match=r"retention is Keep.*shard"):
        ShardedReplayBuffer(64, num_shards=2, retention=policy)
