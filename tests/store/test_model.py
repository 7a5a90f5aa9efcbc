import gc
import math
import random
import sys
from collections import deque
from functools import partial

import numpy as np
import psutil
import pytest
import torch

import replaycompact as rc
from replaycompact.nstep import collector
from tests.store.model import GAMMA, Model, NStepModel, add, assert_whole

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


def random_errors(rng, *shape):
    values = [0, 0.5, -0.5, 2, -3, 8, *rng.normal(size=6), np.nan, np.inf]
    return rng.choice(values, shape).astype(np.float32)


def run(backend, policy, seed, operations):
    rng = np.random.default_rng(seed)
    envs, slots = (3, 5) if seed == 0 else (int(rng.integers(1, 6)), int(rng.integers(1, 40)))
    normalize = ("batch", "buffer")[seed % 2]
    priority = rc.Proportional(alpha=0.7, beta=0.6, eps=0.01, normalize=normalize)
    retention = POLICIES[policy][0]
    buffer = backend.buffer(envs * slots, num_envs=envs, priority=priority, retention=retention)
    model, keys, issued = Model(slots, envs, *POLICIES[policy]), {}, 0

    errors = partial(random_errors, rng)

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
        elif chance < 0.6:
            buffer.reserve(steps := int(rng.integers(0, model.slots + 1)))
            model.reserve(steps)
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
    compare_counters(buffer, model)


def compare_counters(buffer, model):
    stats = buffer.stats()
    assert stats["dropped_updates"] == model.dropped
    assert stats["nonfinite_updates"] == model.nonfinite
    assert stats["evictions"] == sum(model.counts) - len(model.rows())
    assert stats["unmeasured"] == sum(not row.measured for row in model.rows())


def compare(buffer, model, keys, normalize, assert_whole=assert_whole):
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
        errors |= {row.name: row.drawn_by for row in model.rows() if row.poisoned}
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


def the_one_that_agrees(models, buffer):
    rows = buffer.contents()
    found = list(zip(rows.obs.tolist(), buffer.priorities(rows.key).tolist(), strict=True))
    agreeing = [m for m in models if [(row.name, row.error) for row in m.rows()] == found]
    assert agreeing, (found, [model.rows() for model in models])
    return agreeing[0]


def run_with_n_step(backend, policy, seed, operations):
    """A twin takes every step by `add`, and so shows the model where `extend` should compact."""
    rng = np.random.default_rng(seed)
    envs, n = int(rng.integers(1, 5)), int(rng.choice([2, 3, 3, 6]))
    most = 12 if backend.interpreted else 40
    slots, retention = int(rng.integers(most // 2, most)), POLICIES[policy][0]
    options = {"num_envs": envs, "n_step": n, "gamma": GAMMA, "retention": retention}
    priority = rc.Proportional(alpha=0.7, beta=0.6, eps=0.01, normalize="batch")
    both = buffer, twin = [backend.buffer(envs * slots, priority=priority, **options) for _ in "ab"]
    model, keys, issued = NStepModel(slots, envs, *POLICIES[policy], n), {}, 0

    for _ in range(operations):
        chance = rng.random()
        if chance < 0.55 or not keys:
            steps = 1 if chance < 0.35 else int(rng.integers(0, 2 * model.slots + 3))
            names = issued + np.arange(envs * steps).reshape(envs, steps)
            issued += names.size
            ends = rng.random((2, envs, steps)) < rng.choice([0, 0.05, 0.2])
            given = {"terminated": ends[0], "truncated": ends[1]}
            if rng.random() < 0.5:
                given["td_error"] = random_errors(rng, envs, steps)
            if rng.random() < 0.4:
                given["mask"] = rng.random((envs, steps)) < rng.random()
            if steps != 1:
                add(buffer, names, "extend", **given)
            for t in range(steps):
                step = {name: values[:, t] for name, values in given.items()}
                for each in both if steps == 1 else [twin]:
                    add(each, names[:, t], **step)
                errors, mask = step.get("td_error"), step.get("mask", [True] * envs)
                models = model.after_step(names[:, t], errors, mask, *ends[:, :, t])
                model = the_one_that_agrees(models, twin)
        elif chance < 0.63:
            mask = rng.random(envs) < 0.6
            for each in both:
                each.end_episodes(None if mask.all() else mask)
            model = the_one_that_agrees(model.after_ends(mask), twin)
        elif chance < 0.68:
            steps = int(rng.integers(0, max(model.slots - n + 1, 0) + 1))
            for each in both:
                each.reserve(steps)
            model = the_one_that_agrees(model.after_reserve(steps), twin)
        elif chance < 0.82:
            names, errors = rng.choice(list(keys)[-2 * buffer.capacity :], 8), random_errors(rng, 8)
            for each in both:
                each.update_priorities([keys[name] for name in names], errors)
            model.update(names, errors)
        elif chance < 0.87:
            keep = int(rng.integers(0, buffer.capacity + 1))
            for each in both:
                each.compact(keep)
            model.compact(keep // envs)
        elif chance < 0.94:
            slots = int(rng.integers(1, most))
            for each in both:
                each.resize(envs * slots)
            model.resize(slots)
        else:
            states = [each.state_dict() for each in both]
            both = buffer, twin = [backend.buffer(envs, **options) for _ in both]
            for each, state in zip(both, states, strict=True):
                each.load_state_dict(state)
        compare(buffer, model, keys, "batch", model.assert_whole)
    compare_counters(buffer, model)


@pytest.mark.parametrize("policy", POLICIES)
def test_random_operations_with_n_step(backend, policy, monkeypatch):
    if backend.interpreted and policy != "top":
        pytest.skip("the interpreter runs one of these")
    monkeypatch.setattr(collector, "SHORTEST_RUN", 3)  # or these short lanes would see few runs
    for seed in range(4 if backend.name == "numba" else 1):
        run_with_n_step(backend, policy, seed, 5 if backend.interpreted else 60)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_many_more_random_operations_with_n_step(fast_backend, policy, monkeypatch):
    monkeypatch.setattr(collector, "SHORTEST_RUN", 3)
    for seed in range(100, 130 if fast_backend.name == "numba" else 104):
        run_with_n_step(fast_backend, policy, seed, 100)


def soak(policy, operations):
    """One buffer through many operations. Yields it after each thousand, and keeps nothing."""
    rng, envs = random.Random(0), 3
    priority = rc.Proportional(alpha=0.7, beta=0.6, eps=0.01)
    retention = POLICIES[policy][0]
    buffer = rc.ReplayBuffer(
        envs * 8, num_envs=envs, priority=priority, retention=retention, seed=0
    )
    model, keys, issued = Model(8, envs, *POLICIES[policy]), {}, 0
    drawn = deque(maxlen=24)  # names and keys, of rows that may be gone by now

    def errors(count):
        kinds = rng.choices([0, 0.5, 1e-8, 1e8, np.nan, None], [1, 2, 1, 1, 1, 10], k=count)
        return np.array([rng.gauss(0, 1) if kind is None else kind for kind in kinds], np.float32)

    for done in range(1, operations + 1):
        chance = rng.random()
        rows = {row.name: row.error for row in model.rows()}
        if chance < 0.35 or not rows:
            steps = rng.randrange(2, 12) if chance < 0.01 else 1
            names = issued + np.arange(envs * steps).reshape(envs, steps)
            issued += names.size
            given = errors(names.size).reshape(names.shape) if rng.random() < 0.5 else None
            mask = errors(names.size).reshape(names.shape) > 0 if rng.random() < 0.3 else None
            if steps == 1:
                add(buffer, names[:, 0], td_error=given, mask=mask)
            else:
                add(buffer, names, "extend", td_error=given, mask=mask)
            for t in range(steps):
                taken = [True] * envs if mask is None else mask[:, t]
                model.add(names[:, t], None if given is None else given[:, t], taken)
        elif chance < 0.6 or not drawn:
            batch = buffer.sample(4)
            names = batch.obs.tolist()
            assert batch.next_obs.tolist() == [-name for name in names]
            rows = rows | {row.name: row.drawn_by for row in model.rows() if row.poisoned}
            masses = [(float(rows[name]) + 0.01) ** 0.7 for name in names]
            for weight, mass in zip(batch.weight.tolist(), masses, strict=True):
                assert math.isclose(weight, (min(masses) / mass) ** 0.6, rel_tol=1e-4)
            for name, key in zip(names, batch.key.tolist(), strict=True):
                assert keys.setdefault(name, key) == key
                drawn.append((name, key))
        elif chance < 0.99:
            names, their_keys = zip(*rng.choices(drawn, k=4), strict=True)
            if chance < 0.9:
                buffer.update_priorities(np.array(their_keys), given := errors(4))
                model.update(names, given)
            else:
                found = buffer.priorities(np.array(their_keys)).nan_to_num(-1).tolist()
                assert found == [rows.get(name, -1) for name in names]
        elif chance < 0.998:
            buffer.compact(keep := rng.randrange(buffer.capacity + 1))
            model.compact(keep // envs)
        else:
            buffer.resize(envs * (slots := rng.randrange(1, 16)))
            model.resize(slots)
        if done % 1000 == 0:
            keys = {name: key for name, key in keys.items() if name in rows} | dict(drawn)
            compare(buffer, model, keys, "batch")
            compare_counters(buffer, model)
            yield buffer


@pytest.mark.parametrize("policy", POLICIES)
def test_thousands_of_operations_on_one_buffer(policy):
    *_, buffer = soak(policy, 2000)
    assert buffer.stats()["dropped_updates"] > 100


@pytest.mark.slow
def test_a_million_operations_agree_with_the_model_in_flat_memory():
    resident, blocks = [], []
    for thousands, _ in enumerate(soak("top", 1_000_000), 1):
        if thousands % 100 == 0:
            gc.collect()
            resident.append(psutil.Process().memory_info().rss)
            blocks.append(sys.getallocatedblocks())
    assert len(resident) == 10
    # So a leak of 3 bytes an operation shows, or of one Python object for each resize.
    assert max(resident) - resident[0] < 2 * 2**20
    assert max(blocks) - blocks[0] < 1000
