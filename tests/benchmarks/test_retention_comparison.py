import torch

import replaycompact as rc
from benchmarks import retention
from benchmarks.harness import Report
from benchmarks.workloads.steps import Workload


def test_each_turn_compacts_a_full_buffer_once():
    seen = []

    class Watcher(rc.Retention):
        def score(self, rows):
            seen.append(int((rows.key >= 0).sum()))
            return rows.error

    contender = retention.compacting(Workload(64, 2, 0, 3, 1, torch.device("cpu")), Watcher())
    for turn in range(3):
        contender.setup()
        assert seen == [64] * turn
        contender.run()
    assert seen == [64] * 3


def test_each_option_is_set_against_its_own_plain_policy():
    retention.run(report := Report("test", small=True))
    [times], [figures] = report.timings.values(), report.figures.values()
    ratio = times["KeepRandom, half_life=1"].median / times["KeepRandom"].median
    assert figures["KeepRandom, half_life=1: time over KeepRandom"].value == ratio
