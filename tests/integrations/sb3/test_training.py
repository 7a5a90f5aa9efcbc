"""Agents learn their tasks from buffers that overflow many times."""

import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from integrations.sb3 import bit_flipping
from integrations.sb3.train import RECIPES
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback


def mean_return(model, task, seed):
    return evaluate_policy(model, make_vec_env(task, 20, seed=seed), n_eval_episodes=20)[0]


class StopWhenSolved(BaseCallback):
    def __init__(self, task, goal):
        super().__init__()
        self.task, self.goal = task, goal

    def _on_step(self):
        if self.num_timesteps % 512 or self.model.replay_buffer.store.stats()["compactions"] < 10:
            return True
        return mean_return(self.model, self.task, seed=1000) < self.goal


@pytest.mark.slow
@pytest.mark.parametrize(("name", "goal"), [("dqn", 475), ("sac", -200)])
def test_four_of_five_seeds_solve_through_ten_compactions(name, goal):
    agent, task, steps, settings = RECIPES[name]
    solved = 0
    for seed in range(5):
        model = agent(
            "MlpPolicy", task, replay_buffer_class=PrioritizedReplayBuffer, seed=seed, **settings
        )
        model.learn(steps, callback=[PrioritizedReplayCallback(), StopWhenSolved(task, goal)])
        # Fresh episodes, since those that stopped the run were picked for being good.
        score = mean_return(model, task, seed=2000)
        compactions = model.replay_buffer.store.stats()["compactions"]
        print(
            f"{name} seed {seed}: {score:.0f} after {model.num_timesteps} steps and "
            f"{compactions} compactions"
        )
        solved += score >= goal and compactions >= 10
    assert solved >= 4


@pytest.mark.slow
@pytest.mark.parametrize("goals", [4, 0], ids=["hindsight", "none"])
def test_15_bits_are_flipped_with_hindsight_and_not_without(goals):
    rates = []
    for seed in range(5):
        model = bit_flipping.train(bits=15, goals=goals, seed=seed)
        rates.append(bit_flipping.success_rate(model, bits=15))
        compactions = model.replay_buffer.store.stats()["compactions"]
        print(f"n_sampled_goal={goals}, seed {seed}: {rates[-1]:.1%}, {compactions} compactions")
        assert compactions >= 10
    assert sorted(rates)[1] >= 0.95 if goals else max(rates) < 0.1
