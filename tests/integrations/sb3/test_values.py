"""SB3's own buffers cast whatever they are given. Ours refuse what that would change."""

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")
from gymnasium import spaces

from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

BOX = spaces.Box(-np.inf, np.inf, (2,))


def add(buffer, t, **changed):
    obs = np.full((1, 2), float(t))
    step = {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": obs[:, 0]}
    buffer.add(**step | changed, done=np.zeros(1, bool), infos=[{}])


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"next_obs": np.array([[np.inf, -1e300]])}, r"next_obs holds .*1e\+300.*float32"),
        ({"reward": np.array([1e39])}, r"reward holds .*1e\+39.*float32"),
        ({"obs": np.ma.masked_less([[0.0, 2.0]], 1)}, "obs is a masked array"),
    ],
)
def test_a_step_that_would_change_is_refused_and_takes_no_other_with_it(before, changed, message):
    buffer = PrioritizedReplayBuffer(8, BOX, BOX, "cpu")
    for t in range(before):
        add(buffer, t)
    with pytest.raises(ValueError, match=message):
        add(buffer, before, **changed)
    add(buffer, before + 1, reward=np.array([np.inf]))
    rows = buffer.store.contents()
    assert rows.reward.tolist() == [*range(before), np.inf]
    assert rows.truncated.tolist() == [t == before - 1 for t in range(before + 1)]
