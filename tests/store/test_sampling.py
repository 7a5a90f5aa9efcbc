import math

import numpy as np
import pytest
import torch
from scipy import stats

import replaycompact as rc
from replaycompact.kernels import state
from tests.store.model import add, assert_whole, filled, names

EXACT = rc.Proportional(alpha=1, beta=0.5, eps=0)
ROOTS = rc.Proportional(alpha=0.5, eps=0)


def counts(buffer, size, rows):
    """Stratified draws hit each row exactly as often as a whole-numbered expectation says."""
    return torch.bincount(buffer.sample(size).obs, minlength=rows).tolist()


@pytest.mark.parametrize(
    ("priority", "mass"),
    [
        (rc.Proportional(alpha=0.6, eps=0.05), lambda e: (e + 0.05) ** 0.6),
        (rc.LossAdjusted(alpha=0.4, floor=1), lambda e: np.maximum(e, 1) ** 0.4),
        (rc.Uniform(), np.ones_like),
    ],
    ids=["proportional", "loss-adjusted", "uniform"],
)
def test_draws_follow_the_masses_after_compactions(backend, priority, mass):
    rng, buffer = np.random.default_rng(0), backend.buffer(60, num_envs=3, priority=priority)
    errors, mask = rng.exponential(2, (3, 30)), rng.random((3, 30)) < [[1], [0.8], [0.3]]
    add(buffer, np.arange(90).reshape(3, 30), "extend", td_error=-errors, mask=mask)
    stored = names(buffer)
    # Small batches, since the strata of a large one would pass whatever the generator did.
    batches, size = (2, 400) if backend.interpreted else (1000, 7)
    drawn = torch.cat([buffer.sample(size).obs for _ in range(batches)]).cpu()
    seen, share = np.bincount(drawn, minlength=90)[stored], mass(errors.ravel()[stored])
    assert buffer.stats()["compactions"] > 0
    assert seen.sum() == len(drawn)
    assert stats.chisquare(seen, share / share.sum() * seen.sum()).pvalue > 0.01


@pytest.mark.parametrize("priority", [rc.LossAdjusted(), rc.Uniform()])
def test_unit_weights_whatever_beta_is(backend, priority):
    buffer = filled(backend, [1, 4, 16], priority=priority)
    buffer.beta = 1
    assert buffer.sample(8).weight.tolist() == buffer.sample(8, beta=1).weight.tolist() == [1] * 8


def test_sums_do_not_drift(backend):
    rng, size = np.random.default_rng(0), 50 if backend.interpreted else 1000
    buffer = filled(backend, np.ones(size), priority=EXACT)
    keys = buffer.contents().key
    for _ in range(5 if backend.interpreted else 1000):
        buffer.update_priorities(keys[rng.integers(size, size=size)], rng.choice([1e-8, 1e8], size))
    buffer.update_priorities(keys, np.ones(size))
    batch = buffer.sample(size)
    assert sorted(batch.obs.tolist()) == list(range(size))
    assert batch.weight.tolist() == [1] * size


def seed_for(word, number):
    """The seed of the SplitMix64 generator whose output `number` is `word`."""
    for shift, factor in ((31, state.MIX_B), (27, state.MIX_A), (30, 1)):
        word ^= word >> shift ^ word >> 2 * shift
        word = word * pow(factor, -1, 2**64) % 2**64
    return (word - number * state.GOLDEN) % 2**64


@pytest.mark.parametrize(("capacity", "rows"), [(1, 1), (3, 3), (3, 2), (1000, 1000), (1000, 257)])
def test_the_ends_of_the_random_range_draw_the_first_and_last_rows(backend, capacity, rows):
    errors = np.random.default_rng(rows).uniform(0.1, 9, rows)
    # With room to spare, a row of no mass stands at each end.
    errors = np.pad(errors[1:-1], 1) if 2 < rows < capacity else errors
    buffer = filled(backend, errors, capacity, priority=EXACT)
    for word, wanted in zip((0, 2**64 - 1), np.flatnonzero(errors)[[0, -1]], strict=True):
        seed = seed_for(seed_for(word, state.SHUFFLE_ROUNDS), 0)
        counters = buffer._store.state.counters
        counters[state.SEED], counters[state.DRAWS] = (seed + 2**63) % 2**64 - 2**63, 0
        assert buffer.sample(1).obs.tolist() == [wanted]


def test_rows_of_no_mass_are_drawn_only_if_all_are(backend):
    priority = rc.Proportional(eps=0, normalize="buffer")
    buffer = filled(backend, [0, 1, 0], 20, priority=priority)
    assert counts(buffer, 30, 3) == [0, 30, 0]
    assert buffer.sample(2).weight.tolist() == [1, 1]
    buffer.update_priorities(buffer.contents().key, [0, 0, 0])
    assert counts(buffer, 30, 3) == [10, 10, 10]
    assert buffer.sample(2).weight.tolist() == [1, 1]


def test_more_rows_than_float32_can_count(fast_backend):
    rows = 2**24 + 2
    buffer = fast_backend.buffer(rows, priority=EXACT, retention=rc.KeepNewest())
    zero = torch.zeros(1, 1, dtype=torch.uint8, device=fast_backend.device).expand(1, rows)
    buffer.extend(zero, zero, zero, zero, zero.bool())
    drawn = buffer.sample(4000).key
    assert 0.45 < (drawn[drawn > 2**23] % 2).float().mean() < 0.55
    buffer.update_priorities([rows - 1], [rows - 1])
    assert (buffer.sample(1000).key == rows - 1).sum() in (499, 500, 501)


def test_alpha_is_applied_once_and_new_rows_take_the_largest_error(backend):
    buffer = filled(backend, [1, -4, 0.5], 8, priority=ROOTS, retention=rc.KeepTop(0.5, 0))
    buffer.compact(2)
    assert counts(buffer, 30, 2) == [10, 20]
    add(buffer, [2])
    assert counts(buffer, 50, 3) == [10, 20, 20]
    assert buffer.priorities(buffer.contents().key).tolist() == [1, 4, 4]


@pytest.mark.parametrize(("normalize", "wanted"), [("batch", [1, 0.5]), ("buffer", [0.5, 0.25])])
def test_weights(backend, normalize, wanted):
    buffer = filled(backend, [1, 4, 16], priority=rc.Proportional(1, 0.5, 0, normalize))

    def weights(**options):
        batches = (buffer.sample(2, **options) for _ in range(99))
        batch = next(batch for batch in batches if sorted(batch.obs.tolist()) == [1, 2])
        return batch.weight[batch.obs.argsort()].tolist()

    assert weights(beta=1) == pytest.approx(np.square(wanted))
    assert weights() == pytest.approx(wanted)
    buffer.beta = 0
    assert weights() == [1, 1]


def test_the_weights_of_a_batch_that_spans_many_programs(fast_backend):
    errors = torch.rand(500) + 0.01
    batch = filled(fast_backend, errors, priority=EXACT).sample(40_001)
    assert_whole(batch)
    drawn = errors[batch.obs.cpu()]
    torch.testing.assert_close(batch.weight.cpu(), (drawn.min() / drawn).sqrt())


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e300])
def test_a_non_finite_error_is_counted_and_warned_of_once(backend, bad):
    buffer = filled(backend, [1, 2, 3])
    keys = buffer.contents().key
    with pytest.warns(RuntimeWarning, match="NaN or inf") as caught:
        for _ in range(2):
            buffer.update_priorities(keys, np.array([5, bad, -7]))
        assert buffer.stats()["nonfinite_updates"] == 2
    assert len(caught) == 1
    assert buffer.priorities(keys).tolist() == [5, 0, 7]


def test_a_corrected_outlier_is_no_longer_inherited(backend):
    buffer = filled(backend, [1e9], 8)
    add(buffer, [1])
    buffer.update_priorities(buffer.contents().key[:1], [1])
    add(buffer, [2])
    assert buffer.priorities(buffer.contents().key).tolist() == [1, 1e9, 1]


@pytest.mark.parametrize("errors", [[1, 5], [5, 1], [[-5], [1]]])
def test_a_repeated_key_takes_its_largest_error(backend, errors):
    buffer = filled(backend, [9, 5], priority=EXACT)
    key = buffer.contents().key[:1]
    buffer.update_priorities(key.repeat(2), errors)
    assert buffer.priorities(key).tolist() == [5]
    assert counts(buffer, 10, 2) == [5, 5]


@pytest.mark.parametrize("retention", [rc.KeepNewest(), rc.KeepTop(0.5, 0)])
def test_an_update_for_a_row_that_is_gone_touches_nothing(backend, retention):
    buffer = filled(backend, [1, 2], retention=retention)
    gone = buffer.contents().key[:1].tolist()
    add(buffer, [2], td_error=[3])
    buffer.update_priorities([*gone, -1, 77, 2**63 - 1], [9, 9, 9, 9])
    assert buffer.priorities(buffer.contents().key).tolist() == [2, 3]
    assert buffer.priorities([*gone, -1, 77]).isnan().all()
    assert buffer.stats()["dropped_updates"] == 3  # -1 names no row


def test_an_empty_buffer_says_so(backend):
    buffer = backend.buffer(4)
    for empty in (
        lambda: None,
        lambda: add(buffer, [0], mask=[False]),
        lambda: (add(buffer, [0]), buffer.compact(0)),
    ):
        empty()
        with pytest.raises(ValueError, match="buffer is empty"):
            buffer.sample(1)
        assert len(buffer.contents()) == len(list(buffer.chunks(2))) == 0


@pytest.mark.parametrize("size", [640, 1023, 1024])
def test_the_start_of_a_batch_is_a_fair_sample(fast_backend, size):
    buffer = fast_backend.buffer(32 * 100, num_envs=32)
    add(buffer, np.arange(3200).reshape(32, 100), "extend")
    starts = torch.stack([buffer.sample(size).obs[:32] for _ in range(300)]).cpu()
    for part, kinds in ((starts // 100, 32), (starts % 100, 100)):
        assert stats.chisquare(np.bincount(part.ravel(), minlength=kinds)).pvalue > 0.001
        # Fair within each batch too, not just over many: the means vary as independent draws' do.
        spread = part.double().mean(1).var() / ((kinds**2 - 1) / 12 / 32)
        assert 0.7 < spread < 1.3


def test_a_seed_gives_the_same_run_on_every_back_end(backend):
    def run(buffer):
        add(buffer, np.arange(48).reshape(4, 12), "extend")
        first = buffer.sample(21)
        buffer.update_priorities(first.key, first.obs % 7)
        return first.key.tolist(), buffer.sample(21).key.tolist(), names(buffer)

    options = {"num_envs": 4, "retention": rc.KeepRandom()}
    plain = [run(rc.ReplayBuffer(36, seed=seed, backend="torch", **options)) for seed in (5, 6)]
    assert run(backend.buffer(36, seed=5, **options)) == plain[0] != plain[1]


def test_no_seed_means_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        buffer = rc.ReplayBuffer(50)
        add(buffer, np.arange(50)[None], "extend")
        return buffer.sample(10).key.tolist()

    assert draw(1) == draw(1) != draw(2)
