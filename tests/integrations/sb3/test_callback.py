import csv

import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from stable_baselines3.common.logger import configure

from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback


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
@pytest.mark.parametrize(
    ("buffer", "settings", "message"),
    [
        (None, {"n_steps": 3}, "n_steps is 3, but its buffer's is 1"),
        ({"n_steps": 2, "gamma": 0.99}, {"n_steps": 3}, "n_steps is 3, but its buffer's is 2"),
        ({"n_steps": 3, "gamma": 0.99}, {"gamma": 0.5}, "gamma is 0.5, but its buffer's is 0.99"),
        (None, {"replay_buffer_class": None}, "replay_buffer is a ReplayBuffer"),
    ],
)
def test_a_disagreement_stops_the_run_before_its_first_step(buffer, settings, message):
    model = agent(buffer, **settings)
    with pytest.raises((ValueError, TypeError), match=message):
        model.learn(20, PrioritizedReplayCallback())
    assert model.num_timesteps == 0


def test_a_loaded_buffer_with_other_returns_stops_the_run(tmp_path):
    agent().learn(20).save_replay_buffer(tmp_path / "rows")
    model = agent({"n_steps": 3, "gamma": 0.99})
    model.load_replay_buffer(tmp_path / "rows")
    with pytest.raises(ValueError, match="has n_steps=3, but the buffer's is 1"):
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
