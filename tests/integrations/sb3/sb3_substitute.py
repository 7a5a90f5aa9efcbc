"""A pytest plugin that makes SB3's own tests use our buffers."""

from collections import Counter

import numpy as np
import pytest
import stable_baselines3
from stable_baselines3.common import buffers, off_policy_algorithm

from replaycompact.integrations.sb3 import PrioritizedHerReplayBuffer, PrioritizedReplayBuffer

# By how a test's name begins. Each must fail, so that this list cannot hide one that passes.
CANNOT_APPLY = {
    "test_nstep_no_terminations": "it samples unfinished returns by ring slot and writes to dones",
}
outcomes = Counter()
built = []


class ReplayBuffer(PrioritizedReplayBuffer):
    def __init__(self, *args, **kwargs):
        built.append(type(self))
        super().__init__(*args, **kwargs)

    def __setattr__(self, name, value):
        # The dtype test sets `full` to get rows of zeros, which the buffer itself would refuse.
        if name == "full" and value:
            for arrays in empty_steps(self):
                self.add(*arrays, [{}] * self.n_envs)
        super().__setattr__(name, value)


def empty_steps(buffer):
    obs, actions, nothing = buffer.observations, buffer.actions, np.zeros(buffer.n_envs)
    for slot in range(buffer.size(), buffer.buffer_size):
        step = {key: a[slot] for key, a in obs.items()} if isinstance(obs, dict) else obs[slot]
        yield step, step, actions[slot], nothing, nothing


class DictReplayBuffer(ReplayBuffer):
    """A class of its own, because the tests use the classes as dict keys."""


class NStepReplayBuffer(ReplayBuffer):
    def __init__(self, *args, n_steps=3, gamma=0.99, **kwargs):
        super().__init__(*args, n_steps=n_steps, gamma=gamma, **kwargs)


class HerReplayBuffer(PrioritizedHerReplayBuffer, ReplayBuffer):
    """`load_replay_buffer` wants a subclass of what it knows as ReplayBuffer."""


SUBSTITUTES = {cls.__name__: cls for cls in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    vars(off_policy_algorithm).update(SUBSTITUTES)
    # Only while the tests import them: HerReplayBuffer's bases look these names up as they run.
    with pytest.MonkeyPatch.context() as patch:
        for name, cls in SUBSTITUTES.items():
            patch.setattr(buffers, name, cls)
        patch.setattr(stable_baselines3, "HerReplayBuffer", HerReplayBuffer)
        return (yield)


def pytest_collection_modifyitems(config, items):
    # These have no replay buffer. Not by -k, which ignores case and finds "PPO" in "MlpPolicy".
    on_policy = [item for item in items if "A2C" in item.name or "PPO" in item.name]
    config.hook.pytest_deselected(items=on_policy)
    items[:] = [item for item in items if item not in on_policy]
    for item in items:
        for start, reason in CANNOT_APPLY.items():
            if item.name.startswith(start):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        outcomes[bool(built)] += 1
    built[:] = built if report.when == "setup" else []


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"{outcomes[True]} passed with our buffer, and {outcomes[False]} that build none"
    )
