import importlib
import sys

import pytest
import torch

import replaycompact as rc

pytest.importorskip("torchrl")
from tensordict import NonTensorData, TensorDict, lazy_stack
from torchrl import data as trl
from torchrl.data.replay_buffers.sample_units import Sequence

from replaycompact.integrations.torchrl import (
    CompactingSampler,
    CompactingStorage,
    CompactingWriter,
    make_replay_buffer,
)

ROWS = TensorDict(x=torch.arange(4), batch_size=[4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": True}, "shared is True.*one process"),
        ({"compilable": True}, "compilable is True.*cannot trace"),
        ({"sampler": trl.SliceSampler(slice_len=2)}, "SliceSampler.*not consecutive"),
        ({"sampler": lambda: trl.PrioritizedSampler(8, 1, 1)}, "Pass sampler=CompactingSampler"),
        ({"sampler": None}, "RandomSampler.*rc.Uniform"),
        ({"writer": None}, "RoundRobinWriter.*would overwrite"),
        ({"storage": trl.LazyTensorStorage(8)}, "Pass a CompactingStorage"),
        ({"sample_unit": Sequence(2)}, "sample_unit is a Sequence"),
        ({"checkpointer": trl.FlatStorageCheckpointer()}, "checkpointer is a Flat"),
        ({"dim_extend": 1}, "dim_extend is 1"),
    ],
)
def test_a_composition_that_compaction_would_corrupt_is_refused(options, message):
    ours = {
        "storage": CompactingStorage(8),
        "sampler": CompactingSampler,
        "writer": CompactingWriter,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        trl.TensorDictReplayBuffer(**ours | options)


def test_so_is_hindsight_replay():
    with pytest.raises(TypeError, match="goals in later rows"):
        trl.HERReplayBuffer(reward_fn=torch.zeros_like, storage=CompactingStorage(8))


def test_so_is_one_made_later():
    rb = make_replay_buffer(8)
    rb.extend(ROWS.clone())
    with pytest.raises(TypeError, match="no trajectories"):
        rb.query()
    ours = rb.set_sampler(trl.SamplerWithoutReplacement())
    with pytest.raises(TypeError, match="SamplerWithoutReplacement"):
        rb.sample(2)
    rb.set_sampler(ours)
    # As TorchRL's multi-process collectors do to a buffer that they are given.
    rb.share()
    with pytest.raises(ValueError, match="shared is True"):
        rb.extend(ROWS.clone())
    assert len(rb) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDict(x=NonTensorData(object(), batch_size=[2]), batch_size=[2]), "Python objects"),
        (lazy_stack([TensorDict(x=torch.zeros(n)) for n in (1, 2)]), "unlike TensorDicts"),
        (lazy_stack([TensorDict(x=0), TensorDict(x=0, y=1)]), "unlike TensorDicts"),
        (TensorDict(x=torch.zeros(2)), "pass it to add"),
    ],
    ids=["objects", "ragged", "other keys", "no batch"],
)
def test_rows_that_cannot_be_stored_are_refused(data, message):
    rb = make_replay_buffer(8)
    with pytest.raises((TypeError, ValueError), match=message):
        rb.extend(data)
    assert len(rb) == rb.write_count == 0


def test_bad_priorities_are_refused():
    with pytest.raises(ValueError, match="one or the other"):
        make_replay_buffer(8, alpha=0.5, priority=rc.LossAdjusted())
    rb = make_replay_buffer(8)
    with pytest.raises(ValueError, match=r"priority has shape \[3\], but index has \[4\]"):
        rb.update_priority(rb.extend(ROWS.clone()), torch.ones(3))


def test_it_needs_no_cpp_extension(monkeypatch):
    monkeypatch.setattr("torchrl.data.replay_buffers.samplers.prioritized.SumSegmentTreeFp32", None)
    with pytest.raises(RuntimeError, match="not available"):
        trl.PrioritizedSampler(8, 1, 1)
    rb = make_replay_buffer(8, alpha=1, eps=0)
    rb.extend(ROWS.clone().set("td_error", torch.tensor([0.0, 0, 1, 0])))
    assert rb.sample(4)["x"].tolist() == [2] * 4


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrl", None)
    monkeypatch.delitem(sys.modules, "replaycompact.integrations.torchrl")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[torchrl\]"'):
        importlib.import_module("replaycompact.integrations.torchrl")


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("storage", "max_size", 16),
        ("storage", "ndim", 2),
        ("sampler", "alpha", 0.1),
        ("sampler", "eps", 0.1),
        ("sampler", "_eps", 0.1),
    ],
)
def test_a_setting_that_the_rows_would_not_follow_cannot_be_assigned(part, name, value):
    part = getattr(make_replay_buffer(8), part)
    setattr(part, name, before := getattr(part, name))
    with pytest.raises((AttributeError, ValueError), match=f"{name.lstrip('_')}.*{value}"):
        setattr(part, name, value)
    assert getattr(part, name) == before


def test_nor_can_an_entry_that_is_not_stored():
    rb = make_replay_buffer(8)
    rb.extend(ROWS.clone())
    with pytest.raises(ValueError, match="call update_priority"):
        rb["priority_weight"] = torch.ones(4)
