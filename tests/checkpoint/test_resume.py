"""A buffer that comes back, by any route, goes on as the one that never stopped."""

import copy
import io
import pickle
import threading

import pytest
import torch

import replaycompact as rc
from replaycompact.checkpoint import archive, live
from tests.checkpoint.runs import ENVS, KeepRewarding, add, assert_same, look, play, used


def by_file(buffer, folder):
    buffer.save(folder / "buffer.zip")
    return rc.ReplayBuffer.load(folder / "buffer.zip")


def by_state_dict(buffer, folder):
    torch.save({"replay": buffer.state_dict()}, folder / "run.pt")
    fresh = rc.ReplayBuffer(5, num_envs=ENVS, device=buffer.device, backend=buffer.backend)
    fresh.load_state_dict(torch.load(folder / "run.pt", weights_only=True)["replay"])
    return fresh


def by_pickle(buffer, _):
    return pickle.loads(pickle.dumps(buffer))


def by_deepcopy(buffer, _):
    return copy.deepcopy(buffer)


routes = pytest.mark.parametrize("route", [by_file, by_state_dict, by_pickle, by_deepcopy])
SETTINGS = {
    "default": {},
    "ring": {"retention": rc.KeepNewest(), "priority": rc.LossAdjusted(0.5, 0.2), "n_step": 2},
    "reservoir": {"retention": rc.KeepRandom(0.5, 0.1), "priority": rc.Uniform()},
    "n-step": {
        "n_step": 4,
        "gamma": 0.9,
        "priority": rc.Proportional(0.8, 0.5, 0, "buffer"),
        "storage_dtypes": {"obs": torch.bfloat16, "extras.log_prob": torch.float16},
    },
}


@routes
@pytest.mark.parametrize("name", SETTINGS)
def test_batches_and_evictions_are_those_of_the_unbroken_run(fast_backend, route, name, tmp_path):
    unbroken, stopped = (fast_backend.buffer(30, num_envs=ENVS, **SETTINGS[name]) for _ in "ab")
    for steps in (range(1), range(1, 9), range(9, 25), range(25, 40)):
        stopped = route(stopped, tmp_path)
        assert_same(play(unbroken, steps, every=2), play(stopped, steps, every=2))
        unbroken.beta = stopped.beta = steps.stop / 50
    assert unbroken.stats()["evictions"] > 30
    for setting in ("backend", "device", "priority", "n_step", "gamma", "capacity"):
        assert getattr(stopped, setting) == getattr(unbroken, setting)


@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_a_file_resumes_on_any_back_end(backend, retention, tmp_path):
    unbroken = used(12, 12, retention=retention, n_step=2)
    unbroken.save(tmp_path / "cpu.zip")
    moved = rc.ReplayBuffer.load(tmp_path / "cpu.zip", device=backend.device, backend=backend.name)
    assert moved.backend == backend.name
    steps = range(12, 15 if backend.interpreted else 40)
    evictions = unbroken.stats()["evictions"]
    expected = play(unbroken, steps, every=2)
    assert unbroken.stats()["evictions"] > evictions
    again = by_file(moved, tmp_path)
    assert again.backend == backend.name
    found = play(again, steps, every=2)
    assert_same(found[-3:-1], expected[-3:-1])
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(ours, rc.Batch):
            assert_same(ours.key, theirs.key)
            # Each back end has its own pow.
            torch.testing.assert_close(ours.weight.cpu(), theirs.weight)

    again.save(tmp_path / "back.zip")
    back = rc.ReplayBuffer.load(tmp_path / "back.zip", device="cpu")
    assert back.backend == "numba"
    for buffer in (back, unbroken):
        for step in range(40, 50):
            add(buffer, step)
    assert_same(back.contents(), unbroken.contents())


@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
@pytest.mark.parametrize("change", ["compact", "empty", "shrink", "grow"])
def test_rows_split_over_many_blocks_and_chunks(retention, change, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(live, "PART_BYTES", 200)
    monkeypatch.setattr(archive, "PART_BYTES", 40)  # less than a row
    buffer = used(43, 48, retention=retention)
    if change in ("compact", "empty"):
        buffer.compact(27 if change == "compact" else 0)
    else:
        buffer.resize(21 if change == "shrink" else 90)
    loaded = by_file(buffer, tmp_path)
    assert_same(look(loaded), look(buffer))
    assert_same(play(loaded, range(43, 60)), play(buffer, range(43, 60)))


def test_alpha_is_applied_once(backend, tmp_path):
    buffer = backend.buffer(4, priority=rc.Proportional(alpha=0.5, eps=0))
    rows = torch.zeros(1, 2)
    buffer.extend(rows, rows, rows, rows, rows, td_error=[[1.0, 4.0]])
    assert by_file(buffer, tmp_path).sample(30).key.bincount().tolist() == [10, 20]


@routes
def test_a_copy_shares_nothing_and_draws_no_global_random_number(route, tmp_path):
    buffer, blank = used(), rc.ReplayBuffer(5, num_envs=ENVS)
    before = look(buffer)
    with torch.inference_mode():
        twin = route(buffer, tmp_path)
    play(twin, range(30, 45))
    assert_same(look(buffer), before)

    generator = torch.get_rng_state()
    blank.load_state_dict(buffer.state_dict())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_state_dict_is_a_copy_that_loads_twice():
    buffer = used()
    state = buffer.state_dict()
    expected = play(buffer, range(30, 45))
    for _ in range(2):
        buffer.load_state_dict(state)
        assert_same(play(buffer, range(30, 45)), expected)


def test_a_users_policy_is_passed_again_or_carried(tmp_path):
    buffer, path = used(retention=KeepRewarding(-1.0)), tmp_path / "buffer.zip"
    buffer.save(path)
    with pytest.raises(ValueError, match=r"KeepRewarding\(fraction=0.5, recent=0.25\).*retention="):
        rc.ReplayBuffer.load(path)
    with pytest.raises(ValueError, match="retention="):
        used().load_state_dict(buffer.state_dict())
    taker = rc.ReplayBuffer(3, num_envs=ENVS, retention=KeepRewarding(-1.0))
    taker.load_state_dict(buffer.state_dict())
    loaded = rc.ReplayBuffer.load(path, retention=KeepRewarding(-1.0))
    twins = [taker, loaded, by_pickle(buffer, None), copy.deepcopy(buffer)]
    expected = play(buffer, range(30, 50))
    for twin in twins:
        assert twin.retention is not buffer.retention
        assert_same(play(twin, range(30, 50)), expected)


def test_a_policy_can_be_replaced_but_not_across_the_ring(tmp_path):
    used().save(tmp_path / "top.zip")
    used(retention=rc.KeepNewest()).save(tmp_path / "ring.zip")
    policy = rc.KeepRandom()
    assert rc.ReplayBuffer.load(tmp_path / "top.zip", retention=policy).retention is policy
    with pytest.raises(ValueError, match="Pass any policy but KeepNewest"):
        rc.ReplayBuffer.load(tmp_path / "top.zip", retention=rc.KeepNewest())
    with pytest.raises(ValueError, match="Pass KeepNewest"):
        rc.ReplayBuffer.load(tmp_path / "ring.zip", retention=policy)


def test_rows_that_a_failed_policy_left_owing_are_saved():
    def broken_once():
        buffer = rc.ReplayBuffer(12, num_envs=ENVS, n_step=3, seed=0, retention=KeepRewarding(None))
        with pytest.raises(TypeError):
            play(buffer, range(20))
        buffer.retention.sign = 1.0
        return buffer

    twin = copy.deepcopy(broken_once())
    assert_same(play(twin, range(20, 30)), play(broken_once(), range(20, 30)))


class Labelled(rc.ReplayBuffer):
    pass


@pytest.mark.parametrize("route", [by_pickle, by_deepcopy])
def test_a_subclass_keeps_its_type_and_attributes(route):
    buffer = Labelled(4, sample_device="meta")
    buffer.notes = {"owner": buffer}
    twin = route(buffer, None)
    assert type(twin) is Labelled and twin.notes["owner"] is twin
    assert twin.sample_device == torch.device("meta")


def test_torch_save_takes_the_buffer_itself():
    buffer, file = used(), io.BytesIO()
    torch.save(buffer, file)
    file.seek(0)
    assert_same(look(torch.load(file, weights_only=False, map_location="cpu")), look(buffer))


def test_sample_device_comes_back_unless_a_device_is_named(tmp_path):
    path = tmp_path / "buffer.zip"
    rc.ReplayBuffer(4, sample_device="meta").save(path)
    for options, served in [
        ({}, "meta"),
        ({"device": "cpu"}, "cpu"),
        ({"sample_device": "cpu"}, "cpu"),
        ({"device": "cpu", "sample_device": "meta"}, "meta"),
    ]:
        assert rc.ReplayBuffer.load(path, **options).sample_device == torch.device(served)


def test_tensordicts_come_back_as_tensordicts(tmp_path):
    tensordict = pytest.importorskip("tensordict")
    obs = tensordict.TensorDict({"b": torch.rand(1, 2), "a": {"c": torch.rand(1)}}, batch_size=[1])
    buffer = rc.ReplayBuffer(4)
    buffer.add(obs, 0, 0.0, obs, False)
    assert (by_file(buffer, tmp_path).contents().obs == obs).all()


def test_a_save_beside_a_writing_thread_is_consistent(tmp_path):
    buffer, stop = rc.ReplayBuffer(64, num_envs=2, n_step=2, gamma=0), threading.Event()

    def write():
        step = 0
        while not stop.is_set():
            value = torch.full((2,), float(step := step + 1))
            buffer.add(value, value, value, value + 1, [False, False], td_error=value % 7)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        saves = 0
        while saves < 3 and thread.is_alive():
            if len(rows := by_file(buffer, tmp_path).contents()):
                assert_same([rows.obs, rows.reward], [(rows.key // 2 + 1).float(), rows.action])
                saves += 1
    finally:
        stop.set()
        thread.join()
    assert saves == 3


@pytest.mark.parametrize("stop", range(10, 26))
def test_n_step_compactions_come_at_the_same_steps_after_a_resume(stop):
    def go_on(buffer, steps):
        sizes = []
        for step in steps:
            mask = [step % 2 == 0] if step in (14, 15) else None
            buffer.add([step], [0], 0, [step], step % 7 == 0, mask=mask)
            sizes.append(len(buffer))
        return sizes

    unbroken = rc.ReplayBuffer(16, n_step=4, retention=rc.KeepTop(0.5, 0))
    go_on(unbroken, range(stop))
    resumed = rc.ReplayBuffer(1)
    resumed.load_state_dict(unbroken.state_dict())
    assert go_on(resumed, range(stop, 50)) == go_on(unbroken, range(stop, 50))
