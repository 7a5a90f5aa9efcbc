import importlib
import pickle
import sys

import numpy as np
import pytest
import torch

import replaycompact as rc

spaces = pytest.importorskip("gymnasium.spaces")
from replaycompact.integrations.cleanrl import PrioritizedReplayBuffer, ReplayBuffer  # noqa: E402

BOX = spaces.Box(-1e6, 1e6, (3,))


def fill(rb, steps):
    """Row `i` has `i` in its observation and reward."""
    for step in steps:
        ids = step * rb.n_envs + np.arange(rb.n_envs)
        obs = np.repeat(ids[:, None], 3, 1).astype(np.float64)
        rb.add(obs, obs + 0.5, ids % 2, ids.astype(np.float64), ids % 3 == 0, {})


def errors_by_id(rb):
    stored = rb.buffer.contents()
    return dict(zip(stored.reward.tolist(), rb.buffer.priorities(stored.key).tolist(), strict=True))


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (BOX, spaces.Discrete(4)),
        (spaces.Box(0, 255, (2, 4, 4), np.uint8), spaces.MultiDiscrete([3, 4])),
        (spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
        (spaces.Discrete(5), spaces.MultiBinary(3)),
    ],
)
def test_samples_equal_those_of_the_buffer_that_cleanrls_is_taken_from(
    observation_space, action_space
):
    stock = pytest.importorskip("stable_baselines3.common.buffers").ReplayBuffer
    ours, theirs = (
        cls(8, observation_space, action_space, "cpu", 2) for cls in (ReplayBuffer, stock)
    )
    for step in range(7):
        obs, next_obs, action = (
            np.stack([space.sample(), space.sample()])
            for space in (observation_space, observation_space, action_space)
        )
        infos = [{"TimeLimit.truncated": step % 2 == 1}, {}]
        for rb in (ours, theirs):
            rb.add(obs, next_obs, action, 2.0 * step + np.arange(2), np.full(2, step > 4), infos)
        assert (ours.size(), ours.full) == (theirs.size(), theirs.full)

    data, expected = ours.sample(8), theirs.sample(500)
    assert sorted(data.rewards[:, 0].tolist()) == list(range(6, 14))
    same = (data.rewards == expected.rewards.T).int().argmax(1)
    for name in ("observations", "actions", "next_observations", "dones", "rewards"):
        torch.testing.assert_close(getattr(data, name), getattr(expected, name)[same])
    assert data.weights.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [(BOX, np.ones(3), [1, 1, 1]), (spaces.Discrete(5), 3, [3]), (spaces.Discrete(5), [[3]], [3])],
)
def test_a_single_env_needs_no_env_axis(space, obs, expected):
    rb = ReplayBuffer(4, space, spaces.Discrete(2), "cpu")
    rb.add(obs, obs, 1, 0.5, True, {})
    data = rb.sample(1)
    assert data.observations.tolist() == data.next_observations.tolist() == [expected]
    assert (data.actions.item(), data.rewards.item(), data.dones.item()) == (1, 0.5, 1)


def test_a_relabelled_space_casts_as_cleanrls_sac_expects():
    space = spaces.Box(-1e6, 1e6, (3,), np.float64)
    space.dtype = np.float32
    rb = ReplayBuffer(8, space, spaces.Discrete(2), "cpu", handle_timeout_termination=False)
    fill(rb, range(3))
    assert rb.sample(2).observations.dtype == torch.float32


def test_an_update_after_a_compaction_reaches_its_own_row():
    options = {"priority": rc.Proportional(1, 1, 0), "retention": rc.KeepTop(0.5, 0)}
    rb = ReplayBuffer(16, BOX, spaces.Discrete(2), "cpu", n_envs=2, **options)
    fill(rb, range(8))
    late = rb.sample(16)
    rb.update_priorities(late.indices, late.rewards + 1)
    fill(rb, [8])
    rb.update_priorities(late.indices, late.rewards + 100)
    assert errors_by_id(rb) == {i: 100 + i if i < 16 else 16 for i in range(8, 18)}
    data = pickle.loads(pickle.dumps(rb)).sample(200)
    ids = data.rewards[:, 0]
    torch.testing.assert_close(data.weights, 16 / torch.where(ids < 16, 100 + ids, 16))
    torch.testing.assert_close(data.next_observations[:, 0], ids + 0.5)


def test_reset_forgets_every_row():
    rb = ReplayBuffer(4, BOX, spaces.Discrete(2))
    fill(rb, range(6))
    rb.reset()
    fill(rb, [9])
    assert rb.sample(3).rewards.tolist() == [[9]] * 3


def test_priorities_that_are_never_updated_are_reported():
    rb = ReplayBuffer(4, BOX, spaces.Discrete(2), priority=rc.Proportional())
    fill(rb, range(2))
    with pytest.warns(RuntimeWarning, match="no TD error has been reported") as caught:
        for _ in range(1100):
            rb.sample(1)
    assert len(caught) == 1


def test_the_atari_scripts_memory_flag_shares_obs_with_next_obs():
    rb = ReplayBuffer(4, BOX, spaces.Discrete(2), "cpu", 1, True, False)
    assert rb.buffer.frames == rc.SharedFrames(stack=1)


def rainbow_step(rb, i, done=False, **more):
    obs = np.full((1, 2, 2), i, np.uint8)
    rb.add(obs, np.array([i % 3]), np.array([2.0**i]), obs + 1, np.array([done]), **more)


def test_rainbows_samples_hold_n_step_returns():
    rb = PrioritizedReplayBuffer(8, (2, 2), "cpu", 2, 0.5, 1.0, 0.5, 0.0)
    for i in range(5):
        rainbow_step(rb, i, done=i == 2, truncated=i == 4)
    data = rb.sample(rb.size)
    data = type(data)(*(field[data.observations[:, 0, 0].argsort()] for field in data))
    assert data.observations.dtype == torch.uint8
    assert data.next_observations[:, 0, 0].tolist() == [2, 3, 3, 5, 5]
    assert data.actions.tolist() == [[0], [1], [2], [0], [1]]
    assert data.rewards.tolist() == [[2], [4], [4], [16], [16]]
    assert data.dones.tolist() == [[False], [True], [True], [False], [False]]
    assert data.discounts.tolist() == [[0.25], [0], [0], [0.25], [0.5]]

    rb.update_priorities(data.indices.tolist(), np.array([0, 0, 0, -4, 16], np.float32))
    assert rb.sample(20).weights.unique().tolist() == [0.5, 1]
    rb.beta = 1.0
    weights = rb.sample(20).weights
    assert (weights.shape, weights.unique().tolist()) == ((20, 1), [0.25, 1])


def test_rainbows_update_after_a_compaction_reaches_its_own_row():
    rb = PrioritizedReplayBuffer(4, (2, 2), "cpu", 1, 0.5, retention=rc.KeepTop(0.5, 0))
    for i in range(4):
        rainbow_step(rb, i)
    late = rb.sample(4)
    rainbow_step(rb, 4)
    rb.update_priorities(late.indices, 3 * late.rewards)
    assert errors_by_id(rb) == {4: 12, 8: 24, 16: 1}


def test_rainbow_refuses_several_envs():
    rb = PrioritizedReplayBuffer(4, (3,), "cpu", 1, 0.5)
    with pytest.raises(ValueError, match=r"obs has shape \[2, 3\]"):
        rb.add(np.zeros((2, 3)), 0, 0, np.zeros((2, 3)), False)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    monkeypatch.delitem(sys.modules, "replaycompact.integrations.cleanrl")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[cleanrl\]"'):
        importlib.import_module("replaycompact.integrations.cleanrl")


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("n_step", 5, r"rc\.Returns"),
        ("gamma", 0.9, r"rc\.Returns"),
        ("alpha", 0.1, "new buffer"),
        ("eps", 1.0, "new buffer"),
        ("capacity", 9, "resize"),
        ("pos", 0, "compact"),
        ("buffer_rewards", np.zeros(8), "update"),
    ],
)
def test_rainbow_refuses_an_assignment_that_would_do_nothing(name, value, remedy):
    rb = PrioritizedReplayBuffer(8, (2, 2), "cpu", 2, 0.5, 0.7, 0.4, 0.25)
    with pytest.raises(AttributeError, match=f"{name} cannot be set to .*{remedy}"):
        setattr(rb, name, value)
    rb.n_step, rb.gamma = 2, 0.5
    assert (rb.n_step, rb.gamma, rb.alpha, rb.eps, rb.capacity) == (2, 0.5, 0.7, 0.25, 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [("buffer_size", 9), ("n_envs", 2), ("pos", 0), ("full", True), ("rewards", np.zeros(4))],
)
def test_the_plain_buffer_refuses_them_too_and_follows_a_resize(name, value):
    rb = ReplayBuffer(4, BOX, spaces.Discrete(2))
    with pytest.raises(AttributeError, match=f"{name} cannot be set to"):
        setattr(rb, name, value)
    fill(rb, range(4))
    rb.buffer.resize(6)
    assert (rb.buffer_size, rb.n_envs, rb.full) == (6, 1, False)


@pytest.mark.parametrize("form", ["reused", "dict", "narrowed", "nan"])
def test_a_reset_that_the_script_does_not_report_is_marked(form):
    space = spaces.Dict(a=BOX, b=BOX) if form == "dict" else BOX
    rb, rng = ReplayBuffer(90, space, spaces.Discrete(2), "cpu", 3), np.random.default_rng(0)
    obs, after = rng.random((2, 3, 3))
    done, timeout = rng.random((2, 30, 3)) < 0.2
    for step in range(30):
        after[:] = obs + 0.1
        if form == "nan":
            obs[:, 0] = after[:, 0] = np.nan
        pair = obs, after.astype("f4") if form == "narrowed" else after
        pair = [{"a": np.zeros((3, 3)), "b": o} for o in pair] if form == "dict" else pair
        rb.add(*pair, np.zeros(3, int), np.zeros(3), done[step], {})
        obs[:] = np.where((done | timeout)[step, :, None], rng.random((3, 3)), after)
        after[:] = -1
    timeout[-1] = False  # no later step has shown it
    assert np.array_equal(rb.buffer.contents().truncated, (timeout & ~done).T.reshape(-1))


@pytest.mark.parametrize("resume", ["never", "pickle", "state_dict"])
@pytest.mark.parametrize(("first", "returns"), [(3, [2, 4, 8, 16]), (5, [2, 4, 4, 64])])
def test_no_return_of_rainbows_spans_an_unreported_reset(resume, first, returns):
    rb, fresh = (PrioritizedReplayBuffer(8, (2, 2), "cpu", 2, 0.5) for _ in range(2))
    for i in range(3):
        rainbow_step(rb, i)
    fresh.buffer.load_state_dict(rb.buffer.state_dict())
    rb = {"never": rb, "pickle": pickle.loads(pickle.dumps(rb)), "state_dict": fresh}[resume]
    for i in (first, first + 1):
        rainbow_step(rb, i)
    rows = rb.buffer.contents()
    assert rows.reward.tolist() == returns
    assert rows.truncated.tolist() == [False, False, first == 5, False]


def test_rainbow_warns_if_no_step_ever_follows_the_last():
    rb = PrioritizedReplayBuffer(8, (2, 2), "cpu", 2, 0.5)
    with pytest.warns(RuntimeWarning, match="returns have one step") as caught:
        for _ in range(150):
            rainbow_step(rb, 0)
    assert len(caught) == 1


@pytest.mark.parametrize("saved", [1, 5])
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_step_after_a_load_follows_the_loaded_ones(n_step, pickled, resumes, saved):
    def go(rb, steps):
        for t in steps:
            rb.add(np.float32([t]), 0, float(t), np.float32([t + 1]), False)

    loaded, straight = (PrioritizedReplayBuffer(64, (1,), "cpu", n_step, 1.0) for _ in range(2))
    go(loaded, range(saved))
    state = loaded.buffer.state_dict()
    go(loaded, range(50, 55))
    loaded.buffer.load_state_dict(state)
    if pickled:
        loaded = pickle.loads(pickle.dumps(loaded))
    later = range(saved, saved + 4) if resumes else range(55, 59)
    go(loaded, later)
    go(straight, [*range(saved), *later])
    found, expected = loaded.buffer.contents(), straight.buffer.contents()
    assert found.truncated.any() != resumes
    assert torch.equal(found.reward, expected.reward)
    assert torch.equal(found.truncated, expected.truncated)


@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_full_stays_true_until_a_reset(retention):
    rb = ReplayBuffer(16, BOX, spaces.Discrete(2), "cpu", 2, retention=retention)
    for _ in range(2):
        for step in range(20):
            assert rb.full == (step >= 8)
            fill(rb, [step])
        rb.reset()


@pytest.mark.parametrize(
    "name", ["priority", "alpha", "retention", "frames", "storage_device", "folder", "seed"]
)
def test_an_option_that_the_original_lacks_cannot_be_assigned(name):
    arguments = 10, spaces.Box(0, 1, (3,)), spaces.Discrete(2), "cpu"
    rainbow = PrioritizedReplayBuffer(10, (3,), "cpu", 1, 0.9)
    for rb in (ReplayBuffer(*arguments), rainbow):
        with pytest.raises(AttributeError, match=f"{name} cannot be set to 0.25"):
            setattr(rb, name, 0.25)
    own = type("Own", (ReplayBuffer,), {})(*arguments)
    setattr(own, name, 0.25)
    assert getattr(own, name) == 0.25
