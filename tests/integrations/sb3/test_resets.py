"""Every break in an env's steps leaves the row before it truncated, whatever `n_steps` is."""

import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

import gymnasium
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback, stock

SMALL, LARGE = spaces.Box(0, 99, (2,)), spaces.Box(0, 99, (1, 20, 20))
ACTIONS = spaces.Discrete(2)
# What each of two envs sees before and after each step. The first is reset after steps 1 and 4,
# and the second terminates at step 2.
STEPS = [(0, 1, 0, 1), (1, 2, 1, 2), (7, 8, 2, 3), (8, 9, 0, 1), (9, 5, 1, 2), (0, 1, 2, 3)]
TRUNCATED = [0, 1, 0, 0, 1, 0], [0] * 6


def observed(space, values):
    if isinstance(space, spaces.Dict):
        return {"last": observed(SMALL, values), "first": observed(SMALL, [0, 0])}
    obs = np.full((2, *space.shape[::-1]), np.nan, np.float32)
    obs.reshape(2, -1)[:, -1] = values
    return obs.transpose(0, *range(obs.ndim - 1, 0, -1))  # as SB3's images are


def add(buffer, step):
    obs, after = (observed(buffer.observation_space, STEPS[step][i::2]) for i in (0, 1))
    buffer.add(obs, after, np.zeros(2), np.ones(2), np.array([False, step == 2]), [{}, {}])


def truncated(buffer):
    return tuple(buffer.store.contents().truncated.view(2, -1).tolist())


@pytest.mark.parametrize("between", ["nothing", "flush", "store", "save"])
@pytest.mark.parametrize("frames", [None, {"stack": 1, "frames_per_row": 3}], ids=str)
@pytest.mark.parametrize("space", [SMALL, LARGE, spaces.Dict(first=SMALL, last=SMALL)])
def test_a_jump_in_the_observations_ends_that_envs_episode(space, frames, between):
    buffer = PrioritizedReplayBuffer(40, space, ACTIONS, "cpu", 2, frames=frames)
    for step in range(len(STEPS)):
        add(buffer, step)
        if between == "save":
            buffer = pickle.loads(pickle.dumps(buffer))
        elif between != "nothing":
            buffer.flush() if between == "flush" else buffer.store
    assert truncated(buffer) == TRUNCATED


@pytest.mark.parametrize("space", [SMALL, spaces.Dict(first=SMALL, last=SMALL)])
@pytest.mark.parametrize("chunk", [1, 1 << 20])
def test_a_stock_buffers_resets_are_found_when_it_is_converted(space, chunk, monkeypatch):
    monkeypatch.setattr(stock, "_CHUNK_BYTES", chunk)
    source = (ReplayBuffer if space is SMALL else DictReplayBuffer)(10, space, ACTIONS, "cpu", 2)
    for step in range(len(STEPS)):
        add(source, step)
    assert truncated(PrioritizedReplayBuffer.from_sb3(source)) == ([1, 0, 0, 1, 1], [0, 0, 0, 0, 1])


def test_steps_that_an_error_drops_end_the_episode_before_them():
    class Failing(rc.KeepTop):
        def score(self, rows):
            raise ZeroDivisionError

    buffer, zeros = (
        PrioritizedReplayBuffer(2, SMALL, ACTIONS, retention=Failing()),
        np.zeros((1, 2)),
    )
    step = zeros, zeros, [0], [0], [False], [{}]
    for _ in range(3):
        buffer.add(*step)
    with pytest.raises(ZeroDivisionError):
        buffer.flush()
    buffer.flush().resize(9)
    buffer.add(*step)
    assert buffer.store.contents().truncated.tolist() == [False, True, False]


class OneRoom(gymnasium.Env):
    observation_space = action_space = ACTIONS

    def reset(self, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 10.0**self.steps, False, False, {}


@pytest.mark.parametrize("restart", ["learn", "set_env", "load", "none"])
@pytest.mark.parametrize("n_steps", [1, 2])
def test_the_callback_notices_a_reset_to_the_same_observation(n_steps, restart, tmp_path):
    model = DQN(
        "MlpPolicy",
        OneRoom(),
        buffer_size=10,
        gamma=1.0,
        train_freq=1,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"n_steps": n_steps, "gamma": 1.0},
    ).learn(2, PrioritizedReplayCallback())
    if restart == "set_env":
        model.set_env(OneRoom())
    elif restart == "load":
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "rows")
        model = DQN.load(tmp_path / "model", OneRoom())
        model.load_replay_buffer(tmp_path / "rows")
    model.learn(2, PrioritizedReplayCallback(), reset_num_timesteps=restart == "learn")
    rows = model.replay_buffer.store.contents()
    assert rows.truncated[1] == (restart != "none")
    assert rows.reward[1] == (1100 if (n_steps, restart) == (2, "none") else 100)


@pytest.mark.parametrize("saved", [1, 5])
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    ("space", "options"),
    [
        (SMALL, {}),
        (LARGE, {"frames": {"stack": 1, "frames_per_row": 3}}),
        (spaces.Dict(first=SMALL, last=SMALL), {"storage_dtypes": {"obs": torch.bfloat16}}),
    ],
)
def test_a_step_after_a_load_follows_the_loaded_ones(
    space, options, n_steps, pickled, resumes, saved
):
    def go(buffer, steps):
        for t in steps:
            obs, after = (observed(space, [u + 0.01] * 2) for u in (t, t + 1))
            buffer.add(obs, after, np.zeros(2), np.full(2, t), np.zeros(2, bool), [{}, {}])

    loaded, straight = (
        PrioritizedReplayBuffer(60, space, ACTIONS, "cpu", 2, n_steps=n_steps, gamma=1, **options)
        for _ in range(2)
    )
    go(loaded, range(saved))
    state = (store := loaded.flush()).state_dict()
    go(loaded, range(50, 55))
    store.load_state_dict(state)
    if pickled:
        loaded = pickle.loads(pickle.dumps(loaded))
    later = range(saved, saved + 4) if resumes else range(55, 59)
    go(loaded, later)
    go(straight, [*range(saved), *later])
    found, expected = loaded.store.contents(), straight.store.contents()
    assert found.truncated.any() != resumes
    assert torch.equal(found.reward, expected.reward)
    assert torch.equal(found.truncated, expected.truncated)
