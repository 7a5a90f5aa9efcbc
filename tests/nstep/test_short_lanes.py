"""Lanes in which a compaction frees fewer slots than an episode's end has rows."""

import copy
import itertools

import pytest
import torch

import replaycompact as rc
from tests.interrupting import interrupted


def add(buffer, t, *, end=False):
    buffer.add([t], [t], [1.0], [t + 1], [end], td_error=[t + 1.0])


def about_to_end():
    """Six rows in eight slots, and four steps that wait."""
    buffer = rc.ReplayBuffer(8, n_step=5, retention=rc.KeepTop(0.75, 0.75), seed=0)
    for t in range(10):
        add(buffer, t)
    return buffer


def test_an_episodes_rows_go_in_as_few_writes_as_fit(monkeypatch):
    buffer, sizes = about_to_end(), []
    write = buffer._store.kernels.write

    def counted(state, rows):
        sizes.append(int((rows.order > 0).sum()))
        write(state, rows)

    monkeypatch.setattr(buffer._store.kernels, "write", counted)
    add(buffer, 10, end=True)
    assert sizes == [2, 2, 1]
    assert buffer.contents().obs.tolist() == [4, 5, 6, 7, 8, 9, 10]


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupt_neither_repeats_nor_reorders_them(stride):
    start = about_to_end()
    for trial, point in enumerate(itertools.count(1, stride)):
        buffer = copy.deepcopy(start)
        if not interrupted(lambda b=buffer: add(b, 10, end=True), point, again=trial % 2 == 1):
            break
        buffer = copy.deepcopy(buffer)
        buffer.end_episodes()
        rows = buffer.contents()
        assert rows.obs.tolist() == rows.key.tolist(), point
    assert trial > 10


def test_saved_rows_whose_first_places_were_already_stored():
    class Broken(rc.KeepTop):
        def score(self, rows):
            raise ZeroDivisionError

    buffer = rc.ReplayBuffer(8, n_step=5, retention=Broken(0.75, 0.75), seed=0)
    with pytest.raises(ZeroDivisionError):
        for t in range(11):
            add(buffer, t, end=t == 10)
    state = buffer.state_dict()
    order = state["arrays"]["deferred.order"]
    assert sorted(order[0].tolist()) == [0, 0, 1, 2, 3]
    order += 2 * (order > 0)  # as earlier versions left it
    buffer.load_state_dict(state)
    buffer._store.retention = rc.KeepTop(0.75, 0.75)
    buffer.end_episodes()
    rows = buffer.contents()
    assert rows.obs.tolist() == [4, 5, 6, 7, 8, 9, 10]
    assert torch.equal(rows.key, rows.obs)
