"""Real Atari frames, through each stacking wrapper, give the same rows shared as unshared."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

pytest.importorskip("ale_py")
pytest.importorskip("cv2")
pytest.importorskip("gymnasium", "1.1")
pytest.importorskip("stable_baselines3")

import ale_py
import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import replaycompact as rc
from integrations.sb3 import atari
from replaycompact.integrations import cleanrl
from replaycompact.integrations.gymnasium import RecordTransitions
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

GAME, FOUR = "BreakoutNoFrameskip-v4", rc.SharedFrames(stack=4)
SMALL = {"features_extractor_kwargs": {"features_dim": 8}}


@pytest.fixture(scope="module")
def games():
    """Loading a game takes longer than these tests play it."""
    gym.register_envs(ale_py)
    return [
        AtariPreprocessing(gym.make(GAME), noop_max=0, terminal_on_life_loss=True) for _ in range(2)
    ]


def stacked(games, padding, mode):
    """A life lasts about 25 steps, so the first env's episodes time out and the second's end."""
    makers = [
        lambda game=game, limit=limit: FrameStackObservation(
            TimeLimit(game, limit), 4, padding_type=padding
        )
        for game, limit in zip(games, (11, 1000), strict=False)
    ]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def actions(step, envs):
    return (step + np.arange(envs)) % 3 + 1  # fire, right, left


def assert_identical(found, wanted):
    tree_map(lambda a, b: torch.testing.assert_close(a, b, rtol=0, atol=0), found, wanted)


def assert_among(shared, whole):
    """Each row that `shared` still holds is the row of that key in `whole`, which has them all."""
    kept, rows = shared.contents(), whole.contents()
    places = (kept.key[:, None] == rows.key).int().argmax(1)
    assert_identical(kept, tree_map(lambda column: column[places.to(column.device)], rows))
    drawn = shared.sample(16)
    places = (drawn.key[:, None] == rows.key).int().argmax(1)
    assert_identical((drawn.obs, drawn.next_obs), (rows.obs[places], rows.next_obs[places]))


@pytest.mark.parametrize(
    ("padding", "mode", "n_step"),
    [("reset", AutoresetMode.NEXT_STEP, 1), ("zero", AutoresetMode.SAME_STEP, 3)],
)
def test_gymnasiums_stacks(games, padding, mode, n_step):
    envs = stacked(games, padding, mode)
    whole = rc.ReplayBuffer.from_env(envs, 200, n_step=n_step)
    shared = rc.ReplayBuffer.from_env(
        envs, 64, n_step=n_step, frames=FOUR, retention=rc.KeepRandom()
    )
    envs = RecordTransitions(RecordTransitions(envs, whole), shared)
    envs.reset(seed=0)
    for step in range(80):
        envs.step(actions(step, 2))
        if step % 20 == 19:
            assert_among(shared, whole)
    rows, stats = whole.contents(), shared.stats()
    assert rows.terminated.any() and rows.truncated.any()
    assert stats["compactions"] > 3 and stats["size"] >= 40 and stats["frames"] < 2 * stats["size"]


def cleanrl_steps(envs, count):
    """Its Atari scripts repair `next_obs` on truncation only, so a terminal one is a new stack."""
    obs, _ = envs.reset(seed=0)
    for step in range(count):
        action = actions(step, envs.num_envs)
        after, reward, terminated, truncated, infos = envs.step(action)
        real = after.copy()
        for env in np.flatnonzero(truncated):
            real[env] = infos["final_obs"][env]
        yield obs, real, action, reward, terminated, {"TimeLimit.truncated": truncated}
        obs = after


def test_cleanrls_terminal_observations(games):
    envs = stacked(games, "reset", AutoresetMode.SAME_STEP)
    spaces = envs.single_observation_space, envs.single_action_space
    whole = cleanrl.ReplayBuffer(160, *spaces, "cpu", 2)
    halved = cleanrl.ReplayBuffer(100, *spaces, "cpu", 2, optimize_memory_usage=True)
    shared = cleanrl.ReplayBuffer(100, *spaces, "cpu", 2, True, frames=FOUR)
    rainbows = [
        cleanrl.PrioritizedReplayBuffer(size, (4, 84, 84), "cpu", 3, 0.99, frames=frames)
        for size, frames in ((50, FOUR), (80, None))
    ]
    for obs, next_obs, action, reward, done, infos in cleanrl_steps(envs, 80):
        for rb in (whole, halved, shared):
            rb.add(obs, next_obs, action, reward, done, infos)
        for rb in rainbows:
            rb.add(obs[1:], action[1:], reward[1:], next_obs[1:], done[1:])
    assert_among(rainbows[0].buffer, rainbows[1].buffer)
    assert rainbows[0].buffer.nbytes / 50 < rainbows[1].buffer.nbytes / 80 / 3
    for rb, frames in ((halved, 4), (shared, 1)):
        assert_among(rb.buffer, whole.buffer)
        rows = rb.buffer.contents()
        assert rows.terminated.any() and rows.truncated.any() and len(rb) >= 90
        # A step has 8 frames unshared. In lanes this short, the spare ones add about a half.
        assert rb.buffer.nbytes / 100 < whole.buffer.nbytes / 160 * 1.75 * frames / 8


class Mirrored(PrioritizedReplayBuffer):
    """Gives each step to SB3's own buffer too."""

    def add(self, *step):
        super().add(*step)
        self.stock.add(*step)


@pytest.mark.parametrize("compress", [False, True])
def test_sb3s_stacks_while_dqn_trains_and_compacts(compress):
    env = make_atari_env(GAME, 2, seed=0, env_kwargs={"max_num_frames_per_episode": 200})
    model = DQN(
        "CnnPolicy",
        VecFrameStack(env, 4),
        buffer_size=80,
        learning_starts=40,
        batch_size=4,
        train_freq=16,
        policy_kwargs=SMALL,
        replay_buffer_class=Mirrored,
        replay_buffer_kwargs={
            "frames": {"stack": 4, "compress": compress},
            "retention": rc.KeepTop(),
        },
        seed=0,
    )
    ours = model.replay_buffer
    ours.stock = stock = ReplayBuffer(200, model.observation_space, model.action_space, n_envs=2)
    model.learn(192)
    rows, stats = tree_map(lambda t: t.cpu().numpy(), ours.store.contents()), ours.store.stats()
    at = np.divmod(rows.key, 2)
    np.testing.assert_array_equal(rows.obs, stock.observations[at])
    np.testing.assert_array_equal(rows.next_obs, stock.next_observations[at])
    np.testing.assert_array_equal(rows.terminated, stock.dones[at] * (1 - stock.timeouts[at]))
    np.testing.assert_array_equal(rows.truncated, stock.timeouts[at])
    assert stock.timeouts.any() and (stock.dones > stock.timeouts).any()
    assert stats["compactions"] > 3 and 60 <= stats["size"] > stats["unmeasured"]
    assert not compress or stats["compressed_bytes"] < stats["frames"] * 84 * 84 / 5


@pytest.mark.slow
def test_the_program_compacts_in_a_seventh_of_the_memory(capsys):
    atari.main(["--steps", "1600", "--buffer-size", "1000", "--learning-starts", "1300"])
    *_, kept, memory = capsys.readouterr().out.splitlines()
    assert "of 1,600 transitions, through 3 compactions" in kept
    assert 6.5 < float(memory.split()[-4]) < 7
