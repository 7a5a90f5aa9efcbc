"""`KeepAll` refuses whatever would evict, and changes nothing."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import replaycompact as rc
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
    with pytest.raises(ValueError, match="Call resize"):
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
