import copy
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import replaycompact as rc
from tests.samplers.model import GAMMA, World, life, observation, policies, reward_of

pytestmark = pytest.mark.filterwarnings("ignore:An env's")


def distance(achieved, desired, rows):
    return (desired - achieved)[:, 0]


def goals_of(batch):
    """The step that each row's goal was achieved by."""
    return (batch.obs["desired_goal"][:, 0] - 0.5).tolist()


def allowed(strategy, stretch, step):
    future = stretch[stretch.index(step) :]
    return {"future": future, "final": stretch[-1:], "episode": stretch}[strategy]


def ring(capacity=64, **options):
    options = {"retention": rc.KeepNewest(), "gamma": GAMMA, "seed": 0} | options
    return rc.ReplayBuffer(capacity, **options)


@pytest.mark.parametrize("policy", policies())
def test_goals_come_from_the_rows_own_stretch(backend, policy):
    world, events = life(backend, policy)
    strategies = "future", "final", "episode"
    samplers = {name: rc.Hindsight(world.buffer, distance, name, share=1) for name in strategies}
    for _ in range(events):
        world.something_happens()
        stretches = world.stretches()
        # Each sampler has an index of its own, and these fall behind by different amounts.
        for strategy in world.chance.sample(strategies, 2):
            batch = samplers[strategy].sample(64)
            for step, goal in zip(batch.action.tolist(), goals_of(batch), strict=True):
                assert goal in allowed(strategy, stretches[step], step)


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_goals_are_uniform(strategy):
    world = World(ring(24, num_envs=2, priority=rc.Uniform())).add(40)
    stretches, sampler = world.stretches(), rc.Hindsight(world.buffer, distance, strategy, share=1)
    law = {
        (step, goal): 1 / len(stretches) / len(goals)
        for step, stretch in stretches.items()
        for goals in [allowed(strategy, stretch, step)]
        for goal in goals
    }
    seen = Counter()
    for _ in range(200):
        batch = sampler.sample(100)
        seen.update(zip(batch.action.tolist(), goals_of(batch), strict=True))
    assert seen.keys() == law.keys()
    assert chisquare([seen[k] for k in law], [20_000 * p for p in law.values()]).pvalue > 1e-3


def test_an_episode_longer_than_the_ring(fast_backend):
    buffer = fast_backend.buffer(16, retention=rc.KeepNewest())
    world = World(buffer, ending=0, masked=0)
    sampler = rc.Hindsight(buffer, distance, "episode", share=1)
    for _ in range(5):
        world.add(11)
        assert set(goals_of(sampler.sample(400))) == set(world.stored())


def test_only_the_share_is_relabelled_and_the_store_is_not(backend):
    buffer = World(backend.buffer(64, num_envs=2, retention=rc.KeepNewest())).add(9).buffer
    twin, before, given = copy.deepcopy(buffer), buffer.contents(), []

    def reward(achieved, desired, rows):
        given.append((achieved.clone(), desired.clone(), copy.deepcopy(rows)))
        return distance(achieved, desired, rows)

    batch, plain = rc.Hindsight(buffer, reward).sample(20, beta=0.7), twin.sample(20, beta=0.7)
    [(achieved, desired, rows)] = given
    assert torch.equal(rows.key, plain.key[:16]) and torch.equal(rows.reward, plain.reward[:16])
    assert torch.equal(achieved, plain.next_obs["achieved_goal"][:16])
    assert (desired > 0).all() and torch.equal(rows.obs["desired_goal"], desired)
    plain.reward[:16] = distance(achieved, desired, rows)
    plain.obs["desired_goal"][:16] = plain.next_obs["desired_goal"][:16] = desired
    torch.testing.assert_close(vars(batch), vars(plain), rtol=0, atol=0)
    torch.testing.assert_close(vars(buffer.contents()), vars(before), rtol=0, atol=0)


def test_a_new_termination_changes_the_discount():
    def reached(achieved, desired, rows):
        same = (achieved == desired).all(1).numpy()
        return same.astype(np.float64)[:, None], same

    batch = rc.Hindsight(World(ring()).add(60).buffer, reached, share=1).sample(200)
    assert 0 < batch.terminated.sum() < 200
    assert torch.equal(batch.terminated, batch.reward == 1)
    assert torch.equal(batch.discount, ~batch.terminated * GAMMA)


def test_an_error_goes_to_the_stored_row():
    sampler = rc.Hindsight(World(ring()).add(60).buffer, distance)
    batch = sampler.sample(8)
    sampler.update_priorities(batch.key, batch.action)
    assert torch.equal(sampler.buffer.priorities(batch.key), batch.action.float())


def test_a_narrowed_goal_is_the_achieved_one_exactly():
    buffer = ring(storage_dtypes={"obs.desired_goal": torch.bfloat16})
    world = World(buffer, ending=1, masked=0)
    world.next_number = 1001
    batch = rc.Hindsight(world.add(9).buffer, distance, share=1).sample(8)
    assert torch.equal(batch.obs["desired_goal"], batch.next_obs["achieved_goal"])


def test_a_copy_goes_on_alike():
    sampler = rc.Hindsight(World(ring()).add(90).buffer, distance, "episode")
    sampler.sample(8)
    copies = copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))
    expected = goals_of(sampler.sample(32))
    assert [goals_of(each.sample(32)) for each in copies] == [expected] * 2


def test_refusals():
    buffer = World(ring()).add(9).buffer
    for options, message in [
        ({"strategy": "next"}, "strategy is 'next'"),
        ({"share": 4}, "share is 4"),
        ({"achieved": "goal"}, r"achieved is 'goal'.*obs\['achieved_goal'\]"),
        ({"desired": "state"}, "cannot stand in"),
        ({"desired": "achieved_goal"}, "are both"),
    ]:
        with pytest.raises(ValueError, match=message):
            rc.Hindsight(buffer, distance, **options)
    with pytest.raises(TypeError, match="compute_reward is None"):
        rc.Hindsight(buffer, None)
    with pytest.raises(ValueError, match=r"reward has shape \[8, 2\], for 8 rows"):
        rc.Hindsight(buffer, lambda a, d, _: a - d).sample(10)
    with pytest.raises(ValueError, match=r"reward has shape \[\]"):
        rc.Hindsight(buffer, lambda a, d, _: (a - d).norm()).sample(10)

    sampler, one = rc.Hindsight(flat := ring(), distance), torch.ones(1, dtype=torch.int64)
    with pytest.raises(ValueError, match="is empty"):
        sampler.sample(4)
    state = observation(one, 0)["state"]
    flat.add(state, one, reward_of(one), state, one)
    with pytest.raises(ValueError, match="Store dict observations"):
        sampler.sample(4)


@pytest.mark.parametrize(("goal", "dtype"), [(1e6, torch.float16), (300, torch.uint8)])
def test_a_goal_that_does_not_fit_the_desired_ones_dtype_is_refused(goal, dtype):
    buffer = rc.ReplayBuffer(8, retention=rc.KeepNewest())
    obs = {"achieved_goal": torch.tensor([goal]), "desired_goal": torch.zeros(1, dtype=dtype)}
    buffer.add(obs, [0], [0], obs, [False])
    sampler = rc.Hindsight(buffer, lambda achieved, desired, rows: achieved, share=1)
    with pytest.raises(ValueError, match=f"as the new 'desired_goal', holds {goal}"):
        sampler.sample(1)
    buffer.update([0], next_obs={"achieved_goal": [200]})
    assert sampler.sample(1).obs["desired_goal"].tolist() == [200]
