"""Loading into a buffer that was not made as the saved one was."""

import enum
import json

import numpy as np
import pytest
import torch

import replaycompact as rc

pytest.importorskip("torchrl")
from tensordict import TensorDict
from torchrl import data as trl

from replaycompact.integrations.torchrl import (
    CompactingSampler,
    CompactingStorage,
    CompactingWriter,
    make_replay_buffer,
)


def rows(start, stop):
    """Two envs' steps, by time and then env."""
    names = torch.arange(start, stop).view(-1, 2).T
    return TensorDict(name=names, episode=names % 2, td_error=names + 1.0, batch_size=names.shape)


def load(rb, saved, folder):
    if folder is None:
        return rb.load_state_dict(saved.state_dict())
    saved.dumps(folder)
    rb.loads(folder)


@pytest.fixture(params=["files", "state_dict"])
def folder(request, tmp_path):
    return tmp_path if request.param == "files" else None


@pytest.mark.parametrize("retention", [rc.KeepTop(run=2), rc.KeepNewest()], ids=repr)
@pytest.mark.parametrize("slice_len", [None, 2])
@pytest.mark.parametrize("count", [0, 6, 26])
def test_a_larger_buffer_keeps_its_capacity(retention, slice_len, count, folder):
    options = {"retention": retention, "ndim": 2, "slice_len": slice_len, "alpha": 1, "beta": 1}
    saved, rb = (make_replay_buffer(size, seed=0, **options) for size in (10, 40))
    index = saved.extend(rows(0, count))
    names = sorted(saved[:]["name"].tolist()) if count else []
    load(rb, saved, folder)
    assert (rb.storage.max_size, len(rb)) == (40, len(names))

    later = rb.extend(rows(count, count + 30))
    names += range(count, count + 30)
    assert sorted(rb[:]["name"].tolist()) == names
    by_name = torch.cat([index, later], 1).T.reshape(-1)
    assert rb[by_name[names]]["name"].tolist() == names
    assert rb.storage.priorities(by_name[names]).tolist() == [name + 1 for name in names]
    batch = rb.sample(2000)
    assert set(batch["name"].tolist()) == set(names)
    if slice_len is None:
        torch.testing.assert_close(batch["priority_weight"], (names[0] + 1) / batch["td_error"])


def test_a_smaller_one_grows_and_says_so(folder):
    saved, rb = make_replay_buffer(20, ndim=2), make_replay_buffer(10, ndim=2)
    saved.extend(rows(0, 16))
    with pytest.warns(UserWarning, match="capacity 20, so this one grows to that from 10"):
        load(rb, saved, folder)
    assert (rb.storage.max_size, len(rb)) == (20, 16)


@pytest.mark.parametrize("kind", [trl.LazyTensorStorage, trl.LazyMemmapStorage])
def test_what_torchrls_own_storage_saved_is_refused_with_a_remedy_that_works(kind, folder):
    stock, rb = trl.TensorDictReplayBuffer(storage=kind(10)), make_replay_buffer(10)
    stock.extend(rows(0, 4).reshape(-1))
    rb.extend(rows(8, 10).reshape(-1))
    with pytest.raises(ValueError, match=r"TorchRL's own storages.*rb.extend\(that\[:\]\)"):
        load(rb, stock, folder)
    rb.extend(stock[:])
    assert rb[:]["name"].tolist() == [8, 9, 0, 2, 1, 3]


class Name(str, enum.Enum):
    ARM = "arm"


class Number(enum.IntEnum):
    TWO = 2


def composed():
    parts = CompactingStorage(8), CompactingSampler(), CompactingWriter()
    return trl.ReplayBuffer(**dict(zip(("storage", "sampler", "writer"), parts, strict=True)))


@pytest.mark.parametrize("key", [np.str_("arm"), Name.ARM, Number.TWO, np.int64(2), ("a", 1)])
def test_rows_with_keys_that_are_not_plain_load_and_go_on(key, folder):
    saved, rb = composed(), composed()
    saved.extend({key: {key: torch.arange(2)}})
    load(rb, saved, folder)
    rb.extend({key: {key: torch.arange(2, 4)}})
    assert rb[:][key][key].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("written", ["np.str_('arm')", "<Name.ARM: 'arm'>"])
def test_an_older_state_whose_entries_are_named_by_such_a_keys_repr_loads(written):
    saved, rb = composed(), composed()
    saved.extend({"arm": {"arm": torch.arange(2)}})
    state = saved.storage.state_dict()
    text = json.dumps(state["settings"]).replace("['arm']", f"[{written}]")
    rb.storage.load_state_dict(state := state | {"settings": json.loads(text)})
    rb.extend({Name.ARM: {"arm": torch.arange(2, 4)}})
    assert rb[:]["arm"]["arm"].tolist() == [0, 1, 2, 3]
    assert json.dumps(state["settings"]) == text
