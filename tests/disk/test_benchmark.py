import sys

import pytest

from benchmarks import disk
from benchmarks.harness import Report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def test_a_step_on_disk_is_held_against_one_in_memory(tmp_path):
    report, case = Report("disk", small=True), next(iter(disk.ROWS))
    disk.cached_steps(report, case, tmp_path)
    disk.uncached_draws(report, case, tmp_path)
    times = {name: timing.median for name, timing in report.timings[case].items()}
    ratio = report.figures[case]["cached step: time over memory"].value
    assert ratio == times["step, folder"] / times["step, memory"]


@pytest.mark.slow
def test_a_buffer_of_three_times_its_process_limit_lives_its_whole_life():
    """The benchmark's child checks every row, and that such a buffer fails without a folder."""
    disk.beyond_memory(report := Report("disk"))
    [figures] = report.figures.values()
    assert figures["the buffer over the limit"].value >= 3
