import csv

import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure

from replaycompact.integrations.sb3 import (
    PrioritizedHerReplayBuffer,
    PrioritizedReplayBuffer,
    PrioritizedReplayCallback,
)


def agent(buffer=None, **settings):
    return sb3.DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100,
        train_freq=20,
        replay_buffer_kwargs=buffer,
        policy_kwargs={"net_arch": [8]},
        seed=0,
        **{"replay_buffer_class": PrioritizedReplayBuffer} | settings,
    )


def test_beta_is_annealed_and_stats_reach_the_log(tmp_path):
    model = agent({"priority": {"beta": 0.2}})
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(400, PrioritizedReplayCallback(final_beta=0.6, log_every=100), log_interval=1)
    model.logger.close()
    with open(tmp_path / "progress.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["replay/beta"]]
    assert [int(row["replay/added"]) for row in rows] == [20, 120, 220, 320]
    assert [float(row["replay/beta"]) for row in rows] == pytest.approx([0.22, 0.32, 0.42, 0.52])
    assert {f"replay/{name}" for name in model.replay_buffer.store.stats()} <= rows[0].keys()
    assert model.replay_buffer.store.beta == 0.6


@pytest.mark.parametrize(
    ("priority", "final_beta", "beta"), [({}, None, 0.4), ({"kind": "LossAdjusted"}, 1, 0)]
)
def test_beta_can_be_left_alone(priority, final_beta, beta):
    model = agent({"priority": priority}).learn(
        40, PrioritizedReplayCallback(final_beta=final_beta)
    )
    assert model.replay_buffer.store.beta == beta


@pytest.mark.filterwarnings("ignore:`n_steps=")
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    ("buffer", "settings"),
    [
        (None, {"n_steps": 3}),
        ({"frames": {"stack": 1}}, {"n_steps": 3}),
        ({"n_steps": 2, "gamma": 0.99}, {"n_steps": 3}),
        ({"n_steps": 3, "gamma": 0.99}, {}),
    ],
)
def test_the_buffer_takes_the_agents_gamma_and_n_steps(buffer, settings, held, tmp_path):
    model = agent(buffer, gamma=0.5, **settings)
    store = model.replay_buffer.store if held else None
    model.learn(20, PrioritizedReplayCallback())
    store = store if held else model.replay_buffer.store
    samples = model.replay_buffer.sample(100)
    assert (store.capacity, store.contents().reward[0]) == (100, 1.75)
    assert set(samples.discounts.flatten().tolist()) <= {0, 0.125}
    model.save(tmp_path / "model")
    loaded = sb3.DQN.load(tmp_path / "model").replay_buffer
    assert (loaded.n_steps, loaded.gamma) == (3, 0.5)


@pytest.mark.parametrize(
    ("filled", "asked", "gamma"),
    [(1, 3, 0.99), (3, 1, 0.99), (3, 3, 0.5)],
)
def test_a_loaded_buffer_with_other_returns_stops_the_run(filled, asked, gamma, tmp_path):
    agent({"n_steps": filled, "gamma": 0.99}).learn(20).save_replay_buffer(tmp_path / "rows")
    model = agent({"n_steps": asked, "gamma": gamma}, gamma=gamma)
    model.load_replay_buffer(tmp_path / "rows")
    with pytest.raises(ValueError, match=f"filled with: n_steps={filled} and gamma=0.99"):
        model.learn(20, PrioritizedReplayCallback())
    assert model.num_timesteps == 0


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_loaded_stock_buffer_is_converted_with_the_agents_options(n_steps, tmp_path):
    stock = agent(replay_buffer_class=None).learn(40)
    stock.save(tmp_path / "model")
    stock.save_replay_buffer(tmp_path / "rows")
    # As RL Zoo's -i loads them.
    model = sb3.DQN.load(
        tmp_path / "model",
        make_vec_env("CartPole-v1"),
        gamma=0.5,
        learning_starts=0,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"priority": {"alpha": 0.9}, "n_steps": n_steps, "gamma": 0.99},
    )
    model.load_replay_buffer(tmp_path / "rows")
    store = model.learn(20, PrioritizedReplayCallback()).replay_buffer.store
    rows = store.contents()
    assert (rows.obs[:40].cpu().numpy() == stock.replay_buffer.observations[:40, 0]).all()
    assert (store.priority.alpha, rows.reward[0]) == (0.9, 1.75 if n_steps == 3 else 1)
    assert 40 < len(store) > store.stats()["unmeasured"]


@pytest.mark.parametrize("relabels", [False, True])
def test_the_callback_alone_makes_an_agent_prioritized(relabels, tmp_path):
    kind, env = sb3.HerReplayBuffer if relabels else None, BitFlippingEnv(3)
    model = sb3.DQN("MultiInputPolicy", env, buffer_size=50, replay_buffer_class=kind)
    model.learn(8).learn(8, PrioritizedReplayCallback()).save(tmp_path / "model")
    expected = PrioritizedHerReplayBuffer if relabels else PrioritizedReplayBuffer
    assert type(model.replay_buffer) is expected and len(model.replay_buffer.store) == 16
    assert type(sb3.DQN.load(tmp_path / "model", env).replay_buffer) is expected


def test_a_buffer_of_the_users_own_is_not_replaced():
    model = agent(replay_buffer_class=type("Own", (ReplayBuffer,), {}))
    with pytest.raises(TypeError, match="replay_buffer is a Own"):
        model.learn(20, PrioritizedReplayCallback())


@pytest.mark.filterwarnings("ignore:`n_steps=")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_reset_ends_episodes_even_if_the_observation_does_not_change(n_steps):
    model = agent({"n_steps": 3, "gamma": 0.99}, n_steps=n_steps)
    model.learn(20, PrioritizedReplayCallback())
    assert len(model.replay_buffer.store) < 20
    assert len(model.learn(0, PrioritizedReplayCallback()).replay_buffer.store) == 20


@pytest.mark.parametrize("settings", [{"final_beta": 2}, {"log_every": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        PrioritizedReplayCallback(**settings)
