import gc
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.core import serving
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


@pytest.mark.parametrize("seconds", [0.2, pytest.param(60, marks=pytest.mark.slow)])
def test_four_threads_that_add_sample_update_and_compact_tear_no_row(
    fast_backend, two_threads, seconds
):
    if seconds > 1 and fast_backend.name == "torch":
        pytest.skip("the lock is the same for every back end, so one soak for each device will do")
    envs, rounds, stop = 256, [0] * 4, threading.Event()
    buffer = fast_backend.buffer(64 * envs, num_envs=envs)

    def error_of(names):
        return (names % 1009 + 1).float()

    def write(step):
        # Names stay below 2^23, where float32 holds them and their halves exactly.
        names = (envs * step + torch.arange(envs)) % 2**23
        add(buffer, names, td_error=error_of(names))

    def sample(_):
        batch = buffer.sample(1024)
        assert_whole(batch)
        assert torch.equal(batch.obs, batch.key % 2**23)

    def update(_):
        batch = buffer.sample(256)
        buffer.update_priorities(batch.key, 2 * error_of(batch.obs))
        found = buffer.priorities(batch.key)
        assert ((found == 2 * error_of(batch.obs)) | found.isnan()).all()

    def compact(turn):
        buffer.compact(envs * (1 + turn % 40))
        rows = buffer.contents()
        assert_whole(rows)
        ratios = buffer.priorities(rows.key) / error_of(rows.obs)
        assert ((ratios == 1) | (ratios == 2) | ratios.isnan()).all()

    def repeat(role, call):
        try:
            while not stop.is_set():
                call(rounds[role] + 1)
                rounds[role] += 1
        finally:
            stop.set()

    write(0)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(repeat, *job) for job in enumerate([write, sample, update, compact])]
        end = time.monotonic() + seconds
        try:
            while not stop.wait(0.05) and (time.monotonic() < end or min(rounds) < 10):
                pass
        finally:
            stop.set()
        for job in jobs:
            job.result()
    stats = buffer.stats()
    assert stats["added"] == envs * (rounds[0] + 1)
    assert stats["evictions"] > 0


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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_with_its_parents_buffers(two_threads):
    def steps():
        for step in range(6):
            history.append(torch.full((20_000, 8), step))
            add(buffer, 20_000 * step + np.arange(20_000))
            batch = buffer.sample(5000)
            assert_whole(batch)
            buffer.update_priorities(batch.key, batch.obs % 11)
        return [*batch.key.tolist(), *history.window()[-1, :, 0].tolist()]

    def child():
        torch.set_num_threads(1)
        results.put(steps())

    buffer, history = rc.ReplayBuffer(80_000, num_envs=20_000), rc.HistoryBuffer(3, 20_000)
    steps()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=child, daemon=True).start()
    assert results.get(timeout=120) == steps()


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


def test_a_load_cannot_come_between_sizing_a_batch_and_filling_it(monkeypatch):
    def full(**options):
        buffer, obs, zeros = rc.ReplayBuffer(4, **options), torch.ones(1, 4, 8), torch.zeros(1, 4)
        buffer.extend(3 * obs, zeros, zeros, obs, zeros)
        return buffer

    buffer, empty = full(storage_dtypes={"obs": torch.bfloat16}), serving.empty
    loader = threading.Thread(target=buffer.load_state_dict, args=[full().state_dict()])

    def size_then_let_it_load(*args):
        loader.start()
        loader.join(0.2)
        assert loader.is_alive()
        return empty(*args)

    monkeypatch.setattr(serving, "empty", size_then_let_it_load)
    assert (buffer.sample(4).obs == 3).all()
    loader.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_a_compile_on_another_thread(monkeypatch):
    from replaycompact.kernels.on_numba import bundles

    bundle, begun = bundles.Bundle("slow"), threading.Event()
    monkeypatch.setattr(bundles.cache, "find", lambda *_: begun.set() or time.sleep(0.2) or (0, 0))
    monkeypatch.setattr(bundles.native, "load", lambda *_: {"kernel": 1})
    (thread := threading.Thread(target=bundles.load, args=[bundle])).start()
    begun.wait()
    if not (child := os.fork()):
        os._exit(0 if bundle.addresses and gc.isenabled() else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
