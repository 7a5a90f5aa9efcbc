"""The program with history and delay, and the proof that our part of its loop never waits."""

import contextlib
import re
import sys
import tracemalloc
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import replaycompact as rc
from integrations.cleanrl import td3_many_envs as program
from replaycompact.base import traceable
from replaycompact.simulation import history
from tests.conftest import triton_or_skip
from tests.kernels.test_triton import READS, Watch

LIBRARY = str(Path(rc.__file__).parent)
# These leave torch's dispatcher, so the watch would not see them.
ESCAPES = ("numpy", "cpu", "__array__")


def inside_library():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(LIBRARY):
        frame = frame.f_back
    return frame is not None


class Faults(list):
    """Keeps every read, and the allocations that are made beneath a call to the library."""

    def append(self, fault):
        if any(read in fault for read in (*READS, *ESCAPES)) or inside_library():
            super().append(fault)


def steady_loop(backend, monkeypatch, warm_up, **options):
    """The program's own loop on a back end, after some steps."""
    for name in ("ReplayBuffer", "HistoryBuffer", "DelayBuffer"):
        monkeypatch.setattr(rc, name, partial(getattr(rc, name), backend=backend.name))
    # Values on a GPU are not checked, so here those in the interpreter are not either.
    for module in (history, traceable) if backend.interpreted else ():
        monkeypatch.setattr(module, "on_host", lambda tensor: False)
    monkeypatch.setattr(program.Pendulums, "HORIZON", 3)
    steps = program.train(program.Args(device=backend.device, **options))
    *_, now = islice(steps, warm_up)
    return steps, now.buffer._store


@contextlib.contextmanager
def watched(backend):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        watch = Watch(patch)
        watch.faults = Faults()
        for name in ESCAPES if backend.name == "triton" else ():

            def escape(tensor, *args, name=name, real=getattr(torch.Tensor, name), **options):  # noqa: B008
                if not watch.launching:
                    watch.faults.append(name)
                return real(tensor, *args, **options)

            patch.setattr(torch.Tensor, name, escape)
        if backend.device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield stack.enter_context(watch)


@pytest.fixture
def triton(backend):
    if backend.name != "triton":
        pytest.skip("this is about the path that a GPU takes")
    return backend


@pytest.mark.parametrize("n_step", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_steady_loop_never_reads_and_our_part_never_allocates(triton, monkeypatch, n_step):
    sizes = {"num_envs": 4096, "slots": 100, "n_step": n_step}
    if triton.interpreted:
        sizes |= {"num_envs": 4, "slots": 4 * n_step, "batch_size": 2, "width": 4}
    slots = sizes["slots"]
    steps, store = steady_loop(triton, monkeypatch, slots + 1, learning_starts=slots, **sizes)
    before = store.compactions
    with watched(triton) as watch:
        list(islice(steps, slots // 2))
    assert store.compactions >= before + 2
    assert {"_shift", "_write", "_sample", "_move"} <= set(watch.launches)
    assert watch.faults == []


@pytest.mark.parametrize(
    ("keyword", "fault"), [("final_obs", "_local_scalar_dense"), ("out", "aten.empty")]
)
@pytest.mark.slow
def test_the_proof_fails_without_final_observations_or_out(triton, monkeypatch, keyword, fault):
    owner, name = (rc.ReplayBuffer, "sample") if keyword == "out" else (program.Recorder, "record")
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: real(*a, **k | {keyword: None}))
    sizes = {"num_envs": 4, "slots": 4, "batch_size": 2, "width": 4, "learning_starts": 4}
    steps, _ = steady_loop(triton, monkeypatch, 5, **sizes)
    with watched(triton._replace(device="cpu")) as watch:
        list(islice(steps, 2))
    assert any(fault in found for found in watch.faults)


def test_at_4096_envs_our_calls_take_no_memory(fast_backend, monkeypatch):
    """By the allocators' own counts: CUDA's, or on a CPU NumPy's, beside the watch for torch's."""
    if fast_backend.name == "torch":
        pytest.skip("the plain kernels allocate")
    taken, on_gpu = [], fast_backend.device == "cuda"

    def counted(call):
        def run(*args, **options):
            if on_gpu:
                before = torch.cuda.memory_stats()["allocation.all.allocated"]
                result = call(*args, **options)
                taken.append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)
            else:
                tracemalloc.start()
                result = call(*args, **options)
                # Python's own small objects aside: this is 4 bytes an env.
                taken.append(tracemalloc.get_traced_memory()[1] // 16384)
                tracemalloc.stop()
            return result

        return run

    calls = {
        rc.HistoryBuffer: ("append", "reset"),
        rc.DelayBuffer: ("step", "set_delays"),
        rc.ReplayBuffer: ("sample", "update_priorities"),
        program.Recorder: ("record",),
    }
    steps, store = steady_loop(fast_backend, monkeypatch, 21, slots=16, learning_starts=16)
    before = store.compactions
    if not on_gpu:
        triton_or_skip()
        with watched(fast_backend) as watch:
            list(islice(steps, 4))
        assert watch.faults == []
    for owner, names in calls.items():
        for name in names:
            monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    list(islice(steps, 4))
    assert store.compactions > before + (not on_gpu)
    assert set(taken) == {0}


def test_actions_arrive_late_and_an_episodes_history_is_its_own(monkeypatch):
    monkeypatch.setattr(program.Pendulums, "HORIZON", 4)
    envs = program.LaggedPendulums(64, program.Args(device="cpu"))
    for first in (1, 5):
        delays = envs.delay.delays
        assert set(delays.tolist()) == {0, 1, 2}
        for step in range(first, first + 4):
            final, _, ended = envs.step(torch.full((64, 1), step / 16))
            assert torch.equal(envs.arrived[:, 0] * 16, (step - delays).clamp(min=first).float())
        assert ended.all()
        assert (final[:, 3::4] * 16 == torch.arange(step - 2, step + 1)).all()
        fresh = envs.frame(envs.envs.observe(), envs.idle)
        assert torch.equal(envs.observe(), fresh.repeat(1, 3))


def test_the_torch_pendulums_are_gymnasiums():
    gym = pytest.importorskip("gymnasium")
    ours, theirs = program.Pendulums(1, "cpu"), gym.make("Pendulum-v1")
    theirs.reset(seed=0)
    for action in torch.linspace(-1.2, 1.2, ours.HORIZON).view(-1, 1, 1):
        theirs.unwrapped.state = np.array([ours.angle.item(), ours.speed.item()])
        obs, reward, _, truncated, _ = theirs.step(2 * action[0].numpy())
        found = torch.cat([part.flatten() for part in ours.step(action)])
        np.testing.assert_allclose(found, [*obs, reward, truncated], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "due", "compactions"),
    [
        ({"num_envs": 64, "steps": 600}, -600, 20),
        pytest.param({}, -250, 44, marks=pytest.mark.slow),
    ],
    ids=["short", "full"],
)
def test_it_learns_to_swing_up(tmp_path, capsys, options, due, compactions):
    pytest.importorskip("tensorboard")
    threads = torch.get_num_threads()
    program.main(program.Args(log_dir=tmp_path, **options))
    torch.set_num_threads(threads)
    summary = dict(re.findall(r"^(\w+): +(\S+)", capsys.readouterr().out, re.MULTILINE))
    assert float(summary["Return"]) >= due  # random actions get about -1,200
    assert int(summary["Compactions"]) == compactions
