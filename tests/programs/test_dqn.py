import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("gymnasium")
pytest.importorskip("tyro")
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PROGRAM = Path(__file__).parents[2] / "integrations/cleanrl/dqn.py"


def train(folder, *options):
    """The first number of each line of the summary, by the line's label."""
    command = [sys.executable, PROGRAM, "--log-dir", folder, *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^([\w ]+): +([\d,.]*\d)", done.stdout, re.MULTILINE)
    return {label: float(number.replace(",", "")) for label, number in lines}


def test_a_short_run_learns_from_a_buffer_compacted_by_its_errors(tmp_path):
    summary = train(tmp_path, "--total-timesteps", 64_000, "--buffer-size", 8_000)

    assert summary["Return"] >= 200  # random actions get about 22
    # The first comes at 8,000 rows and the others every 2,000, less the steps that only reset.
    assert 25 <= summary["Compactions"] <= 29
    assert summary["Compaction time"] > 0
    assert 0 < summary["Scratch memory"] <= 8 * 8_000

    [run] = tmp_path.iterdir()
    log = EventAccumulator(str(run)).Reload()
    last = {tag: log.Scalars(tag)[-1].value for tag in log.Tags()["scalars"]}
    assert last["charts/eval_return"] == pytest.approx(summary["Return"], abs=0.06)
    assert last["buffer/unmeasured"] < 0.05 * last["buffer/size"]
    assert last["buffer/priority_p90"] > 2 * last["buffer/priority_p10"]
    # A ring would hold nothing older than a lane is long.
    assert last["buffer/age_max"] > 2 * 8_000 / 16


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_demo_solves_cartpole(tmp_path, seed):
    summary = train(tmp_path, "--seed", seed)
    assert summary["Return"] >= 475
    assert summary["Compactions"] >= 50
