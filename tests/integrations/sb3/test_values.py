"""SB3's own buffers cast whatever they are given. Ours refuse what that would change."""

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")
from gymnasium import spaces

from replaycompact.integrations.sb3 import PrioritizedReplayBuffer

BOX = spaces.Box(-np.inf, np.inf, (2,))


class Masked(np.ma.MaskedArray):
    pass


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
        ({"obs": Masked([[0.0, 2.0]], [[True, False]])}, "obs is a masked array"),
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


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"a": np.ones((1, 2)), "b": np.array([[1, 1e300]])}, r"obs\['b'\] holds .*float32"),
        ({"a": np.ones((1, 2)), "b": np.ma.masked_less([[0.0, 2]], 1)}, "is a masked array"),
        ({"a": np.ones((1, 2)), "b": np.ones((1, 1))}, r"obs\['b'\] has shape \[1, 1\]"),
        ({"a": np.ones((1, 2))}, r"obs has \['a'\]"),
        (np.ones((1, 2)), "obs is no dict"),
    ],
)
def test_every_step_of_dicts_is_checked_and_matched_by_key(obs, message):
    def entries(t, order):
        return {key: np.full((1, 2), t + 10.0 * (key == "b")) for key in order}

    buffer = PrioritizedReplayBuffer(8, spaces.Dict(a=BOX, b=BOX), BOX, "cpu")
    for t, order in enumerate(["ab", "ba", "ab"]):
        add(buffer, t, obs=entries(t, order), next_obs=entries(t + 1, order[::-1]))
    with pytest.raises(ValueError, match=message):
        add(buffer, 3, obs=obs, next_obs=entries(4, "ab"))
    rows = buffer.store.contents()
    assert rows.obs["a"][:, 0].tolist() == [0, 1, 2]
    assert rows.next_obs["b"][:, 0].tolist() == [11, 12, 13]
    assert not rows.truncated.any()
