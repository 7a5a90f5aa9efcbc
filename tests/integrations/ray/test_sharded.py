"""On one real cluster. Starting a shard takes seconds, so most tests reuse three processes."""

import contextlib
import copy
import json
import os
import pickle
import shutil
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

ray = pytest.importorskip("ray")
chi2 = pytest.importorskip("scipy.stats")
from ray.experimental import internal_kv as kv  # noqa: E402

import replaycompact as rc  # noqa: E402
from replaycompact.integrations.ray import (  # noqa: E402
    ShardedReplayBuffer,
    draws,
    launch,
    local_cluster,
)
from replaycompact.integrations.ray.ledger import ERA, eras  # noqa: E402
from replaycompact.integrations.ray.shard import Keys, Shard  # noqa: E402

pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.filterwarnings(r"ignore:Shard \d is down"),
]
PATIENCE = 400  # a first run compiles the kernels
LINEAR = rc.Proportional(alpha=1, beta=0.5, eps=0, normalize="buffer")
STOP = launch.stop


@pytest.fixture(scope="module")
def processes():
    # Ray starts an idle worker for each CPU.
    with local_cluster(num_cpus=1, object_store_memory=2**27, log_to_driver=False):
        yield []


@pytest.fixture
def make(processes, monkeypatch):
    """Buffers whose shards are made afresh inside running actors, so one works at a time."""

    class Reused(Shard):
        def __init__(self, index):
            # A restart must get the arguments of the latest buffer, not of the first.
            super().__init__(index, *pickle.loads(kv._internal_kv_get("latest")))

    def spawn(options, index, *args):
        kv._internal_kv_put("latest", ray.cloudpickle.dumps(args))
        if index == len(processes):
            processes.append(ray.remote(Reused).options(**options).remote(index))
        else:
            processes[index].__ray_call__.remote(lambda shard: shard.__init__(index))
        return processes[index]

    def make(capacity=4096, num_shards=2, **options):
        options = {"seed": 0, "timeout": PATIENCE, "priority": LINEAR} | options
        made.append(ShardedReplayBuffer(capacity, num_shards, **options))
        return made[-1]

    made = []
    monkeypatch.setattr(launch, "spawn", spawn)
    monkeypatch.setattr(launch, "stop", lambda ledger, actors: STOP(ledger, []))
    yield make
    for buffer in made:
        buffer.close()


@pytest.fixture
def mortal(processes):
    """A buffer with processes of its own, to kill."""
    buffer = ShardedReplayBuffer(4096, 2, priority=LINEAR, seed=0, timeout=PATIENCE, write_batch=10)
    yield buffer
    buffer.close()


def put(buffer, ids, errors=None):
    """Rows whose every field tells their id."""
    ids = torch.as_tensor(ids)[None]
    obs = ids[..., None].float().expand(1, -1, 3)
    errors = None if errors is None else torch.as_tensor(errors).expand(ids.shape)
    buffer.extend(obs, ids, ids / 2, obs + 1, ids % 2, td_error=errors)


def keys_by_id(buffer):
    """Every row, if none has under 1 / 10,000 of the mass."""
    buffer.flush()
    batch = buffer.sample(20_000)
    buffer.flush()
    assert (batch.obs == batch.action[:, None]).all() and (batch.next_obs == batch.obs + 1).all()
    assert (batch.reward == batch.action / 2).all()
    pairs = set(zip(batch.action.tolist(), batch.key.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)), "a row is stored twice"
    return dict(sorted(pairs))


def stored(buffer, folder):
    buffer.save(folder)
    shards = [rc.ReplayBuffer.load(file) for file in sorted(folder.glob("*.zip"))]
    return rc.cat([shard.contents() for shard in shards if len(shard)])


def inside(buffer, shard, function):
    return ray.get(buffer._actors[shard].__ray_call__.remote(function))


def pid(buffer, shard):
    return inside(buffer, shard, lambda _: os.getpid())


@contextlib.contextmanager
def frozen(buffer, shard, then=signal.SIGCONT):
    process = pid(buffer, shard)
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, then)


def eventually(condition):
    for _ in range(PATIENCE * 10):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("It never happened.")


def restarted(buffer, times):
    eventually(lambda: (s := buffer.stats())["restarts"] == times and not s["shards_down"])
    return buffer.stats()


def unequal(make, priority, **options):
    """Shards of 5, 20 and 95 rows, the smallest with the largest errors, and one such buffer."""
    sharded = make(num_shards=3, priority=priority, **options)
    single = rc.ReplayBuffer(4096, priority=priority, seed=1)
    errors = torch.cat(
        [torch.linspace(20, 60, 5), torch.linspace(0.2, 1, 20), torch.arange(95) % 7]
    )
    errors += 0.25
    for ids in torch.arange(120).split([5, 20, 95]):
        put(single, ids, errors[ids])
        put(sharded, ids, errors[ids])
        sharded.flush()
    stats = sharded.stats()
    assert sorted(stats[f"shard{i}/size"] for i in range(3)) == [5, 20, 95]
    return sharded, single


def counts(ids):
    return torch.bincount(torch.cat(ids), minlength=120).numpy()


LAWS = {
    "by batch": rc.Proportional(alpha=0.7, beta=0.6),
    "by buffer": rc.Proportional(alpha=0.7, beta=0.6, normalize="buffer"),
    "loss-adjusted": rc.LossAdjusted(),
    "uniform": rc.Uniform(),
}


@pytest.mark.parametrize("law", LAWS)
def test_unequal_shards_draw_and_weigh_as_one_buffer(make, law):
    sharded, single = unequal(make, LAWS[law])
    batches = [sharded.sample(100) for _ in range(400)]
    theirs = counts([single.sample(100).action for _ in range(400)])
    assert chi2.chi2_contingency([counts([b.action for b in batches]), theirs]).pvalue > 1e-3
    # The start of a batch is as fair as the whole.
    starts = counts([batch.action[:5] for batch in batches])
    assert chi2.chi2_contingency([starts, theirs]).pvalue > 1e-3

    everything, weights = single.sample(50_000), torch.zeros(120)
    weights[everything.action] = everything.weight
    assert weights.all()
    for batch in [*batches, sharded.sample(2), sharded.sample(1)]:
        expected = weights[batch.action]
        expected /= expected.max() if law == "by batch" else 1
        torch.testing.assert_close(batch.weight, expected, rtol=1e-5, atol=0)
    ours, theirs = sharded.stats(), single.stats()
    for name in ("size", "effective_sample_size", "priority_min", "priority_max", "beta"):
        assert ours[name] == pytest.approx(theirs[name])


@pytest.mark.slow
def test_batches_smaller_than_the_number_of_shards_are_fair(make):
    sharded, single = unequal(make, LINEAR, prefetch=200)
    ours = counts([sharded.sample(1).action for _ in range(6000)])
    assert chi2.chi2_contingency([ours, counts([single.sample(60_000).action])]).pvalue > 1e-3


def test_weights_follow_beta_even_in_prefetched_batches(make):
    buffer = make()
    for row, error in enumerate([1.0, 4.0, 16.0]):
        put(buffer, [row], error)
        buffer.flush()
    for beta, expected in [(None, [1, 0.5, 0.25]), (1, [1, 0.25, 0.0625]), (0, [1, 1, 1])]:
        batch = buffer.sample(64, beta=beta)
        assert batch.weight.tolist() == [expected[row] for row in batch.action]
    buffer.beta = 1
    assert buffer.sample(64).weight.min() == 0.0625 == copy.copy(buffer).sample(64).weight.min()


def test_a_shard_that_another_handle_made_heavy_gets_its_share_at_once(make):
    buffer = make(prefetch=0)
    for ids in (range(10), range(10, 20)):
        put(buffer, ids, 1.0)
        buffer.flush()
    keys, other = keys_by_id(buffer), copy.copy(buffer)
    other.update_priorities([keys[row] for row in range(10)], torch.full((10,), 9.0))
    other.flush()
    assert (buffer.sample(1000).action < 10).sum() == 900


def test_prefetched_batches_go_stale_by_count_by_time_and_by_flush(make, monkeypatch):
    buffer = make(prefetch=3)
    put(buffer, range(4), 1.0)
    keys = torch.tensor(list(keys_by_id(buffer).values()))

    def stale_batches(row, then=lambda: None):
        for _ in range(5):
            buffer.sample(32)
        buffer.update_priorities(keys, torch.eye(4)[row])
        then()
        return sum(bool((buffer.sample(32).action != row).any()) for _ in range(12))

    monkeypatch.setattr(draws, "_STALE_SECONDS", PATIENCE)
    assert stale_batches(0) == 5
    assert stale_batches(1, buffer.flush) == 0
    assert stale_batches(2, lambda: monkeypatch.setattr(draws, "_STALE_SECONDS", 0)) == 0


def test_empty_shards_and_shards_without_mass_are_never_drawn(make):
    buffer = make(num_shards=3)
    with pytest.raises(ValueError, match="The buffer is empty"):
        buffer.sample(4)
    for ids in ([0], [1, 2, 3]):
        put(buffer, ids, 0.0)
        buffer.flush()
    batch = buffer.sample(400)
    assert (batch.action == 0).sum() == 100 and (batch.weight == 1).all()
    assert torch.bincount(batch.action).tolist() == pytest.approx([100] * 4, abs=6)
    buffer.update_priorities(batch.key[batch.action == 0][:1], [1e-3])
    buffer.flush()
    assert (buffer.sample(400).action == 0).all()


def test_an_unmeasured_row_takes_the_largest_error_of_any_shard(make):
    buffer = make(num_shards=3, priority=rc.Uniform())
    other = copy.copy(buffer)

    def inherited(first):
        for row in range(first, first + 6):
            put(other, [row])
            other.flush()
        keys = keys_by_id(buffer)
        new = torch.tensor([keys[row] for row in range(first, first + 6)])
        assert set((new % 3).tolist()) == {0, 1, 2}
        return set(buffer.priorities(new).tolist())

    assert inherited(10) == {1}
    put(buffer, [0], 1e9)
    key = keys_by_id(buffer)[0]
    assert inherited(20) == {1e9}
    buffer.update_priorities([key], [0.5])
    buffer.flush()
    assert inherited(30) == {0.5}
    assert buffer.stats()["unmeasured"] == 18


def test_updates_keep_the_stores_rules(make):
    buffer = make(write_batch=2)
    put(buffer, range(4), 2.0)
    a, b, c, d = keys_by_id(buffer).values()
    errors = np.array([[1.0], [5.0], [9.0], [-3.0]])
    buffer.update_priorities(np.array([a, a, b, c]), errors)
    errors[:] = 77
    with pytest.warns(RuntimeWarning, match="NaN or inf"):
        buffer.update_priorities([b, d, -7, 2**62], [4.0, np.nan, 1.0, 1.0])
    put(buffer, [4], np.inf)
    assert buffer.priorities([a, b, c, d]).tolist() == [5, 4, 3, 0]
    assert buffer.priorities([-7, 2**62]).isnan().all()
    buffer.flush()
    stats = buffer.stats()
    assert (stats["dropped_updates"], stats["nonfinite_updates"], stats["size"]) == (2, 2, 5)
    assert stats["lost_updates"] == 0


def test_capacity_rows_all_fit_and_then_shards_compact_by_themselves(make):
    buffer = make(302, 3, retention=rc.KeepTop(0.5, 0), priority=rc.Uniform())
    for ids in torch.arange(300).split(7):
        put(buffer, ids, ids + 1000.0)
        len(buffer)
    keys = keys_by_id(buffer)
    assert list(keys) == list(range(300)) and buffer.capacity == 300
    put(buffer, range(300, 1500), 1.0)
    stats, errors = buffer.stats(), buffer.priorities(list(keys.values()))
    assert min(stats[f"shard{i}/compactions"] for i in range(3)) > 1
    assert stats["added"] - stats["evictions"] == stats["size"] <= 300
    kept = ~errors.isnan()
    assert kept.sum() == 150 and (errors[kept] == torch.arange(300)[kept] + 1000).all()


def test_interleaved_handles_store_what_a_buffer_each_would(make, tmp_path):
    options = {"num_envs": 3, "n_step": 3, "gamma": 0.5, "storage_dtypes": {"obs": torch.bfloat16}}
    buffer = make(write_batch=8, **options)
    handles = [buffer, copy.copy(buffer)]
    singles = [rc.ReplayBuffer(4096, **options) for _ in handles]
    rng = np.random.default_rng(0)
    for turn in range(60):
        lead = (3,) if turn % 5 else (3, 11)
        ids = turn * 100 + np.arange(np.prod(lead)).reshape(lead)
        obs = {
            "x": rng.random((*lead, 4))[..., ::2],
            "pixels": rng.integers(9, size=lead, dtype="u2"),
        }
        step = obs, ids, rng.random((*lead, 1)), obs, rng.random(lead) < 0.1
        more = {"truncated": rng.random(lead) < 0.1, "mask": rng.random(lead) < 0.8}
        more |= {"td_error": ids + 1.0, "extras": {"flag": ids % 2 == 0}}
        for each in (handles[turn % 2], singles[turn % 2]):
            (each.add if turn % 5 else each.extend)(*step, **more)
        ids[:], obs["x"][:] = -1, -1  # the rows are still waiting, or in flight
    for each in (*handles, *singles):
        each.end_episodes()
    handles[1].flush()

    def leaves(batch, order):
        batch.key = batch.weight = batch.action
        return [leaf.numpy()[order].tolist() for leaf in torch.utils._pytree.tree_leaves(batch)]

    ours, theirs = stored(buffer, tmp_path), rc.cat([single.contents() for single in singles])
    order = theirs.action.argsort()
    assert leaves(ours, ours.action.argsort()) == leaves(theirs, order)
    batch = buffer.sample(50)
    assert (buffer.priorities(batch.key) == batch.action + 1).all()
    assert batch.obs["x"].dtype == torch.float64 and batch.obs["pixels"].dtype == torch.uint16
    rows = order[torch.searchsorted(theirs.action[order], batch.action)]
    assert leaves(batch, slice(None)) == leaves(theirs, rows)


@pytest.mark.slow
def test_tasks_write_without_a_flush_and_draw_from_streams_of_their_own(make):
    buffer = make(n_step=2, gamma=0.5, priority=rc.Uniform())

    @ray.remote
    def act(buffer, reward):
        for step in range(20):
            buffer.add([[0.0]], [step], [reward], [[0.0]], [False])
        return buffer._draws._rng.random()

    shared = ray.put(buffer)
    assert len({ray.get(act.remote(shared, reward)) for reward in (2.0, 200.0)}) == 2
    eventually(lambda: len(buffer) == 38)
    assert set(buffer.sample(380).reward.tolist()) == {3, 300}


def test_what_a_busy_handle_leaves_waiting_arrives_without_a_flush(make):
    buffer = make(write_batch=10)
    other = copy.copy(buffer)
    put(buffer, range(25), 1.0)
    eventually(lambda: len(other) == 25)
    buffer.update_priorities(buffer.sample(1).key, [7.0])
    eventually(lambda: other.stats()["priority_max"] == 7)


def test_batches_are_the_callers_own(make):
    buffer = make(40_000, 1)
    put(buffer, range(20_000))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first, second = buffer.sample(20_000), buffer.sample(20_000)  # via the object store
    for leaf in torch.utils._pytree.tree_leaves(first):
        assert leaf.is_contiguous() and leaf.untyped_storage().nbytes() == leaf.nbytes
        leaf.zero_()
    address = first.obs.data_ptr()
    assert buffer.sample(20_000, out=first) is first and first.obs.data_ptr() == address
    for batch in (first, second):
        assert (batch.next_obs[:, 0] == batch.action + 1).all() and batch.action.max() > 19_000
    with pytest.raises(ValueError, match=r"out\.obs is"):
        buffer.sample(5, out=first)


def test_bad_input_is_refused_at_the_call_by_every_handle(make):
    buffer = make()
    other, obs = copy.copy(buffer), np.zeros((1, 5))
    with pytest.raises(ValueError, match="reward has shape"):
        other.add(obs, [0], [0, 0], obs, [False])
    put(buffer, [1])  # not yet sent, and still it fixes the fields
    with pytest.raises(ValueError, match=r"obs has shape \[1, 5\]. Pass \[1, 3\]"):
        other.add(obs, [0], [0], obs, [False])
    with pytest.raises(TypeError, match="action has dtype"):
        other.add(obs[:, :3], [0.5], [0], obs[:, :3], [False])
    with pytest.raises(ValueError, match="td_error has shape"):
        other.update_priorities([0, 1], [1.0])
    with pytest.raises(ValueError, match="batch_size is 0"):
        other.sample(0)
    other.add(obs[:, :3], [0], [0], obs[:, :3] + 1, [False])
    other.flush()
    assert list(keys_by_id(buffer)) == [0, 1] and buffer.sample(1).obs.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_shards": 0}, "num_shards is 0"),
        ({"capacity": 1}, "capacity is 1.*each needs a slot"),
        ({"priority": 0.6}, "priority is 0.6"),
        ({"n_step": 0}, "n_step is 0"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"max_in_flight": 0}, "max_in_flight is 0"),
        ({"shard_options": [{}]}, "or a list of 2"),
        ({"shard_options": {"max_task_retries": 1}}, "sets max_task_retries"),
    ],
)
def test_bad_settings_are_refused_before_ray_is_asked(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShardedReplayBuffer(**{"capacity": 10, "num_shards": 2} | options)


def test_a_shards_own_errors_reach_the_caller(make, tmp_path):
    class Broken(rc.Retention):
        def score(self, rows):
            raise ZeroDivisionError("in the policy")

    buffer = make(8, 1, retention=Broken())
    put(buffer, range(8))
    with pytest.raises(ZeroDivisionError, match="in the policy"):
        put(buffer, [8])
        buffer.flush()
    assert (buffer.stats()["lost_rows"], len(buffer)) == (1, 8)
    buffer.save(tmp_path)
    inside(buffer, 0, lambda shard: setattr(shard._store, "retention", rc.KeepTop()))
    put(buffer, [9, 10])
    assert buffer.stats()["unsaved_rows"] == 2

    obs = np.zeros((1, 2**20))
    with pytest.raises(MemoryError, match="capacity is 1,000,000"):
        make(1_000_000, 1).add(obs, [0], [0], obs, [False])


def test_a_hung_shard_bounds_what_is_in_flight_and_is_named(make):
    buffer = make(write_batch=10, max_in_flight=2)
    put(buffer, range(20), 1.0)
    keys = keys_by_id(buffer)
    with frozen(buffer, 1):
        buffer._links.timeout = 1
        with pytest.raises(TimeoutError, match=r"A write .* 1 s. .*Shard 1: .*hung") as caught:
            put(buffer, range(20, 220), 1.0)
        assert "do not add them again" in caught.value.__notes__[0]
        assert len(buffer._links.all[1].calls) == 2
        with pytest.raises(TimeoutError, match=r"flush .*Shard 1"):
            buffer.flush()
        buffer._links.timeout = PATIENCE
        eventually(lambda: buffer.stats()["shards_down"] == 1)
        assert (buffer.sample(64).key % 2 == 0).all()
        buffer.update_priorities(list(keys.values()), torch.ones(20))
        assert buffer.stats()["lost_updates"] == 10
    stats = restarted(buffer, 0)
    assert list(keys_by_id(buffer)) == list(range(220)) and stats["lost_rows"] == 0


def test_shards_that_cannot_be_placed_time_out(processes):
    with pytest.raises(TimeoutError, match=r"Starting the shards.*Shard 0: .*resources"):
        ShardedReplayBuffer(10, 1, timeout=0.5, shard_options={"resources": {"moon": 1}})


def test_load_keeps_rows_keys_and_settings_and_reuses_no_key(make, tmp_path):
    buffer = make(write_batch=10, gamma=0.5)
    put(buffer, range(40), torch.arange(40.0) + 1)
    buffer.beta = 0.75
    buffer.save(tmp_path / "first")
    saved = keys_by_id(buffer)
    put(buffer, range(40, 60), 1.0)
    seen = set(keys_by_id(buffer).values())
    shutil.move(tmp_path / "first", tmp_path / "moved")
    for _ in range(2):
        loaded = ShardedReplayBuffer.load(tmp_path / "moved")
        assert keys_by_id(loaded) == saved and (loaded.beta, repr(loaded)) == (0.75, repr(buffer))
        assert loaded.priorities(list(saved.values())).tolist() == list(range(1, 41))
        put(loaded, range(100, 120), 1.0)
        assert loaded.priorities(list(seen - set(saved.values()))).isnan().all()
        seen |= set(keys_by_id(loaded).values())
        stats = loaded.stats()
        assert (stats["lost_rows"], stats["restarts"], stats["unsaved_rows"]) == (0, 0, 20)
        loaded.close()
    assert len(seen) == 100


def test_a_failed_save_leaves_the_last_and_damage_is_named(make, tmp_path, monkeypatch):
    buffer = make(write_batch=5)
    for ids in (range(10), range(10, 20)):
        put(buffer, ids)
        buffer.save(tmp_path)
    files = sorted(tmp_path.glob("shard*"))
    assert len(files) == 3
    put(buffer, range(20, 30))
    inside(buffer, 0, lambda shard: setattr(shard._buffer, "save", lambda file: None))
    with pytest.raises(OSError, match=r"Shard 0 wrote .* all nodes share"):
        buffer.save(tmp_path)
    assert sorted(tmp_path.glob("shard*")) == files
    assert len(ShardedReplayBuffer.load(tmp_path)) == 20

    with monkeypatch.context() as patch, pytest.raises(OverflowError, match="uses up the keys"):
        patch.setattr(launch, "eras", lambda count: 2)
        ShardedReplayBuffer.load(tmp_path)
    files[0].write_bytes(files[0].read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"shard0-.* is damaged"):
        ShardedReplayBuffer.load(tmp_path)
    manifest = json.loads(files[2].read_text())
    manifest["sharded"]["shards"].pop()
    files[2].write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="does not match its checksum"):
        ShardedReplayBuffer.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"has no shards\.json"):
        ShardedReplayBuffer.load(tmp_path / "nothing")


def test_keys_translate_across_lives():
    # Ten rows survive of the first life's 25, none of the second's 5, and the third goes on.
    keys = Keys(1, 3, [(0, 0), (10, 25), (10, 30)])
    assert keys.public(np.array([0, 9, 10, 11])).tolist() == [1, 28, 91, 94]
    serials = np.array([-1, 9, 10, 24, 25, 29, 30, 31])
    assert keys.in_store(serials * 3 + 1).tolist() == [-2, 9, -2, -2, -2, -2, 10, 11]
    assert [keys.since(serial, 14) for serial in (0, 8, 25, 33, 99)] == [14, 6, 4, 1, 0]
    assert eras(1024) * ERA * 1024 == 2**63


def test_a_killed_shard_loses_exactly_what_it_took_since_its_checkpoint(make, tmp_path):
    buffer = make(write_batch=10)
    put(buffer, range(40), 1.0)
    buffer.save(tmp_path)
    put(buffer, range(40, 60), 1.0)
    before = keys_by_id(buffer)
    doomed = [row for row in range(40, 60) if before[row] % 2]
    buffer.update_priorities([before[row] for row in range(40)], torch.full((40,), 2.0))
    assert (buffer.stats()["unsaved_rows"], len(doomed)) == (20, 10)

    with frozen(buffer, 1, then=signal.SIGKILL):
        put(buffer, range(60, 120), 1.0)  # half of these are in flight as it dies
    with pytest.warns(RuntimeWarning, match="Shard 1 is down"):
        buffer.flush()
    stats = buffer.stats()
    assert (stats["lost_rows"], stats["lost_updates"]) == (10, 20)
    stats = restarted(buffer, 1)
    assert (stats["lost_rows"], stats["lost_updates"], stats["size"]) == (10, 20, 110)
    put(buffer, range(120, 200), 1.0)
    after = keys_by_id(buffer)
    assert list(after) == [row for row in range(200) if row not in doomed]
    assert all(after[row] == before[row] for row in range(60) if row not in doomed)
    saved = [before[row] for row in range(40)]
    assert buffer.priorities(saved).tolist() == [1 if key % 2 else 2 for key in saved]
    assert buffer.stats()["shard1/size"] >= 30  # so other rows are where the lost ones were
    buffer.update_priorities([before[row] for row in doomed], torch.full((10,), 1e6))
    stats = buffer.stats()
    assert (stats["dropped_updates"], stats["priority_max"]) == (10, 2)


@pytest.mark.slow
def test_two_deaths_in_a_draw_from_one_checkpoint_and_then_close(mortal, tmp_path):
    buffer, gone = mortal, []
    put(buffer, range(40), 2.0)
    buffer.save(tmp_path)
    for deaths in (1, 2):
        put(buffer, range(100 * deaths, 100 * deaths + 40), 1.0)
        gone += [key for row, key in keys_by_id(buffer).items() if key % 2 and row >= 40]
        inside(buffer, 1, lambda shard: setattr(shard, "_draw", lambda count: os._exit(1)))
        assert (buffer.sample(64).key % 2 == 0).all()
        assert restarted(buffer, deaths)["lost_rows"] == len(gone) > 10 * deaths
    put(buffer, range(300, 500), 1.0)
    buffer.update_priorities(gone, torch.full((len(gone),), 1e6))
    stats = buffer.stats()
    assert stats["shard1/size"] > 20 + len(gone)
    assert (stats["dropped_updates"], stats["priority_max"]) == (len(gone), 2)

    other = copy.copy(buffer)
    buffer.close()
    for handle in (buffer, other):
        with pytest.raises(RuntimeError, match="was closed"):
            eventually(lambda handle=handle: len(handle) < 0)


@pytest.mark.slow
def test_deaths_without_a_checkpoint_in_a_write_and_in_a_save(make, tmp_path):
    buffer = make(write_batch=10)
    put(buffer, range(20), 1.0)
    old = [key for key in keys_by_id(buffer).values() if key % 2]
    # It has taken the first of its two blocks, so that one is lost, and not sent again.
    inside(buffer, 1, lambda shard: setattr(shard, "_write", lambda *_: os._exit(1)))
    put(buffer, range(20, 60), 1.0)
    buffer.flush()
    assert restarted(buffer, 1)["lost_rows"] == 20 and len(keys_by_id(buffer)) == 40
    put(buffer, range(60, 100), 1.0)
    assert buffer.priorities(old).isnan().all() and buffer.stats()["shard1/size"] >= 10

    buffer.save(tmp_path)
    files, saved = sorted(tmp_path.iterdir()), keys_by_id(buffer)

    def die_saving(shard):
        shard._buffer._capture = lambda: os._exit(1)  # with its partial file open

    inside(buffer, 1, die_saving)
    with pytest.raises(RuntimeError, match="Shard 1 died during the save"):
        buffer.save(tmp_path)
    assert sorted(tmp_path.iterdir()) == files
    buffer.save(tmp_path)  # waits for the restart
    assert keys_by_id(buffer) == saved

    next(tmp_path.glob("shard1-*")).unlink()
    size = buffer.stats()["shard1/size"]
    os.kill(pid(buffer, 1), signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="Shard 1 restarted empty"):
        stats = restarted(buffer, 3)
    assert (stats["unreadable_checkpoints"], stats["lost_rows"]) == (1, 20 + size)


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_shard_on_a_gpu(processes):
    buffer = ShardedReplayBuffer(64, 1, device="cuda", sample_device="cuda", priority=LINEAR)
    put(buffer, range(3), torch.tensor([1.0, 4, 16], device="cuda"))
    batch = buffer.sample(210)
    assert batch.obs.is_cuda and torch.bincount(batch.action).tolist() == [10, 40, 160]
    torch.testing.assert_close(batch.weight, 0.5**batch.action)
    buffer.close()


def test_the_cluster_uses_loopback_alone(make):
    make()
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            for socket in process.net_connections():
                addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.slow
def test_the_examples_in_the_docs_run(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs/ray.md").read_text()
    blocks = [block.split("```")[0] for block in page.split("```py\n")[1:]]
    exec("\n".join(blocks), names := {"__name__": "__main__"})
    assert len(names["batch"]) == 256
