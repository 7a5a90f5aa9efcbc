"""A run in a cohort learns as it would alone, with plain `torch.nn` networks."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import smooth_l1_loss
from torch.testing import assert_close

from benchmarks.study import networks
from benchmarks.study.agents import DQN, TD3
from benchmarks.study.envs import Spaces
from benchmarks.study.exchange import Exchange
from benchmarks.study.learner import EAGER_TURNS, Learner
from benchmarks.study.tasks import Training

CPU = torch.device("cpu")
TRAINING = Training(envs=3, updates=2, target_share=0.25, batch=8)
SCREEN, VECTOR, JOINTS = Spaces(88, 3, True, 7), Spaces(5, 3, True), Spaces(5, 2, False)
each_agent = pytest.mark.parametrize("spaces", [SCREEN, JOINTS], ids=["dqn", "td3"])


def agent_for(spaces, seeds, device=CPU):
    return (DQN if spaces.discrete else TD3)(spaces, TRAINING, seeds, device)


def fill(rows, spaces, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, field in rows.items():
        if not field.is_floating_point():
            field.random_(spaces.actions if name == "action" else 256, generator=generator)
        elif name in ("weight", "discount"):
            field.uniform_(generator=generator)
        else:
            field.normal_(0, 2, generator=generator)
    return rows


def drawn(spaces, runs, seed, dtype=torch.float32):
    block = Exchange(runs, spaces, TRAINING).to_learner
    rows = fill(block.views(block.shared()), spaces, seed)
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in rows.items()}


class Unpack(nn.Module):
    def forward(self, packed):
        bits = (packed[..., None] >> torch.arange(7, -1, -1)) & 1
        return bits.flatten(1)[:, :700].view(-1, 10, 10, 7).permute(0, 3, 1, 2).double()


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def slices(stack, run, part=lambda weight: weight):
    """One run's weights, or some `part` of them, in the order and shapes of `torch.nn`."""
    for layer in stack.modules():
        if isinstance(layer, networks.Linear):
            weight = part(layer.weight)[run]
            screen = isinstance(layer, networks.Screen)
            yield weight.view(3, 3, -1, 16).permute(3, 2, 0, 1) if screen else weight.T
            yield part(layer.bias)[run, 0]


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


class Plain:
    """In float64, since Adam magnifies the rounding of a gradient that is near zero."""

    def __init__(self, network, trained, run):
        self.trained, self.run, self.online = trained, run, network.double()
        trained.online.double()
        trained.target.double()
        for weight, value in zip(network.parameters(), slices(trained.online, run), strict=True):
            weight.data.copy_(value.detach())
        self.target = deepcopy(network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(network.parameters(), TRAINING.learning_rate)

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward(inputs=list(self.online.parameters()))
        self.optimizer.step()

    def move_target_and_compare(self):
        weights = list(self.online.parameters())
        for target, weight in zip(self.target.parameters(), weights, strict=True):
            target.copy_(0.75 * target + 0.25 * weight.detach())
        gradients = slices(self.trained.online, self.run, lambda weight: weight.grad)
        assert_close(list(gradients), [weight.grad for weight in weights])
        assert_close(list(slices(self.trained.online, self.run)), weights)
        assert_close(list(slices(self.trained.target, self.run)), list(self.target.parameters()))


@pytest.mark.parametrize("spaces", [SCREEN, VECTOR], ids=["screen", "vector"])
def test_dqn_takes_the_steps_of_a_plain_one(spaces):
    agent = agent_for(spaces, [4, 5, 6])
    conv = Unpack(), nn.Conv2d(7, 16, 3), nn.ReLU(), ChannelsLast()
    published = nn.Sequential(*conv, nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 3))
    q = Plain(published if spaces.channels else mlp(5, 3), agent.critic, 1)
    for turn in range(3):
        rows = drawn(spaces, 3, turn, torch.float64)
        errors, own = agent.learn(rows), {name: field[1] for name, field in rows.items()}
        for batch in slice(0, 8), slice(8, 16):
            b = {name: field[batch] for name, field in own.items()}
            target = b["reward"] + b["discount"] * q.target(b["next_obs"]).max(1).values
            value = q.online(b["obs"])[range(8), b["action"]]
            assert_close(errors[1, batch], (value - target).abs())
            q.descend((b["weight"] * smooth_l1_loss(value, target, reduction="none")).mean())
        q.move_target_and_compare()
    assert_close(agent.act(rows["obs"])[1], q.online(own["obs"]).argmax(1))


def test_the_gpus_convolution_is_the_cpus():
    screen = agent_for(SCREEN, [4, 5]).critic.online.screen
    obs, kernel = drawn(SCREEN, 2, 0)["obs"], screen.weight.view(2, 3, 3, 7, 16)
    banded = screen.banded(obs, kernel, screen.bias.repeat(1, 1, 8))
    assert_close(banded.view(2, 16, -1), screen(obs))


def test_td3_takes_the_steps_of_a_plain_one():
    agent = agent_for(JOINTS, [4, 5, 6])
    actor = Plain(mlp(5, 2).append(nn.Tanh()), agent.actor, 1)
    critics = [Plain(mlp(7, 1), agent.critic, i) for i in (1, 4)]
    assert not torch.equal(critics[0].online[0].weight, critics[1].online[0].weight)
    for turn in range(3):
        rows = drawn(JOINTS, 3, turn, torch.float64)
        errors, own = agent.learn(rows), {name: field[1] for name, field in rows.items()}
        for batch in slice(0, 8), slice(8, 16):
            b = {name: field[batch] for name, field in own.items()}
            action = actor.target(b["next_obs"]) + (0.2 * b["noise"]).clamp(-0.5, 0.5)
            ahead = [q.target(torch.cat([b["next_obs"], action.clamp(-1, 1)], 1)) for q in critics]
            target = b["reward"] + b["discount"] * torch.minimum(*ahead)[:, 0]
            gaps = [q.online(torch.cat([b["obs"], b["action"]], 1))[:, 0] - target for q in critics]
            assert_close(errors[1, batch], torch.maximum(gaps[0].abs(), gaps[1].abs()))
            for q, gap in zip(critics, gaps, strict=True):
                q.descend((b["weight"] * gap**2).mean())
        value = critics[0].online(torch.cat([b["obs"], actor.online(b["obs"])], 1))
        actor.descend(0.01 * (actor.online[:-1](b["obs"]) ** 2).sum(1).mean() - value.mean())
        for each in actor, *critics:
            each.move_target_and_compare()
    assert_close(agent.act(rows["obs"])[1], actor.online(own["obs"]))


@each_agent
def test_a_run_is_untouched_by_a_neighbour_with_another_seed_and_nan_rewards(spaces):
    calm, troubled = agent_for(spaces, [1, 2]), agent_for(spaces, [9, 2])
    for turn in range(3):
        rows = drawn(spaces, 2, turn)
        expected = calm.learn(rows)
        rows["reward"][0] = torch.nan
        errors = troubled.learn(rows)
        assert errors[0].isnan().all() and torch.equal(errors[1], expected[1])


@each_agent
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graphs_give_what_eager_cuda_and_the_cpu_give(spaces):
    answers = []
    for device, graphs in [
        (torch.device("cuda"), True),
        (torch.device("cuda"), False),
        (CPU, False),
    ]:
        exchange = Exchange(2, spaces, TRAINING)
        learner = Learner(agent_for(spaces, [1, 2], device), exchange, device, graphs=graphs)
        for turn in range(EAGER_TURNS + 3):
            fill(exchange.to_learner.views(exchange.to_learner.shared()), spaces, turn)
            learner.turn()
        answers.append(exchange.to_workers.views(exchange.to_workers.shared()))
    assert_close(answers[0], answers[1], atol=1e-4, rtol=1e-4)
    assert_close(answers[0]["error"], answers[2]["error"], atol=0.02, rtol=0.02)
