"""SB3's arrays, which are read from the rows as they are indexed."""

import io
import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer
from tests.integrations.sb3.test_buffer import BOX, SPACES, play

MASK = np.arange(30).reshape(10, 3) % 4 == 0
INDICES = np.s_[
    3,
    -1,
    np.int64(2),
    (),
    ...,
    :,
    2:9:3,
    ::-1,
    5:2,
    (3, 1),
    (3, 1, 2),
    (slice(4), 0),
    (..., 0),
    (None, 2),
    (2, None),
    [],
    [4, 4, -9],
    np.array([[1, 2], [3, 4]]),
    (np.array([1, 5]), np.array([2, 0]), slice(None)),
    (np.array([1, 5]), slice(None), np.array([2, 0])),
    (1, slice(None), [2, 0]),
    MASK,
    MASK[:, 0],
    (MASK, 1),
    torch.tensor([1, 2]),
]


@pytest.fixture(scope="module")
def both():
    buffers = [cls(30, BOX, BOX, "cpu", 3) for cls in (PrioritizedReplayBuffer, ReplayBuffer)]
    play(buffers, 8)
    return buffers


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_an_index_gives_what_it_does_in_sb3(both, index):
    found, expected = (buffer.observations[index] for buffer in both)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("index", [10, -11, [0, 10], 1.5, (0, 3), MASK[:5], MASK[:5, 0]], ids=str)
def test_a_bad_index_is_refused(both, index):
    with pytest.raises(IndexError):
        both[0].observations[index]


@pytest.mark.parametrize(
    "use",
    [
        lambda a: a * 2 > 3,
        lambda a: 1 - a,
        lambda a: a[a > 1.5],
        lambda a: a.mean(0),
        lambda a: a[:5].sum(),
        lambda a: a.reshape(-1),
        lambda a: a.astype(int),
        lambda a: np.concatenate([a, a]),
        lambda a: [len(a), *a.shape, a.ndim, a.size, a.nbytes],
        lambda a: torch.from_numpy(a.copy()).numpy(),
        lambda a: torch.tensor(a[2:4]).numpy(),
        lambda a: pickle.loads(pickle.dumps(a)),
        lambda a: isinstance(a, np.ndarray),
        list,
        deepcopy,
    ],
)
def test_other_uses_give_what_they_do_in_sb3(both, use):
    np.testing.assert_array_equal(*(use(buffer.rewards) for buffer in both), strict=True)


def test_one_step_is_read_without_the_others(monkeypatch):
    buffer, asked = PrioritizedReplayBuffer(200, BOX, BOX, "cpu", 2), []
    play([buffer], 130)
    buffer.rewards[0]
    get = rc.ReplayBuffer.get
    monkeypatch.setattr(
        rc.ReplayBuffer, "get", lambda b, keys, fields: asked.append(keys) or get(b, keys, fields)
    )
    monkeypatch.setattr(torch.Tensor, "sort", None)
    play([buffer], 1)
    buffer.observations[7], buffer.rewards[buffer.pos - 1], buffer.dones[3]
    assert [len(keys) for keys in asked] == [2, 2, 2]


@pytest.mark.parametrize("kind", ["KeepRandom", "KeepNewest"])
def test_the_arrays_follow_compactions_resizes_and_resets(kind):
    buffer = PrioritizedReplayBuffer(24, BOX, BOX, "cpu", 2, retention={"kind": kind}, seed=0)
    for turn in range(30):
        if turn == 12:
            buffer.flush().resize(16)
        elif turn == 20:
            buffer.reset()
        play([buffer], turn % 3 + 1)
        rows, size = buffer.flush().contents(), buffer.size()
        for array, field in [(buffer.row_keys, rows.key), (buffer.actions, rows.action)]:
            np.testing.assert_array_equal(array[:size].swapaxes(0, 1), field.unflatten(0, (2, -1)))
        assert (buffer.row_keys[size:] == -1).all()


@pytest.mark.parametrize(
    ("write", "field"),
    [
        ("b.rewards[0] = 1", "reward"),
        ("b.rewards[0][0] = 1", "reward"),
        ("b.rewards[0] += 1", "reward"),
        ("b.rewards[0, 0] += 1", "reward"),
        ("b.rewards *= 2", "reward"),
        ("b.rewards.fill(0)", "reward"),
        ("b.actions[:2] = 1", "action"),
        ("b.actions[:2] += 1", "action"),
        ("b.dones[1] = True", "terminated"),
        ("b.timeouts[1] = True", "truncated"),
        ("b.observations['state'][0] = 1", "obs"),
        ("b.next_observations['state'] = 1", "next_obs"),
    ],
)
def test_a_write_is_refused_with_the_call_to_use(write, field):
    buffer = PrioritizedReplayBuffer(10, *SPACES["dict"], "cpu")
    play([buffer], 3)
    with pytest.raises(ValueError, match=rf"store\.update\(buffer\.row_keys\[index\], {field}="):
        exec(write, {"b": buffer, "np": np})


@pytest.mark.parametrize(
    "write",
    ["b.actions[:2].reshape(-1)[0] = 1", "np.clip(b.actions, 0, 1, out=b.actions)", "a[0] = 1"],
)
def test_a_write_to_a_copy_is_refused_by_numpy(both, write):
    with pytest.raises(ValueError, match="read-only"):
        exec(write, {"b": both[0], "np": np, "a": both[0].rewards})


def saved(array):
    np.save(file := io.BytesIO(), array)
    return np.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    "array",
    [
        "b.rewards",
        "b.dones",
        "b.actions[:2]",
        "b.observations['state']",
        "{**b.observations}['state']",
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        "torch.from_numpy(X).numpy()",
        "torch.as_tensor(X).numpy()",
        "torch.tensor(X).numpy()",
        "saved(X)",
        "pickle.loads(pickle.dumps(X))",
        "bytes(memoryview(X))",
        "type(X) is np.ndarray",
        "X.__array_interface__['shape']",
        "[*X.shape, *X.strides, X.flags.c_contiguous]",
        "X.T[0]",
        "(X + 1)[0]",
        "(X, [0][0])[0]",
        "(X if np else None)[0]",
        "[(a := X)[0], torch.from_numpy(a)][1].numpy()",
        "X[0 if np else 1]",
        "1.0 in X",
    ],
)
def test_what_a_program_gets_is_a_real_array(array, use):
    buffers = [
        cls(10, *SPACES["dict"], "cpu") for cls in (PrioritizedReplayBuffer, DictReplayBuffer)
    ]
    play(buffers, 4)
    found, expected = (eval(use.replace("X", array), globals() | {"b": b}) for b in buffers)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_an_array_that_is_kept_does_not_follow_later_steps():
    buffer = PrioritizedReplayBuffer(10, BOX, BOX, "cpu", optimize_memory_usage=True)
    count_up(buffer, range(2))
    rewards, dones = buffer.rewards, buffer.dones
    count_up(buffer, [2])
    dones[2] = True
    assert (rewards.sum(), dones.sum(), buffer.dones[2, 0]) == (2, 0, 1)


def test_that_call_changes_the_row():
    buffer = PrioritizedReplayBuffer(20, BOX, BOX, "cpu", 2)
    play([buffer], 4)
    expected = buffer.rewards.copy()
    expected[3], expected[1, 0] = [8, 9], 7
    buffer.store.update(buffer.row_keys[buffer.pos - 1], reward=[8.0, 9.0])
    buffer.store.update(buffer.row_keys[1, 0], reward=7.0)
    np.testing.assert_array_equal(buffer.rewards, expected)


def count_up(buffer, steps):
    """Step `t` goes from obs `t` to `t + 1`, and every seventh terminates."""
    for t in steps:
        obs, ones = np.full((buffer.n_envs, 3), t), np.ones(buffer.n_envs)
        buffer.add(obs, obs + 1, obs, ones, ones * (t % 7 == 6), [{}] * buffer.n_envs)


@pytest.mark.parametrize("stride", [1, 13])
@pytest.mark.parametrize(
    "options",
    [{}, {"n_steps": 3, "gamma": 1}, {"frames": {"stack": 1}}, {"retention": rc.KeepNewest()}],
    ids=str,
)
def test_full_stays_true_and_then_every_slot_holds_a_row(options, stride):
    buffer = PrioritizedReplayBuffer(80, BOX, BOX, "cpu", 2, **options)
    for _ in range(2):
        for start in range(0, 110, stride):
            count_up(buffer, range(start, taken := start + stride))
            assert buffer.full == (taken >= 40) or 40 <= taken < 39 + buffer.n_steps
            rows = buffer.buffer_size if buffer.full else buffer.pos
            assert rows == buffer.size() and len(buffer.rewards) == buffer.buffer_size
            assert buffer.rewards[:rows].all()
        assert pickle.loads(pickle.dumps(buffer)).full
        buffer.reset()
        assert (buffer.full, buffer.pos, buffer.buffer_size) == (False, 0, 40)


def test_an_export_ends_an_episode_at_every_gap():
    buffer = PrioritizedReplayBuffer(80, BOX, BOX, "cpu", 2, retention=rc.KeepRandom(), seed=0)
    count_up(buffer, range(200))
    steps = buffer.observations[:, :, 0]
    gap, terminal = np.diff(steps, axis=0, append=200) > 1, steps % 7 == 6
    assert 20 < gap.sum() < 60 and (gap & terminal).any()
    np.testing.assert_array_equal(buffer.dones, gap | terminal)
    np.testing.assert_array_equal(buffer.timeouts, gap & ~terminal)
    samples = buffer.sample(100)
    assert torch.equal(samples.dones[:, 0] > 0, samples.observations[:, 0] % 7 == 6)
