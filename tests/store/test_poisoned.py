"""Rows whose errors come back NaN or infinite."""

import pytest
import torch

import replaycompact as rc

pytestmark = pytest.mark.filterwarnings("ignore:td_error held NaN")


class KeepOldest(rc.Retention):
    def score(self, rows):
        return rows.age


@pytest.mark.parametrize("first_error", [None, [9.0]])
@pytest.mark.parametrize(
    "retention",
    [rc.KeepTop(), rc.KeepRandom(), rc.KeepRandom(half_life=9), rc.KeepTop(run=2), KeepOldest()],
    ids=repr,
)
def test_one_leaves_before_a_ring_would_drop_it(backend, retention, first_error):
    buffer = backend.buffer(8, retention=retention)
    for step in range(9):
        buffer.add([step], [0], [0.0], [0], [False], td_error=first_error)
        if step == 1:
            buffer.update_priorities([0, 1], [torch.nan, torch.inf])
    assert buffer.contents().obs.tolist() == [2, 3, 4, 5, 6, 7, 8]


def test_one_is_drawn_as_before_and_a_finite_error_heals_it(backend):
    buffer, nan = backend.buffer(8, priority=rc.Proportional(alpha=1, eps=0)), torch.nan
    buffer.extend(*[[[0] * 4]] * 5, td_error=[[4, 1, 1, 1]])
    buffer.update_priorities([0, 1, 1, 2, 2], [nan, nan, 2, 3, nan])
    assert buffer.priorities([0, 1, 2, 3]).tolist() == [0, 2, 3, 1]
    assert buffer.sample(10).key.bincount().tolist() == [4, 2, 3, 1]
    assert buffer.stats()["nonfinite_updates"] == 3
    buffer.update_priorities([0], [5])
    buffer.compact(3)
    assert buffer.contents().key.tolist() == [0, 2, 3]


def test_new_rows_inherit_nothing_from_one(backend):
    buffer = backend.buffer(8)
    buffer.add([0], [0], [0.0], [0], [False])
    buffer.update_priorities([0], [torch.nan])
    buffer.add([0], [0], [0.0], [0], [False])
    assert buffer.priorities([1]).tolist() == [1]
