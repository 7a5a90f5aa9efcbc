import weakref

import numpy as np
import pytest

import replaycompact as rc
from replaycompact.store import resize
from tests.store.model import add, assert_whole, filled, names


def test_shrinking_keeps_what_the_policy_values_and_its_keys(backend):
    buffer = filled(backend, [5, 1, 9, 2, 7, 3, 0, 0], retention=rc.KeepTop(0.75, 0.25))
    keys = buffer.contents().key
    buffer.resize(4)
    assert names(buffer) == [0, 2, 4, 7]
    buffer.update_priorities(keys, 10 + np.arange(8))
    assert buffer.priorities(keys).nan_to_num(-1).tolist() == [10, -1, 12, -1, 14, -1, -1, 17]
    assert_whole(buffer.sample(8))


def test_growing_keeps_everything_and_makes_room(backend):
    buffer = filled(backend, np.ones(4))
    buffer.resize(6)
    add(buffer, [[4, 5]], "extend")
    assert names(buffer) == list(range(6))


def test_shrinking_returns_the_memory(fast_backend):
    buffer = filled(fast_backend, np.ones(100_000))
    state = buffer._store.state
    before, old = buffer.nbytes, [weakref.ref(a) for a in (state.rows, state.keys, state.index)]
    del state
    buffer.resize(1000)
    assert buffer.nbytes < before / 50
    assert [reference() for reference in old] == [None] * 3


def test_a_failure_midway_leaves_the_buffer_as_it_was(fast_backend, monkeypatch):
    buffer, twin = (filled(fast_backend, np.arange(30), 20) for _ in range(2))

    def fail(*args):
        raise MemoryError

    monkeypatch.setattr(resize, "_copy", fail)
    with pytest.raises(MemoryError):
        buffer.resize(5)
    assert (buffer.capacity, names(buffer)) == (20, names(twin))
    assert buffer.sample(9).key.tolist() == twin.sample(9).key.tolist()


def test_a_capacity_that_cannot_fit_is_refused_with_the_bytes_needed(fast_backend):
    with pytest.raises(MemoryError, match="needs 30,000,000,000,000 bytes"):
        fast_backend.buffer(10**12)
    wide, buffer = np.zeros((1, 2**20), np.float32), fast_backend.buffer(1_000_000)
    with pytest.raises(MemoryError, match=r"capacity is 1,000,000, which needs 8,388,6"):
        buffer.add(wide, [0], [0], wide, [0])
    buffer.resize(2)
    buffer.add(wide, [0], [0], wide, [0])
    with pytest.raises(MemoryError, match="Pass a capacity under"):
        buffer.resize(1_000_000)
    assert (len(buffer), buffer.capacity) == (1, 2)
