"""Losses that a custom agent might write."""

import copy
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("stable_baselines3")

from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

ROWS = 8


def make(**options):
    box = spaces.Box(-99, 99, (1,))
    options = {"priority": {"alpha": 1, "beta": 1, "eps": 0}, "seed": 0} | options
    buffer = PrioritizedReplayBuffer(ROWS, box, box, "cpu", **options)
    for i in range(ROWS):
        buffer.add([[i]], [[i + 1]], [[0]], [i], [False], [{}])
    buffer.update_priorities(buffer.store.contents().key, np.arange(ROWS) + 100.0)
    return buffer


def draw(buffer):
    """Samples, a prediction of zero, and the rows' rewards and weights as plain tensors."""
    samples = buffer.sample(ROWS)
    rewards = samples.observations.clone()
    return (
        samples,
        torch.zeros(ROWS, 1, requires_grad=True),
        rewards,
        (100 + rewards.min()) / (100 + rewards),
    )


LOSSES = {
    "mse": lambda q, y: F.mse_loss(q, y),
    "mse, swapped": lambda q, y: F.mse_loss(y, q),
    "mse, by keyword": lambda q, y: F.mse_loss(input=q, target=y, reduction="none").sum(),
    "module": lambda q, y: torch.nn.HuberLoss(delta=2)(q, y.detach().float()),
    "l1": lambda q, y: F.l1_loss(q, y.clone()),
    "q - y": lambda q, y: (q - y).square().mean(),
    "y - q": lambda q, y: (y - q).square().mean(),
    "torch.sub": lambda q, y: torch.sub(y.clamp(max=99), q).abs().mean(),
    "flat": lambda q, y: F.mse_loss(q.squeeze(1), y[:, 0]),
    "shaped like the target": lambda q, y: F.mse_loss(q.flatten().view_as(y), y),
    "critics last": lambda q, y: F.mse_loss(q.expand(-1, 3), y.expand(-1, 3)),
    "repeated": lambda q, y: F.mse_loss(q.repeat(1, 3), y.repeat(1, 3)),
    "after an ellipsis": lambda q, y: F.mse_loss(q, y[..., 0][..., None]),
    "critics first": lambda q, y: (q.expand(ROWS, ROWS, 1) - y).square().mean(),
    "side by side": lambda q, y: F.mse_loss(q.expand(-1, 2), torch.cat([y, y], 1)),
    "two losses": lambda q, y: F.mse_loss(q, y) + F.l1_loss(q, y),
    "float64": lambda q, y: F.mse_loss(q.double(), y.double()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_errors_and_takes_weights(name):
    buffer = make()
    samples, q, rewards, weights = draw(buffer)
    loss = LOSSES[name](q, samples.rewards + 0.5 * torch.ones(ROWS, 1))
    plain = LOSSES[name](q, rewards + 0.5)
    assert type(loss) is torch.Tensor and loss == plain
    loss.backward()
    torch.testing.assert_close(q.grad, weights * torch.autograd.grad(plain, q)[0])
    torch.testing.assert_close(buffer.store.priorities(samples.keys), rewards[:, 0] + 0.5)


def test_critics_that_err_both_ways_do_not_cancel():
    buffer = make()
    samples, q, rewards, _ = draw(buffer)
    target = samples.rewards + torch.zeros(ROWS, 1)
    for offset in (1, -2, 6):
        F.mse_loss(q + rewards + offset, target)
    assert buffer.store.priorities(samples.keys).tolist() == [3] * ROWS


def test_a_regularizer_on_the_same_prediction_is_not_weighted():
    samples, q, rewards, weights = draw(make())
    (F.mse_loss(q, samples.rewards + torch.zeros(ROWS, 1), reduction="sum") + q.sum()).backward()
    torch.testing.assert_close(q.grad, 1 - 2 * weights * rewards)


def test_a_target_that_is_trained_too_is_weighted_too():
    samples, q, rewards, weights = draw(make())
    ahead = torch.zeros(ROWS, 1, requires_grad=True)
    (samples.rewards + ahead - q).square().sum().backward()
    torch.testing.assert_close(
        [q.grad, ahead.grad], [-2 * weights * rewards, 2 * weights * rewards]
    )


def joined(samples, field):
    return torch.cat([getattr(part, field) for part in samples])


@pytest.mark.parametrize("second", ["ours", "stock", "the same"])
@pytest.mark.parametrize("join_targets", [False, True])
def test_joined_batches_each_get_their_own_errors_and_weights(second, join_targets):
    buffers = make(), make()
    (a, _, ra, wa), (b, _, rb, wb) = (draw(buffer) for buffer in buffers)
    if second == "stock":
        b, rb, wb = ReplayBufferSamples(*torch.ones(5, 3, 1)), torch.ones(3, 1), torch.ones(3, 1)
    elif second == "the same":
        b, rb, wb = a, ra, wa
    ahead = torch.ones(ROWS, 1), torch.full_like(rb, 3)
    if join_targets:
        target = torch.cat([a.rewards + ahead[0], b.rewards + ahead[1]], dim=0)
    else:
        target = joined((a, b), "rewards") / 2 + torch.cat(ahead) + joined((a, b), "rewards") / 2
    q = torch.zeros(len(target), 1, requires_grad=True)
    F.mse_loss(q, target, reduction="sum").backward()
    torch.testing.assert_close(q.grad, -2 * torch.cat([wa * (ra + 1), wb * (rb + 3)]))
    expected = ra[:, 0] + (2 if second == "the same" else 1)
    assert torch.equal(buffers[0].store.priorities(a.keys), expected)
    if second == "ours":
        assert torch.equal(buffers[1].store.priorities(b.keys), rb[:, 0] + 3)


REPLACEMENTS = {
    "_replace": lambda samples, new: samples._replace(rewards=new).rewards,
    "copy_": lambda samples, new: samples.rewards.copy_(new),
    "assigned": lambda samples, new: samples.rewards.__setitem__(..., new) or samples.rewards,
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_replaced_rewards_are_followed(name):
    buffer = make()
    samples, q, rewards, weights = draw(buffer)
    new = rewards * 3
    target = REPLACEMENTS[name](samples, new) + torch.ones(ROWS, 1)
    F.mse_loss(q, target, reduction="sum").backward()
    torch.testing.assert_close(q.grad, -2 * weights * (new + 1))
    assert torch.equal(buffer.store.priorities(samples.keys), new[:, 0] + 1)
    assert type(new) is torch.Tensor


def test_samples_that_are_replaced_whole_may_be_in_another_order():
    buffer = make()
    samples, q, _, _ = draw(buffer)
    samples = samples._replace(
        **{name: getattr(samples, name).flip(0) for name in samples._fields[:5]}
    )
    F.mse_loss(q, samples.rewards + torch.ones(ROWS, 1))
    assert buffer.store.stats()["priority_min"] == 100


@pytest.mark.filterwarnings("error")
def test_an_agent_with_rewards_of_its_own_is_followed_through_dones():
    buffer = make()
    for turn in range(40):
        samples, q, rewards, weights = draw(buffer)
        target = rewards + (1 - samples.dones) * 0.5 * torch.full((ROWS, 1), 400.0)
        F.mse_loss(q, target, reduction="sum").backward()
        if turn == 4:
            torch.testing.assert_close(q.grad, -2 * weights * (rewards + 200))
        expected = rewards[:, 0] + (200 if turn >= 4 else 100)
        assert torch.equal(buffer.store.priorities(samples.keys), expected)


NOT_TD = {
    "a reward model": lambda q, r, y: F.mse_loss(q, r * 2 + 1),
    "an entropy bonus": lambda q, r, y: (r - q).sum(),
    "a difference that is not trained": lambda q, r, y: ((y - q).detach() * q).sum(),
    "shuffled rows": lambda q, r, y: F.mse_loss(q, y[torch.arange(ROWS).flip(0)]),
    "shuffled after an ellipsis": lambda q, r, y: F.mse_loss(
        q[:, 0], y[:, 0][..., torch.arange(ROWS).flip(0)]
    ),
    "broadcast to as many heads as rows": lambda q, r, y: F.mse_loss(
        q.expand(ROWS, ROWS, 1), r + torch.ones(ROWS, ROWS, 1)
    ),
    "expanded to as many heads as rows": lambda q, r, y: F.mse_loss(
        q.expand(ROWS, ROWS, 1), y.expand(ROWS, ROWS, 1)
    ),
    "half of the rows": lambda q, r, y: F.mse_loss(q[:4], y[:4]),
    "through NumPy": lambda q, r, y: F.mse_loss(q, torch.from_numpy(y.numpy())),
}


@pytest.mark.parametrize("name", NOT_TD)
def test_other_losses_are_left_alone_and_the_buffer_warns_once(name):
    buffer = make()
    with pytest.warns(UserWarning, match="no TD error came back") as caught:
        for _ in range(40):
            samples, q, rewards, _ = draw(buffer)
            NOT_TD[name](q, samples.rewards, samples.rewards + torch.ones(ROWS, 1)).backward()
    assert len(caught) == 1
    assert torch.equal(q.grad, torch.autograd.grad(NOT_TD[name](q, rewards, rewards + 1), q)[0])
    assert buffer.store.stats()["priority_min"] == 100


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"auto_priorities": False}, True),
        ({"priority": {"kind": "Uniform"}, "retention": {"kind": "KeepTop"}}, True),
        ({"priority": {"kind": "Uniform"}, "retention": {"kind": "KeepNewest"}}, False),
    ],
)
def test_missing_errors_matter_unless_no_policy_uses_them(options, warns):
    buffer = make(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(40):
            buffer.sample(2)
    assert len(caught) == warns


@pytest.mark.filterwarnings("error")
def test_an_agent_can_do_it_all_itself():
    buffer = make(auto_priorities=False)
    for _ in range(40):
        samples, q, rewards, weights = draw(buffer)
        assert type(samples.rewards) is torch.Tensor
        torch.testing.assert_close(samples._replace(discounts=None).weights, weights)
        F.mse_loss(q, samples.rewards + torch.zeros(ROWS, 1), reduction="sum").backward()
        assert torch.equal(q.grad, -2 * rewards)
        buffer.update_priorities(samples.keys, rewards + 100)


def test_weights_cannot_be_applied_twice():
    with pytest.raises(AttributeError, match="apply them twice"):
        _ = make().sample(2).weights


@pytest.mark.parametrize("form", [lambda keys: keys, torch.Tensor.numpy])
def test_an_agents_own_priorities_win(form):
    buffer = make()
    samples, q, _, _ = draw(buffer)
    loss = (samples.rewards + torch.ones(ROWS, 1) - q).square().mean()
    buffer.update_priorities(form(samples.keys), torch.full((ROWS,), 42.0))
    loss.backward()
    assert buffer.store.priorities(samples.keys).tolist() == [42] * ROWS


def test_an_agents_own_priorities_replace_only_their_own_batchs():
    buffer = make()
    (first, q, _, _), (second, _, rewards, _) = draw(buffer), draw(buffer)
    loss = (first.rewards + torch.ones(ROWS, 1) - q).square().mean()
    buffer.update_priorities(first.keys, torch.full((ROWS,), 42.0))
    loss.backward()
    assert buffer.store.priorities(first.keys).tolist() == [42] * ROWS
    F.mse_loss(q, second.rewards + torch.ones(ROWS, 1))
    assert torch.equal(buffer.store.priorities(second.keys), rewards[:, 0] + 1)


def test_batches_drawn_ahead_keep_their_own_keys():
    buffer = make()
    first, second = buffer.sample(2), buffer.sample(2)
    for samples in (first, second):
        F.mse_loss(torch.zeros(2, 1, requires_grad=True), samples.rewards + torch.ones(2, 1))
        assert torch.equal(buffer.store.priorities(samples.keys), samples.observations[:, 0] + 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_samples_can_be_copied(clone):
    samples = make().sample(4)
    twin = clone(samples)
    assert torch.equal(twin.rewards, samples.rewards) and torch.equal(twin.keys, samples.keys)


def test_a_reused_target_never_reports_to_an_earlier_batch():
    buffer, target = make(), torch.empty(ROWS, 1)
    for _ in range(2):
        samples, q, _, _ = draw(buffer)
        target.copy_(torch.ones(ROWS, 1))
        target += samples.rewards
        F.mse_loss(q, target)
    rows = buffer.store.contents()
    errors = buffer.store.priorities(rows.key)
    assert ((errors == rows.reward + 1) | (errors == rows.reward + 100)).all()
    assert errors.min() < 100


def test_a_discarded_buffer_is_freed_at_once():
    buffer = make()
    buffer.sample(2)
    alive = weakref.ref(buffer)
    del buffer
    assert alive() is None
