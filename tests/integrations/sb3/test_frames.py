"""`frames=` and `optimize_memory_usage`, on observations that are cheaper than Atari's."""

import warnings

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, options
from tests.integrations.sb3.test_buffer import BOX, SPACES, play


def cartpoles():
    env = make_vec_env("CartPole-v1", 2, seed=0, env_kwargs={"max_episode_steps": 15})
    return VecNormalize(VecFrameStack(env, 4))


def agent(flag=False, size=200, **settings):
    return DQN(
        "MlpPolicy",
        cartpoles(),
        buffer_size=size,
        learning_starts=16,
        batch_size=8,
        policy_kwargs={"net_arch": [8]},
        optimize_memory_usage=flag,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs=settings,
        seed=0,
    )


@pytest.mark.parametrize("settings", [{}, {"n_steps": 3, "gamma": 0.99}], ids=["1", "3"])
def test_an_agent_learns_the_same_weights_with_shared_frames(settings):
    models = [
        agent(flag, **settings, frames=frames).learn(96)
        for flag, frames in [(False, None), (True, None), (False, {"stack": 4})]
    ]
    assert [m.replay_buffer.store.frames for m in models[1:]] == [*map(rc.SharedFrames, (1, 4))]
    assert models[0].replay_buffer.timeouts.any()
    for model in models[1:]:
        np.testing.assert_array_equal(
            *(m.policy.parameters_to_vector() for m in (model, models[0]))
        )


@pytest.mark.parametrize("name", SPACES)
def test_the_flag_keeps_final_observations_and_timeouts_in_every_space(name):
    plain, shared = (PrioritizedReplayBuffer(80, *SPACES[name], "cpu", 2, f) for f in (False, True))
    play([plain, shared], 25)
    assert shared.timeouts.any() and shared.store.stats()["frames"] < 70
    for field in ("observations", "next_observations", "dones", "timeouts"):
        np.testing.assert_equal(getattr(shared, field), getattr(plain, field))


def test_a_second_learn_under_the_flag_makes_no_step_terminal():
    model = agent(True).learn(8)
    with pytest.warns(UserWarning, match="last trajectory in the replay buffer"):
        model.learn(8)
    rows = model.replay_buffer.store.contents()
    assert (len(rows), rows.terminated.sum(), rows.truncated.sum()) == (16, 0, 2)
    with pytest.raises(ValueError, match="read-only"):
        model.replay_buffer.dones[0] = True


@pytest.mark.parametrize("frames", [rc.SharedFrames(4, frames_per_row=2), {"stack": 4}, None])
def test_frames_survive_saving(frames, tmp_path):
    model = agent(frames is None, 64, frames=frames).learn(96)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    store, loaded = model.replay_buffer.store, DQN.load(tmp_path / "model", cartpoles())
    assert loaded.replay_buffer.store.frames == store.frames is not None
    loaded.load_replay_buffer(tmp_path / "rows")
    other = loaded.replay_buffer.store
    assert (other.frames, other.capacity) == (store.frames, 64)
    torch.testing.assert_close(vars(other.sample(16)), vars(store.sample(16)), rtol=0, atol=0)
    assert loaded.learn(32, reset_num_timesteps=False).replay_buffer.store.stats()["added"] == 128
    # As RL Zoo loads a model that it only evaluates.
    assert DQN.load(tmp_path / "model", buffer_size=1).replay_buffer.store.capacity == 2


def test_a_stock_buffer_converts_to_shared_frames():
    env = VecFrameStack(make_vec_env("CartPole-v1", 2, seed=0), 4)
    stock = DQN("MlpPolicy", env, buffer_size=80, seed=0).learn(64).replay_buffer
    ours = PrioritizedReplayBuffer.from_sb3(stock, frames={"stack": 4})
    np.testing.assert_array_equal(ours.next_observations, stock.next_observations)
    assert ours.store.stats()["frames"] < 80
    halved = ReplayBuffer(8, BOX, BOX, "cpu", 1, True, False)
    assert PrioritizedReplayBuffer.from_sb3(halved).store.frames == rc.SharedFrames(1)


def test_the_choice_of_device_counts_the_pool(monkeypatch):
    asked, images = [], spaces.Box(0, 255, (4, 50, 50), np.uint8)
    monkeypatch.setattr(options, "storage_for", lambda *given: asked.append(given) or "cpu")
    store = PrioritizedReplayBuffer(1000, images, BOX, frames={"stack": 4}).store
    assert asked[0][1] * asked[0][2] == pytest.approx(store.nbytes, rel=0.05)
    frames = {"stack": 4, "compress": True, "max_bytes": 500_000}
    assert PrioritizedReplayBuffer(1000, images, BOX, frames=frames).store.frames.compress
    assert asked[1][1] * asked[1][2] == pytest.approx(500_000, rel=0.2)


FIRST, LAST = (spaces.Box(0, 255, shape, np.uint8) for shape in [(4, 84, 84), (84, 84, 4)])
BOTH = spaces.Dict(first=FIRST, last=LAST)


@pytest.mark.parametrize(
    ("space", "frames", "warns"),
    [
        (FIRST, {"dim": -1}, True),
        (FIRST, {"dim": 2}, True),
        (BOTH, {"dim": -1}, True),
        (FIRST, {}, False),
        (FIRST, {"dim": -3}, False),
        (FIRST, {"dim": -1, "stack": 1}, False),
        (LAST, {"dim": -1}, False),
        (BOTH, {"dim": -1, "keys": ["last"]}, False),
    ],
)
def test_the_envs_dim_for_images_that_sb3_has_transposed_warns(space, frames, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        PrioritizedReplayBuffer(80, space, BOX, "cpu", frames={"stack": 4} | frames)
    assert sum("Leave dim at 0" in str(each.message) for each in caught) == warns
