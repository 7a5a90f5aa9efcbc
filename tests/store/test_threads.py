import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.store.model import add, assert_whole


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_sampling_beside_a_writer_never_sees_a_torn_row(fast_backend, two_threads):
    buffer, done = fast_backend.buffer(8192, num_envs=512), threading.Event()
    add(buffer, np.arange(512))

    def write():
        try:
            for step in range(1, 150):
                add(buffer, 512 * step + np.arange(512))
                if step % 40 == 0:
                    buffer.resize(8192 + 512 * (step % 3))
        finally:
            done.set()

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        while not done.is_set():
            batch = buffer.sample(4096)
            assert_whole(batch)
            buffer.update_priorities(batch.key, torch.rand(4096))
        writer.result()
    assert buffer.stats()["compactions"] > 20


def compact_something_large(seed):
    """Large enough to be spread over threads, and in NumPy, whose calls are safe after a fork."""
    scores = np.random.default_rng(seed).random((3, 40_000))
    rows, least = np.repeat(scores[..., None], 16, axis=2), np.sort(scores)[:, 20_000]
    kept = rc.compact_(rows, scores, 20_000)
    assert (kept.min((1, 2)) == least).all()
    assert (rows == scores[..., None]).all()


def test_compactions_on_several_threads_at_once(two_threads):
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(compact_something_large, range(8)))) == 8


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads(two_threads):
    compact_something_large(0)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=compact_something_large, args=[1], daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


@pytest.mark.parametrize("n_step", [1, 3])
def test_the_number_of_threads_changes_nothing(two_threads, n_step):
    def run(threads):
        torch.set_num_threads(threads)
        buffer = rc.ReplayBuffer(90_000, num_envs=30_000, n_step=n_step, seed=0)
        for step in range(8):
            add(buffer, 30_000 * step + np.arange(30_000))
            batch = buffer.sample(5001)
            buffer.update_priorities(batch.key, batch.obs % 11)
        return vars(batch), vars(buffer.contents())

    torch.testing.assert_close(run(1), run(3), rtol=0, atol=0)
