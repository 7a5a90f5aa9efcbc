"""The study's envs, cohorts, rule and command line. Its agents have a file of their own."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import replaycompact as rc
from benchmarks.learning import statistics
from benchmarks.study import __main__ as command
from benchmarks.study import envs, phases, report, results, rule
from benchmarks.study.arms import (
    CANDIDATES,
    OLD_DEFAULT,
    PRIORITIZED,
    UNIFORM,
    Arm,
    KeepTopOfEachKind,
    enlarged,
    ring,
    rung,
)
from benchmarks.study.cohort import Cohort, train
from benchmarks.study.exchange import Exchange
from benchmarks.study.run import Run
from benchmarks.study.schedule import Schedule, pace
from benchmarks.study.tasks import TASKS, Task, Training
from benchmarks.study.worker import WorkerError, Workers

SHORT = Task("CartPole-v1", Training(4, updates=2, target_share=0.1, batch=8, warmup=4), 400)
FADING = "KeepTop(half_life=1)"


# Envs


def test_minatar_screens_are_stored_whole():
    import minatar

    ours, theirs = envs.make("MinAtar/freeway", 3), minatar.Environment("freeway")
    theirs.seed(3)
    ours.reset(), theirs.reset()
    for action in np.random.default_rng(0).integers(3, size=200):
        obs, reward, terminated, _ = ours.step(action)
        assert (reward, terminated) == theirs.act(theirs.minimal_action_set()[action])
        screen = np.unpackbits(ours.stored([obs]))[:700].reshape(10, 10, 7)
        assert np.array_equal(screen, theirs.state())


def test_mujoco_actions_span_the_envs_own_range():
    pytest.importorskip("gymnasium.envs.mujoco")
    ours, theirs = envs.make("Pusher-v5", 3), gym.make("Pusher-v5")
    assert np.array_equal(ours.reset(), theirs.reset(seed=3)[0])
    (command,) = ours.commands(np.ones((1, 7), np.float32))
    assert np.array_equal(ours.step(command)[0], theirs.step(theirs.action_space.high)[0])


def test_first_episodes_are_staggered_and_only_whole_ones_are_scored():
    group = envs.Envs("Pendulum-v1", 2, np.random.default_rng(0))
    steps = [group.step(np.zeros((2, 1), np.float32)) for _ in range(300)]
    obs, _, reward, next_obs, terminated, truncated = map(np.array, zip(*steps, strict=True))
    assert np.argwhere(truncated).tolist() == [[99, 1], [199, 0], [299, 1]] and not terminated.any()
    assert group.returns == pytest.approx([reward[:200, 0].sum(), reward[100:, 1].sum()], rel=1e-4)
    assert np.array_equal((obs[1:] != next_obs[:-1]).any(2), truncated[:-1])


# Runs and cohorts


def test_the_learners_errors_reach_the_rows_that_it_was_given():
    exchange = Exchange(1, envs.make(SHORT.env).spaces, SHORT.training)
    shared = {
        name: each[0]
        for block in (exchange.to_learner, exchange.to_workers)
        for name, each in block.views(block.shared()).items()
    }
    run = Run(SHORT, Arm(rc.KeepNewest(), 400, rc.Proportional(alpha=1, eps=0)), 0, shared)
    for turn in range(1, 11):
        run.step_envs()
        shared["error"][:] = errors = shared["obs"].abs().sum(1)
        keys = run._batch.key.clone() if turn > SHORT.training.warmup else None
        run.use_buffer()
    assert errors.all()
    torch.testing.assert_close(run._buffer.priorities(keys), errors)


def test_a_run_is_the_same_in_any_cohort_and_on_any_worker():
    arms = {"ring": ring(PRIORITIZED, 64), "top": Arm(rc.KeepTop(), 64)}
    runs = [("ring", 0), ("top", 1), ("top", 0)]
    together = train(Cohort("", SHORT, arms, runs), "cpu", 2)["runs"]
    (alone,) = train(Cohort("", SHORT, arms, runs[1:2]), "cpu", 1)["runs"]
    assert together[1] == alone and together[2]["curve"] != alone["curve"]
    assert together[0]["held"]["age 99%"] < 1 < alone["held"]["age 99%"]


def test_a_dead_worker_fails_the_cohort():
    exchange = Exchange(2, envs.make(SHORT.env).spaces, SHORT.training)
    with closing(Workers(2, SHORT, [(ring(UNIFORM, 64), 0)] * 2, exchange)) as workers:
        workers.wait()
        workers.processes[1].kill()
        workers.processes[1].join()
        workers.release()
        with pytest.raises(WorkerError, match="died, with exit code -9"):
            workers.wait()
    assert not workers.processes[0].is_alive()


def test_a_workers_error_reaches_the_learner():
    cohort = Cohort("", SHORT, {"full": Arm(rc.KeepAll(), 64)}, [("full", 0)])
    with pytest.raises(WorkerError, match="resize"):
        train(cohort, "cpu", 1)


def test_ranking_within_kinds_keeps_the_streams_share_of_terminal_rows():
    shares = []
    for retention in KeepTopOfEachKind(), rc.KeepTop(half_life=1):
        buffer = rc.ReplayBuffer(1024, num_envs=8, retention=retention)
        rng, zeros = np.random.default_rng(0), np.zeros(8, np.float32)
        for _ in range(1000):
            ends = rng.random(8) < 0.1
            buffer.add(zeros, zeros, zeros, zeros, ends, td_error=rng.random(8) * (1 + 20 * ends))
        shares.append(buffer.contents().terminated.float().mean())
    assert shares[0] == pytest.approx(0.1, abs=0.03) and shares[1] > 0.25


# The rule


def record(name, means):
    """Five seeds of each arm, close around its mean, where random actions get 10."""
    runs = [
        {"arm": arm, "seed": seed, "curve": [mean + seed - 2]}
        for arm, mean in means.items()
        for seed in range(5)
    ]
    return {"trial": name, "setup": {"steps": 1}, "random_return": 10, "arms": {}, "runs": runs}


def trial(means):
    runs = record("", means)["runs"]
    return results.Trial(1, 10, {}, {arm: [r for r in runs if r["arm"] == arm] for arm in means})


def rings(uniform=40, prioritized=50, large=110):
    return {UNIFORM: uniform, PRIORITIZED: prioritized, enlarged(PRIORITIZED): large}


def ladder(means):
    return {
        rung(name, rows): mean + 5 * (name == UNIFORM)
        for rows, mean in means.items()
        for name in (UNIFORM, PRIORITIZED)
    }


def test_a_bin_without_an_episode_repeats_the_one_before():
    one = results.Trial(4, -1, {}, {"arm": [{"curve": [None, 3, None, 5]}]})
    assert one.curves("arm").tolist() == [[-1, 3, 3, 5]]


@pytest.mark.parametrize(
    ("means", "rows", "matters"),
    [((20, 50, 90), 100, True), ((20, 90, 90), 10, True), ((90, 90, 80), 100, False)],
)
def test_a_task_gets_the_largest_size_at_which_memory_matters(means, rows, matters):
    size = rule.size(trial(ladder(dict(zip((10, 100, 1000), means, strict=True)))), (10, 100))
    assert (size.rows, size.ring, size.matters) == (rows, UNIFORM, matters)


def test_scores_run_from_random_actions_to_the_best_ring():
    one = trial(rings() | {FADING: 95})
    assert rule.combined([one], {FADING: 1}).value == pytest.approx(0.85)
    assert rule.gap_closed([one], FADING) == pytest.approx(0.75)
    assert rule.gap_closed([trial(rings(large=45) | {FADING: 95})], FADING) is None


def test_no_gain_makes_up_for_harm():
    gain = trial(rings() | {OLD_DEFAULT: 200, FADING: 60})
    assert rule.choose({"gain": gain}) == OLD_DEFAULT
    assert (
        rule.choose({"gain": gain, "harm": trial(rings() | {OLD_DEFAULT: 40, FADING: 50})})
        == FADING
    )


def test_the_ring_is_chosen_if_all_are_harmful_and_the_least_harmful_is_confirmed():
    trials = {
        "one": trial(rings() | {OLD_DEFAULT: 40, FADING: 30}),
        "other": trial(rings() | {OLD_DEFAULT: 44, FADING: 51}),
    }
    assert (rule.choose(trials), rule.to_confirm(trials)) == (PRIORITIZED, FADING)


def test_a_task_that_no_ring_learns_counts_for_nothing():
    assert rule.losses({"flat": trial(rings(10, 10, 10) | {FADING: 0})}, FADING) == []


def test_the_target_needs_three_gaps_half_closed_and_no_loss_to_either_ring():
    trials = dict.fromkeys("abc", trial(rings() | {FADING: 85, OLD_DEFAULT: 75}))
    assert rule.meets_target(trials, list("abc"), FADING)
    assert not rule.meets_target(trials, list("abc"), OLD_DEFAULT)
    assert not rule.meets_target(trials, list("ab"), FADING)
    loss = trial(rings(uniform=70) | {FADING: 60})
    assert not rule.meets_target(trials | {"d": loss}, list("abc"), FADING)


def test_the_least_harmful_loses_on_the_fewest_trials_and_then_by_the_least():
    both = trial(rings() | {OLD_DEFAULT: 30, FADING: 40})
    gain = trial(rings() | {OLD_DEFAULT: 200, FADING: 50})
    assert rule.least_harmful({"both": both, "gain": gain}) == FADING
    loss = trial(rings() | {OLD_DEFAULT: 50, FADING: 44})
    assert rule.least_harmful({"both": both, "loss": loss}) == OLD_DEFAULT


@pytest.mark.parametrize(("mean", "times"), [(50, 1), (65, 1), (75, 2), (115, 10)])
def test_an_arm_is_worth_the_largest_ring_that_it_matches(mean, times):
    assert (
        rule.worth([trial(rings() | {enlarged(PRIORITIZED, 2): 70, FADING: mean})], FADING) == times
    )


# Phases and the command line


def test_no_choice_is_made_from_a_part_of_the_seeds(tmp_path):
    for cohort in phases.plan("sizing", tmp_path):
        saved = record(cohort.trial, dict.fromkeys(cohort.arms, 20))
        first = [run for run in saved["runs"] if run["seed"] < 2]
        results.save(tmp_path, "sizing", saved | {"runs": first})
    with pytest.raises(phases.NotReady, match="sizing of HalfCheetah, Inv"):
        phases.plan("choosing", tmp_path)


def test_each_phase_follows_from_the_one_before(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "resampled", partial(statistics.resampled, count=100))
    with pytest.raises(phases.NotReady, match="sizing of Breakout"):
        phases.plan("choosing", tmp_path)
    seeds = []
    for phase in "sizing", "choosing", "confirming":
        cohorts = phases.plan(phase, tmp_path)
        seeds.append({seed for cohort in cohorts for _, seed in cohort.runs})
        for cohort in cohorts:
            means = {name: 20 + arm.rows**0.5 for name, arm in cohort.arms.items()}
            means |= {FADING: 400} if FADING in means else {}
            results.save(tmp_path, phase, record(cohort.trial, means))
        summary = report.summary(tmp_path, phase, TASKS)
        assert all(arm in summary for arm in cohorts[0].arms)
    assert len(set.union(*seeds)) == sum(map(len, seeds)) and min(map(len, seeds[1:])) >= 5
    assert [cohort.trial for cohort in cohorts] == list(TASKS)
    for cohort in cohorts:
        larger = enlarged(UNIFORM, 2), enlarged(UNIFORM)
        assert list(cohort.arms) == [UNIFORM, PRIORITIZED, *larger, OLD_DEFAULT, FADING]
        assert cohort.arms[FADING] == Arm(CANDIDATES[FADING], cohort.task.ladder[-1])
        assert cohort.task.steps >= 20 * cohort.arms[FADING].rows
    assert f"{FADING} meets the target" in report.summary(tmp_path, "confirming", TASKS)


def test_only_missing_runs_remain_and_another_setup_is_refused(tmp_path):
    arms = {"ring": ring(UNIFORM, 64)}
    cohort = Cohort("short", SHORT, arms, [("ring", seed) for seed in range(7)])
    saved = {"setup": cohort.setup, "arms": {"ring": str(arms["ring"])}}
    results.save(tmp_path, "own", record("short", {"ring": 0}) | saved)
    assert phases.remaining(cohort, tmp_path, "own").runs == [("ring", 5), ("ring", 6)]
    for change in {"task": replace(SHORT, steps=800)}, {"arms": {"ring": ring(UNIFORM, 32)}}:
        with pytest.raises(ValueError, match="Use a new folder"):
            phases.remaining(replace(cohort, **change), tmp_path, "own")


def test_a_cohort_is_late_by_the_pace_of_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.study.schedule.monotonic", lambda: 0)
    monkeypatch.setattr("benchmarks.study.schedule.ProcessPoolExecutor.submit", lambda *_: None)
    results.save(tmp_path, "sizing", {"schedule": {"device": "cpu", "work": 1, "seconds": 100}})
    assert pace(tmp_path, "cpu") == 0.01
    cohort = Cohort("short", SHORT, {"ring": ring(UNIFORM, 64)}, [("ring", 0)])
    with closing(Schedule(tmp_path, "cpu", at_once=1, graphs=False, deadline=3)) as schedule:
        assert cohort.work / 0.01 > 3 and not schedule.run("own", [cohort])
    assert not results.records(tmp_path, "own")


OWN = "--task CartPole-v1 --rows 256"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--task Nowhere-v0 --rows 256", "--task is 'Nowhere-v0', which cannot be made"),
        ("--task MinAtar/pong --rows 256", "--task is 'MinAtar/pong', which cannot be made"),
        ("--task FrozenLake-v1 --rows 256", "needs a Box"),
        ("--task CartPole-v1", "Pass --rows too"),
        ("--task CartPole-v1 --rows 9", "Pass at least 256"),
        (f"{OWN} --steps 1000", "Pass at least 5120"),
        (f"{OWN} --policy KeepTop", "Pass module:name"),
        (f"{OWN} --policy no_such_module:Policy", "No module named 'no_such_module'"),
        (f"{OWN} --policy replaycompact:Retention", "abstract"),
        (f"{OWN} --policy replaycompact:Uniform", "which gives Uniform()"),
        ("--rows 256", "Pass --task too"),
        ("--seeds 0", "--seeds is 0"),
        ("--phase confirming", "Run --phase choosing"),
    ],
)
def test_bad_arguments_are_explained(words, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main([str(tmp_path), *words.split()])
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_users_own_policy_is_run_plotted_and_not_run_again(tmp_path, monkeypatch, capsys):
    source = "import replaycompact as rc\nclass Oldest(rc.Retention):\n"
    (tmp_path / "mine.py").write_text(source + "    def score(self, rows): return rows.age\n")
    monkeypatch.syspath_prepend(tmp_path)
    words = [str(tmp_path), *f"{OWN} --steps 5120 --seeds 1 --policy mine:Oldest".split()]
    command.main(words)
    saved = (tmp_path / "own.json").read_text()
    ages = {run["arm"]: run["held"]["age 90%"] for run in json.loads(saved)[0]["runs"]}
    assert ages[UNIFORM] < 1 and ages["mine:Oldest"] > 10 and (tmp_path / "own.png").exists()
    capsys.readouterr()
    command.main(words)
    printed = capsys.readouterr().out
    assert "0 runs left" in printed and "| mine:Oldest |" in printed
    assert (tmp_path / "own.json").read_text() == saved
