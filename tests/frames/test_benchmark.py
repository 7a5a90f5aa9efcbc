"""The benchmark of `stack=1` at its small size. Figures are checked against times, not a clock."""

import pytest
import torch

import replaycompact as rc
from benchmarks import shared_next_obs
from benchmarks.harness import Report
from tests.frames.streams import assert_same


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def test_each_ratio_is_of_the_times_beside_it(device):
    shared_next_obs.run(report := Report("test", device, small=True))
    assert len(report.timings) == 4
    for case, times in report.timings.items():
        ratio = times["shared"].median / times["unshared"].median
        assert report.figures[case]["time, over unshared"].value == ratio


def test_both_buffers_are_given_the_same_steps_and_some_envs_reset():
    loops = shared_next_obs.pair(Report("test"), (8, 64, 4), rc.KeepNewest())
    for loop in loops.values():
        loop.fill(4)
    ours, plain = (loop.buffer for loop in loops.values())
    assert_same(ours.contents(), plain.contents())
    assert 8 * 65 < ours.stats()["frames"] < 8 * 66
