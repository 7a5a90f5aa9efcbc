"""The learning study's parts against references: Gymnasium, autograd and known answers."""

import numpy as np
import pytest
import torch

import replaycompact as rc
from benchmarks import cliffwalk
from benchmarks.harness import Report
from benchmarks.learning import agents, networks, statistics, study, tasks, train
from benchmarks.learning.__main__ import main

CPU = torch.device("cpu")
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("task", "name", "low", "high"),
    [
        (tasks.CartPole(), "CartPole-v1", [-2.5, -2, -0.25, -2], [2.5, 2, 0.25, 2]),
        (tasks.SparseAcrobot(), "Acrobot-v1", [-3, -3, -8, -16], [3, 3, 8, 16]),
        (tasks.Pendulum(), "Pendulum-v1", [-7, -8], [7, 8]),
        (tasks.SparseMountainCar(), "MountainCar-v0", [-1.2, -0.07], [0.5, 0.07]),
    ],
)
def test_dynamics_are_gymnasiums(task, name, low, high, rng):
    gym = pytest.importorskip("gymnasium")
    env, hold = gym.make(name).unwrapped, getattr(task, "hold", 1)
    states = rng.uniform(low, high, (200, len(low)))
    actions = rng.integers(task.actions, size=200) if task.actions else rng.uniform(-1, 1, 200)
    ours = task.step(states, actions, rng)
    assert 0 < ours[2].mean() < 1 or name == "Pendulum-v1"
    for state, action, moved, reward, ended in zip(states, actions, *ours, strict=True):
        env.reset(seed=0)
        env.state, total = state.copy(), 0
        for _ in range(hold):
            _, paid, terminated, *_ = env.step(action if task.actions else np.array([2 * action]))
            total += paid
            if terminated:
                break
        assert (reward, ended) == (pytest.approx(total), terminated)
        if not terminated:
            theirs = task.observe(np.array(env.state))
            np.testing.assert_allclose(task.observe(moved), theirs, atol=1e-6)


def test_the_lake_slips_as_gymnasiums_does(rng):
    table = pytest.importorskip("gymnasium").make("FrozenLake-v1").unwrapped.P
    for cell in set(range(16)) - {5, 7, 11, 12, 15}:
        for action in range(4):
            step = tasks.FrozenLake().step(np.full((3000, 1), cell), np.full(3000, action), rng)
            seen = list(zip(step[0][:, 0], step[1], step[2], strict=True))
            due = [outcome[1:] for outcome in table[cell][action]]
            assert set(seen) == set(due)
            for outcome in due:
                assert seen.count(outcome) / 3000 == pytest.approx(due.count(outcome) / 3, abs=0.04)


def test_puddles_cost_by_their_depth_and_the_corner_ends(rng):
    states = np.array([[0.2, 0.75], [0.8, 0.2], [0.95, 0.95]]).repeat(1000, 0).reshape(3, -1, 2)
    _, reward, ended = tasks.PuddleWorld().step(states, np.full((3, 1000), -0.25), rng)
    assert reward.mean(1) == pytest.approx([-1 - 400 * (0.1 - 0.008), -1, -1], abs=0.6)
    assert ended.mean(1) == pytest.approx([0, 0, 1], abs=0.01)


def test_reward_noise_has_zero_mean(rng):
    reward = tasks.NoisyCartPole().taught(np.ones(10**5), None, rng)
    assert (reward.mean(), reward.var()) == pytest.approx((1, 10), rel=0.05)


def twin_of(network, seed):
    """One seed's network as plain torch modules."""
    modules = []
    for weight, bias in network.layers:
        modules += [layer := torch.nn.Linear(*weight.shape[:0:-1]), torch.nn.ReLU()]
        layer.load_state_dict({"weight": weight[seed], "bias": bias[seed, :, 0]})
    return torch.nn.Sequential(*modules[:-1])


def assert_same(network, seed, twin):
    ours = [each[seed].flatten() for layer in network.layers for each in layer]
    theirs = [each.flatten() for each in twin.parameters()]
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs), atol=2e-5, rtol=0)


def random_rows(action):
    seeds, _, size = action.shape
    obs, next_obs = torch.randn(2, seeds, 3, size)
    reward, discount, weight = torch.rand(3, seeds, 1, size)
    return agents.Transitions(obs, action, reward, next_obs, discount, weight)


def test_each_seed_of_dqn_learns_as_autograd_and_adam_would_alone(rng):
    torch.manual_seed(0)
    agent, rows = agents.DoubleDQN(2, 3, 4, rng, CPU), random_rows(torch.randint(4, (2, 1, 192)))
    target = twin_of(agent.critic, 1)
    agent.critic.values.add_(torch.randn_like(agent.critic.values) / 10)
    online = twin_of(agent.critic, 1)
    before, errors = agent.errors(rows)[1], agent.learn(rows)[1]

    obs, action, reward, next_obs, discount, weight = (each[1].T for each in rows)
    with torch.no_grad():
        goal = reward + discount * target(next_obs).gather(1, online(next_obs).argmax(1, True))
        torch.testing.assert_close(before, (online(obs).gather(1, action) - goal).abs()[:, 0])
    adam = torch.optim.Adam(online.parameters(), networks.LEARNING_RATE)
    for part in torch.arange(192).split(agents.BATCH):
        error = online(obs[part]).gather(1, action[part]) - goal[part]
        torch.testing.assert_close(errors[part], error.abs()[:, 0])
        adam.zero_grad()
        (weight[part] * error**2).mean().backward()
        adam.step()
    assert_same(agent.critic, 1, online)


def test_td3s_actor_follows_autograds_gradient(rng):
    torch.manual_seed(0)
    agent, rows = agents.TD3(2, 3, rng, CPU), random_rows(torch.rand(2, 1, 128))
    actor, obs = twin_of(agent.actor, 1), rows.obs[1].T
    agent.learn(rows)
    (-twin_of(agent.critic, 1)(torch.cat([obs, actor(obs).tanh()], 1))[:, 0]).mean().backward()
    torch.optim.Adam(actor.parameters(), networks.LEARNING_RATE).step()
    assert_same(agent.actor, 1, actor)


def test_refreshing_comes_before_every_compaction_and_at_no_other_time(monkeypatch):
    seen, refresh = [], train.refresh

    def spy(agent, buffers):
        refresh(agent, buffers)
        rows = [buffer.contents() for buffer in buffers]
        fresh = agent.errors(agents.Transitions.of(rows))
        torch.testing.assert_close(buffers[1].priorities(rows[1].key), fresh[1])
        seen.append(buffers[1].stats()["compactions"])

    monkeypatch.setattr(train, "refresh", spy)
    arm = train.Arm(rc.KeepTop(0.75, 0.25), refresh=True)
    train.train(tasks.CartPole(), arm, rows=128, steps=256, seeds=range(2), points=1, device=CPU)
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("device", DEVICES)
def test_an_agent_learns(device):
    sizes = {"rows": 512, "steps": 8000, "seeds": range(3), "points": 2}
    arm = train.Arm(rc.KeepRandom())
    returns = train.train(tasks.CartPole(), arm, device=torch.device(device), **sizes)
    assert np.median(returns[:, -1]) > 100


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert statistics.iqm(np.array([100, 3, -50, 4, 5, 6, 0, 7.0])) == 4.5


def test_intervals_of_a_difference_cover_the_truth_about_as_often_as_they_claim(rng):
    pairs = rng.normal(size=(150, 2, 16))
    signs = [statistics.weighted_sum([(1, a), (-1, b)]).sign for a, b in pairs]
    assert 0.88 < signs.count(0) / 150 < 1
    assert statistics.weighted_sum([(1, pairs[0, 0]), (-1, pairs[0, 1] + 3)]).sign == -1


def test_the_rule_prefers_no_loss_to_a_higher_mean(rng):
    def cells(levels):
        names = study.RING, study.LARGE, "KeepTop(0.75, 0.25)", "KeepRandom(0.75, 0.25)"
        return {a: rng.normal(x, 5, (16, 4)) for a, x in zip(names, levels, strict=True)}

    results = {
        "CartPole": cells([200, 300, 500, 300]),
        "long CartPole": cells([200, 100, 150, 220]),
    }
    assert statistics.losses(results, results, "KeepTop(0.75, 0.25)") == ["long CartPole"]
    assert statistics.choose(results) == "KeepRandom(0.75, 0.25)"
    assert statistics.matches(results, results, "KeepRandom(0.75, 0.25)") == ["CartPole"]
    assert statistics.matches(results, results, study.RING) == []


def test_the_rule_chooses_the_largest_errors_from_the_committed_results():
    chosen = study.ARMS[statistics.choose(study.load())]
    assert repr(chosen.retention) == repr(rc.KeepTop())


def test_the_command_trains_resumes_and_refuses_another_studys_folder(tmp_path, capsys):
    main([str(tmp_path), "--small"])
    first = capsys.readouterr().out
    assert first.count("CPU seconds") == sum(map(len, study.load(tmp_path).values())) > 4
    main([str(tmp_path), "--small"])
    again = capsys.readouterr().out
    assert "CPU seconds" not in again and "The rule chooses" in again and first.endswith(again)
    with pytest.raises(ValueError, match="Use a new folder"):
        main([str(tmp_path)])


def test_the_cliffwalk_memory_is_what_every_action_sequence_sees():
    n, walked = 4, []
    for sequence in range(2**n):
        for state in range(n):
            action = sequence >> state & 1
            right = action == state % 2
            walked.append((state, action, right and state == n - 1, not right or state == n - 1))
            if not right:
                break
    state, action, reward, next_state, ended = cliffwalk.memory(n)
    assert sorted(zip(state, action, reward, ended, strict=True)) == sorted(walked)
    assert len(walked) == 2 ** (n + 1) - 2
    q = cliffwalk.true_values(n)
    np.testing.assert_allclose(q[state, action], reward + 0.75 * ~ended * q[next_state].max(1))


def test_priorities_gain_more_on_a_longer_cliffwalk():
    cliffwalk.run(report := Report("cliffwalk", small=True))
    short, long = (case["uniform over prioritized"].value for case in report.figures.values())
    assert long > max(short, 3)
