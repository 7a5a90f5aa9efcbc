import numpy as np
import pytest
import torch

pytest.importorskip("ale_py")
pytest.importorskip("cv2")
pytest.importorskip("cpprb")
pytest.importorskip("stable_baselines3")

from benchmarks import frames
from benchmarks.harness import Report


@pytest.mark.slow
def test_ours_is_held_against_the_fastest_peer():
    frames.run(report := Report("test", small=True))
    for size in (32, 512):
        case = f"Breakout, 200 slots, batch {size}"
        times = {name: timing.median for name, timing in report.timings[case].items()}
        peers = [time for name, time in times.items() if name.startswith(("SB3", "cpprb"))]
        gain = report.figures[case][f"{frames.FIRST}: speed-up over the fastest peer"].value
        assert (len(peers), gain) == (4, min(peers) / times[frames.FIRST])


@pytest.mark.slow
def test_cpprb_is_set_up_to_serve_the_recorded_steps():
    steps = frames.record("Breakout", 100)
    buffer = frames.compressed("ReplayBuffer", 200, steps, torch.device("cpu"))
    for _ in steps:
        buffer.add()
    batch = buffer.sample(200)
    recorded = {np.stack([step.obs[0], step.next_obs[0]]).tobytes() for step in steps}
    drawn = np.stack([batch["obs"], batch["next_obs"]], 1)
    assert {pair.tobytes() for pair in drawn} <= recorded
