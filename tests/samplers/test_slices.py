from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import replaycompact as rc
from tests.samplers.model import World, life, observation, policies, reward_of

pytestmark = pytest.mark.filterwarnings("ignore:An env's")
KINDS = [{}, {"across_episodes": True}, {"pad": True}, {"across_episodes": True, "pad": True}]


def slices_around(step, stretch, length, pad=False, **_):
    """The slices that a drawn step may lead to, each as likely as the next."""
    at = stretch.index(step)
    whole = [i for i in range(len(stretch) - length + 1) if i <= at < i + length]
    return [tuple(stretch[i : i + length]) for i in ([at] if pad else whole or [0])]


def steps_of(batch):
    return [tuple(step for step in steps if step) for steps in batch.action.tolist()]


@pytest.mark.parametrize("policy", policies())
def test_a_slice_lies_in_the_drawn_rows_stretch(backend, policy):
    world, events = life(backend, policy)
    for _ in range(events):
        world.something_happens()
        buffer, kind = world.buffer, world.chance.choice(KINDS)
        length = world.chance.choice([1, 2, 5])
        stretches = world.stretches(kind.get("across_episodes", False))
        buffer.reseed(seed := world.chance.randrange(1000))
        drawn = buffer.sample(32, beta=0.8)
        buffer.reseed(seed)
        batch = rc.Slices(buffer, length, **kind).sample(32, beta=0.8)
        for step, steps in zip(drawn.action.tolist(), steps_of(batch), strict=True):
            assert steps in slices_around(step, stretches[step], length, **kind)

        valid = batch.valid
        assert torch.equal(valid, torch.arange(length, device=valid.device) < valid.sum(1)[:, None])
        assert torch.equal(valid, batch.action > 0)
        assert torch.equal(batch.weight, drawn.weight[:, None] * valid)
        steps = batch.action.cpu()
        assert torch.equal(batch.reward.cpu(), reward_of(steps) * valid.cpu())
        after = observation(steps, 0.5)["state"] * valid.cpu()[..., None]
        assert torch.equal(batch.next_obs["state"].cpu(), after)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("policy", ["ring", "runs"])
def test_slices_follow_the_stated_law(policy, kind):
    priority = rc.Proportional(alpha=1, eps=0)
    buffer = rc.ReplayBuffer(72, num_envs=2, priority=priority, seed=0, **policies()[policy])
    world, rows = World(buffer).add(150), buffer.contents()
    stretches, masses = world.stretches(kind.get("across_episodes")), buffer.priorities(rows.key)
    law = Counter()
    for step, chance in zip(rows.action.tolist(), (masses / masses.sum()).tolist(), strict=True):
        for steps in (found := slices_around(step, stretches[step], 4, **kind)):
            law[steps] += chance / len(found)

    # One slice at a time, since the draws within a batch are stratified.
    sampler, seen, count = rc.Slices(buffer, 4, fields=["action"], **kind), Counter(), 6000
    for _ in range(count):
        seen.update(steps_of(sampler.sample(1)))
    assert seen.keys() <= law.keys()
    expected = [count * chance / sum(law.values()) for chance in law.values()]
    assert chisquare([seen[steps] for steps in law], expected).pvalue > 1e-3


def test_fields_and_updates():
    buffer = World(rc.ReplayBuffer(64, retention=rc.KeepNewest(), seed=0)).add(50).buffer
    sampler = rc.Slices(buffer, 9, fields=iter(["action", "reward"]))
    for _ in range(2):
        batch = sampler.sample(6)
        assert batch.obs is None and batch.reward.shape == (6, 9)
    assert not batch.valid.all()
    sampler.update_priorities(batch.key, batch.action)
    sampler.update(batch.key, reward=-batch.action)
    keys, steps = batch.key[batch.valid], batch.action[batch.valid].float()
    assert torch.equal(buffer.priorities(keys), steps)
    assert torch.equal(sampler.get(keys).reward, -steps)
    assert buffer.stats()["dropped_updates"] == 0


def test_refusals():
    buffer = World(rc.ReplayBuffer(64, num_envs=4, retention=rc.KeepNewest())).add(3).buffer
    with pytest.raises(ValueError, match="length is 0"):
        rc.Slices(buffer, 0)
    with pytest.raises(ValueError, match=r"length is 17.*to 16"):
        rc.Slices(buffer, 17)
    with pytest.raises(TypeError, match="pad is 'end'"):
        rc.Slices(buffer, 2, pad="end")
    with pytest.raises(ValueError, match="observation"):
        rc.Slices(buffer, 2, fields=["observation"])
