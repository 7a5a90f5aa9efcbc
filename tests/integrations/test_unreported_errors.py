"""An adapter warns that no TD errors come back if, and only if, something would use them."""

import warnings

import pytest
import torch

import replaycompact as rc
from tests.released.stored import adapter, feed_as_sb3, spaces


class ByError(rc.Retention):
    def score(self, rows):
        return rows.error + rows.random


class ByChance(rc.Retention):
    def score(self, rows):
        return rows.random


class TopByChance(rc.KeepTop):
    score = ByChance.score


class RandomByError(rc.KeepRandom):
    score = ByError.score


def cleanrl(**options):
    pytest.importorskip("gymnasium")
    rb = adapter("cleanrl").ReplayBuffer(8, *spaces(), "cpu", 2, **options)
    rb._patience = 20
    return rb, lambda: feed_as_sb3(rb, range(3))


def sb3(**options):
    pytest.importorskip("stable_baselines3")
    rb = adapter("sb3").PrioritizedReplayBuffer(8, *spaces(), "cpu", 2, **options)
    return rb, lambda: feed_as_sb3(rb, range(3))


def torchrl(**options):
    tensordict = pytest.importorskip("tensordict")
    pytest.importorskip("torchrl")
    rb = adapter("torchrl").make_replay_buffer(8, **options)
    rb.sampler._patience = 20
    return rb, lambda: rb.extend(tensordict.TensorDict(x=torch.ones(6), batch_size=[6]))


@pytest.mark.parametrize("make", [cleanrl, sb3, torchrl])
@pytest.mark.parametrize(
    ("priority", "policy", "counts"),
    [
        (rc.Proportional(), ByChance, [1, 1]),
        (rc.Proportional(alpha=0), rc.KeepNewest, [0, 0]),
        (rc.Uniform(), rc.KeepTop, [1, 1]),
        (rc.Uniform(), rc.KeepRandom, [0, 0]),
        (rc.Uniform(), ByError, [0, 1]),
        (rc.Uniform(), RandomByError, [0, 1]),
        (rc.Uniform(), ByChance, [0, 0]),
        (rc.Uniform(), TopByChance, [0, 0]),
    ],
)
def test_the_warnings_before_and_after_the_first_compaction(make, priority, policy, counts):
    rb, fill = make(priority=priority, retention=policy())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in counts:
            fill()
            for _ in range(30):
                rb.sample(1)
            assert sum("no td" in str(each.message).lower() for each in caught) == count
