import threading

import pytest
import torch

import replaycompact as rc

pytest.importorskip("torchrl")
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictPrioritizedReplayBuffer
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.modules import MLP, Actor, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate, TD3Loss

from replaycompact.integrations.torchrl import (
    CompactingSampler,
    CompactingStorage,
    CompactingWriter,
    make_replay_buffer,
)


def rows(start, stop, **more):
    ids = torch.arange(start, stop)
    return TensorDict({"id": ids, "next": {"twice": 2.0 * ids[:, None]}, **more}, [len(ids)])


def errors_by_id(rb):
    stored = rb[:].cpu()
    errors = rb.storage.priorities(stored["index"])
    return dict(zip(stored["id"].tolist(), errors.tolist(), strict=True))


@pytest.mark.parametrize(("alpha", "beta"), [(0.7, 0.5), (1, 1), (0, 0.4)])
def test_probabilities_and_weights_equal_torchrls(alpha, beta):
    errors = torch.rand(50, generator=torch.Generator().manual_seed(0)) * 5 + 0.1
    ours = make_replay_buffer(64, alpha=alpha, beta=beta, seed=0)
    theirs = TensorDictPrioritizedReplayBuffer(
        alpha=alpha, beta=beta, storage=LazyTensorStorage(64)
    )
    weights = []
    for rb in (theirs, ours):
        rb.update_priority(rb.extend(rows(0, 50)), errors)
        rb.extend(rows(50, 53))
        batch = rb.sample(200_000)
        weights.append(torch.zeros(53).scatter_(0, batch["id"], batch["priority_weight"]))
    torch.testing.assert_close(weights[1], weights[0])
    masses = theirs.sampler._sum_tree[torch.arange(53)]
    # Stratified draws give each row its share to within two.
    assert (batch["id"].bincount() - 200_000 * masses / masses.sum()).abs().max() <= 2


def test_an_update_after_a_compaction_reaches_its_own_row(backend):
    rb = make_replay_buffer(
        16, retention=rc.KeepTop(0.5, 0), device=backend.device, backend=backend.name
    )
    rb.extend(rows(0, 16, td_error=torch.arange(1.0, 17)))
    late = rb[:].clone()
    rb.extend(rows(16, 20, td_error=torch.full((4,), 0.5)))
    assert rb[:8]["id"].tolist() == list(range(8, 16))

    late["td_error"] = 100.0 + late["id"]
    rb.update_tensordict_priority(late)
    assert errors_by_id(rb) == {i: 100 + i if i < 16 else 0.5 for i in range(8, 20)}
    assert rb.storage.stats()["dropped_updates"] == 8
    assert rb.storage.contains(late["index"]).tolist() == [False] * 8 + [True] * 8
    assert rb[late["index"][8:]]["id"].tolist() == list(range(8, 16))
    with pytest.raises(IndexError, match="whose row is gone"):
        rb[late["index"]]


@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepRandom(), rc.KeepNewest()], ids=repr)
def test_prefetched_batches_update_their_own_rows(retention):
    rb = make_replay_buffer(64, retention=retention, batch_size=16, prefetch=3, seed=0)
    rb.extend(rows(0, 64, td_error=torch.full((64,), 0.5)))
    for start in range(64, 640, 12):
        batch = rb.sample()
        rb.synchronize()
        rb.extend(rows(start, start + 12, td_error=torch.full((12,), 0.5)))
        batch["td_error"] = 1.0 + batch["id"]
        rb.update_tensordict_priority(batch)
        stored, updated = errors_by_id(rb), set(batch["id"].tolist())
        assert all(e == 1 + i or (e == 0.5 and i not in updated) for i, e in stored.items())
    assert rb.storage.stats()["dropped_updates"] > 0
    rb.shutdown()


def test_rows_stay_whole_while_another_thread_extends():
    rb = make_replay_buffer(64, batch_size=32, prefetch=2)
    rb.extend(rows(0, 8))
    first = int(rb[0]["index"])
    writer = threading.Thread(target=lambda: [rb.extend(rows(i, i + 8)) for i in range(8, 2400, 8)])
    writer.start()
    batches = torch.cat([rb.sample() for _ in range(200)])
    writer.join()
    rb.shutdown()
    assert torch.equal(batches["next", "twice"][:, 0], 2.0 * batches["id"])
    assert torch.equal(batches["index"] - first, batches["id"])


def test_an_update_from_before_empty_reaches_no_new_row():
    rb = make_replay_buffer(8, beta=0.5)
    old = rb.extend(rows(0, 6))
    rb.sampler.beta = 0.9
    rb.empty(empty_write_count=False)
    assert (len(rb), rb.write_count, rb.sampler.beta) == (0, 6, 0.9)
    with pytest.raises(ValueError, match="empty"):
        rb.sample(1)
    rb.extend(rows(10, 13))
    rb.update_priority(old, 7.0)
    assert errors_by_id(rb) == {10: 1, 11: 1, 12: 1}
    rb.empty()
    assert rb.write_count == 0


def test_slots_address_the_rows_now_in_them():
    rb = make_replay_buffer(8, retention=rc.KeepNewest())
    rb.extend(rows(0, 11))
    rb.update_priority(torch.arange(8), rb[:]["id"].float())
    rb.update_priority(torch.tensor([-1, 8]), 99.0)
    assert errors_by_id(rb) == {i: i for i in range(3, 11)}
    assert (7 in rb.storage, -8 in rb.storage, 8 in rb.storage) == (True, True, False)


def test_an_added_row_inherits_the_largest_error_without_holding_it_up():
    rb = make_replay_buffer(8)
    index = rb.extend(rows(0, 2))
    rb.update_priority(index, torch.tensor([1e9, 2.0]))
    rb.add(rows(2, 3)[0])
    rb.update_priority(index[0], 3.0)
    rb.add(rows(3, 4)[0])
    rb.add(rows(4, 5, td_error=torch.tensor([0.25]))[0])
    assert errors_by_id(rb) == {0: 3, 1: 2, 2: 1e9, 3: 3, 4: 0.25}


@pytest.mark.parametrize(("reduction", "expected"), [("max", 6), ("mean", 3), ("median", 2)])
def test_several_errors_for_a_row_are_reduced(reduction, expected):
    rb = make_replay_buffer(8, reduction=reduction)
    errors = torch.tensor([[1.0, 2, 6], [10, 20, 60]])
    rb.extend(TensorDict({"x": torch.zeros(2, 3), "td_error": errors}, [2, 3]))
    assert rb.storage.priorities([0, 1]).tolist() == [expected, 10 * expected]
    stored = rb[:].clone().set("td_error", 2 * errors)
    rb.update_tensordict_priority(stored)
    assert rb.storage.priorities([0, 1]).tolist() == [2 * expected, 20 * expected]


def test_each_step_of_an_envs_by_time_batch_gets_its_own_error():
    rb = make_replay_buffer(32, ndim=2)
    data = rows(0, 12, td_error=torch.arange(12.0)[:, None]).reshape(3, 4)
    data["index"] = rb.extend(data)
    assert errors_by_id(rb) == {i: i for i in range(12)}
    rb.update_tensordict_priority(data.set("td_error", data["id"] + 50.0))
    assert errors_by_id(rb) == {i: 50 + i for i in range(12)}
    batch = rb.sample(500)
    rb.update_tensordict_priority(batch.set("td_error", batch["id"] + 70.0))
    assert errors_by_id(rb) == {i: 70 + i for i in range(12)}


def test_a_second_buffer_on_a_storage_keeps_its_priorities():
    rb = make_replay_buffer(8)
    index = rb.extend(rows(0, 3, td_error=torch.tensor([1.0, 2, 3])))
    other = ReplayBuffer(storage=rb.storage, sampler=CompactingSampler, writer=CompactingWriter)
    other.update_priority(index[0], 5.0)
    assert errors_by_id(rb) == {0: 5, 1: 2, 2: 3}


def test_torchrls_scheduler_anneals_beta():
    rb = make_replay_buffer(8, alpha=1, beta=0.0)
    rb.extend(rows(0, 2, td_error=torch.tensor([1.0, 4])))
    LinearScheduler(rb, "beta", 1.0, 2).step()
    assert rb.sample(64)["priority_weight"].unique().tolist() == pytest.approx([0.5, 1])
    with pytest.raises(ValueError, match=r"alpha is 0\.5.*fixed"):
        rb.sampler.alpha = 0.5


def test_a_generator_decides_the_draws():
    def draw(seed):
        rb = ReplayBuffer(
            storage=CompactingStorage(100),
            sampler=CompactingSampler(),
            writer=CompactingWriter(),
            generator=torch.Generator().manual_seed(seed),
        )
        rb.extend(torch.arange(100))
        return rb.sample(20).tolist(), rb.sample(20).tolist()

    assert draw(1) == draw(1) != draw(2)
    assert draw(1)[0] != draw(1)[1]


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_batch_that_overflows_is_ranked_by_its_own_errors(ndim, backend):
    options = {"ndim": ndim, "device": backend.device, "backend": backend.name}
    rb = make_replay_buffer(16, retention=rc.KeepTop(0.5, 0), **options)
    rb.extend(rows(0, 4, td_error=torch.full((4, 1), 500.0)))
    data = rows(4, 48, td_error=100.0 - torch.arange(4, 48)[:, None])
    rb.extend(data if ndim == 1 else data.reshape(11, 4).transpose(0, 1))
    expected = {i: 500 if i < 4 else 100 - i for i in (*range(8), *range(40, 48))}
    assert errors_by_id(rb) == expected


def test_a_batch_that_overflows_can_still_take_the_default_priority():
    rb = make_replay_buffer(8, retention=rc.KeepTop(0.5, 0))
    rb.extend(rows(0, 6, td_error=torch.full((6,), 3.0)))
    rb.extend(rows(6, 12, td_error=torch.zeros(6)), update_priority=False)
    assert set(errors_by_id(rb).values()) == {3}
    assert rb.storage.stats()["dropped_updates"] == 0


def test_beta_can_be_annealed_under_its_private_name():
    rb = make_replay_buffer(8, alpha=1, beta=0.0)
    rb.extend(rows(0, 2, td_error=torch.tensor([1.0, 4])))
    rb.sampler._beta = 0.5
    assert rb.sample(64)["priority_weight"].unique().tolist() == pytest.approx([0.5, 1])
    with pytest.raises(ValueError, match="fixed"):
        rb.sampler._alpha = 0.5


def test_a_sampler_that_is_set_later_finds_the_storage():
    rb = make_replay_buffer(8)
    rb.extend(rows(0, 1, td_error=torch.tensor([2.0])))
    rb.set_sampler(CompactingSampler(reduction="mean"))
    rb.add(rows(1, 2)[0])
    assert errors_by_id(rb) == {0: 2, 1: 2}


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_a_loss_module_reads_the_weights_and_reports_its_errors(name):
    critic = ValueOperator(MLP(4, 1, num_cells=[8]), in_keys=["observation", "action"])
    if name == "SAC":
        network = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
        module = TensorDictModule(network, ["observation"], ["loc", "scale"])
        actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal)
        loss = SACLoss(actor, critic, target_entropy=-1)
    else:
        loss = TD3Loss(Actor(torch.nn.Linear(3, 1)), critic, bounds=(-1, 1))
    SoftUpdate(loss, eps=0.9)
    data = rows(0, 12, observation=torch.randn(12, 3), action=torch.zeros(12, 1))
    done = torch.ones(12, 1, dtype=torch.bool)
    data["next"] = {"observation": torch.randn(12, 3), "reward": torch.randn(12, 1), "done": done}
    rb = make_replay_buffer(8)
    rb.extend(data)
    batch = rb.sample(32)
    assert (
        loss(batch.clone().set("priority_weight", torch.eye(32)[0]))["loss_qvalue"]
        != (loss(batch)["loss_qvalue"])
    )
    rb.update_tensordict_priority(batch)
    torch.testing.assert_close(rb.storage.priorities(batch["index"]), batch["td_error"])


def test_a_write_to_rows_that_have_gone_is_dropped_and_counted():
    rb = make_replay_buffer(8, retention=rc.KeepTop(0.5, 0))
    index = rb.extend(rows(0, 8, td_error=torch.arange(8.0)))
    rb.extend(rows(8, 10, td_error=torch.ones(2)))
    rb[index] = TensorDict(id=100 + torch.arange(8), batch_size=[8])
    assert errors_by_id(rb) == {104: 4, 105: 5, 106: 6, 107: 7, 8: 1, 9: 1}
    assert rb.storage.stats()["dropped_updates"] == 4
    with pytest.raises(IndexError, match="7, which is no slot"):
        rb[[0, 7]] = TensorDict(id=[0, 0], batch_size=[2])
    assert 0 not in errors_by_id(rb)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("slice_len", [None, 2])
@pytest.mark.parametrize("size", [2, 8])
def test_a_batch_without_errors_changes_no_priority(ndim, slice_len, size):
    rb = make_replay_buffer(8, ndim=ndim, slice_len=slice_len, seed=0)
    index = rb.extend(rows(0, 8, episode=torch.zeros(8)).view(*[2, 4] if ndim == 2 else [8]))
    rb.update_priority(index.view(-1)[:3], torch.tensor([1.0, 2, 3]))
    before = errors_by_id(rb)
    for _ in range(10):
        rb.update_tensordict_priority(rb.sample(size))
    assert errors_by_id(rb) == before and rb.storage.stats()["unmeasured"] == 5
    rb.update_priority(index, rb.sampler.default_priority)
    assert set(errors_by_id(rb).values()) == {3}


@pytest.mark.parametrize(
    ("options", "reports", "warns"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"priority": rc.Uniform(), "retention": rc.KeepTop()}, False, True),
        ({"priority": rc.Uniform(), "retention": rc.KeepNewest()}, False, False),
    ],
)
def test_errors_that_never_come_are_reported_once(options, reports, warns, monkeypatch, recwarn):
    rb = make_replay_buffer(8, **options)
    monkeypatch.setattr(rb.sampler, "_patience", 5)
    for step in range(12):
        rb.add(rows(step, step + 1)[0])
        batch = rb.sample(1)
        rb.update_tensordict_priority(batch.set("td_error", torch.ones(1)) if reports else batch)
    assert sum("no td_error has been reported" in str(w.message) for w in recwarn) == warns
