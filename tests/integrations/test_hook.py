import numpy as np
import pytest
import torch

from replaycompact.integrations import CleanRLReplayBufferInplaceHook
from replaycompact.integrations.hook import buffer_td_errors, compact_buffer

pytest.importorskip("stable_baselines3")
import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from replaycompact.integrations import cleanrl

BOX, ACTIONS = spaces.Box(-1e6, 1e6, (3,)), spaces.Discrete(1000)


def stock(slots, envs, steps, nested=False):
    cls = buffers.DictReplayBuffer if nested else buffers.ReplayBuffer
    rb = cls(slots * envs, spaces.Dict(x=BOX) if nested else BOX, ACTIONS, "cpu", envs)
    fill(rb, range(steps))
    return rb


def fill(rb, steps):
    """Every field of a row follows from its reward."""
    for step in steps:
        ids = step * rb.n_envs + np.arange(rb.n_envs)
        obs = np.repeat(ids[:, None], 3, 1)
        pair = [{"x": o} if isinstance(rb.observations, dict) else o for o in (obs, obs + 0.5)]
        rb.add(*pair, ids, ids, ids % 2 == 0, [{"TimeLimit.truncated": i % 4 == 0} for i in ids])


def assert_whole(data):
    ids, pair = data.rewards, (data.observations, data.next_observations)
    obs, next_obs = (o["x"] if isinstance(o, dict) else o for o in pair)
    assert torch.equal(obs, ids.expand(-1, 3))
    assert torch.equal(next_obs, obs + 0.5)
    assert torch.equal(data.actions, ids.long())
    assert data.discounts is None
    assert torch.equal(data.dones, (ids % 4 == 2).float())


def error_of(ids):
    return (ids * 37 % 101) * (1 - ids % 2 * 2)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("steps", [7, 10, 23], ids=["part-filled", "full", "wrapped"])
def test_the_largest_errors_stay_and_the_script_goes_on(steps, envs, nested):
    rb, sizes = stock(10, envs, steps, nested), []

    def errors_for(data):
        assert_whole(data)
        assert not torch.is_grad_enabled()
        sizes.append(len(data.rewards))
        return error_of(data.rewards)

    before = rb.rewards[: rb.size()].copy()
    errors = buffer_td_errors(rb, errors_for, chunk=4)
    assert (max(sizes), sum(sizes)) == (4, before.size)
    np.testing.assert_array_equal(errors, error_of(before))

    assert compact_buffer(rb, errors, keep=4) == 4
    assert (rb.pos, rb.full) == (4, False)
    best = np.take_along_axis(before, np.abs(error_of(before)).argsort(0)[-4:], 0)
    np.testing.assert_array_equal(np.sort(rb.rewards[:4], 0), np.sort(best, 0))
    np.testing.assert_array_equal(errors[:4], error_of(rb.rewards[:4]))

    fill(rb, range(30, 36))
    assert rb.full
    data = rb.sample(2000)
    assert_whole(data)
    assert set(data.rewards[:, 0].tolist()) == {*best.flat, *range(30 * envs, 36 * envs)}


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_subclasss_own_arrays_move_once(wrap):
    rb = stock(8, 1, 7)
    rb.errors = error_of(rb.rewards[:, 0])
    rb.notes = {"pair": [rb.rewards + 1, torch.from_numpy(rb.rewards + 2)]}
    assert compact_buffer(rb, wrap(rb.errors)) == 6
    compact_buffer(rb, wrap(rb.errors), keep=3)
    assert sorted(rb.rewards[:3, 0]) == [2, 4, 5]
    np.testing.assert_array_equal(rb.errors[:3], error_of(rb.rewards[:3, 0]))
    for shift, note in enumerate(rb.notes["pair"], 1):
        np.testing.assert_array_equal(note[:3], rb.rewards[:3] + shift)


def test_a_buffer_with_few_enough_rows_is_left_alone():
    rb = stock(8, 2, 3)
    assert compact_buffer(rb, np.ones((3, 2)), keep=5) == 3
    assert (rb.pos, rb.full) == (3, False)


def test_nan_is_evicted_first_with_a_warning():
    rb = stock(3, 1, 3)
    with pytest.warns(RuntimeWarning, match="NaN"):
        compact_buffer(rb, np.array([np.nan, 0, 1]), keep=2)
    assert sorted(rb.rewards[:2, 0]) == [1, 2]


def test_an_sb3_agent_trains_on_through_compactions():
    env = VecNormalize(make_vec_env(lambda: gym.make("CartPole-v1"), 2, seed=0))
    model = DQN("MlpPolicy", env, buffer_size=64, learning_starts=32, train_freq=8, device="cpu")
    rb = model.replay_buffer
    for _ in range(3):
        model.learn(2 * (32 - rb.size()), reset_num_timesteps=False)
        assert rb.full
        errors = buffer_td_errors(rb, lambda data: data.observations[:, 0], env=env)
        np.testing.assert_allclose(errors, env.normalize_obs(rb.observations)[..., 0])
        assert compact_buffer(rb, errors) == rb.size() == 24
    assert model.num_timesteps == 96


def test_buffers_that_rely_on_slot_order_or_hold_no_rows_are_refused():
    env = make_vec_env(lambda: BitFlippingEnv(2))
    for rb, message in [
        (buffers.ReplayBuffer(8, BOX, ACTIONS, "cpu", 1, True, False), "optimize_memory_usage"),
        (buffers.NStepReplayBuffer(8, BOX, ACTIONS, n_steps=3), "n_steps=3"),
        (HerReplayBuffer(8, env.observation_space, env.action_space, env), "whole episodes"),
        (buffers.RolloutBuffer(8, BOX, ACTIONS), "no next_observations"),
        (cleanrl.ReplayBuffer(8, BOX, ACTIONS), "compacts itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compact_buffer(rb, np.ones((8, 1)))
        with pytest.raises((TypeError, ValueError), match=message):
            buffer_td_errors(rb, lambda data: data.rewards)


def test_bad_input_changes_nothing():
    rb = stock(8, 2, 8)
    errors = rb.rewards.copy()
    with pytest.raises(ValueError, match=r"td_errors has shape \[2, 8\]"):
        compact_buffer(rb, errors.T)
    with pytest.raises(ValueError, match="keep is 9"):
        compact_buffer(rb, errors, keep=9)
    with pytest.raises(ValueError, match="not reduced over the batch"):
        buffer_td_errors(rb, lambda data: data.rewards.mean())
    rb.infos = [{}] * 8
    with pytest.raises(ValueError, match=r"rb\.infos is a list"):
        compact_buffer(rb, errors)
    assert rb.full
    np.testing.assert_array_equal(rb.rewards.ravel(), np.arange(16))


def test_the_hook_compacts_a_buffer_to_its_capacity_and_loses_nothing():
    rb = stock(10, 1, 10)
    hook = CleanRLReplayBufferInplaceHook(state_dim=3, action_dim=1, capacity=3)
    assert hook.compact_buffer(rb, -rb.rewards.copy()) == 3
    assert (rb.pos, rb.full) == (3, False)
    assert rb.rewards[:, 0].tolist() == [7, 8, 9, 3, 4, 5, 6, 0, 1, 2]
    assert_whole(rb.sample(20))
    with pytest.raises(ValueError, match="capacity is 11"):
        CleanRLReplayBufferInplaceHook(3, 1, 11).compact_buffer(rb, rb.rewards.copy())
