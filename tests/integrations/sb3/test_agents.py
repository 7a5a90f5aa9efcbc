"""Each unmodified agent, against TD errors and weighted losses that are written out here."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("stable_baselines3")
pytest.importorskip("sb3_contrib")

import sb3_contrib as contrib
import stable_baselines3 as sb3
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

GAMMA, ENTROPY, ROWS, BATCH = 0.5, 0.2, 60, 24
AGENTS = ["DQN", "SAC", "TD3", "DDPG", "QRDQN", "TQC", "CrossQ"]


def make(name, buffer_class=None, **buffer_kwargs):
    policy = {"net_arch": [16]} | ({"n_quantiles": 7} if name in ("QRDQN", "TQC") else {})
    extra = {
        "DQN": {"max_grad_norm": 1e9},
        "SAC": {"ent_coef": ENTROPY},
        "TQC": {"ent_coef": ENTROPY},
        "CrossQ": {"ent_coef": ENTROPY, "policy_delay": 1},
        "TD3": {"policy_delay": 1},
    }
    model = (getattr(sb3, name, None) or getattr(contrib, name))(
        "MlpPolicy",
        "CartPole-v1" if "DQN" in name else "Pendulum-v1",
        gamma=GAMMA,
        buffer_size=ROWS,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs=buffer_kwargs,
        policy_kwargs=policy,
        seed=0,
        device="cpu",
        **extra.get(name, {}),
    )
    model.set_logger(Logger(None, []))
    return model


def filled(name, **buffer_kwargs):
    """An agent with unequal priorities, and the batch that it will draw next."""
    model = make(name, PrioritizedReplayBuffer, **buffer_kwargs).learn(ROWS)
    store = model.replay_buffer.store
    keys = store.contents().key
    store.update_priorities(keys, torch.linspace(0.1, 9, len(keys)))
    return model, deepcopy(store).sample(BATCH)


def predictions_and_target(name, model, b):
    """Each critic's [batch, quantiles] and the target's, drawing noise in the agent's order."""
    policy = model.policy
    policy.set_training_mode(True)
    if name == "DQN":
        predictions = [policy.q_net(b.obs).gather(1, b.action)]
        value = policy.q_net_target(b.next_obs).amax(1, keepdim=True)
    elif name == "QRDQN":
        rows, ahead = torch.arange(len(b)), policy.quantile_net_target(b.next_obs)
        predictions = [policy.quantile_net(b.obs)[rows, :, b.action[:, 0]]]
        value = ahead[rows, :, ahead.mean(1).argmax(1)]
    elif name in ("TD3", "DDPG"):
        noise = torch.empty_like(b.action).normal_(0, model.target_policy_noise)
        noise = noise.clamp(-model.target_noise_clip, model.target_noise_clip)
        action = (policy.actor_target(b.next_obs) + noise).clamp(-1, 1)
        predictions = policy.critic(b.obs, b.action)
        value = torch.stack(policy.critic_target(b.next_obs, action)).amin(0)
    elif name == "CrossQ":
        policy.actor.set_bn_training_mode(False)
        with torch.no_grad():
            action, log_prob = policy.actor.action_log_prob(b.next_obs)
        policy.critic.set_bn_training_mode(True)
        both = policy.critic(torch.cat([b.obs, b.next_obs]), torch.cat([b.action, action]))
        predictions = [q[: len(b)] for q in both]
        value = torch.stack(both)[:, len(b) :].amin(0) - ENTROPY * log_prob[:, None]
    else:
        policy.actor.action_log_prob(b.obs)
        action, log_prob = policy.actor.action_log_prob(b.next_obs)
        predictions, ahead = (
            policy.critic(b.obs, b.action),
            policy.critic_target(b.next_obs, action),
        )
        if name == "TQC":
            predictions, dropped = predictions.unbind(1), 2 * model.top_quantiles_to_drop_per_net
            value = ahead.flatten(1).sort().values[:, :-dropped]
        else:
            value = torch.stack(ahead).amin(0)
        value = value - ENTROPY * log_prob[:, None]
    discount = b.discount if model.replay_buffer.n_steps > 1 else GAMMA * ~b.terminated
    return predictions, (b.reward[:, None] + discount[:, None] * value).detach()


def row_losses(name, predictions, target):
    if name == "DQN":
        return F.smooth_l1_loss(predictions[0], target, reduction="none")[:, 0]
    if name in ("QRDQN", "TQC"):
        rows = zip(torch.stack(predictions, 1).split(1), target[:, None].split(1), strict=True)
        return torch.stack([quantile_huber_loss(*row, None, name == "QRDQN") for row in rows])
    half = 0.5 if name in ("SAC", "CrossQ") else 1
    return half * sum((q - target)[:, 0] ** 2 for q in predictions)


def critic_of(name, model):
    if "DQN" in name:
        return model.policy.optimizer, model.q_net if name == "DQN" else model.quantile_net
    return model.critic.optimizer, model.critic


def train_once(model, optimizer):
    """The gradients that this optimizer is given."""
    seen = []
    optimizer.register_step_pre_hook(
        lambda *_: seen.extend(p.grad.clone() for p in optimizer.param_groups[0]["params"])
    )
    torch.manual_seed(1)
    model.train(gradient_steps=1, batch_size=BATCH)
    return seen


class OneBatch(ReplayBuffer):
    def sample(self, batch_size, env=None):
        b = self.batch
        dones = b.terminated.float()[:, None]
        return ReplayBufferSamples(b.obs, b.action, b.next_obs, dones, b.reward[:, None])


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("name", AGENTS)
def test_priorities_are_td_errors_and_gradients_are_weighted(name, n_steps):
    steps = {"n_steps": 3, "gamma": GAMMA} if n_steps > 1 else {}
    model, batch = filled(name, priority=rc.Proportional(alpha=1, beta=1), **steps)
    store = model.replay_buffer.store
    before = store.priorities(batch.key) + 1e-6
    weights = before.min() / before
    assert weights.min() < 0.5

    twin = make(name, PrioritizedReplayBuffer, **steps)
    twin.policy.load_state_dict(model.policy.state_dict())
    torch.manual_seed(1)
    predictions, target = predictions_and_target(name, twin, batch)
    errors = torch.stack([(q.mean(1) - target.mean(1)).abs() for q in predictions]).mean(0)
    loss = (weights * row_losses(name, predictions, target)).mean()
    expected = torch.autograd.grad(loss, list(critic_of(name, twin)[1].parameters()))

    gradients = train_once(model, critic_of(name, model)[0])
    torch.testing.assert_close(gradients, list(expected))
    # A row drawn twice meets two noises, and keeps its larger error.
    largest = torch.stack([errors[batch.key == key].max() for key in batch.key])
    torch.testing.assert_close(store.priorities(batch.key), largest.detach())


@pytest.mark.parametrize("name", AGENTS)
def test_unit_weights_give_the_stock_update_bit_for_bit(name):
    model, _ = filled(name, priority=rc.Proportional(beta=0))
    stock = make(name, OneBatch)
    for seed in range(3):
        stock.replay_buffer.batch = deepcopy(model.replay_buffer.store).sample(BATCH)
        for agent in (model, stock):
            torch.manual_seed(seed)
            agent.train(gradient_steps=1, batch_size=BATCH)
    ours, theirs = model.policy.state_dict(), stock.policy.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not all(torch.equal(ours[k], v) for k, v in make(name).policy.state_dict().items())


@pytest.mark.parametrize("name", [name for name in AGENTS if "DQN" not in name])
def test_the_actor_is_not_weighted(name):
    model, batch = filled(name, priority=rc.Proportional(alpha=1, beta=1))
    stock = make(name, OneBatch)
    stock.replay_buffer.batch, gradients = batch, []
    for agent in (model, stock):
        # The weights would otherwise reach the actor by the critic's own step.
        agent.lr_schedule = lambda _: 0.0
        gradients.append(train_once(agent, agent.actor.optimizer))
    assert batch.weight.min() < 0.5 and any(g.any() for g in gradients[0])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*no TD error came back")
@pytest.mark.parametrize("name", AGENTS)
def test_learn_measures_rows_and_compacts(name):
    model = make(name, PrioritizedReplayBuffer, retention=rc.KeepTop())
    model.learning_starts, model.batch_size = 20, BATCH
    stats = model.learn(100).replay_buffer.store.stats()
    assert stats["added"] == 100 and stats["compactions"] == 3
    assert stats["unmeasured"] < 10 and stats["dropped_updates"] == 0
    assert np.isfinite(stats["priority_max"]) and stats["priority_min"] < stats["priority_max"]
