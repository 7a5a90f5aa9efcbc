"""A call that is cut short, by Ctrl-C, a signal or a lack of memory, leaves a sound buffer."""

import copy
import itertools
import warnings
from functools import partial

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.interrupting import interrupted
from tests.store.model import add, assert_whole, filled, names

HALF = rc.KeepTop(0.5, 0)


def fail_once(monkeypatch, owner, name, error):
    def fail(*args, **options):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(owner, name, fail)


def assert_sound(buffer, wanted):
    rows = buffer.contents()
    assert (rows.obs.tolist(), len(buffer)) == (wanted, len(wanted))
    assert not buffer.priorities(rows.key).isnan().any()
    assert_whole(buffer.sample(16))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, torch.OutOfMemoryError])
@pytest.mark.parametrize("stage", ["select", "move", "rebuild_index_and_tree"])
def test_a_compaction_happens_whole_or_not_at_all(monkeypatch, fast_backend, stage, error):
    buffer = filled(fast_backend, np.arange(12), 8, retention=HALF)
    fail_once(monkeypatch, buffer._store.kernels, stage, error)
    with pytest.raises(error):
        add(buffer, [12])
    assert_sound(copy.deepcopy(buffer), list(range(4 if stage == "select" else 8, 12)))
    assert_sound(buffer, list(range(4 if stage == "select" else 8, 12)))
    add(buffer, [12])
    assert_sound(buffer, [8, 9, 10, 11, 12])


@pytest.mark.parametrize("operation", ["write", "update"])
def test_ctrl_c_before_the_tree_is_refreshed(monkeypatch, backend, operation):
    if backend.name == "numba":
        pytest.skip("one native call does both")
    buffer = filled(backend, [1, 2], 8)
    name = "rows" if backend.name == "torch" else operation
    module = pytest.importorskip(f"replaycompact.kernels.on_{backend.name}.{name}")
    fail_once(monkeypatch, module, "refresh", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        add(buffer, [2], td_error=[7]) if operation == "write" else buffer.update_priorities(0, 7)
    add(buffer, [3])
    assert_sound(buffer, [0, 1, 2, 3] if operation == "write" else [0, 1, 3])
    assert buffer.priorities(buffer.contents().key)[-1] == 7


def test_a_signal_handler_cannot_save_half_a_compaction(monkeypatch, tmp_path):
    buffer, path = rc.ReplayBuffer(4, retention=HALF), tmp_path / "buffer.zip"
    add(buffer, [[0, 1, 2, 3]], "extend")
    buffer.save(path)
    rebuild_index_and_tree = buffer._store.kernels.rebuild_index_and_tree

    def settle_after_a_handler(state):
        with pytest.raises(RuntimeError, match="middle of a change"):
            buffer.save(path)
        rebuild_index_and_tree(state)

    with monkeypatch.context() as patch:
        patch.setattr(buffer._store.kernels, "rebuild_index_and_tree", settle_after_a_handler)
        add(buffer, [4])
    assert (names(rc.ReplayBuffer.load(path)), names(buffer)) == ([0, 1, 2, 3], [2, 3, 4])


def test_ctrl_c_in_a_compaction_loses_no_finished_n_step_row(monkeypatch):
    buffer = rc.ReplayBuffer(8, n_step=2, retention=HALF)
    add(buffer, np.arange(8)[None], "extend")
    fail_once(monkeypatch, buffer._store.kernels, "move", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        add(buffer, [8])
    add(buffer, [9])
    assert names(buffer) == [3, 4, 5, 6, 7, 8, 9]


def test_a_warning_made_an_error_repeats_no_n_step_row():
    buffer = rc.ReplayBuffer(8, n_step=2)
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter("error")
        add(buffer, [0], td_error=[np.nan])
    add(buffer, [[1, 2, 3]], "extend")
    assert names(buffer) == [0, 1, 2, 3]


def test_ctrl_c_at_any_point_of_a_compaction_by_faded_episodes():
    policy = rc.KeepTop(0.5, 0, run="episode", half_life=1)
    start = rc.ReplayBuffer(8, retention=policy)
    add(start, np.arange(8)[None], "extend", td_error=[[0.0, 9, 0, 0, 1, 1, 1, 1]])
    seen = set()
    for point in itertools.count(1):
        buffer = copy.deepcopy(start)
        stopped = interrupted(partial(buffer.compact, 4), point)
        seen.add(tuple(names(buffer)))
        assert_sound(buffer, names(buffer))
        if not stopped:
            break
    assert seen == {tuple(range(8)), (1, 2, 3, 7)}
