"""Ctrl-C at each point in turn. Step `t` has obs `t`, action `t`, reward 1 and next_obs `t + 1`."""

import itertools
import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

from gymnasium import spaces

import replaycompact as rc
from replaycompact.integrations.sb3 import PrioritizedReplayBuffer, steps
from tests.interrupting import interrupted

pytestmark = pytest.mark.filterwarnings("ignore:.*no TD error came back")

BOX, SLOTS, GATHERED = spaces.Box(-99, 99, (1,)), 16, 4
# The options, and how many steps are taken beforehand.
KINDS = {
    "gathering": ({}, 14),
    "no room to gather": ({}, 8),
    "compacting midway": ({"flush_at": 2}, 18),
    "wrapping": ({"retention": rc.KeepNewest(), "flush_at": 2}, 18),
    "loaded": ({"loaded": True}, 6),
    "n_steps": ({"n_steps": 3, "gamma": 1}, 6),
    "frames": ({"frames": {"stack": 1, "frames_per_row": 3}}, 6),
}
CALLS = {
    "add": lambda buffer, t: add(buffer, t),
    "sample": lambda buffer, t: buffer.sample(2),
    "store": lambda buffer, t: buffer.store,
    "save": lambda buffer, t: pickle.dumps(buffer),
}


@pytest.fixture(autouse=True)
def few_are_gathered(monkeypatch):
    monkeypatch.setattr(steps, "_GATHERED_STEPS", GATHERED)


def add(buffer, t):
    obs = np.full((2, 1), t, np.float32)
    buffer.add(obs, obs + 1, obs, np.ones(2), np.zeros(2, bool), [{}, {}])


def make(count, *, flush_at=None, loaded=False, device="cpu", **options):
    options = {"retention": rc.KeepTop(0.75), "storage_device": device} | options
    buffer = PrioritizedReplayBuffer(2 * SLOTS, BOX, BOX, "cpu", 2, seed=0, **options)
    for t in range(count):
        if t == flush_at:
            buffer.flush()
        add(buffer, t)
    return pickle.loads(pickle.dumps(buffer)) if loaded else buffer


def check(kind, name, stride, device="cpu"):
    options, t = KINDS[kind]
    for trial, point in enumerate(itertools.count(1, stride)):
        buffer = make(t, device=device, **options)
        if not interrupted(lambda b=buffer: CALLS[name](b, t), point, again=trial % 2 == 1):
            return trial
        if trial % 3 == 1:
            interrupted(buffer.flush, point)
        elif trial % 3 == 2:
            buffer = pickle.loads(pickle.dumps(buffer))
        after = t + (name == "add")
        for later in range(after, after + 3):
            add(buffer, later)
        buffer.store.end_episodes()
        rows, added = buffer.store.contents(), buffer.store.stats()["added"]
        assert torch.equal(rows.obs, rows.action), point
        assert torch.equal(rows.next_obs[:, 0], rows.obs[:, 0] + rows.reward), point
        first, second = rows.obs.view(2, -1).tolist()
        # An interrupted step can take with it the n-step row that it would have finished.
        at_risk = (t, t + 1 - buffer.n_steps) if name == "add" else ()
        taken = [s for s in range(after + 3) if s in first or s not in at_risk]
        assert added == 2 * len(taken) and first == second == taken[-len(first) :], point
        assert len(first) >= min(len(taken), 0.75 * SLOTS), point


@pytest.mark.parametrize("name", ["add", "sample"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_interrupted_step_can_be_lost(kind, name):
    assert check(kind, name, 397 if kind == "loaded" else 17) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_at_every_point(kind, name):
    # Loading has thousands of points, nearly all in the core, whose own tests visit each.
    assert check(kind, name, 5 if kind == "loaded" else 1) > 0


def test_a_buffer_whose_policy_has_raised_can_be_saved():
    def fail(self, rows):
        raise ZeroDivisionError

    class Custom(rc.KeepTop):
        score = fail

    buffer = make(SLOTS + 2, retention=Custom())
    with pytest.raises(ZeroDivisionError):
        buffer.sample(2)
    assert pickle.loads(pickle.dumps(buffer)).size() == SLOTS
