import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import replaycompact as rc
from replaycompact.background.transfer import Streams, Transfer
from tests.store.model import add, assert_whole

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def filled(buffer):
    for step in range(8):
        obs = {"state": np.full((4, 3), step, "f4"), "pixels": np.full((4, 5), step, "u1")}
        buffer.add(obs, np.arange(4), np.ones(4), obs, np.zeros(4), td_error=np.arange(4) + step)
    return buffer


@pytest.mark.parametrize("served", DEVICES)
def test_batches_are_the_buffers_own_in_order_and_stay_as_they_came(fast_backend, served):
    options = {"sample_device": served, "storage_dtypes": {"obs.state": torch.float16}}
    ours, twin = (filled(fast_backend.buffer(32, num_envs=4, **options)) for _ in range(2))
    with rc.Prefetcher(ours, 7) as prefetcher:
        batches = list(islice(prefetcher, 12))
    wanted = [vars(twin.sample(7)) for _ in batches]
    torch.testing.assert_close([vars(batch) for batch in batches], wanted, rtol=0, atol=0)


def test_the_path_between_devices_draws_the_same_rows():
    ours, twin = (filled(rc.ReplayBuffer(32, num_envs=4, seed=0)) for _ in range(2))
    with rc.Prefetcher(ours, 7) as prefetcher:
        batches = [vars(prefetcher._draws._carried(torch.device("cpu"))) for _ in range(3)]
        wanted = [vars(twin.sample(7)) for _ in batches]
        torch.testing.assert_close(batches, wanted, rtol=0, atol=0)
        ours.sample_device = "meta"
        assert all(tensor.is_meta for tensor in pytree.tree_leaves(next(prefetcher)))


@pytest.mark.parametrize("source", DEVICES)
@pytest.mark.parametrize("target", DEVICES)
def test_a_transfer_reuses_its_memory_and_pins_it_for_a_gpu(source, target):
    source, target = (torch.empty(0, device=device).device for device in (source, target))
    transfer, addresses = Transfer(source, target, Streams(target)), set()
    for size in (100, 3, 100, 50):
        flags, values = transfer.begin(((torch.bool, (3,)), (torch.float64, (size, 2))))
        flags.fill_(True)
        values.fill_(size)
        transfer.filled()
        with transfer.delivered() as arrays:
            assert (arrays[1].device, arrays[1].sum()) == (target, 2 * size**2)
            for array in (values, arrays[1]):
                assert array.is_pinned() == (array.is_cpu and source != target)
            addresses.add((values.data_ptr(), arrays[1].data_ptr()))
    assert len(addresses) == 1


def test_it_draws_only_depth_ahead_and_flush_forgets_those():
    class Counted(rc.ReplayBuffer):
        threads = ()

        def sample(self, size):
            self.threads += (threading.current_thread(),)
            return super().sample(size)

    buffer = filled(Counted(32, num_envs=4, priority=rc.Proportional(alpha=1, eps=0)))
    with rc.Prefetcher(buffer, 16, depth=3) as prefetcher:
        next(prefetcher)
        prefetcher.flush()
        assert len(buffer.threads) == 1 + 3
        assert threading.current_thread() not in buffer.threads
        buffer.update_priorities(np.arange(32), np.arange(32) == 5)
        assert next(prefetcher).key.tolist() == [5] * 16
    assert not buffer.threads[0].is_alive()


def test_an_empty_buffer_is_refused_and_can_then_be_filled():
    buffer = rc.ReplayBuffer(32, num_envs=4)
    with pytest.raises(ValueError, match="batch_size is 0"):
        rc.Prefetcher(buffer, 0)
    with rc.Prefetcher(buffer, 3) as prefetcher:
        with pytest.raises(ValueError, match="is empty"):
            next(prefetcher)
        filled(buffer)
        assert len(next(prefetcher)) == 3
    prefetcher.close()
    with pytest.raises(RuntimeError, match="is closed"):
        next(prefetcher)


def test_a_workers_error_reaches_the_caller():
    buffer = filled(rc.ReplayBuffer(32, num_envs=4))
    with rc.Prefetcher(buffer, 3) as prefetcher:
        next(prefetcher)
        prefetcher.flush()
        buffer.compact(0)
        with pytest.raises(ValueError, match="is empty"):
            next(prefetcher)
        with pytest.raises(RuntimeError, match="has stopped"):
            next(prefetcher)


@pytest.mark.parametrize("served", DEVICES)
def test_a_learner_between_a_writer_and_a_prefetcher_sees_whole_rows(served):
    buffer = rc.ReplayBuffer(512, num_envs=32, sample_device=served)
    add(buffer, np.arange(32))
    with rc.BackgroundWriter(buffer) as writer, rc.Prefetcher(buffer, 64) as prefetcher:
        for step, batch in enumerate(islice(prefetcher, 200), 1):
            add(writer, 32 * step + np.arange(32))
            assert_whole(batch)
            writer.update_priorities(batch.key, batch.obs + 1)
    stats = buffer.stats()
    assert stats["added"] == 32 * 201
    assert stats["compactions"] > 20
