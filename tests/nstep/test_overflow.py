"""A sum of finite rewards is never served as infinite."""

import numpy as np
import pytest
import torch

import replaycompact as rc

LOWEST = np.finfo(np.float32).min  # which nan_to_num makes of -inf


def steps(rewards, envs=1, dtype=np.float32):
    reward = np.tile(np.array(rewards, dtype), (envs, 1))
    zeros = np.zeros(reward.shape, np.float32)
    return zeros, zeros, reward, zeros, zeros


def add(buffer, *fields, **options):
    buffer.add(*[field[:, 0] for field in fields], **options)


def test_float16_rewards_are_summed_beyond_float16s_range(fast_backend):
    folded = fast_backend.buffer(8, n_step=3, gamma=1, storage_dtypes={"obs": torch.float16})
    single = fast_backend.buffer(8, retention=rc.KeepNewest())
    for buffer in (folded, single):
        buffer.extend(*steps([60000] * 3, dtype=np.float16))
    assert folded.contents().reward.tolist() == [180000]
    assert set(rc.Returns(single, 3, 1).sample(30).reward.tolist()) == {60000, 120000, 180000}


@pytest.mark.parametrize("envs", [1, 40])
@pytest.mark.parametrize("frames", [None, rc.SharedFrames(1)])
@pytest.mark.parametrize("call", ["add", "extend", "add_dataset", "background"])
def test_a_reward_whose_return_could_overflow_is_refused_and_changes_nothing(envs, frames, call):
    buffer = rc.ReplayBuffer(8 * envs, num_envs=envs, n_step=3, gamma=0.5, frames=frames)
    buffer.extend(*steps([1, 2], envs))
    with pytest.raises(ValueError, match=r"reward holds -3.4e\+38.*n_step=3.*Scale or clip"):
        if call == "add":
            add(buffer, *steps([LOWEST], envs))
        elif call == "extend":
            buffer.extend(*steps([np.nan, 1, LOWEST], envs))
        elif call == "add_dataset":
            names = "obs", "action", "reward", "next_obs", "terminated"
            buffer.add_dataset({n: x[0] for n, x in zip(names, steps([1, LOWEST]), strict=True)})
        else:
            with rc.BackgroundWriter(buffer) as writer:
                add(writer, *steps([LOWEST], envs))
    add(buffer, *steps([4], envs))
    assert buffer.contents().reward.tolist() == [3] * envs


def test_large_rewards_that_fit_pass_and_so_do_masked_and_infinite_ones():
    buffer = rc.ReplayBuffer(8, n_step=3, gamma=0.5)
    add(buffer, *steps([LOWEST]), mask=[False])
    buffer.extend(*steps([1.9e38] * 3 + [np.inf]))
    assert buffer.contents().reward.tolist() == pytest.approx([1.75 * 1.9e38, np.inf])


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_the_sampler_refuses_a_sum_that_overflows_but_serves_a_stored_infinity(backend):
    size = 8
    buffer = rc.ReplayBuffer(8, retention=rc.KeepNewest(), backend=backend, seed=0)
    buffer.extend(*steps([LOWEST, LOWEST]))
    sampler = rc.Returns(buffer, 2, 0.9)
    with pytest.raises(ValueError, match=r"reward is -3.4e\+38.*n_step=2.*buffer.update"):
        sampler.sample(size)
    buffer.update(buffer.contents().key, reward=[1, -np.inf])
    assert sampler.sample(size).reward.tolist() == [-np.inf] * size
    buffer.update(buffer.contents().key, reward=[0, 2.0**100])
    assert sampler.sample(size).reward.max() == 2.0**100
