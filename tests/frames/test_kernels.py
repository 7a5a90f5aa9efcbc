"""Each back end's frame kernels against the torch statement of them."""

import copy

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.core.buffer import intake_of
from replaycompact.frames import on_torch
from replaycompact.frames.pool import Part, Pool, Stacks
from replaycompact.kernels import load_feature
from tests.frames.streams import Stream, assert_same


def empty_pool(envs, cells, stack, size, device):
    memory = torch.zeros((1 + envs * cells) * size, dtype=torch.uint8, device=device)
    pool = Pool(envs, cells, stack, [Part(0, size, size)], memory)
    on_torch.free_all_but(pool, torch.zeros(envs, cells, dtype=torch.bool, device=device))
    return pool


@pytest.mark.parametrize(
    ("envs", "size", "stack"),
    [(3, 1, 1), (3, 6, 1), (131, 12, 1), (2, 4096, 1), (2, 4100, 1), (1, 65552, 1), (3, 5, 2)],
)
def test_steps_take_the_same_cells_singly_and_together(backend, envs, size, stack):
    if backend.interpreted and size not in (6, 4100):
        pytest.skip("the interpreter is slow")
    kernels, steps = load_feature("replaycompact.frames", backend.name), 4 if size > 99 else 12
    given = Stream(envs, (1, size), stack, messy=True, ends=0.3).steps(steps)
    given["obs"][0, 1] = given["next_obs"][-1, 2] = 0
    # Time-major, as rollouts are.
    obs, after = (
        torch.from_numpy(given[name].swapaxes(0, 1).copy()).transpose(0, 1)
        for name in ("obs", "next_obs")
    )
    mask, device = torch.from_numpy(given["mask"]), backend.device
    model, singly, together = (
        empty_pool(envs, 2 * stack * steps, stack, size, on) for on in ("cpu", device, device)
    )
    expected = []
    for t in range(steps):
        for own, pool in ((on_torch, model), (kernels, singly)):
            pair = [Stacks(x.to(pool.device)[:, t], size) for x in (obs, after)]
            own.share(pool, [pair], mask[:, t].contiguous().to(pool.device))
        expected.append(model.latest.clone())
    out = torch.full((envs, steps, 2 * stack), -1, dtype=torch.int32, device=device)
    pair = [Stacks(x.to(device), size) for x in (obs, after)]
    kernels.share_steps(together, [pair], mask.to(device), out)
    assert_same(out, torch.stack(expected, 1))
    for pool in (singly, together):
        assert_same([pool.frames, pool.latest, pool.room], [model.frames, model.latest, model.room])


def test_a_step_that_is_too_large_for_the_cache_comes_back_whole():
    frames, stream = rc.SharedFrames(1), Stream(128, (1, 65540), 1, ends=0.3)
    ours, plain = (rc.ReplayBuffer(384, num_envs=128, frames=f) for f in (frames, None))
    stream.feed(3, ours, plain)
    assert_same(ours.contents(), plain.contents())


@pytest.mark.parametrize(("envs", "slots", "stack"), [(1, 2100, 1), (300, 5, 1), (3, 9, 3)])
def test_a_sweep_lists_the_same_cells(backend, envs, slots, stack):
    buffer = rc.ReplayBuffer(envs * slots, num_envs=envs, n_step=2, frames=rc.SharedFrames(stack))
    Stream(envs, stack=stack, ends=0.05).feed(slots + 2, buffer)
    moved = backend.buffer(envs, num_envs=envs, n_step=2, frames=buffer.frames)
    moved.load_state_dict(buffer.state_dict())
    store, kernels = moved._store, load_feature("replaycompact.frames", backend.name)
    pool, users = store.codec.pool, store.codec.users(store)
    used = kernels.in_use(pool, users)
    assert torch.equal(used, on_torch.in_use(pool, users))

    pool.room.zero_(), pool.free.zero_()
    kernels.free_all_but(pool, used, torch.tensor(False, device=pool.device))
    assert not pool.room.any() and not pool.free.any()
    kernels.free_all_but(pool, used, torch.tensor(True, device=pool.device))
    for env, (free, room) in enumerate(zip(pool.free.tolist(), pool.room.tolist(), strict=True)):
        unused = 1 + env * pool.cells + np.flatnonzero(~used[env].cpu().numpy())
        assert free[:room] == unused[::-1].tolist()


@pytest.mark.parametrize(("stack", "dim"), [(1, 0), (3, 0), (3, -1)])
def test_a_run_takes_the_steps_that_surely_fit(fast_backend, stack, dim):
    ours = fast_backend.buffer(80, num_envs=2, frames=rc.SharedFrames(stack, dim=dim))
    stream = Stream(2, (2, 3), stack, dim, messy=True)
    stream.feed(1, ours)
    twin, given = copy.deepcopy(ours), stream.steps(39)
    names = "obs", "action", "extras", "next_obs", "terminated", "truncated", "reward"
    steps = intake_of(ours).checked([*map(given.get, names)], given["td_error"], given["mask"], 39)
    store = ours._store
    room = int(store.codec.pool.room.min())
    assert store.codec.encode_run(store, steps, 0, 1) is None
    store.extend(run := store.codec.encode_run(store, steps, 0, 39))
    assert 2 <= run.steps <= room // (2 * stack)
    for t in range(run.steps):
        twin.add(**{name: values[:, t] for name, values in given.items()})
    assert_same(ours.contents(), twin.contents())
    assert ours.stats()["frames"] == twin.stats()["frames"]
