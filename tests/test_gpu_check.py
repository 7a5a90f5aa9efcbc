import runpy
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.__main__ import comparisons
from scripts import gpu_check


def python(name, code):
    return gpu_check.Stage(name, [sys.executable, "-c", code])


@pytest.mark.slow
def test_it_says_so_and_fails_on_a_plain_machine(tmp_path):
    result = subprocess.run(
        [sys.executable, gpu_check.__file__],
        cwd=tmp_path,
        env={"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "There is no GPU" in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_a_late_stage_is_stopped_and_keeps_its_output():
    stage = python("slow", "print('begun'); import time; time.sleep(600)")
    (outcome,) = gpu_check.run([stage], time.monotonic() + 2)
    assert outcome[1:] == ("OUT OF TIME", "begun\n")


@pytest.mark.parametrize("status", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_every_stage_is_in_the_report_and_any_failure_fails(status, tmp_path, monkeypatch):
    stages = [python("first", f"raise SystemExit({status})"), python("second", "print(6 * 7)")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(gpu_check, "checks", lambda: stages)
    monkeypatch.setattr(gpu_check, "BENCHMARKS", ["--help"])
    with pytest.raises(SystemExit) as stop:
        gpu_check.main(["--report", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text()
    assert stop.value.code == status
    assert f"| first | {'FAILED' if status else 'passed'} |\n| second | passed |" in text
    assert "\n42\n" in text and "| Benchmarks | passed |" in text


def test_the_sanitizer_is_found_off_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    without = len(gpu_check.checks())
    (tool := tmp_path / "bin" / "compute-sanitizer").parent.mkdir()
    tool.touch(0o700)
    assert [stage.command[0] for stage in gpu_check.checks()[without:]] == [str(tool)] * 2


def test_the_program_that_it_checks_needs_none_of_the_extras(monkeypatch):
    for name in ("tyro", "tensorboard", "torch.utils.tensorboard", "gymnasium"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "train" in runpy.run_path(str(gpu_check.ROOT / "integrations/cleanrl/td3_many_envs.py"))


def test_what_it_names_exists():
    assert set(gpu_check.BENCHMARKS) <= set(comparisons())
    paths = [*gpu_check.WAITS, *gpu_check.GRAPHS, *gpu_check.SANITIZED]
    assert [path for path in paths if not (gpu_check.ROOT / path).exists()] == []
