import numpy as np
import pytest
import torch
from scipy import stats

import replaycompact as rc
from tests.store.model import add, filled, names


def test_exactly_capacity_rows_are_all_kept(backend):
    buffer = backend.buffer(14, num_envs=3)
    add(buffer, np.arange(12).reshape(3, 4), "extend")
    add(buffer, [0, 0, 0], mask=[False] * 3)
    assert len(buffer) == buffer.capacity == 12
    assert names(buffer) == list(range(12))


def test_masked_adds_evict_nothing(backend):
    slots = 10 if backend.interpreted else 1000
    buffer = filled(backend, np.ones(slots * 9 // 10), slots)
    for _ in range(slots):
        add(buffer, [-1], mask=[False])
    assert names(buffer) == list(range(slots * 9 // 10))


def test_among_equal_errors_the_newer_rows_stay(backend):
    buffer = filled(backend, np.ones(100), 8, retention=rc.KeepTop(fraction=0.5, recent=0))
    assert names(buffer) == list(range(92, 100))


def test_the_recent_window_outranks_any_error(backend):
    buffer = filled(backend, [9, 1, 3e38, 7, 2, 8, 0, 0, 0], 8, retention=rc.KeepTop(0.5, 0.25))
    assert names(buffer) == [0, 2, 6, 7, 8]
    buffer.compact(1)
    assert names(buffer) == [8]


def test_a_fraction_is_not_rounded_down_by_binary_noise():
    buffer = rc.ReplayBuffer(100, retention=rc.KeepTop(0.29, 0))
    add(buffer, np.arange(101)[None], "extend")
    assert len(buffer) == 29 + 1


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (lambda buffer: buffer.compact(3), [8, 9, 10, 11, 12]),
        (lambda buffer: buffer.resize(3), [10, 11, 12]),
        (lambda buffer: buffer.resize(9), [4, 5, 6, 7, 8, 9, 10, 11, 12]),
    ],
)
def test_a_wrapped_ring_keeps_its_newest_rows(backend, change, wanted):
    buffer = filled(backend, np.ones(11), 8, retention=rc.KeepNewest())
    change(buffer)
    add(buffer, [[11, 12]], "extend")
    assert names(buffer) == wanted


def test_keep_random_is_uniform_over_history_outside_its_window(backend):
    envs, slots, steps = (6, 24, 49) if backend.interpreted else (400, 40, 241)
    buffer = backend.buffer(envs * slots, num_envs=envs, retention=rc.KeepRandom(0.5, 0.25))
    add(buffer, np.tile(np.arange(steps), (envs, 1)), "extend")
    assert len(buffer) == envs * (slots // 2 + 1), "the last step came right after a compaction"
    seen, old = np.bincount(names(buffer), minlength=steps), steps - 1 - slots // 4
    assert (seen[old:] == envs).all()
    assert stats.chisquare(seen[:old].reshape(-1, 7 if backend.interpreted else 1).sum(1))[1] > 0.01


def test_what_a_users_policy_sees(backend):
    seen = []

    class Watcher(rc.Retention):
        def score(self, rows):
            columns = (rows.obs, rows.error, rows.measured, rows.age, rows.action[..., 2])
            seen.append(([column.tolist() for column in columns], rows.random[0].tolist()))
            return torch.where(rows.obs == 1, torch.nan, -rows.reward)

    buffer = filled(backend, [2, -3], 3, retention=Watcher(0.7, 0))
    add(buffer, [[2, 3, 4]], "extend")
    (columns, before), (later, after) = seen
    assert columns == [[[0, 1, 2]], [[2, 3, 3]], [[True, True, False]], [[2, 1, 0]], [[2, 3, 4]]]
    assert later[0] == [[0, 2, 3]]
    assert after[:2] == [before[0], before[2]]
    assert 0 <= min(before) < max(before) < 1


@pytest.mark.parametrize("policy", [rc.KeepTop, rc.KeepRandom])
def test_the_kernels_shortcuts_equal_the_policies_own_scores(backend, policy):
    class Spelled(policy):
        def score(self, rows):
            return super().score(rows)

    errors = np.random.default_rng(0).integers(4, size=20)
    first, second = (filled(backend, errors, 12, retention=p()) for p in (policy, Spelled))
    assert names(first) == names(second)


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_policy_that_fails_loses_nothing(n_step):
    class Flaky(rc.Retention):
        broken = True

        def score(self, rows):
            return rows.error[:, 1:] if self.broken else -rows.age

    buffer = rc.ReplayBuffer(8, retention=Flaky(0.5, 0), n_step=n_step)
    with pytest.raises(ValueError, match=r"Flaky.score\(rows\) has shape \[1, 7\].*8") as caught:
        for name in range(20):
            add(buffer, [name])
    assert names(buffer) == list(range(8 if n_step == 1 else 7))
    buffer.retention.broken = False
    if n_step == 1:
        add(buffer, [name])
    else:
        caught.match("do not add it again")
    buffer.end_episodes()
    assert names(buffer) == list(range(4 if n_step == 1 else 3, name + 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rc.KeepTop(1), "fraction is 1, which would free no slot"),
        (lambda: rc.KeepTop(0.2), "recent is 0.25.*Pass recent=0.2 or less"),
        (lambda: rc.KeepRandom(recent=-1), "recent is -1"),
        (lambda: rc.KeepTop(run=0), "run is 0.*or .episode."),
        (lambda: rc.KeepTop(run=2.5), "run is 2.5"),
        (lambda: rc.KeepRandom(half_life=0), "half_life is 0"),
        (lambda: rc.KeepTop(half_life=float("inf")), "half_life is inf"),
        (lambda: rc.Proportional(alpha=float("nan")), "alpha is nan"),
        (lambda: rc.Proportional(beta=2), "beta is 2.*from 0 to 1"),
        (lambda: rc.Proportional(normalize="max"), "normalize is 'max'"),
        (lambda: rc.LossAdjusted(floor="1"), "floor is '1'"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_write_kernel_never_passes_the_end_of_a_lane(backend):
    buffer = filled(backend, [1, 2])
    buffer._store.fill.restart(2, 0, exact=True)
    add(buffer, [2])
    assert names(buffer) == [0, 1]
    with pytest.raises(RuntimeError, match="1 rows were not stored"):
        len(buffer)
    add(buffer, [3])
    assert names(buffer) == [1, 3]


def test_a_subclass_may_set_its_shares_as_class_attributes():
    class Half(rc.KeepTop):
        fraction, recent = 0.5, 0

    assert repr(Half()) == "Half(fraction=0.5, recent=0.0)"


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (rc.KeepNewest, {"score": lambda _, rows: rows.error}, "KeepNewest never ranks"),
        (rc.KeepAll, {"score": lambda _, rows: rows.error}, "KeepAll never ranks"),
        (rc.KeepTop, {"fraction": 75}, "fraction is 75"),
        (rc.KeepTop, {"fraction": -0.5}, "fraction is -0.5"),
        (rc.KeepTop, {"fraction": 0}, "recent is 0.25, but only fraction=0"),
        (rc.KeepTop, {"run": "episodes"}, "run is 'episodes'"),
        (rc.KeepTop, {"half_life": -1}, "half_life is -1"),
    ],
)
def test_a_subclass_that_would_wipe_or_misjudge_a_buffer_is_refused(base, attributes, message):
    skipped = {"__init__": lambda _: None} if base is rc.KeepTop else {}
    with pytest.raises((ValueError, TypeError), match=message):
        rc.ReplayBuffer(8, retention=type("Own", (base,), attributes | skipped)())


def test_subclasses_of_the_ring_that_make_sense_still_work(fast_backend):
    class Named(rc.KeepNewest):
        pass

    class Compacting(rc.KeepNewest):
        def __init__(self):
            rc.Retention.__init__(self, 0.5, 0)

        def score(self, rows):
            return rows.age

    assert names(filled(fast_backend, np.ones(5), 4, retention=Named())) == [1, 2, 3, 4]
    assert names(filled(fast_backend, np.ones(5), 4, retention=Compacting())) == [0, 1, 4]


def test_a_score_assigned_to_a_ring_is_refused():
    ring = rc.KeepNewest()
    ring.score = lambda rows: rows.error
    with pytest.raises(TypeError, match="KeepNewest never ranks"):
        rc.ReplayBuffer(8, retention=ring)


@pytest.mark.parametrize("slots", [2, 3])
def test_reserving_no_steps_leaves_lanes_shorter_than_n_step_alone(backend, slots):
    buffer = backend.buffer(slots, n_step=4)
    add(buffer, [[1, 3]], "extend")
    buffer.reserve(0)
    assert names(buffer) == [1, 3]
