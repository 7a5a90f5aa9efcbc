import threading

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import replaycompact as rc
from tests.sequences.model import add, assert_identical, make


def episode(buffer, first, count, ends=True, **options):
    """Steps whose observations are named `first`, `first + 1`, ... in a single env."""
    names = np.arange(first, first + count)[None]
    add(buffer, names, names + 1, (names == names.max()) & ends, "extend", **options)


def test_an_episode_is_cut_into_overlapping_windows_and_a_short_last_one(backend):
    buffer = make(backend, 8, 3, 1)
    episode(buffer, 10, 6)
    rows = buffer.contents()
    assert rows.obs["name"].tolist() == [[10, 11, 12, 13], [12, 13, 14, 15], [14, 15, 16, 0]]
    assert rows.valid.sum(1).tolist() == [3, 3, 2]
    assert rows.discount[2].tolist() == [0.5, 0, 0]
    assert rows.terminated[2].tolist() == [False, True, False]
    assert rows.start.tolist() == [0, 2, 4]
    assert rows.state[1]["c"].tolist() == [10, 12, 14]


def test_an_episode_that_ends_with_a_full_window_leaves_no_window_of_old_steps(fast_backend):
    buffer = make(fast_backend, 8, 3, 2)
    episode(buffer, 10, 4)
    episode(buffer, 20, 3, ends=False)
    buffer.end_episodes()
    assert buffer.contents().obs["name"][:, 0].tolist() == [10, 11, 20]


def test_a_reset_that_was_not_announced_closes_the_window_and_warns_once(backend):
    buffer = make(backend, 8, 3, 1)
    episode(buffer, 10, 2, ends=False)
    with pytest.warns(RuntimeWarning, match="obs was not the next_obs") as caught:
        episode(buffer, 20, 1)
        assert buffer.stats()["broken_episodes"] == 1
    assert len([w for w in caught if "next_obs" in str(w.message)]) == 1
    rows = buffer.contents()
    assert rows.obs["name"].tolist() == [[10, 11, 12, 0], [20, 21, 0, 0]]
    assert rows.truncated.tolist() == [[False, True, False], [False] * 3]
    assert rows.discount.tolist() == [[0.5, 0.5, 0], [0, 0, 0]]


@pytest.mark.filterwarnings("ignore:obs was not the next")
def test_wide_observations_and_states_are_copied_and_compared_to_their_last_byte(backend):
    frames = torch.randint(256, (4, 1, 4100), dtype=torch.uint8)
    states = torch.randn(4, 1, 1100)
    buffer = make(backend, 4, 2, 1)
    for t in range(3):
        buffer.add(frames[t], [t], [0], frames[t + 1], [False], state=states[t])
    other = frames[3].clone()
    other[0, -1] ^= 1
    buffer.add(other, [3], [0], frames[0], [True], state=states[3])
    rows = buffer.contents()
    last = torch.cat([other, frames[0], torch.zeros_like(other)])
    assert_identical(rows.obs, torch.stack([frames[:3, 0], frames[1:, 0], last]))
    assert_identical(rows.state, states[[0, 1, 3], 0])


def test_with_its_resets_masked_gymnasiums_episodes_come_back_whole():
    envs = pytest.importorskip("gymnasium", "1.0").make_vec("CartPole-v1", 2, max_episode_steps=9)
    buffer = rc.SequenceBuffer(64, 9, 0, num_envs=2)
    obs, ended = envs.reset(seed=0)[0], np.zeros(2, bool)
    for _ in range(60):
        action = np.arange(2)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated=truncated, mask=~ended)
        obs, ended = next_obs, terminated | truncated
    rows = buffer.contents()
    assert len(rows) >= 12 and buffer.stats()["broken_episodes"] == 0
    # Each real step earns 1, and each episode begins within 0.05 of upright.
    assert torch.equal(rows.reward, rows.valid.float()) and rows.obs[:, 0].abs().max() <= 0.05
    assert (rows.terminated | rows.truncated).sum(1).eq(1).all()


def test_nan_in_an_observation_is_not_a_reset(fast_backend):
    buffer, obs = make(fast_backend, 4, 2, 0), torch.full((1, 3), torch.nan)
    for _ in range(2):
        buffer.add(obs, [0], [0], obs, [False])
    assert (buffer.stats()["broken_episodes"], len(buffer)) == (0, 1)


def test_a_windows_error_mixes_the_largest_and_the_mean_of_its_valid_steps(backend):
    buffer = make(backend, 4, 3, 0)
    episode(buffer, 10, 2, td_error=[[1, -5]])
    key = buffer.contents().key
    assert buffer.priorities(key).item() == pytest.approx(0.9 * 5 + 0.1 * 3)
    for errors, mask, wanted in [
        ([[-4, 2, torch.nan]], None, 0.9 * 4 + 0.1 * 3),
        ([[[9], [2], [1e9]]], [False, True, True], 2),
        ([[9, 2, 1]], [[0, 0, 1]], 0),
        ([7], None, 7),
        ([[-6]], None, 6),
        ([[[9], [3], [1]]], [[[0], [1], [1]]], 3),
    ]:
        buffer.update_priorities(key, torch.tensor(errors, dtype=torch.float64), mask=mask)
        assert buffer.priorities(key).item() == pytest.approx(wanted)
    assert buffer.stats()["nonfinite_updates"] == 0


def test_windows_are_drawn_by_their_errors(fast_backend):
    buffer = make(fast_backend, 4, 2, 0, eta=0, priority=rc.Proportional(1, 0.5, 0))
    episode(buffer, 10, 4, td_error=[[0, 2, 4, 4]])
    batch = buffer.sample(500)
    assert (batch.start == 2).sum() == 400
    torch.testing.assert_close(batch.weight, 1 - 0.5 * (batch.start == 2))


def test_input_as_users_have_it_gives_the_clean_result(fast_backend):
    obs, hidden = torch.randn(4, 3, 5), torch.randn(4, 2, 3, 6, requires_grad=True)
    clean, rough = (make(fast_backend, 6, 2, 1, num_envs=3) for _ in range(2))
    for t in range(3):
        h = hidden[t].transpose(0, 1)
        clean.add(
            *(obs[t], torch.arange(3), torch.full((3,), 0.5), obs[t + 1], torch.zeros(3).bool()),
            state=(h.detach().contiguous(),),
        )
        given = obs[t].T.contiguous().T.numpy()
        with torch.inference_mode(t == 0):
            rough.add(
                *(given, [0, 1, 2], np.full((3, 1), 0.5), obs[t + 1].double(), np.zeros(3)),
                state=(h,),
            )
        given[:] = 0
    rough.end_episodes()
    tree_map(assert_identical, rough.contents(), clean.contents())


def test_narrowed_observations_come_back_in_their_dtype_and_out_is_filled(fast_backend):
    obs = torch.randn(1, 4, 5)
    for dtypes, wanted in [({"obs": torch.bfloat16}, obs.bfloat16().float()), (None, obs)]:
        buffer = make(fast_backend, 2, 3, 0, storage_dtypes=dtypes)
        buffer.extend(obs[:, :-1], [[0] * 3], [[0] * 3], obs[:, 1:], [[0] * 3])
        out = buffer.sample(1)
        out.obs.zero_()
        assert buffer.sample(1, out=out) is out
        assert_identical(out.obs, wanted)
        assert all(leaf.is_contiguous() for leaf in tree_leaves(out))
        with pytest.raises(ValueError, match=r"out\.obs is .* not .* \[2, 4, 5\]"):
            buffer.sample(2, out=out)


def test_each_observation_of_a_window_is_held_once():
    buffer, obs = rc.SequenceBuffer(100, 20, 0), np.zeros((1, 1000), np.uint8)
    buffer.add(obs, [0], [0], obs, [False])
    assert 100 * 21_000 < buffer.nbytes < 100 * 22_500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length is 0"),
        ({"overlap": 4}, "overlap is 4. Pass a number from 0 to 3"),
        ({"eta": 2}, "eta is 2"),
        ({"storage_dtypes": {"next_obs": torch.float16}}, "Name 'obs'"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rc.SequenceBuffer(**{"capacity": 8, "length": 4, "overlap": 0} | options)


def test_a_refused_step_changes_nothing():
    buffer, obs = rc.SequenceBuffer(8, 2, 0, num_envs=2), torch.zeros(2, 3)
    step, h = (obs, [0, 0], [0, 0], obs, [0, 0]), torch.zeros(2, 1, 4)
    with pytest.raises(ValueError, match=r"state\[0\] has shape \[1, 2, 4\].*transpose"):
        buffer.add(*step, state=(h.transpose(0, 1), h))
    # With two envs, these have the shape of one state, and would give env 0 the h of both.
    for parts in ([h, h], [h.numpy(), h.numpy()], {"lstm": [h, h]}):
        with pytest.raises(TypeError, match=r"list of arrays.*tuple\(state"):
            buffer.add(*step, state=parts)
    buffer.add(*step, state=(h, h))
    for options, message in [
        ({}, "state is None"),
        ({"state": (h,)}, r"state\[1\] is missing"),
        ({"state": (h, h), "mask": [1]}, "mask has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add(*step, **options)
    with pytest.raises(ValueError, match="next_obs has shape"):
        buffer.add(obs, [0, 0], [0, 0], obs[:, :2], [0, 0], state=(h, h))
    with pytest.raises(ValueError, match="stored once it has 2"):
        buffer.sample(1)
    assert len(buffer.contents()) == 0
    buffer.add(*step, state=(h, h))
    key = buffer.contents().key
    assert len(key) == 2
    with pytest.raises(ValueError, match=r"td_error has shape \[2, 3\].*Pass \[2, 2\]"):
        buffer.update_priorities(key, torch.zeros(2, 3))
    with pytest.raises(ValueError, match=r"mask has shape \[3\]"):
        buffer.update_priorities(key, torch.zeros(2, 2), mask=[1, 1, 1])


def test_a_state_cannot_begin_late():
    buffer = rc.SequenceBuffer(8, 2, 0)
    buffer.add([0], [0], [0], [0], [0])
    with pytest.raises(ValueError, match="the first step had none"):
        buffer.add([0], [0], [0], [0], [0], state=[0.0])


def test_a_window_whose_compaction_raised_is_not_lost():
    class Flaky(rc.Retention):
        fails = True

        def score(self, rows):
            if self.fails:
                self.fails = False
                raise KeyError("once")
            return rows.error

    buffer = rc.SequenceBuffer(4, 2, 0, retention=Flaky(0.5, 0))
    with pytest.raises(KeyError, match="The step itself was taken"):
        episode(buffer, 0, 10, ends=False)
    episode(buffer, 10, 2)
    assert buffer.contents().start.tolist() == [4, 6, 8, 10]


def test_no_window_is_mixed_while_another_thread_adds_and_compacts():
    buffer = rc.SequenceBuffer(8, 4, 2)
    episode(buffer, 0, 4)
    writer = threading.Thread(target=lambda: [episode(buffer, 10 * i, 8) for i in range(150)])
    writer.start()
    while True:
        batch = buffer.sample(8)
        assert (batch.obs["name"].diff() == 1).all()
        assert torch.equal(batch.reward * 4, batch.obs["name"][:, :-1].float())
        buffer.update_priorities(batch.key, batch.reward)
        if not writer.is_alive():
            break
    assert buffer.stats()["added"] == 451


def test_many_lanes_on_several_threads():
    frames, threads = (
        torch.randint(256, (64, 4, 20_000), dtype=torch.uint8),
        torch.get_num_threads(),
    )
    buffer, zero = rc.SequenceBuffer(128, 2, 1, num_envs=64), torch.zeros(64, 3)
    torch.set_num_threads(2)
    try:
        buffer.extend(frames[:, :-1], zero, zero, frames[:, 1:], zero)
    finally:
        torch.set_num_threads(threads)
    wanted = torch.stack([frames[:, :3], frames[:, 1:]], 1).flatten(0, 1)
    assert_identical(buffer.contents().obs, wanted)


def test_batches_join_and_are_not_taken_for_transitions(fast_backend, tmp_path):
    buffer = make(fast_backend, 8, 3, 1)
    episode(buffer, 10, 6)
    joined = rc.cat(buffer.chunks(2))
    assert (type(joined), joined.start.tolist()) == (rc.SequenceBatch, [0, 2, 4])
    with pytest.raises(TypeError, match=r"holds \['Batch', 'SequenceBatch'\]"):
        rc.cat([joined, rc.ReplayBuffer(1).contents()])
    buffer.save(tmp_path / "windows")
    with pytest.raises(ValueError, match="holds a SequenceBuffer, not a ReplayBuffer"):
        rc.ReplayBuffer.load(tmp_path / "windows")
