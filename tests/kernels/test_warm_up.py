import contextlib
import sys

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact import precompile
from replaycompact.integrations.hook import CleanRLReplayBufferInplaceHook
from replaycompact.kernels.on_numba import bundles, cache, native, threads


@pytest.fixture
def loads(monkeypatch):
    """Make the CPU kernels as a new process has them, and list the bundles that are then loaded."""
    names = []
    for module in [m for name, m in sys.modules.items() if ".on_numba" in name]:
        for value in vars(module).values():
            parts = (
                [value, *vars(value).values()] if isinstance(value, threads.Parallel) else [value]
            )
            for part in parts:
                if isinstance(part, bundles.Kernel | threads.Parallel):
                    for kept in ("address", "run", "_run"):
                        monkeypatch.delitem(vars(part), kept, raising=False)
    for bundle in precompile.ALL:
        monkeypatch.setattr(bundle, "addresses", {})

    def find(name, key, real=cache.find):
        names.append(name)
        return real(name, key)

    monkeypatch.setattr(cache, "find", find)
    return names


@contextlib.contextmanager
def nothing_more(loads):
    before = list(loads)
    assert before
    yield
    assert loads == before


class KeepRewards(rc.Retention):
    def score(self, rows):
        return rows.reward.double() + rows.obs.flatten(2).sum(2)


BUFFERS = {
    "plain": lambda: rc.ReplayBuffer(64, num_envs=2),
    "ring": lambda: rc.ReplayBuffer(64, num_envs=2, retention=rc.KeepNewest()),
    "random": lambda: rc.ReplayBuffer(64, num_envs=2, retention=rc.KeepRandom()),
    "runs": lambda: rc.ReplayBuffer(64, num_envs=2, retention=rc.KeepTop(run=4)),
    "own policy": lambda: rc.ReplayBuffer(64, num_envs=2, retention=KeepRewards()),
    "n-step": lambda: rc.ReplayBuffer(64, num_envs=2, n_step=3),
    "frames": lambda: rc.ReplayBuffer(64, num_envs=2, frames=rc.SharedFrames(4), n_step=2),
    "frames in a ring": lambda: rc.ReplayBuffer(
        64, num_envs=2, frames=rc.SharedFrames(4), retention=rc.KeepNewest()
    ),
    "sequences": lambda: rc.SequenceBuffer(16, 3, 1, num_envs=2),
}


def add(buffer, step, **options):
    obs = (step + torch.arange(4.0))[None, :, None].expand(2, 4, 3)
    buffer.add(obs, [0, 1], [step, 1.0], obs + 1, [False, False], **options)


def live_a_whole_life(buffer):
    for step in range(1, 50):
        add(buffer, step, td_error=[1.0, step])
    batch = buffer.sample(5000)  # enough for threads
    buffer.update_priorities(batch.key, batch.weight)
    assert not buffer.priorities(batch.key).isnan().any()
    buffer.end_episodes()
    buffer.resize(20_000)  # long lanes, which have kernels of their own
    buffer.compact(10)
    buffer.resize(8)
    assert 0 < len(buffer.contents().key) == buffer.stats()["size"] <= 8


@pytest.mark.parametrize("kind", BUFFERS)
def test_nothing_is_compiled_after_the_first_add(loads, kind):
    buffer = BUFFERS[kind]()
    add(buffer, 0, mask=[False, False])
    assert ("compaction" in loads) != ("ring" in kind)
    assert ("runs" in loads) == (kind in ("runs", "frames"))
    with nothing_more(loads):
        live_a_whole_life(buffer)


@pytest.mark.parametrize("kind", ["n-step", "frames", "sequences"])
def test_the_first_add_waits_once_for_all_of_its_kernels(loads, monkeypatch, kind):
    before_each_wait = []

    def wait(real=bundles._no_garbage_collection):
        before_each_wait.append(list(loads))
        return real()

    monkeypatch.setattr(bundles, "_no_garbage_collection", wait)
    add(BUFFERS[kind](), 0)
    assert before_each_wait == [[]]


@pytest.mark.parametrize("kind", ["plain", "frames", "sequences"])
def test_nothing_is_compiled_after_a_load(request, tmp_path, kind):
    saved = BUFFERS[kind]()
    add(saved, 0)
    saved.save(tmp_path / "buffer")
    loads = request.getfixturevalue("loads")
    buffer = type(saved).load(tmp_path / "buffer")
    with nothing_more(loads):
        live_a_whole_life(buffer)


@pytest.mark.parametrize("adapter", ["cleanrl", "sb3"])
def test_an_adapter_compiles_nothing_after_its_first_add(loads, adapter):
    spaces = pytest.importorskip("gymnasium.spaces")
    pytest.importorskip("stable_baselines3" if adapter == "sb3" else "gymnasium")
    module = pytest.importorskip(f"replaycompact.integrations.{adapter}")
    kind = module.ReplayBuffer if adapter == "cleanrl" else module.PrioritizedReplayBuffer
    rb = kind(8, spaces.Box(0, 1, (1,)), spaces.Discrete(2), "cpu")
    one = np.ones(1, int)
    rb.add(one[None], one[None], one, one, one, [{}])
    with nothing_more(loads):
        for _ in range(20):
            rb.add(one[None], one[None], one, one, one, [{}])
        assert rb.sample(4).rewards.tolist() == [[1]] * 4


def test_torchrls_buffer_compiles_nothing_after_its_first_write(loads):
    pytest.importorskip("torchrl")
    from tensordict import TensorDict

    from replaycompact.integrations.torchrl import make_replay_buffer

    rb, rows = make_replay_buffer(8), TensorDict(reward=torch.ones(3), batch_size=[3])
    rb.extend(rows)
    with nothing_more(loads):
        for _ in range(5):
            rb.extend(rows)
        assert rb.sample(4)["reward"].tolist() == [1] * 4


def test_the_hook_compiles_when_it_is_made(loads):
    hook = CleanRLReplayBufferInplaceHook(1, 1, 2)
    with nothing_more(loads):
        for slots in (5, 9000):
            kept = hook(*[np.arange(slots)[None] for _ in range(6)])
            assert sorted(kept[0][0]) == [slots - 2, slots - 1]


def test_a_first_add_that_is_interrupted_while_it_waits_can_be_repeated(loads, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    buffer = BUFFERS["frames"]()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "load", interrupt)
        add(buffer, 0)
    for step in range(3):
        add(buffer, step)
    assert buffer.contents().reward.tolist() == pytest.approx([0.99, 2.98, 1.99, 1.99])
