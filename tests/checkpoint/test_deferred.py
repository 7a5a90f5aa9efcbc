"""A buffer whose policy raises is saved with the finished rows that wait for that policy.

`version3_n_step.zip` and `version3_sequences.zip` hold `stuck` buffers. Never rewrite them.
"""

from pathlib import Path

import pytest
import torch

import replaycompact as rc

HERE = Path(__file__).parent
NEWEST = rc.KeepTop(0.5, 0.5)


class Broken(rc.KeepTop):
    def score(self, rows):
        raise ZeroDivisionError


def make(kind, retention):
    if kind == "sequences":
        return rc.SequenceBuffer(8, 2, 1, retention=retention, seed=0)
    frames = rc.SharedFrames(1, frames_per_row=2) if kind == "frames" else None
    return rc.ReplayBuffer(8, n_step=3, gamma=0.5, retention=retention, frames=frames, seed=0)


def add(buffer, t):
    buffer.add([float(t)], [t], [1.0], [t + 1.0], [t == 8], td_error=[t + 1.0])


def stuck(kind):
    """A buffer that has taken a step whose rows it could not make room for, and the next step."""
    buffer = make(kind, Broken(0.5, 0.5))
    with pytest.raises(ZeroDivisionError):
        for t in range(20):
            add(buffer, t)
    return buffer, t + 1


def assert_nothing_was_lost(loaded, kind, next_step):
    whole = make(kind, NEWEST)
    for t in range(next_step + 1):
        add(whole, t)
    add(loaded, next_step)
    assert loaded.stats()["added"] == whole.stats()["added"]
    newest = [
        {name: field[-4:] for name, field in vars(b.contents()).items() if torch.is_tensor(field)}
        for b in (loaded, whole)
    ]
    torch.testing.assert_close(*newest)
    torch.testing.assert_close(*[b.priorities(newest[0]["key"]) for b in (loaded, whole)])


@pytest.mark.parametrize("kind", ["n_step", "frames", "sequences"])
def test_an_emergency_save_loses_no_row(kind, tmp_path):
    buffer, t = stuck(kind)
    assert buffer.state_dict()["version"] == 3
    buffer.save(tmp_path / "buffer.zip")
    loaded = type(buffer).load(tmp_path / "buffer.zip", retention=NEWEST)
    assert_nothing_was_lost(loaded, kind, t)
    assert loaded.state_dict()["version"] < 3


@pytest.mark.parametrize(
    ("kind", "cls"), [("n_step", rc.ReplayBuffer), ("sequences", rc.SequenceBuffer)]
)
def test_version_3_opens_whole(kind, cls):
    loaded = cls.load(HERE / f"version3_{kind}.zip", retention=NEWEST)
    assert_nothing_was_lost(loaded, kind, stuck(kind)[1])


@pytest.mark.parametrize("order", [[1, 1, 0], [0, 4, 1], [-1, 0, 0]])
def test_deferred_rows_out_of_order_are_refused(order):
    buffer, _ = stuck("n_step")
    state = buffer.state_dict()
    state["arrays"]["deferred.order"][0] = torch.tensor(order)
    with pytest.raises(ValueError, match="damaged: its deferred rows"):
        buffer.load_state_dict(state)
