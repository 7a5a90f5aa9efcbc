import sys

import numpy as np
import pytest
import torch

from benchmarks import compression
from benchmarks.harness import Report
from benchmarks.workloads import recordings


def test_it_runs_without_the_games_or_the_peers(monkeypatch):
    for module in ("ale_py", "gymnasium", "stable_baselines3", "cpprb"):
        monkeypatch.setitem(sys.modules, module, None)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compression.run(report := Report("test", device, small=True))
    times = report.timings["drawn sprites, 300 slots, batch 32"]
    assert list(times) == [compression.OURS, compression.RAW]
    figures = {name: each.value for name, each in report.figures["mean of the streams"].items()}
    ratio = times[compression.OURS].median / times[compression.RAW].median
    assert figures["sample 32: time over raw frames"] == ratio
    ours, raw = (figures[f"{name}: {compression.BYTES}"] for name in times)
    assert ours < raw / 2


@pytest.mark.parametrize("method", compression.SETTINGS)
def test_the_peer_is_set_up_to_serve_the_recorded_steps(method):
    for module in ("sb3_extra_buffers", "zstd", "lz4"):
        pytest.importorskip(module)
    play = recordings.drawn(12)
    buffer = compression.sb3(12, play, torch.device("cpu"), method)
    for _ in range(10):
        buffer.add()
    batch = buffer.sample(20)
    drawn = np.stack([batch.observations, batch.next_observations], 1)
    assert {pair.tobytes() for pair in drawn} <= {play.frames[s].tobytes() for s in play.stacks}
    assert buffer.nbytes() < 12 * 4 * 84 * 84 / 2
