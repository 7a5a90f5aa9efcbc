"""A bare row store, with fields that are no transition."""

import pytest
import torch

import replaycompact as rc
from replaycompact.checkpoint import archive, stores
from replaycompact.checkpoint.snapshot import from_dict, to_dict
from replaycompact.kernels.state import Write
from replaycompact.store.layout import Field, Layout
from replaycompact.store.rows import RowStore
from tests.checkpoint.runs import assert_same


def blank(backend):
    return RowStore(8, 2, backend.device, rc.Proportional(), rc.KeepTop(), 0, backend.name)


def write(store, steps):
    for step in steps:
        values = {"z": torch.full((2, 3), step + 1j), "id": {4: torch.tensor([step, -step])}}
        if store.layout is None:
            store.define(Layout({name: Field.like(name, v, 1) for name, v in values.items()}))
        errors = torch.tensor([step % 3, step % 4], dtype=torch.float32, device=store.device)
        store.write(Write(store.layout.sources(values, (2,), store.device), None, errors))
    keys = store.stored_keys()
    columns, weight = store.layout.empty(len(keys), store.device), keys.float()
    store.get(keys, columns, weight, torch.empty_like(keys))
    return [(columns, keys, store.errors(keys))]


def test_a_store_resumes_from_a_file_and_from_a_state_dict(fast_backend, tmp_path):
    store, taker = blank(fast_backend), blank(fast_backend)
    write(store, range(9))
    with open(tmp_path / "rows.zip", "wb") as file:
        archive.write(file, stores.capture(store))
    state, lock = to_dict(stores.capture(store)), taker.lock
    taker.become(stores.restore(from_dict(state), stores.choices_of(taker)))
    assert taker.lock is lock
    expected = write(store, range(9, 15))
    with archive.read(tmp_path / "rows.zip") as snapshot:
        loaded = stores.restore(snapshot, stores.choices_of(store))
    for twin in (loaded, taker):
        assert_same(write(twin, range(9, 15)), expected)
    with pytest.raises(ValueError, match="not a ReplayBuffer"):
        rc.ReplayBuffer.load(tmp_path / "rows.zip")
