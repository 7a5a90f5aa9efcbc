import copy
import pickle
from collections import namedtuple

import pytest
import torch

import replaycompact as rc

pytest.importorskip("torchrl")
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.envs import PendulumEnv, RenameTransform, SerialEnv
from torchrl.objectives.value import GAE

from replaycompact.integrations.torchrl import (
    CompactingSampler,
    CompactingStorage,
    CompactingWriter,
    make_replay_buffer,
)


def plain(capacity, **options):
    storage = CompactingStorage(capacity, **options)
    return ReplayBuffer(storage=storage, sampler=CompactingSampler(), writer=CompactingWriter())


def varied(start, stop):
    ids = torch.arange(start, stop)
    count = len(ids)
    return TensorDict(
        id=ids,
        pixels=ids.to(torch.uint8)[:, None, None].expand(-1, 3, 5),
        half=ids.bfloat16(),
        nothing=torch.zeros(count, 0),
        agents=TensorDict(
            done=(ids[:, None, None] + torch.arange(2)[:, None]) % 2 == 0, batch_size=[count, 2]
        ),
        info=TensorDict({}, [count]),
        task=NonTensorStack(*[NonTensorData(f"task {i % 3}") for i in range(start, stop)]),
        batch_size=[count],
    )


def assert_are_varied(batch):
    expected = varied(0, 200)[batch["id"]]
    assert set(batch.keys()) - {"index", "priority_weight", "td_error"} == set(expected.keys())
    assert batch["agents"].batch_size == expected["agents"].batch_size
    assert list(batch["task"]) == list(expected["task"])
    for key in ("pixels", "half", "nothing", ("agents", "done")):
        torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0)


def test_any_tensordict_survives_batches_of_any_length():
    rb, start = make_replay_buffer(32, retention=rc.KeepTop()), 0
    for count in (1, 7, 24, 3, 100, 2):
        assert rb.extend(varied(start, start + count)).shape == (count,)
        start += count
        assert_are_varied(rb.sample(16))
        assert rb.write_count == start
        assert start - 1 in rb[:]["id"]
    assert rb.storage.stats()["compactions"] > 10


@tensorclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor


def test_tensorclasses_pytrees_and_lists_come_back_as_they_went_in():
    ids = torch.arange(4)
    rb = plain(8)
    rb.extend(Pair(a=ids, b=-ids, batch_size=[4]))
    batch = rb.sample(5)
    assert isinstance(batch, Pair)
    assert torch.equal(batch.a, -batch.b)

    rb = plain(8)
    rb.extend({"index": ids, 3: (ids + 1, [ids + 2])})
    rb.extend([{"index": 9, 3: (10, [11])}])
    assert rb[4] == {"index": 9, 3: (10, [11])}

    rb = plain(8)
    rb.extend(lazy_stack([TensorDict(x=torch.full((2,), i)) for i in range(3)]))
    assert rb[:]["x"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_collectors_batches_are_stored_by_step_with_every_envs_newest():
    collector = Collector(SerialEnv(3, PendulumEnv), None, frames_per_batch=24, total_frames=96)
    rb = make_replay_buffer(24, ndim=2, retention=rc.KeepTop(0.5, 0.5))
    for data in collector:
        index = rb.extend(data)
        assert index.shape == (3, 8)
        assert (rb[index[:, -4:]].exclude("index") == data[:, -4:]).all()
    collector.shutdown()
    assert rb.write_count == 96
    assert rb.sample(5).batch_size == (5,)


def test_transforms_run_on_the_way_in_and_out():
    rb = make_replay_buffer(4, transform=RenameTransform(["x"], ["y"]))
    rb.append_transform(lambda data: data.set("x", data["x"] * 2), invert=True)
    rb.extend(TensorDict(x=torch.full((6,), 3), batch_size=[6]))
    assert rb.sample(3)["y"].tolist() == [6] * 3


def test_writes_in_place_reach_the_storage_and_samples_do_not():
    rb = make_replay_buffer(8)
    index = rb.extend(TensorDict(x=torch.zeros(4), y=torch.zeros(4), batch_size=[4]))
    rb.sample(8)["x"].fill_(9)
    rb.set_("y", torch.ones(4))
    rb.set_at_("x", torch.tensor(1.0), 1)
    rb[index[2:3]] = TensorDict(x=torch.tensor([2.0]), batch_size=[1])
    rb[-1] = TensorDict(x=torch.tensor(3.0))
    assert rb[:]["x"].tolist() == [0, 1, 2, 3]
    assert rb[:]["y"].tolist() == [1] * 4


def test_a_new_entry_is_taken_with_a_warning_and_a_missing_one_is_refused():
    rb = make_replay_buffer(8)
    rb.extend(TensorDict(x=[1, 2], batch_size=[2]))
    with pytest.warns(UserWarning, match=r"new entries data\['loc'\]"):
        rb.extend(TensorDict(loc=[0.5], x=[3], batch_size=[1]))
    with pytest.raises(ValueError, match=r"data\['loc'\] is missing"):
        rb.extend(TensorDict(x=[4], batch_size=[1]))
    with pytest.raises(ValueError, match=r"data\['x'\] has shape"):
        rb.extend(TensorDict(loc=[0.5], x=[[4, 4]], more=[1], batch_size=[1]))
    assert rb[:].exclude("index").to_dict().keys() == {"x", "loc"}
    assert (rb[:]["x"].tolist(), rb[:]["loc"].tolist()) == ([1, 2, 3], [0, 0, 0.5])
    assert rb.write_count == 3


def by_files(rb, folder):
    rb.dumps(folder)
    twin = make_replay_buffer(32, batch_size=8, prefetch=1)
    twin.loads(folder)
    return twin


def by_state_dict(rb, folder):
    torch.save(rb.state_dict(), folder / "state.pt")
    twin = make_replay_buffer(32, batch_size=8, prefetch=1)
    twin.load_state_dict(torch.load(folder / "state.pt", weights_only=False))
    return twin


def by_pickle(rb, folder):
    return pickle.loads(pickle.dumps(rb))


def by_deepcopy(rb, folder):
    return copy.deepcopy(rb)


@pytest.mark.parametrize("twin_of", [by_files, by_state_dict, by_pickle, by_deepcopy])
def test_a_restored_buffer_goes_on_as_the_original(twin_of, tmp_path):
    def step(rb, start):
        rb.extend(varied(start, start + 10))
        batch = rb.sample()
        rb.synchronize()
        rb.update_tensordict_priority(batch.set("td_error", batch["id"] % 7 + 1.0))
        return batch

    rb = make_replay_buffer(32, alpha=0.9, batch_size=8, prefetch=1)
    rb.extend(varied(0, 5))
    rb.empty()
    for start in range(0, 50, 10):
        step(rb, start)
    rb.sampler.beta = 0.8
    twin = twin_of(rb, tmp_path)
    assert (twin.write_count, twin.sampler.alpha, twin.sampler.beta) == (50, 0.9, 0.8)
    for start in range(50, 100, 10):
        ours, theirs = step(rb, start), step(twin, start)
        assert_are_varied(theirs)
        assert (ours.exclude("task") == theirs.exclude("task")).all()


def test_a_policy_of_your_own_reads_entries_by_their_expressions():
    class KeepRewarding(rc.Retention):
        def score(self, rows):
            return getattr(rows, "data['next']['reward']")

    rb = make_replay_buffer(4, retention=KeepRewarding(0.5, 0))
    rb.extend(TensorDict({("next", "reward"): torch.tensor([[5.0], [1], [7], [2], [0]])}, [5]))
    assert sorted(rb[:]["next", "reward"][:, 0].tolist()) == [0, 5, 7]


def test_a_collector_can_write_to_the_buffer_itself():
    rb = make_replay_buffer(16, retention=rc.KeepTop())
    collector = Collector(PendulumEnv(), frames_per_batch=10, total_frames=40, replay_buffer=rb)
    for _ in collector:
        assert rb.sample(4)["next", "reward"].shape == (4, 1)
    collector.shutdown()
    assert (rb.write_count, rb.storage.stats()["compactions"]) == (40, 6)


def test_a_named_tuple_keeps_its_fields(monkeypatch):
    step = namedtuple("Step", "obs reward")
    rb = plain(8)
    rb.extend([step(torch.zeros(3), torch.tensor(2.0))] * 2)
    assert type(rb.sample(2)) is step
    saved = pickle.dumps(rb)
    monkeypatch.setattr("replaycompact.integrations.torchrl.structure._CLASSES", {})
    assert pickle.loads(saved).sample(2).reward.tolist() == [2, 2]


def test_a_value_estimator_finds_the_time_axis_of_stored_sequences():
    reward = torch.arange(6.0).view(1, 3, 2, 1)
    value, done = torch.zeros_like(reward), torch.zeros_like(reward, dtype=torch.bool)
    following = {"reward": reward, "done": done, "terminated": done, "state_value": value}
    data = TensorDict(state_value=value, next=following, batch_size=[1, 3, 2])
    rb = make_replay_buffer(4)
    rb.extend(data.clone().refine_names(None, "time", "agent"))
    rb.extend(data.clone())
    batch = pickle.loads(pickle.dumps(rb)).sample(1)
    assert batch.names == [None, "time", "agent"]
    assert rb[0].names == ["time", "agent"]
    GAE(gamma=1, lmbda=1, value_network=None, vectorized=False)(batch)
    assert batch["advantage"][0, 0, :, 0].tolist() == [6, 9]


def test_views_of_stored_rows_can_be_added_across_a_compaction():
    rb = make_replay_buffer(8, retention=rc.KeepTop(0.5, 0))
    index = rb.extend(TensorDict(x=torch.arange(8), batch_size=[8]))
    rb.update_priority(index, torch.arange(8.0))
    rb.extend(rb[:3])
    assert sorted(rb[...]["x"].tolist()) == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore:The rows have the new entries")
@pytest.mark.parametrize(
    "write",
    [
        lambda rb: rb.__setitem__("x", torch.arange(4.0)),
        lambda rb: rb.__setitem__("new", torch.arange(4.0)),
        lambda rb: rb.__setitem__(("next", "x"), torch.arange(4.0)),
        lambda rb: rb.__setitem__("task", "push"),
        lambda rb: rb.set_("x", torch.arange(4.0)),
        lambda rb: rb.set_("task", "push"),
        lambda rb: rb.set_at_(("next", "x"), torch.tensor(7.0), 2),
        lambda rb: rb.update_(TensorDict(x=torch.arange(4.0), task="push", batch_size=[4])),
    ],
)
def test_writing_an_entry_does_what_it_does_in_torchrls_full_storage(write):
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    found = []
    for rb in make_replay_buffer(9), TensorDictReplayBuffer(storage=LazyTensorStorage(4)):
        entries = {"x": torch.zeros(4), ("next", "x"): torch.zeros(4), "task": "reach"}
        rb.extend(TensorDict(entries, [4]))
        write(rb)
        rows = [rb[slot].exclude("index").flatten_keys() for slot in range(4)]
        found.append([{key: row[key] for key in row.keys()} for row in rows])  # noqa: SIM118
    assert found[0] == found[1]
    assert found[0] != [{"x": 0, "next.x": 0, "task": "reach"}] * 4


@pytest.mark.parametrize("subclass", [False, True])
@pytest.mark.parametrize(
    ("write", "lost"),
    [
        (lambda rb: rb.__setitem__("x", torch.ones(4)), True),
        (lambda rb: rb.__setitem__(("next", "new"), torch.ones(4)), True),
        (lambda rb: rb.set_("task", "push"), True),
        (lambda rb: rb.set_at_(("next", "task"), "push", 2), True),
        (lambda rb: rb.update_({"x": torch.ones(4), "next": {"task": "push"}}), True),
        (lambda rb: rb.update_(TensorDict(x=torch.ones(4), task="push", batch_size=[4])), True),
        (lambda rb: rb.set_("x", torch.ones(4)), False),
        (lambda rb: rb.set_at_("x", torch.ones(4), slice(None)), False),
        (lambda rb: rb.update_({"x": torch.ones(4)}), False),
        (lambda rb: rb.__setitem__(slice(None), TensorDict({"x": torch.ones(4)}, [4])), False),
    ],
)
def test_a_write_to_a_composed_buffer_lasts_or_names_the_call_that_does(subclass, write, lost):
    from torchrl.data import TensorDictReplayBuffer

    kind = type("Own", (TensorDictReplayBuffer,), {}) if subclass else ReplayBuffer
    rb = kind(storage=CompactingStorage(9), sampler=CompactingSampler(), writer=CompactingWriter())
    rb.extend(TensorDict({"x": torch.zeros(4), "task": "reach", ("next", "task"): "reach"}, [4]))
    if lost:
        with pytest.raises(TypeError, match=r"would be lost.*rb\[:\] = TensorDict"):
            write(rb)
    else:
        write(rb)
    assert rb["x"].tolist() == [0 if lost else 1] * 4
    rb[:] = TensorDict({"task": "push"}, [len(rb)])
    assert rb[2]["task"] == "push"


@pytest.mark.parametrize(
    "write",
    [
        lambda rb, value: rb.set_(("next", "x"), value),
        lambda rb, value: rb.set_at_(("next", "x"), value[0], 1),
        lambda rb, value: rb.update_({"next": {"x": value}}),
        lambda rb, value: rb.update_(TensorDict({("next", "x"): value}, [2])),
    ],
)
def test_an_entry_that_would_overflow_is_not_written(write):
    rb = make_replay_buffer(4)
    rb.extend(TensorDict({("next", "x"): torch.zeros(2).half()}, [2]))
    with pytest.raises(ValueError, match=r"\['x'\] holds 100000.0, which overflows"):
        write(rb, torch.full((2,), 1e5))
    assert rb["next", "x"].tolist() == [0, 0]
    write(rb, torch.full((2,), 1e4))
    assert rb["next", "x"][1] == 1e4


@pytest.mark.parametrize("at", [slice(None), slice(1, 7, 2), 3], ids=["all", "some", "one"])
def test_a_view_that_moves_to_shared_memory_leaves_the_rows_where_they_are(at):
    rb, rows = make_replay_buffer(20), torch.arange(64.0).view(16, 4)
    rb.extend(TensorDict({"x": rows[:8]}, [8]))
    sent = rb[at].share_memory_()  # as a multiprocessing queue does
    assert not rb[:]["x"].is_shared()
    rb.extend(TensorDict({"x": rows[8:]}, [8]))
    assert torch.equal(sent["x"], rows[:8][at])
    assert torch.equal(rb[:]["x"], rows)


@pytest.mark.parametrize(
    ("name", "remedy"), [("beta", "sampler.beta"), ("retention", "make_"), ("folder", "make_")]
)
def test_a_setting_assigned_to_the_buffer_or_its_storage_names_the_call(name, remedy):
    rb = make_replay_buffer(4)
    for part in (rb, rb.storage):
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned.*{remedy}"):
            setattr(part, name, 1)
