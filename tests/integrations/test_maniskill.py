"""`RecordTransitions` on ManiSkill's own vector env. `make test-oldest` installs ManiSkill."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import replaycompact as rc

pytest.importorskip("mani_skill.envs")

import gymnasium as gym
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from replaycompact.integrations.gymnasium import RecordTransitions

LIMIT = 4


class Watched(gym.Wrapper):
    """Lists the simulator's true steps, from beneath the vector env's resets."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs = tree_map(torch.clone, obs)
        return obs, info

    def step(self, action):
        result = self.env.step(action)
        before, self.obs = self.obs, tree_map(torch.clone, result[0])
        self.steps.append((before, action, self.obs, result[3]))
        return result


@pytest.mark.parametrize("obs_mode", ["state", "state_dict"])
def test_a_simulated_arms_rows_end_with_the_last_observation(obs_mode):
    # This scene needs no renderer. On a CPU, ManiSkill simulates only one env.
    options = {"obs_mode": obs_mode, "render_backend": "none", "max_episode_steps": LIMIT}
    simulator = Watched(gym.make("Empty-v1", num_envs=1, **options))
    envs = ManiSkillVectorEnv(simulator)
    envs = RecordTransitions(envs, buffer := rc.ReplayBuffer.from_env(envs, 100))
    envs.reset(seed=0)
    for _ in range(3 * LIMIT + 1):
        envs.step(torch.from_numpy(envs.single_action_space.sample())[None])
    envs.close()

    rows = buffer.contents()
    stored = tree_leaves((rows.obs, rows.action, rows.next_obs, rows.truncated))
    true = [torch.cat(column) for column in zip(*map(tree_leaves, simulator.steps), strict=True)]
    torch.testing.assert_close(stored, true, rtol=0, atol=0)
    assert rows.truncated.sum() == 3


class Clocks(gym.Env):
    """A batch of envs as ManiSkill has on a GPU. Each shows its time, and ends at its own."""

    num_envs, device, reconfiguration_freq = 3, torch.device("cpu"), 0
    single_observation_space = single_action_space = gym.spaces.Box(0, 99, (1,))
    observation_space = action_space = gym.spaces.Box(0, 99, (3, 1))

    def __init__(self):
        self.metadata, self.time = {}, torch.zeros(3, 1)

    def reset(self, *, seed=None, options=None):
        self.time[(options or {}).get("env_idx", slice(None))] = 0
        return self.time, {}

    def step(self, action):
        self.time += 1
        over = self.time[:, 0] >= torch.tensor([2, 3, 99])
        return self.time, torch.ones(3), over, torch.zeros(3, dtype=torch.bool), {}


def spans(script, n_step=1, **options):
    """For each env, its rows' times as (first, last), after a script of steps and resets."""
    envs = ManiSkillVectorEnv(Clocks(), **options)
    buffer = rc.ReplayBuffer.from_env(envs, 90, n_step=n_step)
    envs = RecordTransitions(envs, buffer)
    envs.reset()
    for reset in script:
        envs.step(torch.zeros(3, 1)) if reset is None else envs.reset(options={"env_idx": reset})
    buffer.end_episodes()
    rows = buffer.contents()
    times = torch.cat([rows.obs, rows.next_obs], 1).int()
    return [[*map(tuple, times[rows.key % 3 == env].tolist())] for env in range(3)]


def test_envs_that_end_at_different_times():
    assert spans([None] * 4) == [
        [(0, 1), (1, 2), (0, 1), (1, 2)],
        [(0, 1), (1, 2), (2, 3), (0, 1)],
        [(0, 1), (1, 2), (2, 3), (3, 4)],
    ]


@pytest.mark.parametrize("chosen", [[1], torch.tensor([1])])
def test_a_reset_by_env_idx_closes_only_those_episodes(chosen):
    assert spans([None, chosen, None], n_step=2) == [
        [(0, 2), (1, 2)],
        [(0, 1), (0, 1)],
        [(0, 2), (1, 2)],
    ]


def test_without_auto_reset_an_ended_env_stores_nothing_until_it_is_reset():
    assert spans([None] * 4 + [[1], None], auto_reset=False) == [
        [(0, 1), (1, 2)],
        [(0, 1), (1, 2), (2, 3), (0, 1)],
        [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)],
    ]
