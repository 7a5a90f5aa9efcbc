"""How many frames the rows take, and what goes when the pool fills."""

import gc
import weakref

import numpy as np
import pytest

import replaycompact as rc
from tests.frames.streams import Stream, assert_among, assert_same


def long_run(envs, steps, episode, stack=4):
    """Zero-padded stacks of frame numbers, with heavy-tailed errors that scatter the best rows."""
    rng = np.random.default_rng(0)
    done, t = rng.random((envs, steps)) < 1 / episode, np.arange(steps)
    start = np.maximum.accumulate(np.where(np.roll(done, 1, 1), t, 0), 1)[..., None]
    moments = t[:, None] + np.arange(1 - stack, 2)
    frames = np.where(moments >= start, 1 + moments + start * steps, 0)
    errors = rng.lognormal(0, 2, (envs, steps))
    fields = frames[..., :-1], done, errors, frames[..., 1:], done, errors
    return dict(
        zip(["obs", "action", "reward", "next_obs", "terminated", "td_error"], fields, strict=True)
    )


def share_of_rows(policy, *, stack=4, n_step=1, episode=200, slots=1024, envs=2, laps=6):
    """The mean rows held, over those held unshared, in the second half of a run."""
    frames, options = rc.SharedFrames(stack), {"num_envs": envs, "n_step": n_step, "seed": 0}
    ours = rc.ReplayBuffer(slots * envs, frames=frames, retention=policy, **options)
    plain = rc.ReplayBuffer(slots * envs, retention=policy, **options)
    run, held, stride = long_run(envs, laps * slots, episode, stack), [], slots // 32 - 1
    for start in range(0, laps * slots, stride):
        for buffer in (ours, plain):
            buffer.extend(**{name: x[:, start : start + stride] for name, x in run.items()})
        held.append((len(ours), len(plain)))
    shared, unshared = np.mean(held[len(held) // 2 :], 0)
    return shared / unshared


@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepRandom(), rc.KeepNewest()], ids=repr)
def test_the_default_pool_holds_nine_tenths_of_the_unshared_rows(policy):
    assert share_of_rows(policy) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [rc.KeepTop(), rc.KeepTop(0.9, 0), rc.KeepRandom(), rc.KeepNewest()], ids=repr
)
@pytest.mark.parametrize("options", [{}, {"episode": 20}, {"n_step": 3}, {"stack": 1}], ids=repr)
def test_so_it_does_in_other_settings(policy, options):
    print(share := share_of_rows(policy, slots=2048, laps=8, **options))
    assert share >= 0.9


@pytest.mark.parametrize("padding", ["zero", "repeat"])
@pytest.mark.parametrize("stack", [1, 4])
def test_each_frame_is_stored_once(backend, stack, padding):
    if backend.interpreted and (stack, padding) != (4, "repeat"):
        pytest.skip("the interpreter is slow")
    buffer = backend.buffer(200, num_envs=2, frames=rc.SharedFrames(stack))
    steps = Stream(2, (1, 8), stack, padding=padding, ends=0.3).steps(
        4 if backend.interpreted else 40
    )
    buffer.extend(**steps)
    frames = np.concatenate([steps["obs"], steps["next_obs"]]).reshape(-1, 8)
    assert buffer.stats()["frames"] == np.unique(frames, axis=0).any(1).sum()


def test_stacks_with_the_newest_frame_first_are_shared_too():
    buffer, steps = rc.ReplayBuffer(99, frames=rc.SharedFrames(4)), Stream(1, ends=0).steps(50)
    buffer.extend(**steps | {name: steps[name][:, :, ::-1] for name in ("obs", "next_obs")})
    assert buffer.stats()["frames"] == 51


def test_memory_is_fixed_at_about_a_seventh():
    stream = Stream(1, (1, 84, 84))
    ours, plain = rc.ReplayBuffer(2000, frames=rc.SharedFrames(4)), rc.ReplayBuffer(2000)
    stream.feed(1, ours, plain)
    before, stats = ours.nbytes, ours.stats()
    assert stats["frame_capacity"] == 2300 + 16
    assert 2316 * 84 * 84 < before < plain.nbytes / 6.7
    stream.feed(50, ours)
    assert ours.nbytes == before


def test_runs_stay_whole_and_rank_by_their_best_row(fast_backend):
    policy, run = rc.KeepTop(0.5, 0.125), long_run(1, 64, 1e9)
    buffer = fast_backend.buffer(64, frames=rc.SharedFrames(4), retention=policy)
    errors = np.ones((1, 64))
    errors[0, [3, 23, 40]], errors[0, 8:16] = [9, 8, 7], 6
    buffer.extend(**run | {"td_error": errors})
    assert buffer.stats()["run_length"] == 8
    buffer.compact(32)
    assert buffer.contents().key.tolist() == [
        *range(8),
        *range(16, 24),
        *range(40, 48),
        *range(56, 64),
    ]
    assert buffer.stats()["frames"] == 4 * (8 + 4) - 3
    assert buffer.priorities([2, 3]).tolist() == [1, 9]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (rc.KeepTop(0.5, 0.05), [*range(10), *range(11, 15), 20, 21, 22]),
        (rc.KeepNewest(), [*range(2, 23)]),
    ],
    ids=["top", "ring"],
)
def test_a_full_pool_evicts_the_lowest_ranked_rows_of_that_lane_only(fast_backend, policy, kept):
    # One frame a row and 4 spare make 44 cells. In env 0, each step takes 2 of them.
    # KeepTop then frees 12, which leaves 16 rows: 2 recent ones, and runs of 5 from the best down.
    frames = rc.SharedFrames(1, frames_per_row=1)
    buffer = fast_backend.buffer(80, num_envs=2, frames=frames, retention=policy)

    def add(t, mask=None):
        obs, after, zeros = [2 * t + 1, t + 1], [2 * t + 2, t + 2], [0, 0]
        buffer.add(obs, zeros, zeros, after, zeros, td_error=[99 - t, 1], mask=mask)

    for t in range(22):
        add(t)
    add(0, mask=[False, False])
    assert (len(buffer), buffer.stats()["frames"]) == (44, 44 + 23)
    with pytest.warns(RuntimeWarning, match="44 frames are taken by only 22 rows.*check stack"):
        add(22)
    rows, stats = buffer.contents(), buffer.stats()
    assert (rows.key[rows.key % 2 == 0] // 2).tolist() == kept
    assert rows.obs.tolist() == [2 * t + 1 for t in kept] + [*range(1, 24)]
    assert stats["frame_evictions"] == stats["evictions"] == 23 - len(kept)
    assert stats["frame_fill"] == (2 * len(kept) + 24) / 88


@pytest.mark.filterwarnings("ignore:An env's .* frames are taken")
@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
@pytest.mark.parametrize(("slots", "n_step"), [(1, 1), (1, 4), (2, 3), (3, 1)])
def test_tiny_lanes_take_stacks_that_share_nothing(policy, slots, n_step):
    options, rng = {"num_envs": 2, "n_step": n_step}, np.random.default_rng(0)
    ours = rc.ReplayBuffer(2 * slots, frames=rc.SharedFrames(3), retention=policy, **options)
    everything = rc.ReplayBuffer(100, **options)
    for t in range(20):
        step = rng.random((2, 3)), [0, 0], [1, 1], rng.random((2, 3)), [t % 7 == 6, False]
        ours.add(*step), everything.add(*step)
        if t >= n_step:
            assert_among(ours.sample(4), everything)


def test_the_room_is_known_without_asking_while_the_pool_is_not_full(monkeypatch):
    buffer, asked = rc.ReplayBuffer(2048, frames=rc.SharedFrames(4)), []
    find = buffer._store.codec._find_room
    monkeypatch.setattr(buffer._store.codec, "_find_room", lambda *args: asked.append(find(*args)))
    buffer.extend(**long_run(1, 3000, 200))
    assert (buffer.stats()["compactions"], len(asked)) == (2, 1)  # at the first step


@pytest.mark.filterwarnings("ignore:An env's .* frames are taken")
@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_a_late_reading_of_the_room_never_overstates_it_or_moves_an_eviction(policy):
    options = {"num_envs": 2, "frames": rc.SharedFrames(2), "retention": policy, "seed": 0}
    ours, careful = (rc.ReplayBuffer(400, **options) for _ in "ab")
    stream = Stream(2, stack=2, ends=0)
    for t in range(600):
        step = stream.step()
        if t % 200 > 120:  # one lane suddenly takes the most that it can
            for name in ("obs", "next_obs"):
                step[name][1] = stream.rng.integers(256, size=(2, 5))
        careful._store.codec._room.reset(0)
        ours.add(**step), careful.add(**step)
        assert ours._store.codec._room.least <= ours._store.codec.pool.room.min()
        assert len(ours) == len(careful)
    assert_same(ours.contents(), careful.contents())
    assert ours.stats()["frame_evictions"] > 100


@pytest.mark.parametrize("how", ["resize", "load", "drop"])
def test_discarded_memory_is_released_at_once(how):
    buffer = rc.ReplayBuffer(16, frames=rc.SharedFrames(4))
    empty = buffer.state_dict()
    gc.disable()
    try:
        Stream(1, (1, 84, 84)).feed(20, buffer)
        buffer.sample(8)
        held = [weakref.ref(buffer._store.codec.pool.frames)]
        if how == "resize":
            buffer.resize(8)
        else:
            held.append(weakref.ref(buffer._store.layout.served._unused["obs"][0]))
            if how == "load":
                buffer.load_state_dict(empty)
            else:
                del buffer
        assert all(memory() is None for memory in held)
    finally:
        gc.enable()


def test_a_resize_keeps_all_that_fits(fast_backend):
    buffer = fast_backend.buffer(200, num_envs=2, n_step=2, frames=rc.SharedFrames(4))
    Stream(2, (1, 84, 84)).feed(30, buffer)
    rows, before = buffer.contents(), buffer.nbytes
    buffer.resize(64)
    assert_same(buffer.contents(), rows)
    assert buffer.nbytes < before / 2
