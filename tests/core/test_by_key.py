"""Reading, rewriting and following rows by key, against a dict of every step that was added."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import replaycompact as rc
from tests.conftest import compiles_calls

ENVS = 3


class Run:
    """A buffer, and each key's step. An observation is the step's key, in a stack of two."""

    def __init__(self, backend, story, **options):
        self.buffer = backend.buffer(12 * ENVS, num_envs=ENVS, gamma=0.5, **options)
        self.chance, self.steps, self.counts = random.Random(story), {}, [0] * ENVS

    def flags(self, share):
        return [self.chance.random() < share for _ in range(ENVS)]

    def add(self):
        keys = torch.tensor([count * ENVS + env for env, count in enumerate(self.counts)])
        mask, terminated, truncated = self.flags(0.8), self.flags(0.1), self.flags(0.1)
        obs = torch.stack([keys, keys + ENVS], 1)
        extras = {"z": keys[:, None].expand(-1, 3).float(), "tag": keys.to(torch.uint8)}
        errors = [self.chance.random() for _ in range(ENVS)]
        options = {"truncated": truncated, "mask": mask, "extras": extras, "td_error": errors}
        self.buffer.add(obs, keys, keys, obs + ENVS, terminated, **options)
        for env, key in enumerate(keys.tolist()):
            if mask[env]:
                self.counts[env] += 1
                self.steps[key] = {"reward": key, "z": key}
                self.steps[key] |= {"terminated": terminated[env], "truncated": truncated[env]}

    def end_episodes(self):
        self.buffer.end_episodes(mask := self.flags(0.5))
        for env in range(ENVS):
            if mask[env] and (step := self.steps.get((self.counts[env] - 1) * ENVS + env)):
                step["truncated"] |= not step["terminated"]

    def some_keys(self, *shape):
        keys = [
            self.chance.randrange(-1, max(self.counts) * ENVS + 4) for _ in range(np.prod(shape))
        ]
        return torch.tensor(keys).view(shape)

    def update(self):
        keys, stored = self.some_keys(6), self.stored()
        values, ends = keys + self.chance.randrange(1000), keys % 2 == self.chance.randrange(2)
        dropped = self.buffer.stats()["dropped_updates"]
        z = values[:, None].expand(-1, 3).double().numpy()
        self.buffer.update(keys, reward=values[:, None], terminated=ends, extras={"z": z})
        gone = sum(key != -1 and key not in stored for key in keys.tolist())
        assert self.buffer.stats()["dropped_updates"] == dropped + gone
        for key, value, end in zip(keys.tolist(), values.tolist(), ends.tolist(), strict=True):
            if key in stored:
                self.steps[key] |= {"reward": value, "z": value, "terminated": end}

    def stored(self):
        return set(self.buffer.contents().key.tolist())

    def check(self):
        keys, stored = self.some_keys(4, 2), self.stored()
        batch = self.buffer.get(keys).to("cpu")
        for place in np.ndindex(4, 2):
            key, row = int(keys[place]), batch[place]
            if key not in stored:
                assert row.key == -1 and not row.valid
                assert not any(t.any() for t in pytree.tree_leaves(row) if t is not row.key)
                continue
            step = self.steps[key]
            assert (row.key, row.weight, row.action, row.reward) == (key, 1, key, step["reward"])
            assert row.obs.tolist() == (row.next_obs - ENVS).tolist() == [key, key + ENVS]
            assert (row.extras["z"].tolist(), row.extras["tag"]) == ([step["z"]] * 3, key % 256)
            assert (row.terminated, row.truncated) == (step["terminated"], step["truncated"])
            assert row.discount == (0 if step["terminated"] else 0.5)
        for across in (False, True):
            found = self.buffer.follow(keys, 4, across).view(-1, 4).tolist()
            assert found == [self.follow(key, stored, across) for key in keys.view(-1).tolist()]
        newest = [max((count - 1) * ENVS + env, -1) for env, count in enumerate(self.counts)]
        assert self.buffer.newest_keys().tolist() == newest

    def follow(self, key, stored, across):
        keys = []
        while len(keys) < 4 and key in stored:
            keys.append(key)
            if not across and (self.steps[key]["terminated"] or self.steps[key]["truncated"]):
                break
            key += ENVS
        return keys + [-1] * (4 - len(keys))


@pytest.mark.parametrize(
    "options",
    [{}, {"retention": rc.KeepNewest()}, {"frames": rc.SharedFrames(2, frames_per_row=2)}],
    ids=["compacting", "ring", "frames"],
)
def test_against_a_model(backend, options):
    run = Run(backend, 0, **options)
    for turn in range(4 if backend.interpreted else 80):
        for _ in range(4 if backend.interpreted else 1):
            run.add()
        run.chance.choice([run.update, run.end_episodes])()
        if turn % 25 == 24:
            run.buffer.resize(run.chance.choice([8, 16]) * ENVS)
            run.buffer = copy.deepcopy(run.buffer)
        run.check()
    assert run.buffer.stats()["evictions"]


def filled(backend, **options):
    run = Run(backend, 1, **options)
    for _ in range(4):
        run.add()
    return run.buffer


def assert_same(first, second):
    assert pytree.tree_structure(first) == pytree.tree_structure(second)
    torch.testing.assert_close(pytree.tree_leaves(first), pytree.tree_leaves(second))


@pytest.mark.parametrize("fields", [(), "obs", ("next_obs", "reward", "key"), ["extras"]])
@pytest.mark.parametrize("frames", [None, rc.SharedFrames(2)])
def test_some_fields_are_those_of_the_whole_batch(backend, fields, frames):
    buffer = filled(backend, frames=frames, storage_dtypes={"extras.z": torch.bfloat16})
    drawn = copy.deepcopy(buffer).sample(5)
    pairs = [
        (buffer.sample(5, fields=fields), drawn),
        (buffer.get(drawn.key, fields), buffer.get(drawn.key)),
        (rc.cat(buffer.chunks(6, fields=fields)), buffer.contents()),
    ]
    for part, whole in pairs:
        for name, value in vars(part).items():
            if name in ("weight", "key", *([fields] if isinstance(fields, str) else fields)):
                assert_same(value, getattr(whole, name))
            else:
                assert value is None


def test_a_repeated_key_takes_one_of_its_values_whole(backend):
    buffer = filled(backend)
    keys, values = buffer.newest_keys()[:1].repeat(500), torch.arange(500.0)
    buffer.update(keys, reward=values, extras={"z": values[:, None].expand(-1, 3)})
    row = buffer.get(keys[0])
    assert row.extras["z"].tolist() == [row.reward.item()] * 3


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1), (2,), (2, 1)])
def test_priorities_of_slices_skip_the_missing_steps(backend, shape):
    buffer = filled(backend)
    keys = buffer.contents().key[:6].view(2, 3).clone()
    keys[1, 2] = -1
    errors = torch.tensor([[2, 2, 2], [3, 3, torch.nan]])
    buffer.update_priorities(keys, (errors if shape[1:2] == (3,) else errors[:, 0]).view(shape))
    torch.testing.assert_close(buffer.priorities(keys).cpu(), errors, equal_nan=True)
    assert buffer.stats()["dropped_updates"] == buffer.stats()["nonfinite_updates"] == 0


def test_a_new_seed_gives_the_draws_of_a_buffer_made_with_it(fast_backend, tmp_path):
    buffer, wanted = filled(fast_backend), filled(fast_backend, seed=7).sample(64).key
    buffer.sample(3)
    buffer.save(tmp_path / "buffer")
    assert torch.equal(rc.ReplayBuffer.load(tmp_path / "buffer", seed=7).sample(64).key, wanted)
    assert not torch.equal(buffer.sample(64).key, wanted)
    buffer.reseed(7)
    assert torch.equal(buffer.sample(64).key, wanted)


def test_windows_are_read_by_key_too(fast_backend):
    buffer = rc.SequenceBuffer(8, 2, 0, device=fast_backend.device, backend=fast_backend.name)
    steps = torch.arange(6.0)[None]
    buffer.extend(steps, steps, steps, steps + 1, steps < 0)
    batch = buffer.get([2, 9], fields=("reward", "valid"))
    assert (batch.reward.tolist(), batch.obs) == ([[4, 5], [0, 0]], None)
    assert batch.valid.tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, lambda b: b.update([0]), "no field"),
        ({}, lambda b: b.update([0], reward=[9], rewards=[1]), r"rewards.*Pass some of \['obs'"),
        ({}, lambda b: b.update([0], td_error=[1]), "update_priorities"),
        ({}, lambda b: b.update([0], reward=[9], extras={"y": [1]}), r"extras\['y'\] is not"),
        ({}, lambda b: b.update([0], extras=[1]), "extras is not an array"),
        ({}, lambda b: b.update([0, 1], reward=[1]), r"Pass \[2\].*shape of keys"),
        ({}, lambda b: b.update([0], reward=[9], action=[0.5]), "action has dtype"),
        ({}, lambda b: b.get([0.0]), "keys has dtype"),
        ({}, lambda b: b.get([0], ["observation"]), "fields names 'observation'"),
        ({}, lambda b: b.sample(2, fields=["obs"], out=b.sample(2)), "whole rows"),
        ({}, lambda b: b.follow([0], 0), "length is 0"),
        ({}, lambda b: b.update_priorities([[0, 1]], [1, 2]), r"Pass \[1, 2\], or \[1\]"),
        ({}, lambda b: b.sample(2)["obs"], "batch.obs"),
        ({}, lambda b: rc.cat([b.sample(2), b.sample(2, fields=())]), "same fields"),
        ({"n_step": 2}, lambda b: b.follow([0], 2), "n_step is 2"),
        ({"n_step": 2}, lambda b: b.update([0], terminated=[True]), "without discount"),
        ({"frames": rc.SharedFrames(2)}, lambda b: b.update([0], obs=[[1, 2]]), "shared frames"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(fast_backend, options, call, message):
    buffer = filled(fast_backend, **options)
    before = buffer.contents()
    with pytest.raises((TypeError, ValueError), match=message):
        call(buffer)
    assert_same(buffer.contents(), before)


def test_an_empty_buffer_and_no_keys(fast_backend):
    empty = fast_backend.buffer(4)
    assert (empty.newest_keys().tolist(), empty.follow([0], 2).tolist()) == ([-1], [[-1, -1]])
    with pytest.raises(ValueError, match="empty"):
        empty.get([0])
    buffer = filled(fast_backend)
    buffer.update([], reward=[])
    assert (buffer.get([]).obs.shape, buffer.follow([], 3).shape) == ((0, 2), (0, 3))


@compiles_calls
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_they_compile_whole(fast_backend, compiler):
    def relabel(buffer):
        keys = buffer.follow(buffer.sample(4, fields=("reward",)).key, 3)
        before = buffer.get(keys, fields=("reward", "extras"))
        buffer.update(keys, reward=before.reward + 1, extras={"z": before.extras["z"] * 2})
        buffer.update_priorities(keys, before.reward)
        return before.reward, buffer.get(keys), buffer.newest_keys()

    torch.compiler.reset()
    plain, twin = filled(fast_backend), filled(fast_backend)
    compiled = torch.compile(relabel, fullgraph=True, backend=compiler)
    for _ in range(2):
        assert_same(compiled(twin), relabel(plain))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_none_of_them_waits_for_a_gpu(fast_backend):
    if fast_backend.device == "cpu":
        pytest.skip("a CPU never waits")
    buffer = filled(fast_backend)
    keys = buffer.sample(4).key
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = buffer.get(buffer.follow(torch.cat([keys, buffer.newest_keys()]), 3))
        buffer.update(batch.key, reward=batch.reward + 1, terminated=batch.terminated)
        buffer.update_priorities(batch.key, batch.reward)
        buffer.end_episodes()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(buffer.get(batch.key).reward, batch.reward + batch.valid)


def test_shared_frames_are_refused_even_if_they_look_like_their_numbers():
    buffer, obs = rc.ReplayBuffer(8, frames=rc.SharedFrames(4)), torch.ones(1, 4).int()
    buffer.add(obs, [0], [0.0], obs, [False])
    with pytest.raises(ValueError, match="shared frames"):
        buffer.update([0], obs=obs * 10**9)


def test_a_batch_of_one_has_plain_strides_and_no_batch_unpacks(fast_backend):
    buffer = rc.ReplayBuffer(8, device=fast_backend.device, backend=fast_backend.name)
    buffer.add([[0.0]], [0], [0.0], [[0.0]], [False])
    for size in (1, 1, 1, 2, 2, 2):
        batch = buffer.sample(size)
        assert (batch.key.stride(), batch.obs.stride()) == ((1,), (1, 1))
    with pytest.raises(TypeError, match="not iterable"):
        _, _ = batch
