"""`half_life=`: a row's claim to stay halves as newer rows come."""

import numpy as np
import pytest
import torch
from scipy import stats

import replaycompact as rc
from tests.conftest import Backend
from tests.store.model import Model, add, filled, names


@pytest.mark.parametrize("half_life", [0.07, 1, 30])
def test_keep_top_against_a_naive_model(backend, half_life):
    envs, slots, rng = 3, 8 if backend.interpreted else 40, np.random.default_rng(0)
    policy = rc.KeepTop(0.7, 0.15, half_life=half_life)
    buffer = backend.buffer(envs * slots, num_envs=envs, retention=policy)
    model = Model(slots, envs, policy, lambda r: np.log2(r.error) + r.serial / half_life / slots)
    for step in range(16 if backend.interpreted else 300):
        new, mask = step * envs + np.arange(envs), rng.random(envs) < 0.9
        errors = rng.lognormal(size=envs).astype(np.float32)
        add(buffer, new, td_error=errors, mask=mask)
        model.add(new, errors, mask)
        assert names(buffer) == [row.name for row in model.rows()]


@pytest.mark.parametrize(("error", "kept"), [(2.0001, 0), (2, 3), (1.9999, 3)])
def test_one_half_life_is_exactly_a_half(backend, error, kept):
    policy = rc.KeepTop(0.5, 0, half_life=0.5)
    buffer = filled(backend, [error * 1.3, 0, 0, 1.3], 6, retention=policy)
    buffer.compact(1)
    assert names(buffer) == [kept]


@pytest.mark.parametrize("kind", [rc.KeepTop, rc.KeepRandom])
@pytest.mark.parametrize("half_life", [1e-300, 0.3, 1e300])
def test_the_kernels_agree_with_each_other_and_with_score(backend, kind, half_life):
    class Spelled(kind):
        def score(self, rows):
            return super().score(rows)

    errors = np.random.default_rng(0).lognormal(size=30 if backend.interpreted else 400)
    cases = (backend, kind), (Backend("torch", "cpu"), kind), (Backend("numba", "cpu"), Spelled)
    first, twin, spelled = (
        names(filled(where, errors, len(errors) // 2, retention=policy(half_life=half_life)))
        for where, policy in cases
    )
    assert first == twin == spelled


@pytest.mark.parametrize("run", [None, 2, "episode"])
@pytest.mark.parametrize("later", [0, 1e-3])
def test_every_row_leaves_in_the_end(fast_backend, run, later):
    errors = [3e38] + [later] * 600
    forever = filled(fast_backend, errors, 16, retention=rc.KeepTop(run=run))
    fading = filled(fast_backend, errors, 16, retention=rc.KeepTop(run=run, half_life=0.125))
    assert names(forever)[0] == 0
    assert names(fading) == list(range(601 - len(fading), 601))


def test_keep_randoms_chances_halve(fast_backend):
    envs, slots = 100, 1000
    policy = rc.KeepRandom(0.5, 0, half_life=0.25)
    buffer = fast_backend.buffer(envs * slots, num_envs=envs, retention=policy)
    add(buffer, np.tile(np.arange(slots), (envs, 1)), "extend")
    buffer.compact(envs * 150)
    seen = np.bincount(np.array(names(buffer)) // 250)
    assert stats.chisquare(seen, np.array([1, 2, 4, 8]) * envs * 10).pvalue > 0.01
    add(buffer, np.full((envs, 8 * slots), slots), "extend")
    assert min(names(buffer)) == slots


def test_sampling_priorities_do_not_fade():
    buffer = filled(Backend("numba", "cpu"), [99] + [1] * 20, 8, retention=rc.KeepTop(half_life=1))
    assert buffer.priorities([0]).item() == 99


def test_a_subclass_that_applies_a_half_life_of_its_own_keeps_its_meaning():
    class Aging(rc.KeepTop):
        half_life = 0.001

        def score(self, rows):
            return super().score(rows) * (rows.age > self.half_life)

    assert names(filled(Backend("numba", "cpu"), [9] + [1] * 20, 8, retention=Aging()))[0] == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("run", [None, 4, "episode"])
@pytest.mark.parametrize("kind", [rc.KeepTop, rc.KeepRandom])
def test_a_compaction_on_cuda_does_not_wait(kind, run):
    buffer = rc.ReplayBuffer(64, num_envs=2, device="cuda", retention=kind(run=run, half_life=1))
    steps = torch.arange(64.0, device="cuda").view(2, 32)
    fields = steps, steps, steps, steps, steps % 5 == 0
    buffer.extend(*fields)
    torch.cuda.set_sync_debug_mode("error")
    try:
        buffer.extend(*fields)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert buffer.stats()["compactions"] == 4
