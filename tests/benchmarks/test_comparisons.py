"""Each comparison at its small size. Figures are checked against times, never against a clock."""

import sys

import pytest
import torch

import replaycompact as rc
from benchmarks import (
    bandwidth,
    compaction,
    lane_shapes,
    memory,
    nstep,
    replay_step,
    scaling,
    startup,
)
from benchmarks.harness import Report
from benchmarks.workloads.lanes import Lanes
from benchmarks.workloads.steps import Workload

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def report(request):
    return Report("test", request.param, small=True)


def cases(report):
    """Each case's medians and figures."""
    return [
        (
            {name: timing.median for name, timing in report.timings.get(case, {}).items()},
            {name: figure.value for name, figure in figures.items()},
        )
        for case, figures in report.figures.items()
    ]


def test_compaction_is_held_against_the_faster_baseline(report):
    compaction.run(report)
    bandwidth.compare(report)
    (times, figures), (large_times, large_figures) = cases(report)
    topk = min(times["topk"], times["topk, preallocated"], times["topk, gather"])
    for mode in ("discard", "tail"):
        assert figures[f"{mode}: speed-up over the faster topk"] == topk / times[mode]
        gain = times["topk, gather"] / times[mode]
        assert figures[f"{mode}: speed-up over topk with gather"] == gain
    discard = large_times.pop("discard")
    share = 100 * min(large_times.values()) / discard
    assert large_figures["discard: share of copy bandwidth"] == share


def test_both_lane_shapes_are_reported(report):
    lane_shapes.run(report)
    for rows, (times, figures) in zip([64 * 16, 10_000], cases(report), strict=True):
        assert figures["rate"] == pytest.approx(rows / times["discard"] / 1e6)


def test_scaling_compacts_ten_times_the_rows(report, monkeypatch):
    shapes, compact_ = set(), rc.compact_

    def spy(fields, scores, *args, **options):
        shapes.add(tuple(scores.shape))
        compact_(fields, scores, *args, **options)

    monkeypatch.setattr(rc, "compact_", spy)
    scaling.arrays(report)
    assert shapes == {(2, 256), (20, 256), (2, 2560)}
    [(times, figures)] = cases(report)
    assert figures["10x the envs: time over base"] == times["10x the envs"] / times["base"]


def test_scaling_times_real_compactions_of_full_buffers(report, monkeypatch):
    fills, compact = set(), replay_step.Ours.compact

    def spy(ours):
        before = len(ours.buffer)
        compact(ours)
        fills.add((before, len(ours.buffer)))

    monkeypatch.setattr(replay_step.Ours, "compact", spy)
    scaling.buffers(report)
    kept = rc.ReplayBuffer(1).retention.fraction
    assert fills == {(32 * slots, 32 * int(kept * slots)) for slots in (200, 2000)}
    [(times, figures)] = cases(report)
    for job in ("step", "compaction"):
        growth = times[f"{job}, 10x the rows"] / times[f"{job}, base"]
        assert figures[f"{job}: time over base"] == growth


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_memory_check_passes_compaction_and_fails_one_that_stages_rows(report, monkeypatch):
    compact = Lanes.compact

    def staging_in_tail_mode(lanes, evicted):
        if evicted == "tail":
            lanes.fields[0].clone()
        compact(lanes, evicted)

    monkeypatch.setattr(Lanes, "compact", staging_in_tail_mode)
    memory.run(report)
    [(_, figures)] = cases(report)
    assert figures["discard: share of the data"] < 1 < figures["tail: share of the data"]


def test_startup_reaches_a_sample_in_a_new_process(report):
    startup.run(report)
    [(cold, waits), (times, figures)] = cases(report)
    assert waits["first compaction after import torch"] == cold["new process"]
    assert cold["new process"] > waits["first compaction after the first sample"] > 0
    assert figures["first sample after import torch"] == times["new process"] > 0


@pytest.mark.parametrize(
    "hidden",
    [("tianshou", "flashbax"), pytest.param((), marks=pytest.mark.slow)],
    ids=["CI", "all"],
)
def test_the_replay_step_counts_compactions_either_way(report, hidden, monkeypatch):
    for module in hidden:
        monkeypatch.setitem(sys.modules, module, None)
    for envs in (1, 64):
        replay_step.compare(report, Workload(4096, envs, 16, 5, 2, report.device), 3)
    (times, rare), (_, frequent) = cases(report)
    kept = rc.ReplayBuffer(1).retention.fraction
    assert rare["compactions, added pro rata, every"] == 4096 - int(4096 * kept)
    assert frequent["compactions, timed with the steps, every"] == 64 - int(64 * kept)
    ours = times.pop("ours")
    if report.on_gpu:
        assert rare["speed-up over plain torch"] == times["PlainTorch"] / ours
    else:
        assert len(times) + len(report.skipped) == 5
        times.pop("SB3", None)
        gain = min(times.values()) / ours if times else None
        assert rare.get("speed-up over the fastest prioritized peer") == gain


def test_the_replay_step_goes_on_without_its_peers(monkeypatch):
    modules = {"cpprb", "torchrl", "tianshou", "flashbax", "stable_baselines3"}
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    report = Report("test", small=True)
    replay_step.run(report)
    assert set(report.skipped) == modules
    assert [list(times) for times, _ in cases(report)] == [["ours"]] * 4


def test_one_period_of_steps_holds_one_compaction():
    ours = replay_step.Ours(Workload(1000, 7, 16, 5, 2, CPU))
    before, size = ours.buffer.stats()["compactions"], len(ours.buffer)
    for _ in range(3 * ours.period):
        ours.step()
    assert (ours.buffer.stats()["compactions"], len(ours.buffer)) == (before + 3, size)


def test_nstep_adds_end_episodes_and_never_compact(report):
    buffer = rc.ReplayBuffer(4096, num_envs=32, n_step=8)
    contender = nstep.adding(buffer, Workload(4096, 32, 0, 5, 2, CPU))
    for _ in range(3):
        contender.setup()
        before = buffer.stats()["compactions"]
        for _ in range(contender.calls):
            contender.run()
        assert buffer.stats()["compactions"] == before
    assert 0 < buffer.contents().terminated.float().mean() < 0.2

    nstep.run(report)
    for times, figures in cases(report)[:2]:
        assert figures["n = 3: time over a plain add"] == times["n = 3"] / times["n = 1"]
