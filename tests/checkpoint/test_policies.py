"""Policies with `run` or `half_life`, and `KeepAll`, which earlier format versions cannot hold.

`version3_retention.zip` holds `written(FADING)`. Never rewrite it.
"""

import pickle
from pathlib import Path

import pytest

import replaycompact as rc

FADING = rc.KeepTop(0.5, 0.125, run="episode", half_life=0.5)


def go_on(buffer, steps):
    for t in steps:
        buffer.add([float(t)], [t], [1.0], [t + 1.0], [t % 3 == 2], td_error=[t * 5 % 7 + 1.0])
    return buffer


def written(policy):
    return go_on(rc.ReplayBuffer(16, retention=policy, seed=0), range(12))


@pytest.mark.parametrize(
    ("policy", "version"),
    [
        (rc.KeepTop(), 1),
        (rc.KeepTop(run=4), 3),
        (rc.KeepRandom(half_life=2), 3),
        (FADING, 3),
        (rc.KeepAll(), 3),
    ],
    ids=str,
)
def test_a_policy_comes_back_in_the_lowest_version_that_holds_it(policy, version, tmp_path):
    buffer = written(policy)
    assert buffer.state_dict()["version"] == version
    buffer.save(tmp_path / "buffer.zip")
    receiver = rc.ReplayBuffer(4, retention=rc.KeepRandom())
    receiver.load_state_dict(buffer.state_dict())
    pickled = pickle.loads(pickle.dumps(buffer))
    steps = range(12, 16 if isinstance(policy, rc.KeepAll) else 60)
    wanted = go_on(buffer, steps).contents().key.tolist()
    for loaded in (rc.ReplayBuffer.load(tmp_path / "buffer.zip"), receiver, pickled):
        assert repr(loaded.retention) == repr(policy)
        assert go_on(loaded, steps).contents().key.tolist() == wanted
        if isinstance(policy, rc.KeepAll):
            with pytest.raises(ValueError, match="Call resize"):
                go_on(loaded, [16])


def test_version_3_opens_with_its_options():
    loaded = rc.ReplayBuffer.load(Path(__file__).with_name("version3_retention.zip"))
    assert (loaded.retention.run, loaded.retention.half_life) == ("episode", 0.5)
    first, second = (go_on(b, range(12, 60)).contents() for b in (loaded, written(FADING)))
    assert first.obs.tolist() == second.obs.tolist()


def test_a_policy_of_your_own_is_named_with_its_run(tmp_path):
    class Own(rc.KeepTop):
        run = "episode"

    written(Own()).save(tmp_path / "buffer.zip")
    with pytest.raises(ValueError, match=r"Own\(fraction=0.75, recent=0.25, run='episode'\)"):
        rc.ReplayBuffer.load(tmp_path / "buffer.zip")


@pytest.mark.parametrize("option", [{"run": 0}, {"run": "all"}, {"half_life": -1}])
def test_damaged_options_are_refused(option):
    buffer = written(FADING)
    state = buffer.state_dict()
    state["settings"]["store"]["retention"] |= option
    with pytest.raises(ValueError, match=f"damaged: {next(iter(option))} is"):
        buffer.load_state_dict(state)
