"""Fill, sample, update and compact on a GPU, with the same known answers for every adapter.

Each row has a *name*, a number from which all of its fields can be worked out.
"""

import contextlib
from typing import Protocol

import numpy as np
import pytest
import torch

import replaycompact as rc

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SLOTS, DRAWS = 16, 256
# A row's mass is its error, and its weight is the least error over its own.
OPTIONS = {"priority": rc.Proportional(alpha=1, beta=1, eps=0), "retention": rc.KeepTop(0.5, 0)}


class Adapter(Protocol):
    """A framework's calls, on a buffer of `SLOTS` rows for each env that was given `OPTIONS`."""

    envs: int

    def add(self, obs, action, reward, next_obs, done):
        """Store one step, from `[envs, ...]` arrays."""

    def sample(self, size):
        """A batch's five fields, its weights and its keys."""

    def update(self, keys, errors): ...

    def stats(self): ...


def fields_of(names):
    """obs, action, reward, next_obs and done."""
    obs = (names[:, None] + np.arange(3) / 4).astype(np.float32)
    return obs, names % 5, (names / 2).astype(np.float32), -obs, names % 3 == 0


def error_of(names):
    """From 16 to 52: different for every row, and in an order unlike that of their age."""
    return 16.0 + names * 7 % 37


@contextlib.contextmanager
def on_triton():
    """Fails unless the code inside launches a compiled Triton kernel."""
    from replaycompact.kernels.on_triton.launch import Kernel

    devices, launch = [], Kernel.__call__

    def record(kernel, grid, device, *args, **options):
        launch(kernel, grid, device, *args, **options)
        devices.append(device.type)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__call__", record)
        yield
    # A call on the meta device only compiles its kernel.
    assert set(devices) - {"meta"} == {"cuda"}, "no Triton kernel ran on the GPU"


@contextlib.contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def draw(adapter, errors):
    """A batch's names and keys, once it is known to follow `errors`, a dict by name."""
    with on_triton():
        *fields, weights, keys = adapter.sample(DRAWS)
    assert all(tensor.is_cuda for tensor in (*fields, weights, keys))
    names = fields[0][:, 0].long().cpu().numpy()
    for field, expected in zip(fields, fields_of(names), strict=True):
        np.testing.assert_array_equal(field.cpu().numpy().reshape(expected.shape), expected)

    drawn, counts = np.unique(names, return_counts=True)
    assert drawn.tolist() == sorted(errors)
    masses = np.array([errors[name] for name in drawn])
    # Stratified draws give each row its share to within two.
    np.testing.assert_allclose(counts, DRAWS * masses / masses.sum(), atol=2)
    expected = [masses.min() / errors[name] for name in names]
    np.testing.assert_allclose(weights.cpu().numpy().reshape(-1), expected, rtol=1e-5)
    return names, keys


def check_the_main_job(adapter: Adapter):
    steps = np.arange((SLOTS + 1) * adapter.envs).reshape(-1, adapter.envs)
    first, last = steps[:SLOTS], steps[SLOTS]
    with on_triton():
        for names in first:
            adapter.add(*fields_of(names))
        assert adapter.stats()["size"] == first.size
    names, keys = draw(adapter, dict.fromkeys(first.flat, 1.0))

    errors = torch.tensor(error_of(names), dtype=torch.float32, device="cuda")
    with on_triton():
        adapter.update(keys, errors)
    draw(adapter, {name: error_of(name) for name in first.flat})

    # The lanes are full, so this step first cuts each to its better half.
    with on_triton():
        adapter.add(*fields_of(last))
        assert adapter.stats()["compactions"] == 1
    kept = [name for lane in first.T for name in sorted(lane, key=error_of)[SLOTS // 2 :]]
    newest = dict.fromkeys(last, error_of(first).max())
    draw(adapter, {name: error_of(name) for name in kept} | newest)

    # Keys from before the compaction follow their rows, or are dropped with them.
    with on_triton():
        adapter.update(keys, 80 - errors)
    draw(adapter, {name: 80 - error_of(name) for name in kept} | newest)
    assert adapter.stats()["dropped_updates"] == np.isin(names, kept, invert=True).sum()
