import pytest
import torch

import replaycompact as rc
from tests.samplers.model import GAMMA, World, life, policies, reward_of

pytestmark = pytest.mark.filterwarnings("ignore:An env's")


@pytest.mark.parametrize("policy", policies())
def test_a_return_stops_where_its_stretch_does(backend, policy):
    world, events = life(backend, policy)
    sampler = rc.Returns(world.buffer, 3, 0.5)
    for _ in range(events):
        world.something_happens()
        sampler.n_step = n = world.chance.randint(1, 5)
        sampler.gamma = gamma = world.chance.choice([0, 0.5, 0.99, 1])
        stretches, batch = world.stretches(), sampler.sample(32).to("cpu")
        for i, step in enumerate(batch.action.tolist()):
            steps = stretches[step][stretches[step].index(step) :][:n]
            rewards, end = reward_of(torch.tensor(steps)).tolist(), world.ends[steps[-1]]
            total = sum(gamma**k * reward for k, reward in enumerate(rewards))
            assert batch.reward[i] == pytest.approx(total, abs=1e-5)
            assert batch.discount[i] == pytest.approx(gamma ** len(steps) * (end != "terminated"))
            assert batch.terminated[i] == (end == "terminated")
            assert batch.truncated[i] == (end == "truncated")
            assert batch.obs["state"][i] == step and batch.next_obs["state"][i] == steps[-1] + 0.5


@pytest.mark.parametrize("n", [2, 10])
def test_it_equals_the_fold_at_write_time(fast_backend, n):
    options = {"num_envs": 3, "retention": rc.KeepNewest(), "priority": rc.Uniform()}
    single = fast_backend.buffer(300, **options)
    folded = fast_backend.buffer(300, n_step=n, gamma=GAMMA, **options)
    for buffer in (single, folded):
        World(buffer).add(60)
    batch = rc.Returns(single, n, GAMMA).sample(400)
    expected = folded.get(batch.key)  # both number an env's rows in the order of its steps
    assert 0.7 < expected.valid.float().mean() < 1
    whole = expected.valid
    torch.testing.assert_close(vars(batch[whole]), vars(expected[whole]), rtol=0, atol=0)


def test_a_refused_assignment_changes_nothing():
    sampler = rc.Returns(rc.ReplayBuffer(64, retention=rc.KeepTop(run=4)), 4, 0.9)
    with pytest.raises(ValueError, match="run=5 or more"):
        sampler.n_step = 5
    with pytest.raises(ValueError, match="n_step is 0"):
        sampler.n_step = 0
    with pytest.raises(ValueError, match="gamma is 99"):
        sampler.gamma = 99
    assert (sampler.n_step, sampler.gamma) == (4, 0.9)
