"""Batches that callbacks draw."""

import pytest
import torch

pytest.importorskip("stable_baselines3")

from stable_baselines3.common.callbacks import BaseCallback

from tests.integrations.sb3.test_buffer import agent

pytestmark = pytest.mark.filterwarnings("error:.*no TD error came back")


def train(model):
    """Train a head of zeros towards 1000. It has the name of an agent's method, but is none."""
    data = model.replay_buffer.sample(8)
    head = torch.zeros_like(data.dones, requires_grad=True)
    (head - (0 * data.rewards + torch.full_like(head, 1000))).square().sum().backward()
    return head.grad


def at(event, action):
    def run(self):
        if self.num_timesteps > 1:
            action(self.model)
        return True

    return type("Auxiliary", (BaseCallback,), {"_on_step": lambda self: True, event: run})()


@pytest.mark.parametrize(
    "event", ["_on_step", "_on_rollout_start", "_on_rollout_end", "_on_training_end"]
)
def test_an_auxiliary_loss_is_not_weighted_and_leaves_the_priorities_alone(event):
    gradients = []
    model = agent(train_freq=20).learn(60, at(event, lambda model: gradients.append(train(model))))
    stats = model.replay_buffer.store.stats()
    assert stats["priority_max"] < 30 and stats["unmeasured"] < 60
    assert (torch.cat(gradients) == -2000).all()


def test_a_callback_that_calls_train_reports_the_critics_errors():
    model = agent(learning_starts=999).learn(16, at("_on_step", lambda model: model.train(1, 8)))
    assert model.replay_buffer.store.stats()["unmeasured"] < 8


def test_a_callback_that_does_all_the_training_reports_its_errors():
    model = agent(gradient_steps=0).learn(16, at("_on_step", train))
    assert model.replay_buffer.store.stats()["priority_max"] == 1000
