import copy
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

import replaycompact as rc

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
GPUS = ["cuda"] if torch.cuda.is_available() else []


class Hooked(rc.ReplayBuffer):
    """Calls `before` ahead of each add, to stall or break the writer's thread."""

    def __init__(self, before, *args, **options):
        super().__init__(*args, **options)
        self.before = before

    def add(self, obs, **rest):
        self.before(int(obs.flatten()[0]))
        super().add(obs, **rest)


def add(to, number):
    value = np.array([number])
    to.add(value, value, value, value, [False])


def numbers(buffer):
    return buffer.contents().obs.tolist()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("source", ["cpu", *GPUS])
@pytest.mark.parametrize("n_step", [1, 3])
def test_every_call_does_what_the_buffers_own_does(fast_backend, n_step, source):
    def run(wrap):
        torch.manual_seed(0)
        options = {"num_envs": 3, "n_step": n_step, "storage_dtypes": {"obs.state": torch.bfloat16}}
        buffer = fast_backend.buffer(60, **options)
        to = wrap(buffer)
        for step in range(40):
            lead = (3, step // 3) if step % 3 == 2 else (3,)
            state = torch.randn(*lead, 8, device=source)
            obs = {"state": state[..., ::2], "pixels": (state.byte(), state[..., 0] > 0)}
            flags = (torch.rand(3, *lead) < 0.3).to(source)
            reward = torch.rand(*lead, 1).double().numpy()
            more = {"truncated": flags[1].float(), "mask": ~flags[2], "td_error": reward}
            with torch.inference_mode(step == 0):
                write = to.add if len(lead) == 1 else to.extend
                write(
                    obs,
                    state,
                    reward,
                    obs,
                    flags[0],
                    extras={"a": state},
                    **more if step % 2 else {},
                )
            for array in (state, flags, reward):
                array[...] = 0
            if step % 5 == 0:
                to.end_episodes(None if step % 2 else torch.tensor([1, 0, 1], device=source))
                to.update_priorities(np.arange(step), torch.rand(step, 1, device=source))
        if to is not buffer:
            to.close()
        rows = buffer.contents()
        assert buffer.stats()["compactions"] > 3
        return vars(rows), buffer.priorities(rows.key)

    torch.testing.assert_close(run(rc.BackgroundWriter), run(lambda b: b), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("steps", "stalls"), [(1_500, 3), pytest.param(100_000, 100, marks=pytest.mark.slow)]
)
def test_a_consumer_that_stalls_150_ms_at_random_loses_and_reorders_nothing(steps, stalls):
    when, fullest = set(np.random.default_rng(0).choice(steps, stalls, replace=False)), 0
    buffer = Hooked(lambda number: number in when and time.sleep(0.15), steps)
    obs = np.zeros((1, 16), np.int64)
    with rc.BackgroundWriter(buffer, depth=8) as writer:
        for step in range(steps):
            obs[:] = step
            writer.add(obs, obs[:, 0], obs[:, 0], obs, [False])
            fullest = max(fullest, writer.pending)
        assert (fullest, writer.nbytes) == (8, 8 * (2 * 128 + 3 * 64))
    rows, wanted = buffer.contents(), torch.arange(steps)
    for column in (*rows.obs.T, *rows.next_obs.T, rows.action, rows.reward.long(), rows.key):
        assert torch.equal(column, wanted)


@pytest.mark.parametrize("source", ["cpu", *GPUS])
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_staging_is_not_reused_while_a_busy_device_has_yet_to_read_it(source, device):
    def stall(where):
        if where == "cuda":
            torch.cuda._sleep(5_000_000)  # cycles, for which the current stream lags the host

    class Lagging(rc.ReplayBuffer):
        def add(self, **step):
            stall(device)
            super().add(**step)

    buffer = Lagging(40, device=device)
    own = torch.cuda.Stream() if source == "cuda" else None
    with rc.BackgroundWriter(buffer, depth=2) as writer, torch.cuda.stream(own):
        obs = torch.zeros(1, 4096, device=source)
        for step in range(40):
            if step % 8 < 2:
                stall(source)
            writer.add(obs.fill_(step), obs[:, 0], obs[:, 0], obs, obs[:, 0] < 0)
    assert torch.equal(buffer.contents().obs.cpu(), torch.arange(40.0)[:, None].expand(-1, 4096))


def test_add_returns_at_once_until_the_queue_is_full_and_then_blocks():
    gate = threading.Event()
    buffer = Hooked(lambda _: gate.wait(30), 10)
    with rc.BackgroundWriter(buffer, depth=3) as writer, ThreadPoolExecutor(1) as pool:
        for number in range(3):
            add(writer, number)
        fourth = pool.submit(add, writer, 3)
        assert not wait([fourth], 0.1).done
        assert (writer.pending, len(buffer)) == (3, 0)
        gate.set()
        fourth.result()
        writer.flush()
        assert (writer.pending, numbers(buffer)) == (0, [0, 1, 2, 3])


def test_shared_frames_pass_through_a_writer_and_a_prefetcher():
    buffer = rc.ReplayBuffer(40, frames=rc.SharedFrames(4))
    film = torch.arange(12, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)
    with rc.BackgroundWriter(buffer) as writer, rc.Prefetcher(buffer, 5) as prefetcher:
        for t in range(8):
            writer.add(film[:, t : t + 4], [t], [0], film[:, t + 1 : t + 5], [False])
        writer.flush()
        batch = prefetcher._draws._carried(buffer.device)
    assert torch.equal(batch.next_obs[..., 0].long(), batch.action[:, None] + torch.arange(1, 5))


def test_each_of_several_producers_keeps_its_order():
    buffer = rc.ReplayBuffer(600)
    with rc.BackgroundWriter(buffer, depth=2) as writer, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda first: [add(writer, n) for n in range(first, 600, 3)], range(3)))
    for first in range(3):
        assert [n for n in numbers(buffer) if n % 3 == first] == list(range(first, 600, 3))


def test_bad_input_is_refused_by_its_own_call_and_the_writer_goes_on():
    buffer = rc.ReplayBuffer(10)
    with pytest.raises(TypeError, match="buffer is 10"):
        rc.BackgroundWriter(10)
    with pytest.raises(ValueError, match="depth is 0"):
        rc.BackgroundWriter(buffer, depth=0)
    with rc.BackgroundWriter(buffer) as writer:
        with pytest.raises(ValueError, match=r"reward has shape \[2\]"):
            writer.add([0.5], [0], [0, 0], [0.5], [False])
        add(writer, 1)
        with pytest.raises(TypeError, match="obs has dtype"):
            add(writer, 0.5)
        with pytest.raises(ValueError, match="terminated holds 2"):
            writer.add([0], [0], [0], [0], [2])
        with pytest.raises(ValueError, match="for 2 keys"):
            writer.update_priorities([0, 1], [1.0])
        with pytest.raises(TypeError, match=r"pickle writer\.buffer"):
            copy.deepcopy(writer)
        add(writer, 2)
    assert numbers(buffer) == [1, 2]


@pytest.mark.parametrize("call", [lambda w: add(w, 9), lambda w: w.flush(), lambda w: w.close()])
def test_a_workers_error_reaches_the_caller_and_nothing_after_it_is_written(call):
    gate = threading.Event()
    buffer = Hooked(lambda number: gate.wait(30) and 1 / (number - 2), 10)
    writer = rc.BackgroundWriter(buffer)
    for number in range(5):
        add(writer, number)
    gate.set()
    writer._worker._thread.join()
    with pytest.raises(ZeroDivisionError, match=r"call number 3\. .* the 2 queued after it"):
        call(writer)
    with pytest.raises(RuntimeError, match="has stopped, after ZeroDivisionError"):
        add(writer, 9)
    with pytest.raises(RuntimeError, match="has stopped"):
        writer.flush()
    writer.close()
    assert (numbers(buffer), writer.nbytes) == ([0, 1], 0)


def test_an_error_wakes_a_caller_who_waits_for_room():
    writer = rc.BackgroundWriter(Hooked(lambda n: time.sleep(0.05) or 1 / n, 10), depth=1)
    add(writer, 0)
    with pytest.raises(ZeroDivisionError):
        add(writer, 1)


def test_a_call_out_of_sequence_is_caught():
    entered, gate = threading.Event(), threading.Event()
    buffer = Hooked(lambda _: entered.set() or gate.wait(30), 10)
    writer = rc.BackgroundWriter(buffer)
    for number in range(3):
        add(writer, number)
    entered.wait(30)
    jobs = writer._worker._jobs
    jobs[1], jobs[2] = jobs[2], jobs[1]
    gate.set()
    with pytest.raises(RuntimeError, match="found call 2 where call 1 was due"):
        writer.close()
    assert numbers(buffer) == [0]


def test_close_drains_and_can_be_repeated():
    buffer = Hooked(lambda _: time.sleep(0.01), 10)
    writer = rc.BackgroundWriter(buffer)
    for number in range(5):
        add(writer, number)
    writer.close()
    assert (numbers(buffer), writer.nbytes) == ([0, 1, 2, 3, 4], 0)
    writer.close()
    writer.flush()
    with pytest.raises(RuntimeError, match="is closed"):
        add(writer, 5)
    rc.BackgroundWriter(buffer).close()


def test_a_forgotten_writer_finishes_and_its_thread_ends():
    buffer = Hooked(lambda _: time.sleep(0.01), 10)
    writer = rc.BackgroundWriter(buffer)
    for number in range(5):
        add(writer, number)
    thread = writer._worker._thread
    del writer
    gc.collect(0)
    thread.join(30)
    assert numbers(buffer) == [0, 1, 2, 3, 4]


@posix
@pytest.mark.parametrize("call", [lambda w: add(w, 2), lambda w: w.flush(), lambda w: w.close()])
def test_ctrl_c_ends_a_wait_and_loses_nothing_that_was_taken(call):
    gate, main = threading.Event(), threading.get_ident()
    buffer = Hooked(lambda _: gate.wait(30), 10)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with rc.BackgroundWriter(buffer, depth=2) as writer:
        add(writer, 0)
        add(writer, 1)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT]).start()
            call(writer)
        signal.signal(signal.SIGINT, handler)
        gate.set()
        add(writer, 3)
    assert numbers(buffer) == [0, 1, 3]


@pytest.mark.parametrize("queued", [0, 1], ids=["first call", "later call"])
def test_an_interrupt_at_any_call_takes_all_of_a_step_or_none(queued):
    def interrupt(frame, event, _):
        nonlocal countdown
        if "background" in frame.f_code.co_filename and event in ("call", "c_return"):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    outcomes, countdown, place = set(), 0, 0
    while countdown <= 0:
        buffer, place = rc.ReplayBuffer(10), place + 1
        with rc.BackgroundWriter(buffer, depth=1) as writer:
            for number in range(queued):
                add(writer, number)
            countdown = place
            try:
                sys.setprofile(interrupt)
                add(writer, 7)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            add(writer, 8)
        outcomes.add(tuple(numbers(buffer)[queued:]))
    assert outcomes == {(8,), (7, 8)}


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_mid_write_goes_on_with_its_own_copy():
    inside = threading.Event()

    def hold_the_lock(number):
        with buffer._store.lock:
            inside.set()
            time.sleep(0.05 * (number < 2))

    def child():
        torch.set_num_threads(1)
        add(writer, 100)
        writer.close()
        assert numbers(buffer) == [0, 1, 2, 3, 100]
        assert set(next(prefetcher).obs.tolist()) <= {0, 1, 2, 3, 100}

    buffer = Hooked(hold_the_lock, 10)
    with rc.BackgroundWriter(buffer) as writer, rc.Prefetcher(buffer, 4) as prefetcher:
        add(writer, 0)
        writer.flush()
        next(prefetcher)
        inside.clear()
        for number in range(1, 4):
            add(writer, number)
        inside.wait(30)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        add(writer, 4)
        process.join(60)
    assert (process.exitcode, numbers(buffer)) == (0, [0, 1, 2, 3, 4])


EXIT = """
import atexit, time
atexit.register(lambda: print(len(slow)))
import replaycompact as rc
from tests.background.test_writer import Hooked, add

slow = Hooked(lambda _: time.sleep(0.05), 10, backend="torch")
writer, broken = rc.BackgroundWriter(slow), rc.BackgroundWriter(Hooked(lambda n: 1 / n, 10))
add(writer, 0)
writer.flush()
prefetcher = rc.Prefetcher(slow, 10_000, depth=8)
next(prefetcher)
add(broken, 0)
for number in range(1, 8):
    add(writer, number)
"""


@pytest.mark.slow
def test_exit_without_close_drains_and_shows_an_unseen_error(pytestconfig):
    command = [sys.executable, "-c", EXIT]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "8\n"), result.stderr
    assert "ZeroDivisionError" in result.stderr
