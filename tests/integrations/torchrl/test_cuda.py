"""TorchRL's replay buffer, collector and losses, on a storage that is on a GPU."""

import contextlib
import pickle

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.integrations import main_job
from tests.integrations.main_job import OPTIONS, SLOTS, needs_cuda, on_triton, without_waiting

pytest.importorskip("torchrl")
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import PendulumEnv, UnsqueezeTransform
from torchrl.modules import MLP, Actor, ValueOperator
from torchrl.objectives import DDPGLoss, SoftUpdate

from replaycompact.integrations.torchrl import make_replay_buffer

pytestmark = needs_cuda


def tensordict(obs, action, reward, next_obs, done, device):
    following = {"observation": next_obs, "reward": reward[:, None], "done": done[:, None]}
    rows = TensorDict({"observation": obs, "action": action, "next": following}, [len(obs)])
    return rows.to(device)


def rows(start, stop, device="cuda"):
    names = np.arange(start, stop)
    errors = torch.tensor(main_job.error_of(names), dtype=torch.float32)
    return tensordict(*main_job.fields_of(names), device).set("td_error", errors)


def names_in(data):
    return data["observation"][..., 0].long().tolist()


class Calls:
    envs = 1

    def __init__(self, source, method):
        self.rb = make_replay_buffer(SLOTS, device="cuda", seed=0, **OPTIONS)
        self._source, self._method = source, method

    def add(self, *step):
        data = tensordict(*step, self._source)
        self.rb.add(data[0]) if self._method == "add" else self.rb.extend(data)

    def sample(self, size):
        batch = self.rb.sample(size)
        following = [batch["next", name] for name in ("reward", "observation", "done")]
        fields = batch["observation"], batch["action"], *following
        return *fields, batch["priority_weight"], batch["index"]

    def update(self, keys, errors):
        batch = TensorDict({"index": keys, "td_error": errors}, [len(keys)])
        self.rb.update_tensordict_priority(batch.to(self._source))

    def stats(self):
        return self.rb.storage.stats()


@pytest.mark.parametrize("method", ["extend", "add"])
@pytest.mark.parametrize("source", ["cuda", "cpu"])
def test_the_main_job(source, method):
    adapter = Calls(source, method)
    assert adapter.rb.storage.table.store.backend == "triton"
    main_job.check_the_main_job(adapter)


@pytest.mark.parametrize("storage", ["cuda", "cpu"])
def test_a_collector_fills_it_and_a_loss_reports_its_errors(storage):
    actor = Actor(MLP(2, 1, num_cells=[8]), in_keys=["th", "thdot"]).cuda()
    loss = DDPGLoss(actor, ValueOperator(MLP(3, 1, num_cells=[8]), ["th", "thdot", "action"]))
    SoftUpdate(loss.cuda(), eps=0.9)
    env = PendulumEnv(device="cuda").append_transform(
        UnsqueezeTransform(-1, in_keys=["th", "thdot"], in_keys_inv=["th", "thdot"])
    )
    rb = make_replay_buffer(SLOTS, device=storage, batch_size=8, **OPTIONS)
    collector = Collector(env, actor, frames_per_batch=6, total_frames=18, device="cuda")
    for data in collector:
        index = rb.extend(data)
        torch.testing.assert_close(rb[index[-1]]["th"].cuda(), data["th"][-1])
        batch = rb.sample().cuda()
        loss(batch)
        rb.update_tensordict_priority(batch)
        recorded = rb.storage.priorities(batch["index"]).cuda()
        torch.testing.assert_close(recorded, batch["td_error"].reshape(-1))
    collector.shutdown()
    assert rb.storage.table.store.backend == ("triton" if storage == "cuda" else "numba")
    assert (rb.storage.stats()["compactions"], len(rb)) == (1, SLOTS // 2 + 2)


@pytest.mark.parametrize("errors", [False, True], ids=["plain", "with errors"])
def test_a_step_never_waits_for_the_gpu(errors):
    rb = make_replay_buffer(SLOTS, device="cuda", batch_size=8, **OPTIONS)
    first, *others = (rows(0, 20) if errors else rows(0, 20).exclude("td_error")).split(4)

    def step(data):
        rb.extend(data)
        batch = rb.sample()
        rb.update_tensordict_priority(batch.set("td_error", 100 + batch["observation"][:, 0]))
        return batch

    step(first)
    with on_triton(), without_waiting():
        for data in others:
            batch = step(data)
    assert rb.storage.priorities(batch["index"]).tolist() == batch["td_error"].tolist()
    assert rb.storage.stats()["compactions"] == 1


def test_rows_are_read_and_overwritten_by_slot_or_index():
    rb = make_replay_buffer(SLOTS, device="cuda", **OPTIONS)
    index = rb.extend(rows(0, 6))
    for where in ([1, 4], torch.tensor([1, 4]), index[1::3], index[1::3].cpu(), slice(1, 6, 3)):
        assert names_in(rb[where]) == [1, 4]
    rb[2], rb[index[4:]] = rows(20, 21, "cpu")[0], rows(30, 32)
    assert (names_in(rb[:]), names_in(rb[-1])) == ([0, 1, 20, 3, 30, 31], 31)
    rb.update_priority(np.arange(2), 5.0)
    assert rb.storage.priorities([0, 1, 2]).tolist() == [5, 5, main_job.error_of(2)]
    assert (5 in rb.storage, 6 in rb.storage) == (True, False)


def test_prefetched_batches_update_their_own_rows():
    rb = make_replay_buffer(SLOTS, device="cuda", batch_size=8, prefetch=2, **OPTIONS)
    rb.extend(rows(0, SLOTS))
    for start in range(SLOTS, 2 * SLOTS, 4):
        batch = rb.sample()
        rb.extend(rows(start, start + 4))
        rb.update_tensordict_priority(batch.set("td_error", 100 + batch["observation"][:, 0]))
    rb.shutdown()
    stored = rb[:]
    errors = zip(names_in(stored), rb.storage.priorities(stored["index"]).tolist(), strict=True)
    updated = {name: error for name, error in errors if error != main_job.error_of(name)}
    assert updated and updated == {name: 100 + name for name in updated}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_generator_decides_the_draws(device):
    def drawn(seed):
        generator = torch.Generator(device).manual_seed(seed)
        rb = make_replay_buffer(SLOTS, device="cuda", generator=generator, **OPTIONS)
        rb.extend(rows(0, SLOTS))
        return names_in(rb.sample(8))

    assert drawn(1) == drawn(1) != drawn(2)


def test_what_is_saved_from_a_gpu_goes_on_there_or_on_the_host(tmp_path):
    rb = make_replay_buffer(SLOTS, device="cuda", batch_size=8, seed=0, **OPTIONS)
    rb.extend(rows(0, SLOTS + 3))
    rb.dumps(tmp_path)
    copies = [pickle.loads(pickle.dumps(rb))]
    for device in ("cuda", "cpu"):
        copies.append(make_replay_buffer(SLOTS, device=device, batch_size=8, **OPTIONS))
        copies[-1].loads(tmp_path)
    expected, batches = rb.sample().cpu(), [copy.sample() for copy in copies]
    assert [batch.device.type for batch in batches] == ["cuda", "cuda", "cpu"]
    for batch in batches:
        torch.testing.assert_close(batch.cpu().to_dict(), expected.to_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_slices_outlast_compactions_and_padded_ones_need_no_wait(strict):
    options = {"strict_length": strict, "pad_output": not strict, "ndim": 2, "device": "cuda"}
    rb = make_replay_buffer(32, slice_len=3, retention=rc.KeepTop(run="episode"), **options)
    for start in range(0, 30, 6):
        names = torch.arange(start, start + 6) + torch.tensor([[0], [100]])
        rb.extend(TensorDict(name=names, episode=names // 5, batch_size=[2, 6]).cuda())
    rb.sample(3)
    with on_triton(), contextlib.nullcontext() if strict else without_waiting():
        batch = rb.sample(48).view(-1, 3)
        rb.update_tensordict_priority(batch.set("td_error", batch["name"].float()))
    real = batch.get(("collector", "mask"), batch["name"] >= 0)
    assert (
        torch.equal(batch["name"].diff(), real[:, 1:].long()) and not batch["episode"].diff().any()
    )
    assert torch.equal(rb.storage.priorities(batch["index"][real]), batch["td_error"][real])
    assert rb.storage.stats()["compactions"] > 2
