"""`run=`: consecutive rows stay or go together."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import replaycompact as rc
from tests.store.model import Model, add, names


class Lowest(rc.Retention):
    def __init__(self, run):
        super().__init__(0.6, 0.1, run=run)

    def score(self, rows):
        return -rows.error.double()


class RunModel(Model):
    """It knows each row's true run, which the buffer must work out from keys and flags."""

    def __init__(self, *args):
        super().__init__(*args)
        self.run_of, self.own_score = {}, self.score

    def compact(self, keep):
        runs = {}
        for row in self.rows():
            runs.setdefault(self.run_of[row.name], []).append(row)
        best = {
            run: max(map(self.own_score, [row for row in rows if row.measured] or rows))
            for run, rows in runs.items()
        }
        self.score = lambda row: best[self.run_of[row.name]]
        super().compact(keep)


@pytest.mark.parametrize("run", [3, "episode"])
@pytest.mark.parametrize("kind", ["top", "own"])
def test_against_a_naive_model(backend, kind, run):
    policy = rc.KeepTop(0.7, 0.2, run=run) if kind == "top" else Lowest(run)
    envs, slots, rng = 3, 10 if backend.interpreted else 23, np.random.default_rng(0)
    buffer = backend.buffer(envs * slots, num_envs=envs, retention=policy)
    model = RunModel(slots, envs, policy, lambda row: row.error * (1 if kind == "top" else -1))
    episodes = np.zeros(envs, int)
    for step in range(22 if backend.interpreted else 300):
        new, mask = step * envs + np.arange(envs), rng.random(envs) < 0.85
        terminated, truncated = rng.random((2, envs)) < 0.12
        errors = rng.integers(6, size=envs).astype(float) if rng.random() < 0.5 else None
        for env, name in enumerate(new):
            number = episodes[env] if run == "episode" else model.counts[env] // run
            model.run_of[name] = env, number
        episodes += mask & (terminated | truncated)
        add(buffer, new, terminated=terminated, truncated=truncated, td_error=errors, mask=mask)
        model.add(new, errors, mask)
        if step % 97 == 96:
            buffer.resize(envs * (size := int(rng.integers(12, 30))))
            model.resize(size)
            buffer = pickle.loads(pickle.dumps(buffer))
        assert names(buffer) == [row.name for row in model.rows()]
    assert buffer.stats()["compactions"] > 1


@pytest.mark.parametrize("run", [5, "episode"])
@pytest.mark.parametrize("kind", [rc.KeepTop, rc.KeepRandom])
@pytest.mark.parametrize(
    "options", [{}, {"n_step": 3}, {"frames": rc.SharedFrames(1, frames_per_row=2)}], ids=str
)
def test_a_compaction_cuts_two_runs_at_most_and_keeps_their_newest_rows(
    fast_backend, options, kind, run
):
    rng, policy = np.random.default_rng(1), kind(0.75, 0.15, run=run, half_life=2)
    buffer = fast_backend.buffer(100, retention=policy, **options)
    ends = rng.random(1200) < 0.2
    run_of = np.arange(1200) // 5 if run == 5 else ends.cumsum() - ends
    for start in range(0, 1200, 40):
        steps = slice(start, start + 40)
        errors = rng.random((1, 40))
        add(buffer, np.arange(1200)[None, steps], "extend", ends[None, steps], td_error=errors)
        before = names(buffer)
        buffer.compact(50)
        after, cut = set(names(buffer)), []
        assert len(after) == min(50, len(before))
        for _, rows in itertools.groupby(before, run_of.__getitem__):
            kept = {row: row in after for row in rows}
            assert sorted(kept.values()) == list(kept.values())
            if len(set(kept.values())) == 2:
                cut.append(kept)
        by_window = [rows for rows in cut if before[-15] in rows and before[-16] not in after]
        assert len(cut) - len(by_window) <= 1


def test_an_inherited_error_does_not_speak_for_a_measured_run(backend):
    buffer = backend.buffer(6, retention=rc.KeepTop(0.5, 0, run=2))
    add(buffer, [[0, 1, 2]], "extend", td_error=[[9.0, 1.0, 1.0]])
    add(buffer, [[3, 4, 5]], "extend")
    buffer.update_priorities([0], [2.0])
    buffer.compact(4)
    assert names(buffer) == [0, 1, 4, 5]


def test_windows_are_kept_by_episode(fast_backend):
    name, device = fast_backend
    policy = rc.KeepTop(0.5, 0, run="episode")
    buffer = rc.SequenceBuffer(9, 2, 0, retention=policy, backend=name, device=device)
    for episode, (steps, error) in enumerate([(4, 1), (1, 8), (2, 2), (5, 7), (2, 3)]):
        for t in range(steps):
            errors = [error if t == 0 else 0.0]
            buffer.add([t], [episode], [0.0], [t + 1], [t == steps - 1], td_error=errors)
    buffer.compact(4)
    assert buffer.contents().action[:, 0].tolist() == [1, 3, 3, 3]


def test_a_gap_parts_two_runs():
    buffer = rc.ReplayBuffer(8, retention=rc.KeepTop(0.5, 0))
    ends = torch.arange(5)[None] == 2
    add(buffer, [[0, 1, 2, 3, 4]], "extend", ends, td_error=[[9.0, 1.0, 0.0, 2.0, 2.0]])
    buffer.compact(4)
    buffer.retention.run = "episode"
    buffer.compact(2)
    assert names(buffer) == [0, 1]


@pytest.mark.parametrize(("run", "wanted"), [(2, 16), (40, 40)])
def test_the_longer_of_a_policys_and_shared_frames_runs_wins(run, wanted):
    video = torch.arange(1004.0).unfold(0, 4, 1)[None]
    policy, frames = rc.KeepTop(0.5, 0, run=run), rc.SharedFrames(4, frames_per_row=1.17)
    buffer = rc.ReplayBuffer(1000, retention=policy, frames=frames)
    zeros, errors = torch.zeros(1, 1000), np.random.default_rng(0).random((1, 1000))
    errors[:, 960:] = 0
    buffer.extend(video[:, :-1], zeros, zeros, video[:, 1:], zeros, td_error=errors)
    buffer.compact(400)
    assert buffer.stats()["run_length"] == wanted
    assert set(np.bincount(buffer.contents().key // wanted)) == {0, wanted}


def test_a_policy_sees_the_keys(backend):
    class Even(rc.Retention):
        def score(self, rows):
            return rows.key // 2 % 2 == 0

    buffer = backend.buffer(8, num_envs=2, retention=Even(0.5, 0))
    add(buffer, np.zeros((2, 5)), "extend")
    assert buffer.contents().key.tolist() == [0, 4, 8, 1, 5, 9]


def test_torchrls_episodes_are_found_by_their_flags():
    pytest.importorskip("torchrl")
    from tensordict import TensorDict

    from replaycompact.integrations.torchrl import make_replay_buffer

    step = torch.arange(9)
    rows = TensorDict({"step": step, "td_error": (step == 3) * 5.0 + 1}, [9])
    buffer = make_replay_buffer(8, retention=rc.KeepTop(0.4, 0, run="episode"))
    with pytest.raises(ValueError, match="ends of trajectories cannot be told"):
        buffer.extend(rows)
    buffer.extend(rows.set(("next", "done"), (step % 3 == 2)[:, None]))
    assert sorted(buffer[:]["step"].tolist()) == [3, 4, 5, 8]


@pytest.mark.parametrize("own", ["exp-3", 0, 4])
def test_a_policys_own_attribute_named_run_is_left_alone(own):
    class Logged(rc.Retention):
        def __init__(self):
            super().__init__(0.5, 0)
            self.run = own

        def score(self, rows):
            return rows.error

    buffer = rc.ReplayBuffer(8, retention=Logged())
    add(buffer, np.arange(9)[None], "extend", td_error=[[5, 1] * 4 + [1]])
    assert buffer.contents().obs.tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(("name", "value"), [("run", 0), ("run", "episodes"), ("half_life", 0)])
def test_a_bad_option_cannot_be_assigned(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        setattr(rc.KeepTop(), name, value)
