"""Ctrl-C at each point in turn. Step `t` has obs `t`, action `t`, reward 1 and next_obs `t + 1`."""

import itertools

import numpy as np
import pytest
import torch

pytest.importorskip("gymnasium")

from gymnasium import spaces

import replaycompact as rc
from replaycompact.integrations.cleanrl import PrioritizedReplayBuffer, ReplayBuffer
from tests.interrupting import interrupted

SLOTS, SPACES = 8, (spaces.Box(-99, 99, (1,)), spaces.Discrete(99))
KINDS = {
    "ring": lambda: ReplayBuffer(SLOTS, *SPACES, "cpu", seed=0),
    "compacting": lambda: ReplayBuffer(SLOTS, *SPACES, "cpu", retention=rc.KeepTop(0.75), seed=0),
    "rainbow": lambda: PrioritizedReplayBuffer(SLOTS, (1,), "cpu", 3, 1, seed=0),
}


def add(rb, t):
    obs = np.full((1, 1), t, np.float32)
    if isinstance(rb, ReplayBuffer):
        rb.add(obs, obs + 1, np.array([t]), np.ones(1), np.zeros(1, bool), [{}])
    else:
        rb.add(obs, t, 1.0, obs + 1, False)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_interrupted_step_can_be_lost(kind, stride):
    for trial, point in enumerate(itertools.count(1, stride)):
        rb = KINDS[kind]()
        for t in range(SLOTS):
            add(rb, t)
        if not interrupted(lambda rb=rb: add(rb, SLOTS), point, again=trial % 2 == 1):
            break
        add(rb, SLOTS + 1)
        rb.buffer.end_episodes()
        rows = rb.buffer.contents()
        assert torch.equal(rows.obs[:, 0], rows.action.float()), point
        assert torch.equal(rows.next_obs[:, 0], rows.action + rows.reward), point
        stored = rows.action.tolist()
        # An interrupted step can take with it the n-step row that it would have finished.
        at_risk = SLOTS, SLOTS + 1 - rb.buffer.n_step
        taken = [t for t in range(SLOTS + 2) if t in stored or t not in at_risk]
        assert rb.buffer.stats()["added"] == len(taken) and stored == taken[-len(stored) :], point
    assert trial > 0
