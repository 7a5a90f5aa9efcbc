"""Both CleanRL buffers, with their rows on a GPU."""

import numpy as np
import pytest
import torch

from tests.integrations import main_job
from tests.integrations.main_job import OPTIONS, SLOTS, needs_cuda, on_triton, without_waiting

pytest.importorskip("gymnasium")

import gymnasium as gym

from replaycompact.integrations.cleanrl import PrioritizedReplayBuffer, ReplayBuffer

pytestmark = needs_cuda


class Replay:
    envs = 2

    def __init__(self):
        spaces = gym.spaces.Box(-99, 99, (3,)), gym.spaces.Discrete(5)
        self.rb = ReplayBuffer(2 * SLOTS, *spaces, "cuda", 2, storage_device="cuda", **OPTIONS)

    def add(self, obs, action, reward, next_obs, done):
        self.rb.add(obs, next_obs, action, reward, done, {})

    def sample(self, size):
        data = self.rb.sample(size)
        fields = data.observations, data.actions, data.rewards, data.next_observations, data.dones
        return *fields, data.weights, data.indices

    def update(self, keys, errors):
        self.rb.update_priorities(keys, errors)

    def stats(self):
        return self.rb.buffer.stats()


class Rainbow(Replay):
    envs = 1

    def __init__(self):
        options = {"alpha": 1, "beta": 1, "eps": 0, "retention": OPTIONS["retention"]}
        self.rb = PrioritizedReplayBuffer(
            SLOTS, (3,), "cuda", n_step=1, gamma=0.5, storage_device="cuda", **options
        )

    def add(self, *step):
        self.rb.add(*step)


@pytest.mark.parametrize("kind", [Replay, Rainbow])
def test_the_main_job(kind):
    adapter = kind()
    assert adapter.rb.buffer.backend == "triton"
    main_job.check_the_main_job(adapter)
    with on_triton(), without_waiting():
        *_, weights, keys = adapter.sample(8)
        adapter.update(keys, weights)


@pytest.mark.parametrize("storage", ["cuda", "cpu"])
def test_a_dqn_loop_on_a_vector_env_records_its_errors(storage):
    envs = gym.make_vec("CartPole-v1", 2, "sync")
    spaces = envs.single_observation_space, envs.single_action_space
    rb = ReplayBuffer(2 * SLOTS, *spaces, "cuda", 2, storage_device=storage, **OPTIONS)
    network, (obs, _) = torch.nn.Linear(4, 2).cuda(), envs.reset(seed=0)
    for _ in range(SLOTS + 2):
        action = network(torch.tensor(obs, device="cuda")).argmax(1).cpu().numpy()
        next_obs, reward, terminated, _, infos = envs.step(action)
        rb.add(obs, next_obs, action, reward, terminated, infos)
        obs, data = next_obs, rb.sample(8)
        target = data.rewards + (1 - data.dones) * network(data.next_observations).amax(1, True)
        errors = target - network(data.observations).gather(1, data.actions)
        rb.update_priorities(data.indices, errors)
        torch.testing.assert_close(rb.buffer.priorities(data.indices), errors[:, 0].abs())
    assert rb.buffer.backend == ("triton" if storage == "cuda" else "numba")
    assert (rb.buffer.stats()["compactions"], rb.size()) == (1, SLOTS // 2 + 2)


def test_rainbows_returns_are_summed_on_the_gpu():
    rb = PrioritizedReplayBuffer(8, (1,), "cuda", n_step=2, gamma=0.5, storage_device="cuda")
    with on_triton():
        for step in range(4):
            rb.add(np.array([step], "f4"), 0, 2.0**step, np.array([step + 1], "f4"), step == 3)
        data = rb.sample(16)
    columns = data.observations, data.rewards, data.next_observations, data.discounts
    rows = torch.cat(columns, 1).cpu().unique(dim=0).tolist()
    assert rows == [[0, 2, 2, 0.25], [1, 4, 3, 0.25], [2, 8, 4, 0], [3, 8, 4, 0]]
