import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.store.model import Model, add, assert_whole

pytestmark = pytest.mark.filterwarnings("ignore:td_error held NaN")


class Picky(rc.Retention):
    """Scores that differ only beyond 32 bits, from a field and from the bookkeeping."""

    def score(self, rows):
        return 2**60 + rows.obs % 5 + 2 * rows.measured


POLICIES = {
    "top": (rc.KeepTop(0.75, 0.25), lambda row: row.error),
    "top-k": (rc.KeepTop(0.5, 0), lambda row: row.error),
    "ring": (rc.KeepNewest(), lambda row: row.serial),
    "own": (Picky(0.5, 0.25), lambda row: row.name % 5 + 2 * row.measured),
}


def run(backend, policy, seed, operations):
    rng = np.random.default_rng(seed)
    envs, slots = (3, 5) if seed == 0 else (int(rng.integers(1, 6)), int(rng.integers(1, 40)))
    normalize = ("batch", "buffer")[seed % 2]
    priority = rc.Proportional(alpha=0.7, beta=0.6, eps=0.01, normalize=normalize)
    retention = POLICIES[policy][0]
    buffer = backend.buffer(envs * slots, num_envs=envs, priority=priority, retention=retention)
    model, keys, issued = Model(slots, envs, *POLICIES[policy]), {}, 0

    def errors(*shape):
        values = [0, 0.5, -0.5, 2, -3, 8, *rng.normal(size=6), np.nan, np.inf]
        return rng.choice(values, shape).astype(np.float32)

    for _ in range(operations):
        chance = rng.random()
        if chance < 0.55 or not keys:
            steps = 1 if chance < 0.4 else int(rng.integers(0, 2 * model.slots + 3))
            names = issued + np.arange(envs * steps).reshape(envs, steps)
            issued += names.size
            given = errors(envs, steps) if rng.random() < 0.5 else None
            mask = rng.random((envs, steps)) < rng.random() if rng.random() < 0.5 else None
            if steps == 1:
                add(buffer, names[:, 0], td_error=given, mask=mask)
            else:
                add(buffer, names, "extend", td_error=given, mask=mask)
            for t in range(steps):
                taken = [True] * envs if mask is None else mask[:, t]
                model.add(names[:, t], None if given is None else given[:, t], taken)
        elif chance < 0.85:
            live = [row.name for row in model.rows()]
            names = [*rng.choice(list(keys), 4), *rng.choice(live or list(keys), 6)]
            given = errors(10)
            buffer.update_priorities([keys[name] for name in names], given)
            model.update(names, given)
        elif chance < 0.93:
            keep = int(rng.integers(0, buffer.capacity + 1))
            buffer.compact(keep)
            model.compact(keep // envs)
        else:
            slots = int(rng.integers(1, 12 if backend.interpreted else 40))
            buffer.resize(envs * slots + envs - 1)
            model.resize(slots)
        compare(buffer, model, keys, normalize)
    stats = buffer.stats()
    assert stats["dropped_updates"] == model.dropped
    assert stats["nonfinite_updates"] == model.nonfinite
    assert stats["evictions"] == sum(model.counts) - len(model.rows())
    assert stats["unmeasured"] == sum(not row.measured for row in model.rows())


def compare(buffer, model, keys, normalize):
    stored, errors = buffer.contents(), {row.name: row.error for row in model.rows()}
    assert stored.obs.tolist() == list(errors)
    for name, key in zip(errors, stored.key.tolist(), strict=True):
        assert keys.setdefault(name, key) == key
    assert len(set(keys.values())) == len(keys)
    wanted = np.array([errors.get(name, np.nan) for name in keys], np.float32)
    np.testing.assert_array_equal(buffer.priorities(list(keys.values())).cpu(), wanted)
    if errors:
        assert_whole(stored)
        batch = buffer.sample(9)
        assert_whole(batch)
        drawn = batch.obs.tolist()
        assert batch.key.tolist() == [keys[name] for name in drawn]
        mass = {name: (float(error) + 0.01) ** 0.7 for name, error in errors.items()}
        low = min(mass[name] for name in (drawn if normalize == "batch" else mass))
        weights = torch.tensor([(low / mass[name]) ** 0.6 for name in drawn])
        torch.testing.assert_close(batch.weight.cpu(), weights)


@pytest.mark.parametrize("policy", POLICIES)
def test_random_operations_agree_with_the_model(backend, policy):
    seeds = {"triton": 1 if backend.interpreted else 4, "torch": 3, "numba": 8}[backend.name]
    for seed in range(seeds):
        run(backend, policy, seed, 14 if backend.interpreted else 80)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_many_more_random_operations(backend, policy):
    for seed in range(100, 101 if backend.interpreted else 120):
        run(backend, policy, seed, 40 if backend.interpreted else 100)
