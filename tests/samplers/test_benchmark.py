import pytest

from benchmarks import samplers
from benchmarks.harness import Report


def test_each_figure_is_the_ratio_of_its_times():
    pytest.importorskip("torchrl"), pytest.importorskip("stable_baselines3")
    samplers.run(report := Report("samplers", small=True))
    for case in ("slices, 256 x 4", "slices, 16 x 64", "returns, n = 10", "hindsight"):
        timings = report.timings[case]
        times = {name: timing.median for name, timing in timings.items()}
        for name in ("ring", "compacted"):
            figure = "speed-up" if "slices" in case else "time over a plain sample"
            ratio = (
                times["TorchRL, cached"] / times[name]
                if "slices" in case
                else times[name] / times[f"{name}, plain sample"]
            )
            assert report.figures[case][f"{name}: {figure}"].value == pytest.approx(ratio)
    assert 1 < report.figures["64 x 64 x 3 images"]["a slot over one raw step"].value < 1.25
