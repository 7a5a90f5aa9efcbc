"""Subclasses that override the methods through which SB3's buffers make their samples."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("stable_baselines3")

from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedHerReplayBuffer, PrioritizedReplayBuffer
from tests.integrations.sb3 import test_hindsight
from tests.integrations.sb3.test_buffer import BOX, SPACES, assert_same_rows, play


class Mirrored(PrioritizedReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        self.slots, first = batch_inds, super()._get_samples(batch_inds, env)
        first.observations.zero_()  # which must not show in a second copy
        data = super()._get_samples(batch_inds.copy(), env)
        return data._replace(observations=-data.observations, rewards=data.rewards.sqrt())


class Copied(PrioritizedReplayBuffer):
    _get_samples = ReplayBuffer._get_samples


def assert_prioritized(buffer, samples):
    q = torch.zeros_like(samples.dones, requires_grad=True)
    F.mse_loss(q, samples.rewards + torch.full_like(q, 5))
    torch.testing.assert_close(buffer.flush().priorities(samples.keys), samples.rewards[:, 0] + 5)


@pytest.mark.parametrize("retention", [rc.KeepRandom(), rc.KeepNewest()], ids=str)
def test_get_samples_is_given_the_rows_that_were_drawn(retention):
    ours, plain = (
        cls(60, BOX, BOX, "cpu", 3, retention=retention, seed=0)
        for cls in (Mirrored, PrioritizedReplayBuffer)
    )
    for _ in range(12):
        play([ours, plain], 3)
        found, expected = ours.sample(40), plain.sample(40)
        assert torch.equal(found.observations, -expected.observations)
        assert (ours.row_keys[ours.slots] == expected.keys.numpy()[:, None]).any(1).all()
    assert_prioritized(ours, found)


def test_get_samples_may_read_the_arrays_of_one_env():
    buffer = Copied(20, BOX, BOX, "cpu")
    play([buffer], 50)
    samples = buffer.sample(30)
    rows = buffer.store.get(samples.keys)
    assert torch.equal(samples.observations, rows.obs)
    assert torch.equal(samples.dones[:, 0] > 0, rows.terminated)
    assert_prioritized(buffer, samples)


@pytest.mark.parametrize("options", [{"n_envs": 2}, {"n_steps": 2, "gamma": 0.5}], ids=str)
def test_it_may_not_where_a_slot_does_not_say_what_was_drawn(options):
    buffer = Copied(20, BOX, BOX, "cpu", **options)
    play([buffer], 5)
    with pytest.raises(TypeError, match=r"Copied\._get_samples reads the arrays"):
        buffer.sample(4)


HOOKS = {
    "_normalize_obs": lambda self, obs, env=None: (
        {key: value + 1 for key, value in obs.items()} if isinstance(obs, dict) else obs + 1
    ),
    "_normalize_reward": staticmethod(lambda reward, env=None: np.tanh(reward[:, :1])),
    "to_torch": lambda self, array, copy=True: torch.tensor(array, dtype=torch.float64),
}


@pytest.mark.parametrize("space", ["box", "dict"])
@pytest.mark.parametrize("name", HOOKS)
def test_conversions_give_what_they_do_in_sb3(name, space):
    ours, stock = (
        type("Own", (cls,), {name: HOOKS[name]})(20, *SPACES[space], "cpu", n_envs=2)
        for cls in (PrioritizedReplayBuffer, DictReplayBuffer if space == "dict" else ReplayBuffer)
    )
    play([ours, stock], 8)
    assert_same_rows(ours, stock)
    samples = ours.sample(9)
    assert (samples.rewards < 1).all() == (name == "_normalize_reward")
    if name != "to_torch":
        assert_prioritized(ours, samples)


def test_hindsight_gives_get_samples_relabelled_rows_and_refuses_its_other_hooks():
    class Flipped(PrioritizedHerReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            data = super()._get_samples(batch_inds, env)
            return data._replace(actions=data.actions + 7)

    samples = test_hindsight.agent(kind=Flipped).learn(36).replay_buffer.sample(50)
    assert len(test_hindsight.check(samples)[0]) == 40 and samples.actions.min() == 7
    with pytest.raises(TypeError, match="overrides _sample_goals"):
        type("Own", (PrioritizedHerReplayBuffer,), {"_sample_goals": lambda *_: None})
