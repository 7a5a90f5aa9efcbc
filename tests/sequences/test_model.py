import copy
import pickle

import numpy as np
import pytest

import replaycompact as rc
from tests.sequences.model import Step, Windows, add, make, mixed

pytestmark = pytest.mark.filterwarnings("ignore:td_error held NaN", "ignore:obs was not the next")


class Longest(rc.Retention):
    def score(self, rows):
        return rows.valid.sum(-1)


POLICIES = {
    "top": lambda model: (rc.KeepTop(0.75, 0.25), lambda row: row.error),
    "ring": lambda model: (rc.KeepNewest(), lambda row: row.serial),
    "own": lambda model: (Longest(0.5, 0), lambda row: len(model().cut[row.name][1])),
}
SHAPES = [(3, 2), (4, 0), (5, 2), (1, 0), (6, 4), (2, 1), (7, 3), (8, 7)]


def run(backend, policy, seed, operations, monkeypatch):
    rng = np.random.default_rng(seed)
    length, overlap = SHAPES[seed % len(SHAPES)]
    envs, slots = (2, 3) if backend.interpreted else map(int, rng.integers(1, [5, 14]))
    retention, score = POLICIES[policy](lambda: model)
    model = Windows(slots, envs, length, overlap, retention, score)
    buffer = make(backend, envs * slots, length, overlap, num_envs=envs, retention=retention)
    fresh, keys, measured = iter(range(1, 10**6)), {}, rng.choice([0, 0.9, 1])
    now = [next(fresh) for _ in range(envs)]

    def errors(*shape):
        # Sums of these are exact, so ties are the same in any order of adding.
        return rng.choice([0, 0.5, -0.5, 2, -3, 8] * 8 + [np.nan, np.inf], shape)

    def steps(count, method):
        given = errors(envs, count) if rng.random() < measured else None
        mask = rng.random((envs, count)) < 0.8 if rng.random() < 0.5 else None
        names, after = np.zeros((2, envs, count), np.int64)
        ends = rng.random((2, envs, count)) < 0.4 / (length + 1)
        for t in range(count):
            taken = [None] * envs
            for env in range(envs) if mask is None else np.flatnonzero(mask[:, t]):
                names[env, t] = next(fresh) if rng.random() < 0.06 else now[env]
                after[env, t] = next(fresh)
                now[env] = next(fresh) if ends[:, env, t].any() else after[env, t]
                error = None if given is None else given[env, t]
                taken[env] = Step(names[env, t], after[env, t], *ends[:, env, t], error)
            model.step(taken)
        names, after, *ends, given, mask = (
            a if a is None or method == "extend" else a[:, 0]
            for a in (names, after, *ends, given, mask)
        )
        add(buffer, names, after, ends[0], method, truncated=ends[1], td_error=given, mask=mask)

    for _ in range(operations):
        chance = rng.random()
        if chance < 0.7 or not keys:
            steps(1, "add") if chance < 0.4 else steps(rng.integers(2 * length + 2), "extend")
        elif chance < 0.82:
            live = [row.name for row in model.rows()]
            names = [*rng.choice(list(keys), 2), *rng.choice(live or list(keys), 4)]
            given, mask = errors(6, length), rng.random((6, length)) < 0.7
            buffer.update_priorities([keys[name] for name in names], given, mask=mask)
            for i, name in enumerate(names):
                mask[i, len(model.cut[name][1]) if name in live else 0 :] = False
            model.update(names, [mixed(list(g[m])) for g, m in zip(given, mask, strict=True)])
        elif chance < 0.88:
            mask = rng.random(envs) < 0.6
            buffer.end_episodes(mask)
            model.end_episodes(mask)
        elif chance < 0.91:
            keep = int(rng.integers(0, buffer.capacity + 1))
            buffer.compact(keep)
            model.compact(keep // envs)
        elif chance < 0.94:
            slots = int(rng.integers(1, 14))
            buffer.resize(envs * slots)
            model.resize(slots)
        else:
            buffer = copy.deepcopy(buffer) if chance < 0.97 else pickle.loads(pickle.dumps(buffer))
        if seed % 2 and buffer._intake.collector is not None:
            monkeypatch.setattr(
                buffer._intake.collector, "_host", None
            )  # as on a GPU, which cannot look
        compare(buffer, model, keys)
    stats = buffer.stats()
    assert stats["added"] == len(model.cut) > 0
    assert stats["broken_episodes"] == model.broken
    assert (stats["dropped_updates"], stats["nonfinite_updates"]) == (
        model.dropped,
        model.nonfinite,
    )
    assert stats["unmeasured"] == sum(not row.measured for row in model.rows())


def compare(buffer, model, keys):
    stored, names = buffer.contents(), [row.name for row in model.rows()]
    model.check(stored, names)
    for name, key in zip(names, stored.key.tolist(), strict=True):
        assert keys.setdefault(name, key) == key
    wanted = [row.error for row in model.rows()]
    np.testing.assert_allclose(buffer.priorities(stored.key).cpu(), wanted, rtol=1e-6)
    if names and buffer.backend == "numba":
        batch, named = buffer.sample(3), {key: name for name, key in keys.items()}
        model.check(batch, [named[key] for key in batch.key.tolist()])


@pytest.mark.parametrize("policy", POLICIES)
def test_random_operations_agree_with_the_model(backend, policy, monkeypatch):
    first = list(POLICIES).index(policy)
    for seed in [first] if backend.interpreted else range(first, 8, 3):
        run(backend, policy, seed, 4 if backend.interpreted else 40, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_many_more_random_operations(backend, policy, monkeypatch):
    first = 104 + 2 * list(POLICIES).index(policy)
    for seed in range(first, first + (1 if backend.interpreted else 8)):
        run(backend, policy, seed, 16 if backend.interpreted else 60, monkeypatch)
