"""`PrioritizedHerReplayBuffer`, on an env whose observations say where each goal came from."""

import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

import gymnasium
import torch.nn.functional as F
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedHerReplayBuffer, PrioritizedReplayCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*no TD error came back")
PLACE = spaces.Box(-1e6, 1e6, (2,))


class Walk(gymnasium.Env):
    """A place is (episode, step). Episode `e` has `3 + e % 4` steps, and odd ones time out."""

    observation_space = spaces.Dict(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)
    action_space = spaces.Discrete(2)

    def __init__(self, first=0):
        self.episode = first - 1

    def observe(self):
        place, goal = np.float32([self.episode, self.steps]), np.float32([-1, -1])
        return {"observation": place, "achieved_goal": place, "desired_goal": goal}

    def reset(self, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        over, odd = self.steps == 3 + self.episode % 4, self.episode % 2 == 1
        info = {"bonus": [self.episode * 100 + self.steps * 10]}
        return self.observe(), -99.0, over and not odd, over and odd, info

    def compute_reward(self, achieved, desired, infos):
        """The steps to the goal, plus any bonus. It spoils what it is given."""
        rewards = desired[:, 1] - achieved[:, 1] + [i.get("bonus", [0]).pop() for i in infos]
        achieved[:], desired[:] = 0, 0
        return rewards


def walks(first=0):
    return DummyVecEnv([lambda: Walk(first), lambda: Walk(first + 1000)])


def agent(env=None, kind=PrioritizedHerReplayBuffer, size=80, trains=False, **options):
    return DQN(
        "MultiInputPolicy",
        env or walks(),
        buffer_size=size,
        batch_size=16,
        learning_starts=16 if trains else 10**9,
        train_freq=1,
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": [4]},
        seed=0,
    )


def check(samples, *, bonus=False):
    """Assert that goals and rewards are right, and give the relabelled rows' places and goals."""
    place, goal = (samples.next_observations[k].cpu() for k in ("achieved_goal", "desired_goal"))
    rewards, dones = samples.rewards.cpu().as_subclass(torch.Tensor)[:, 0], samples.dones.cpu()
    assert torch.equal(samples.observations["desired_goal"].cpu(), goal)
    assert torch.equal(
        dones[:, 0] > 0, (place[:, 1] == 3 + place[:, 0] % 4) & (place[:, 0] % 2 < 1)
    )
    new = goal[:, 0] >= 0
    assert (rewards[~new] == -99).all()
    place, goal = place[new], goal[new]
    assert torch.equal(place[:, 0], goal[:, 0])
    extra = bonus * (place[:, 0] * 100 + place[:, 1] * 10)
    assert torch.equal(rewards[new], goal[:, 1] - place[:, 1] + extra)
    return place, goal


@pytest.mark.parametrize("goals", [0, 2, 4])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_are_drawn_as_sb3_draws_them(strategy, goals):
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": goals}
    counts, forms = [], []
    for kind in (PrioritizedHerReplayBuffer, HerReplayBuffer):
        buffer = agent(kind=kind, **options).learn(36).replay_buffer  # whole episodes
        if kind is HerReplayBuffer:
            buffer.env.envs[0].compute_reward = lambda a, d, _: d[:, 1] - a[:, 1]
        if goals or kind is not HerReplayBuffer:
            samples = buffer.sample(20_002)
            place, goal = check(samples)
            assert len(place) == int(20_002 * goals / (goals + 1))
            counts.append(Counter(map(tuple, torch.cat([place, goal], 1).tolist())))
            forms.append([(t.shape, t.dtype) for t in (*samples[0].values(), *samples[3:5])])
    if goals:
        ours, stock = counts
        assert ours.keys() == stock.keys() and forms[0] == forms[1]
        assert all(abs(ours[k] - stock[k]) < 4.5 * (ours[k] + stock[k]) ** 0.5 for k in stock)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"retention": {"kind": "KeepRandom"}},
        {"retention": {"kind": "KeepNewest"}},
        {"retention": rc.KeepTop(run=4)},
        {"frames": {"stack": 1}},
    ],
    ids=str,
)
def test_goals_and_infos_stay_right_through_evictions_and_resets(options):
    model = agent(trains=True, copy_info_dict=True, **options)
    buffer = model.replay_buffer
    for turn in range(12):
        if turn == 8:
            buffer.flush().resize(48)
        model.learn(26)
        check(buffer.sample(200), bonus=True)
        assert len(buffer._infos) == len(buffer.flush()) <= 80
    buffer.reset()
    assert not len(buffer._infos)


def test_whole_episodes_are_kept_unless_a_run_is_given():
    store = agent(size=200, trains=True, retention={"half_life": 1}).learn(600).replay_buffer.store
    episodes = Counter(store.contents().obs["observation"][:, 0].int().tolist())
    partial = [e for e, rows in episodes.items() if rows != 3 + e % 4]
    assert store.stats()["compactions"] >= 8 and min(episodes) < 30
    # In each env: the open one, and those that the count and the recent window have cut.
    assert len(partial) <= 10 < len(episodes) / 3


def test_a_relabelled_rows_error_goes_to_the_stored_row():
    buffer = agent(goal_selection_strategy="final").learn(36).replay_buffer
    buffer.her_ratio = 1
    samples = buffer.sample(16)
    F.mse_loss(torch.zeros(16, 1, requires_grad=True), samples.rewards + torch.ones(16, 1))
    place, goal = check(samples)
    assert torch.equal(buffer.store.priorities(samples.keys), goal[:, 1] - place[:, 1] + 1)
    assert (buffer.store.contents().reward == -99).all()


def test_rows_are_normalized_after_they_are_relabelled():
    env = VecNormalize(walks(), clip_obs=np.inf, clip_reward=np.inf)
    buffer = agent(env).learn(36).replay_buffer
    buffer.flush().reseed(1)
    raw = buffer.sample(32)
    buffer.flush().reseed(1)
    served = buffer.sample(32, env)
    assert (raw.rewards != -99).sum() == 25
    for found, source in zip(served[:3:2], raw[:3:2], strict=True):
        np.testing.assert_equal(
            {key: value.numpy() for key, value in found.items()},
            env.normalize_obs({key: value.numpy() for key, value in source.items()}),
        )
    np.testing.assert_allclose(served.rewards, env.normalize_reward(raw.rewards.numpy()))


def test_settings_may_be_assigned_between_draws():
    buffer = agent().learn(36).replay_buffer
    buffer.sample(4)
    buffer.n_sampled_goal, buffer.goal_selection_strategy = 1, "FINAL"
    _, goal = check(buffer.sample(100))
    assert len(goal) == 50 and torch.equal(goal[:, 1], 3 + goal[:, 0] % 4)


@pytest.mark.parametrize("truncate", [False, True])
def test_a_loaded_agent_goes_on_with_its_rows_and_infos(truncate, tmp_path, recwarn):
    model = agent(trains=True, copy_info_dict=True, n_sampled_goal=1).learn(184)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    loaded = DQN.load(tmp_path / "model", walks(first=500))
    assert (loaded.replay_buffer.her_ratio, loaded.replay_buffer.size()) == (0.5, 0)
    recwarn.clear()
    loaded.load_replay_buffer(tmp_path / "rows", truncate_last_traj=truncate)
    assert len(recwarn) == truncate and "_writer" not in vars(loaded.replay_buffer)
    # Saved again before its first use, it still knows of the cut.
    buffer = pickle.loads(pickle.dumps(loaded.replay_buffer))
    with pytest.raises(ValueError, match=r"buffer\.set_env\(env\)"):
        buffer.sample(4)
    assert buffer.timeouts[buffer.size() - 1].tolist() == [truncate] * 2
    ours, theirs = (m.replay_buffer.sample(64) for m in (model, loaded))
    assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.rewards, theirs.rewards)
    loaded.learn(20, PrioritizedReplayCallback(), reset_num_timesteps=False)
    check(loaded.replay_buffer.sample(500), bonus=True)


@pytest.mark.parametrize("steps", [0, 30, 130])
def test_a_stock_buffer_converts_with_its_settings_and_infos(steps):
    options = {"copy_info_dict": True, "n_sampled_goal": 1, "goal_selection_strategy": "episode"}
    stock = agent(kind=HerReplayBuffer, **options).learn(steps).replay_buffer
    ours = PrioritizedHerReplayBuffer.from_sb3(stock)
    assert ours.goal_selection_strategy is stock.goal_selection_strategy
    assert len(ours.store) == len(ours._infos) == min(steps, 80)
    if steps:
        assert len(check(ours.sample(300), bonus=True)[0]) == 150


def test_a_buffer_that_was_filled_without_hindsight_converts_too():
    model = agent(kind=DictReplayBuffer).learn(30)
    ours = PrioritizedHerReplayBuffer.from_sb3(model.replay_buffer, env=model.env)
    assert len(check(ours.sample(100))[0]) == 80


def test_sb3s_record_of_episodes_can_be_read():
    ours, stock = (
        agent(kind=kind, copy_info_dict=True).learn(30).replay_buffer
        for kind in (PrioritizedHerReplayBuffer, HerReplayBuffer)
    )
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        np.testing.assert_array_equal(getattr(ours, name)[:15], getattr(stock, name)[:15])
    assert [i["bonus"] for i in ours.infos[:15, 1]] == [i["bonus"] for i in stock.infos[:15, 1]]
    ours.infos[2, 1]["bonus"] = [5]
    assert ours.infos[2][1]["bonus"] == [5]
    with pytest.raises(ValueError, match="Change a row's dict"):
        ours.infos[2, 1] = {}
    with pytest.raises(ValueError, match="truncate_last_trajectory"):
        ours.ep_length[2] = 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_steps": 3, "gamma": 0.9}, "n_steps is 3, but a sum of rewards"),
        ({"n_sampled_goal": -1}, "n_sampled_goal is -1"),
        ({"goal_selection_strategy": "random"}, "goal_selection_strategy is 'random'"),
        ({"retention": rc.KeepTop()}, "run='episode'"),
        ({"online_sampling": True}, "has {'online_sampling': True}"),
        ({"env": gymnasium.make("CartPole-v1")}, "Hindsight needs a Dict"),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        agent(**options)


def test_a_discarded_buffer_is_freed_at_once():
    buffer = pickle.loads(pickle.dumps(agent(copy_info_dict=True).learn(8).replay_buffer))
    buffer.set_env(walks())
    buffer.sample(4)
    alive = weakref.ref(buffer)
    del buffer
    assert alive() is None


@pytest.mark.parametrize("steps", [0, 20])
def test_rows_from_a_state_dict_get_no_other_rows_infos(steps):
    state = agent(walks(50), copy_info_dict=True).learn(20).replay_buffer.store.state_dict()
    buffer = agent(copy_info_dict=True).learn(steps).replay_buffer
    buffer.store.load_state_dict(state)
    with pytest.warns(UserWarning, match="without their infos"):
        buffer.sample(8)
    assert buffer.size() == 10 and not any(buffer.infos.ravel())
