"""Slices, against a record of every step and beside TorchRL's own `SliceSampler`."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import replaycompact as rc

pytest.importorskip("torchrl")
from tensordict import TensorDict
from torchrl import data as trl
from torchrl.collectors import Collector
from torchrl.envs import InitTracker, PendulumEnv, SerialEnv, StepCounter

from replaycompact.integrations.torchrl import make_replay_buffer

L = 4
IDS, DONE = ("collector", "traj_ids"), ("next", "done")
SIGNALS = [IDS, "episode", DONE, ("next", "truncated"), "is_init", "step_count"]


class Envs:
    """A step's `name` is 1000 times its episode's number, plus its place in the episode."""

    def __init__(self, count, signals=(IDS, DONE), ending=0.1):
        self.rng, self.signals, self.ending = np.random.default_rng(0), signals, ending
        self.names, self.episodes = [1000 * env for env in range(count)], count

    def batch(self, steps):
        names, done = [], self.rng.random((steps, len(self.names))) < self.ending
        for ends in done:
            names.append(list(self.names))
            for env, ended in enumerate(ends):
                self.names[env] = 1000 * self.episodes if ended else self.names[env] + 1
                self.episodes += int(ended)
        names, done = torch.tensor(names).T, torch.tensor(done).T[..., None]
        place = (names % 1000)[..., None]
        values = names // 1000, names // 1000, done, done, place == 0, place
        entries = {k: v for k, v in zip(SIGNALS, values, strict=True) if k in self.signals}
        return TensorDict({"name": names, ("next", "name"): names + 1, **entries}, names.shape)


def episodes(*lengths):
    names = torch.cat([1000 * i + torch.arange(n) for i, n in enumerate(lengths)])
    return TensorDict({"name": names, "episode": names // 1000}, names.shape)


def whole_slices(rb):
    """The first name of each slice that the stored rows hold."""
    stored = set(rb[:]["name"].tolist())
    return {name for name in stored if all(name + k in stored for k in range(L))}


def starts(batch):
    names = batch["name"].view(-1, L).cpu()
    assert (names.diff() == 1).all()
    return names[:, 0].tolist()


def errors_by_name(rb):
    rows = rb[:]
    errors = rb.storage.priorities(rows["index"]).tolist()
    return dict(zip(rows["name"].tolist(), errors, strict=True))


POLICIES = [
    rc.KeepTop(run=4 * L, half_life=1),
    rc.KeepTop(run="episode"),
    rc.KeepRandom(run=6),
    rc.KeepNewest(),
]


@pytest.mark.parametrize("retention", POLICIES, ids=repr)
@pytest.mark.parametrize("count", [1, 3])
def test_the_slices_drawn_are_all_that_the_rows_hold(fast_backend, retention, count, tmp_path):
    def make():
        place = {"device": fast_backend.device, "backend": fast_backend.name, "seed": 0}
        return make_replay_buffer(
            40 * count + 1, slice_len=L, ndim=min(count, 2), retention=retention, **place
        )

    rb, envs, rng = make(), Envs(count), torch.Generator().manual_seed(0)
    for step, steps in enumerate([20, 1, 7, 1, 1, 30, 2, 55, 3, 9, 1, 12]):
        rb.extend(envs.batch(steps).squeeze(0))
        if step % 4 == 1:
            rb.dumps(tmp_path)
            (rb := make()).loads(tmp_path)
        elif step % 4 == 3:
            rb = pickle.loads(pickle.dumps(rb))
        batch = rb.sample(4000 * L)
        assert set(starts(batch)) == whole_slices(rb)
        assert torch.equal(rb[batch["index"]]["name"], batch["name"])
        rb.update_priority(rb[:]["index"], 1 + torch.rand(len(rb), generator=rng))
    assert isinstance(retention, rc.KeepNewest) or rb.storage.stats()["compactions"] > 4


@pytest.mark.parametrize("signals", [[IDS], ["episode"], [DONE], [("next", "truncated")]], ids=str)
def test_any_one_of_torchrls_entries_tells_trajectories_apart(signals):
    rb, envs = make_replay_buffer(300, slice_len=L, ndim=2, seed=0), Envs(3, signals)
    for _ in range(30):
        rb.add(envs.batch(1)[:, 0]) if envs.episodes % 2 else rb.extend(envs.batch(1))
    assert set(starts(rb.sample(2000 * L))) == whole_slices(rb)


@pytest.mark.parametrize("signal", ["is_init", "step_count"])
def test_a_new_collector_that_uses_the_same_ids_is_not_joined_to_the_old(signal):
    rb = make_replay_buffer(100, slice_len=L, ndim=2, seed=0)
    for _ in range(2):
        rb.extend(Envs(2, [IDS, signal], ending=0).batch(5))
    assert set(starts(rb.sample(100 * L))) == {0, 1, 1000, 1001}


def test_flattened_batches_are_cut_between_envs():
    rb, envs = make_replay_buffer(100, slice_len=L, seed=0), Envs(2, ending=0)
    for _ in range(2):
        rb.extend(envs.batch(5).reshape(-1))
    assert set(starts(rb.sample(200 * L))) == {0, 1, 5, 6, 1000, 1001, 1005, 1006}


def test_entries_of_your_own_and_later_writes_to_them_are_followed():
    rb = make_replay_buffer(20, slice_len=L, traj_key="game", end_key=("my", "end"), seed=0)
    data = episodes(8, 4).rename_key_("episode", "game")
    index = rb.extend(data.set(("my", "end"), torch.zeros(12)))
    assert set(starts(rb.sample(100 * L))) == {0, 1, 2, 3, 4, 1000}
    rb[index[3:4]] = TensorDict({("my", "end"): torch.ones(1)}, [1])
    assert set(starts(rb.sample(100 * L))) == {0, 4, 1000}


def test_whole_episodes_are_kept_by_their_best_rows():
    rb = make_replay_buffer(16, slice_len=L, retention=rc.KeepTop(9 / 16, 0, run="episode"))
    errors = torch.ones(17)
    errors[[4, 9]] = 5
    rb.extend(episodes(5, 3, 4, 5).set("td_error", errors))
    assert sorted(rb[:]["name"].tolist()) == [*range(5), *range(2000, 2004), 3004]
    assert set(rb.sample(L).keys()) == {
        "name",
        "episode",
        "td_error",
        "index",
        "priority_weight",
        "next",
    }


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("slices", [2, 500])
def test_a_row_is_drawn_by_priority_and_then_a_slice_that_holds_it(strict, slices):
    stats = pytest.importorskip("scipy.stats")
    options = {"strict_length": strict, "pad_output": not strict, "alpha": 1, "beta": 1, "eps": 0}
    rb, data = make_replay_buffer(20, slice_len=L, seed=0, **options), episodes(7, 4, 5, 2)
    errors = 1.0 + torch.arange(18) * 5 % 7
    rb.extend(data.set("td_error", errors))
    law, names = Counter(), data["name"].tolist()
    for name, error in zip(names, errors.tolist(), strict=True):
        holding = [start for start in whole_slices(rb) if start <= name < start + L]
        for start in holding or [3000] * (not strict):
            law[start, error] += error / max(len(holding), 1)
    seen = Counter()
    for _ in range(600 if slices == 2 else 20):
        batch = rb.sample(slices * L).view(-1, L)
        drawn_errors = (1 / batch["priority_weight"][:, 0]).round()
        seen.update(zip(batch["name"][:, 0].tolist(), drawn_errors.tolist(), strict=True))
    assert set(seen) <= set(law)
    expected = np.array([*law.values()]) * seen.total() / law.total()
    assert stats.chisquare([seen[cell] for cell in law], expected).pvalue > 0.001


def test_weights_normalized_by_batch_are_those_of_the_slices_served():
    priority = rc.Proportional(1, 1, 0, normalize="batch")
    rb = make_replay_buffer(20, slice_len=L, priority=priority, seed=0)
    errors = torch.tensor([2.0] * 4 + [8.0] * 4 + [1.0] * 3)
    rb.extend(episodes(4, 4, 3).set("td_error", errors))
    for _ in range(30):
        batch = rb.sample(4 * L)
        torch.testing.assert_close(
            batch["priority_weight"], batch["td_error"].min() / batch["td_error"]
        )


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strict_length": False},
        {"strict_length": False, "pad_output": True},
        {"truncated_key": None, "init_key": None},
    ],
    ids=str,
)
def test_each_slice_equals_the_one_that_torchrls_sampler_gives(options, count):
    ndim, envs = min(count, 2), Envs(count, [IDS, DONE, "is_init"], ending=0.2)
    ours = make_replay_buffer(100, slice_len=L, ndim=ndim, seed=0, **options)
    theirs = trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(100, ndim=ndim),
        sampler=trl.SliceSampler(slice_len=L, **options),
        generator=torch.Generator().manual_seed(0),
    )
    for _ in range(10):
        data = envs.batch(3).squeeze(0)
        data["next", "terminated"] = data[DONE] & (data[IDS] % 2 == 0)[..., None]
        for rb in (ours, theirs):
            rb.extend(data.clone())

    def slices_of(rb):
        batch, info = rb.sample(800 * L, return_info=True)
        batch = batch.exclude("index", "priority_weight").flatten_keys()
        form = {key: (value.dtype, value.shape[1:]) for key, value in batch.items()}
        steps = list(zip(*(batch[key].view(-1).tolist() for key in sorted(form)), strict=True))
        padded = options.get("pad_output") or options.get("strict_length", True)
        stops = (
            range(L, len(steps) + 1, L) if padded else batch["next.truncated"].nonzero()[:, 0] + 1
        )
        found = {tuple(steps[a:b]) for a, b in zip([0, *stops], stops, strict=False)}
        return form, set(info) - {"priority_weight"}, found

    assert slices_of(ours) == slices_of(theirs)


def test_a_collectors_batches_are_joined_env_by_env():
    envs = SerialEnv(2, PendulumEnv).append_transform(StepCounter(7))
    collector = Collector(
        envs.append_transform(InitTracker()), frames_per_batch=6, total_frames=120
    )
    rb = make_replay_buffer(
        64, slice_len=L, ndim=2, batch_size=8 * L, prefetch=1, seed=0, retention=POLICIES[0]
    )
    for number, data in enumerate(collector):
        rb.extend(data)
        assert rb.can_sample() == (number > 0)
        if number:
            batch = rb.sample().view(-1, L)
            assert torch.equal(batch["next", "th"][:, :-1], batch["th"][:, 1:])
            rb.update_tensordict_priority(batch.set("td_error", batch["next", "reward"]))
    collector.shutdown()
    assert rb.storage.stats()["compactions"] > 2


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("form", ["flat", "by slice", "one for each slice"])
def test_errors_reach_their_own_steps_and_none_comes_from_padding(ndim, form):
    rb = make_replay_buffer(
        40, slice_len=L, ndim=ndim, strict_length=False, pad_output=True, seed=0
    )
    data = Envs(ndim, ending=0.3).batch(20).squeeze(0)
    rb.extend(data.set("td_error", torch.full(data.shape, 0.5)))
    batch = rb.sample(6 * L)
    real = batch["collector", "mask"]
    assert not real.all() and torch.equal(batch["priority_weight"] > 0, real)
    if form == "one for each slice":
        rb.update_priority(batch["index"], batch[IDS][::L] + 1.0)
        wanted = {name: name // 1000 + 1 for name in batch["name"].tolist()}
    else:
        batch["td_error"] = (batch["name"] + 1.0).where(real, 1e9)
        rb.update_tensordict_priority(batch if form == "flat" else batch.view(-1, L))
        wanted = {name: name + 1 for name in batch["name"].tolist()}
    assert errors_by_name(rb) == dict.fromkeys(data["name"].reshape(-1).tolist(), 0.5) | wanted
    assert rb.storage.stats()["dropped_updates"] == 0


def test_a_finished_stretch_that_no_slice_can_hold_loses_its_high_priority():
    rb = make_replay_buffer(20, slice_len=L, seed=0)
    rb.extend(episodes(2, 4, 1).set("td_error", torch.tensor([9.0, 9, 2, 3, 4, 5, 9])))
    assert set(starts(rb.sample(20 * L))) == {1000}
    assert list(errors_by_name(rb).values()) == [2, 2, 2, 3, 4, 5, 9]


def test_a_restored_buffer_draws_the_same_slices(tmp_path):
    rb, twin = (make_replay_buffer(61, slice_len=L, ndim=2) for _ in range(2))
    rb.extend(Envs(2).batch(50))
    rb.sample(8 * L)
    twin.load_state_dict(rb.state_dict())
    assert starts(rb.sample(30 * L)) == starts(twin.sample(30 * L))
    rb.empty()
    rb.extend(Envs(3, ending=0).batch(L))
    assert set(starts(rb.sample(30 * L))) == {0, 1000, 2000}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retention": rc.KeepTop()}, "run='episode' or run=4 or more"),
        ({"retention": rc.KeepRandom(run=3)}, "run='episode' or run=4 or more"),
        ({"slice_len": 0}, "slice_len is 0"),
        ({"slice_len": 21}, "capacity is 20"),
        ({"slice_len": None, "traj_key": "game"}, "Pass slice_len too"),
        ({"pad_output": True}, "strict_length=False too"),
    ],
)
def test_settings_that_would_break_slices_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_replay_buffer(20, **{"slice_len": L} | options)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, episodes(5).exclude("episode"), "traj_key= or end_key="),
        ({"traj_key": "game"}, episodes(5), "traj_key is 'game'"),
        ({}, Envs(2).batch(5), "ndim=2"),
        ({"ndim": 2}, episodes(5), "ndim=1"),
        ({"ndim": 2}, Envs(6).batch(5), "capacity is 20.*6 envs"),
    ],
)
def test_so_are_rows_whose_order_cannot_be_known(options, data, message):
    rb = make_replay_buffer(20, slice_len=L, **options)
    with pytest.raises(ValueError, match=message):
        rb.extend(data)
    assert len(rb) == 0


def test_so_are_calls_that_cannot_be_served():
    rb = make_replay_buffer(20, slice_len=L, ndim=2, retention=rc.KeepTop(run=5))
    rb.extend(Envs(2, ending=0).batch(3))
    with pytest.raises(ValueError, match=r"3 envs.*stored rows have 2"):
        rb.extend(Envs(3).batch(3))
    with pytest.raises(ValueError, match="multiple of slice_len=4"):
        rb.sample(6)
    with pytest.raises(RuntimeError, match="strict_length=False"):
        rb.sample(L)
    with pytest.raises(ValueError, match="run=6 or more"):
        rb.sampler.slice_len = 6
    rb.sampler.slice_len = 3
    assert (rb.sample(30)["name"] % 1000).tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize(
    ("retention", "message"),
    [
        (rc.KeepTop(), "The saved retention is KeepTop"),
        (rc.KeepNewest(), "no record of their envs"),
    ],
)
def test_so_is_a_dump_that_holds_no_slices(retention, message):
    saved = make_replay_buffer(20, ndim=2, retention=retention)
    rb = make_replay_buffer(20, ndim=2, slice_len=L)
    saved.extend(Envs(2).batch(9))
    rb.extend(Envs(2, ending=0).batch(L))
    with pytest.raises(ValueError, match=message):
        rb.load_state_dict(saved.state_dict())
    assert set(starts(rb.sample(20 * L))) == {0, 1000}


def test_latents_that_are_written_back_skip_the_padding():
    rb = make_replay_buffer(20, slice_len=L, strict_length=False, pad_output=True, seed=0)
    rb.extend(episodes(2, 5).set("latent", torch.zeros(7, 3)))
    batch = rb.sample(40 * L).view(-1, L)
    latent = (
        batch["name"].float().where(batch["collector", "mask"], -1)[..., None].expand(-1, -1, 3)
    )
    rb[batch["index"]] = TensorDict(latent=latent, batch_size=batch.shape)
    assert rb[:]["latent"][:, 2].tolist() == rb[:]["name"].tolist()
    assert rb.storage.stats()["dropped_updates"] == 0


def one_run(first, steps, evidence):
    """Two envs' steps of their first trajectories. `first` has each one's first name."""
    names = torch.tensor(first)[:, None] + torch.arange(steps)
    entries = {
        "observation": {"observation": names / 2, ("next", "observation"): (names + 1) / 2},
        "step_count": {"step_count": names},
        None: {},
    }[evidence]
    flags = torch.zeros(2, steps, 1, dtype=torch.bool)
    ids = {IDS: torch.arange(2)[:, None].expand(2, steps), "done": flags, DONE: flags}
    return TensorDict({"name": names, **ids, **entries}, names.shape)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("evidence", ["observation", "step_count", None])
def test_after_a_load_only_a_step_that_shows_it_follows_is_joined(policy, evidence, tmp_path):
    def reloaded(saved, capacity):
        rb = make_replay_buffer(capacity, slice_len=L, ndim=2, retention=policy, seed=0)
        saved.dumps(tmp_path)
        rb.loads(tmp_path)
        return rb

    rb = make_replay_buffer(24, slice_len=L, ndim=2, retention=policy)
    rb.extend(one_run([0, 1000], 5, evidence))
    rb = reloaded(rb, 24)
    rb.extend(one_run([5, 2000], 5, evidence))  # the first env goes on, and the second does not
    wanted = {0, 1, 5, 6, 1000, 1001, 2000, 2001} | ({2, 3, 4} if evidence else set())
    for each in (rb, pickle.loads(pickle.dumps(rb)), reloaded(rb, 40)):
        assert set(starts(each.sample(400 * L))) == wanted

    rb.extend(one_run([10, 2005], 4, evidence))  # past the capacity
    rb = reloaded(rb, 60)
    rb.extend(one_run([3000, 4000], 4, evidence))
    unjoined = set() if evidence else {2, 3, 4}
    assert set(starts(rb.sample(400 * L))) == whole_slices(rb) - unjoined


def test_a_second_collector_is_not_joined_to_the_first_ones_open_trajectory():
    state = None
    for seed in range(2):
        rb, env = make_replay_buffer(64, slice_len=L, seed=0), PendulumEnv()
        if state is not None:
            rb.load_state_dict(state)
        env.set_seed(seed)
        for data in Collector(env, None, frames_per_batch=5, total_frames=10):
            rb.extend(data)
        state = rb.state_dict()
    assert rb[:][IDS].unique().tolist() == [0]
    slices = rb.sample(200 * L).view(-1, L)
    assert torch.equal(slices["th"][:, 1:], slices["next", "th"][:, :-1])
    assert len(slices["index"][:, 0].unique()) == 2 * (10 - L + 1)
