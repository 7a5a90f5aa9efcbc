import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import replaycompact as rc

pytest.importorskip("gymnasium")
pytest.importorskip("tyro")
from integrations.cleanrl import sac


def command(folder, **options):
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items()]
    return [sys.executable, Path(sac.__file__), f"--run_dir={folder}", *flags]


def run(folder, **options):
    done = subprocess.run(command(folder, **options), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def checkpoint(folder):
    state = torch.load(folder / "agent.pt", map_location="cpu")
    [rows] = folder.glob("buffer-*.zip")
    assert rows.name == state["buffer"]
    return state, rc.ReplayBuffer.load(rows, device="cpu")


def updates(state):
    return {int(each["step"]) for saved in state["optimizers"] for each in saved["state"].values()}


def test_a_new_process_carries_on_and_halves_the_buffer(tmp_path):
    sizes = {"num_envs": 4, "buffer_size": 400, "learning_starts": 200, "batch_size": 16}
    sizes |= {"total_timesteps": 720, "halve_at": 640, "eval_episodes": 2}

    assert "Stopped at timestep 480" in run(tmp_path, stop_at=480, **sizes)
    state, before = checkpoint(tmp_path)
    assert (state["timestep"], updates(state)) == (480, {70})
    assert (before.capacity, before.n_step) == (400, 3)
    # Each env's last two steps still wait for their returns.
    assert before.stats()["added"] == 480 - 2 * 4

    output = run(tmp_path, resume=True, **sizes)
    assert f"Resumed at timestep 480: {len(before)} of 400 rows" in output
    state, after = checkpoint(tmp_path)
    assert (state["timestep"], updates(state)) == (720, {130})
    assert after.capacity == 200
    assert after.nbytes < before.nbytes
    # So the steps that were waiting at the stop were stored too.
    assert after.stats()["added"] == 720 - 2 * 4
    assert after.stats()["compactions"] > before.stats()["compactions"] > 0

    old, new = before.contents(), after.contents()
    was, now = (old.key[:, None] == new.key).nonzero().T
    assert len(was) > 0
    assert torch.equal(old.obs[was], new.obs[now])


def test_a_checkpoint_is_neither_overwritten_nor_assumed(tmp_path):
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        sac.main(sac.Args(run_dir=tmp_path, resume=True))
    (tmp_path / "agent.pt").write_bytes(b"an earlier run")
    with pytest.raises(SystemExit, match="Pass --resume"):
        sac.main(sac.Args(run_dir=tmp_path))
    assert (tmp_path / "agent.pt").read_bytes() == b"an earlier run"


@pytest.mark.slow
def test_it_solves_pendulum_after_an_interrupt_a_resume_and_a_halving(tmp_path):
    with subprocess.Popen(command(tmp_path), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "buffer-20000.zip").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    state, before = checkpoint(tmp_path)
    assert 20_000 <= state["timestep"] < sac.Args.halve_at

    output = run(tmp_path, resume=True)
    assert f"Resumed at timestep {state['timestep']:,}" in output
    state, after = checkpoint(tmp_path)
    assert state["timestep"] == sac.Args.total_timesteps
    assert after.capacity == before.capacity // 2
    assert after.nbytes < 0.6 * before.nbytes
    assert float(re.search(r"Return: (\S+)", output)[1]) > -200  # random actions get about -1,200
