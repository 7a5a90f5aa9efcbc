import runpy
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
import torch

from benchmarks.__main__ import comparisons
from scripts import gpu_check
from scripts.gpu import few_tests, stages
from scripts.gpu.running import ROOT, run


def python(name, code="print('1 passed')", **options):
    return stages.Stage(name, "a test", [sys.executable, "-S", "-c", code], **options)


def planned(**options):
    return {stage.name: stage for stage in stages.plan(**options)}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the script on made-up stages. Gives its exit status, its verdicts and its report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")

    def check(made_up, *arguments):
        monkeypatch.setattr(gpu_check, "plan", lambda **_: made_up)
        with pytest.raises(SystemExit) as stop:
            gpu_check.main(arguments)
        [text] = [path.read_text() for path in tmp_path.glob("*.md")]
        rows = [line.split(" | ") for line in text.splitlines() if line.startswith("| ")]
        return stop.value.code, {row[0][2:]: row[1] for row in rows[1:]}, text

    return check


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


def test_a_stage_that_fails_or_crashes_loses_only_itself(check):
    failing = python("failing", "print('1 passed'); raise MemoryError('no room')")
    crashing = python("crashing", "import os; os.kill(os.getpid(), 9)")
    missing = stages.Stage("missing", "a test", ["no-such-program"])
    status, verdicts, text = check(
        [failing, crashing, missing, python("last", "print(6 * 7, 'passed')")]
    )
    assert (status, list(verdicts.values())) == (1, ["FAILED"] * 3 + ["passed"])
    assert "| MemoryError: no room |" in text and "signal 9" in text and "\n42 passed\n" in text


def test_the_report_is_on_disk_before_each_stage(check, tmp_path):
    code = f"import shutil; shutil.copy(r'{tmp_path}/gpu-report.md', r'{tmp_path}/seen')"
    check([python("first"), python("second", code), python("third")])
    seen = (tmp_path / "seen").read_text()
    for part in ("| first | passed", "\n1 passed\n", "| second | UNFINISHED", "| third | not run"):
        assert part in seen


def test_stages_that_hang_leave_time_for_others_until_there_is_none(check):
    hang = "print('begun'); import time; time.sleep(600)"
    made_up = [python("a", hang), python("b"), python("c", hang), python("d")]
    status, verdicts, text = check(made_up, "--minutes", "0.03")
    assert (status, list(verdicts.values())) == (
        1,
        ["OUT OF TIME", "passed", "OUT OF TIME", "not run"],
    )
    assert "\nbegun\n" in text and "--report: a c d\n" in text


def test_a_stage_leaves_no_worker_behind():
    code = "import subprocess; print(subprocess.Popen(['sleep', '60']).pid)"
    worker, deadline = int(run(python("parent", code), 60).output), time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if psutil.Process(worker).status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(worker)


def test_what_did_no_work_has_not_passed(check):
    made_up = [python("core"), python("adapter", lacks="its_framework")]
    status, verdicts, text = check(made_up)
    assert (status, verdicts) == (0, {"core": "passed", "adapter": "not run"})
    assert "it needs its_framework" in text
    assert check(made_up, "adapter", "core")[0] == 1
    status, verdicts, _ = check([python("core"), python("idle", "print('3 skipped')")])
    assert (status, verdicts["idle"]) == (1, "not run")


def test_named_stages_run_alone_and_in_that_order(check):
    status, verdicts, _ = check([python("a"), python("b", "1 / 0"), python("c")], "c", "a")
    assert (status, list(verdicts)) == (0, ["c", "a"])


def test_a_small_run_says_so_and_leaves_the_real_report_alone(check, tmp_path):
    _, _, text = check([python("a")], "--small")
    assert text.startswith("# Small run on Card") and "not results" in text
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-report-small.md"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kernel"], "Choose from kernels, compaction"),
        (["--small", "--save", "folder"], "no results to keep"),
        (["--minutes", "0"], "above 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(arguments)
    assert message in capsys.readouterr().err


def test_the_list_has_the_targets_early_and_says_what_is_missing(monkeypatch, capsys):
    for module in stages.ADAPTERS.values():
        monkeypatch.setitem(sys.modules, module, None)
    gpu_check.main(["--list"])
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(lines)[:4] == ["kernels", "compaction", "bandwidth", "captured_step"]
    lacking = {name for name, line in lines.items() if "(needs" in line}
    assert lacking - {"memcheck", "racecheck"} == {"sb3", "torchrl", "cleanrl", "sb3_learn"}


def test_only_full_size_benchmarks_are_saved(tmp_path):
    assert planned(save=tmp_path)["bandwidth"].command[-2:] == ["--save", str(tmp_path)]
    small = planned(small=True, save=tmp_path)["bandwidth"].command
    assert "--small" in small and "--save" not in small


def test_a_small_run_keeps_one_case_of_each_short_test():
    names = ["b.py::one", "a.py::one[x]", f"{few_tests.LONG[0]}::one", "a.py::one[triton-cuda]"]
    items, config = [Mock(nodeid=name) for name in names], Mock()
    dropped = items[1:3]
    few_tests.pytest_collection_modifyitems(config, items)
    assert [item.nodeid for item in items] == ["b.py::one", "a.py::one[triton-cuda]"]
    config.hook.pytest_deselected.assert_called_once_with(items=dropped)


def test_the_sanitizer_is_found_off_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "compute-sanitizer" in planned()["memcheck"].lacks
    (tool := tmp_path / "bin" / "compute-sanitizer").parent.mkdir()
    tool.touch(0o700)
    for name in ("memcheck", "racecheck"):
        assert (planned()[name].command[0], planned()[name].lacks) == (str(tool), None)


def test_the_program_that_it_checks_needs_none_of_the_extras(monkeypatch):
    for name in ("tyro", "tensorboard", "torch.utils.tensorboard", "gymnasium"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "train" in runpy.run_path(str(ROOT / "integrations/cleanrl/td3_many_envs.py"))


def test_what_it_names_exists():
    everything = stages.plan()
    assert {s.name for s in everything if "benchmarks" in s.command} <= set(comparisons())
    paths = [word for stage in everything for word in stage.command if word.startswith("tests/")]
    assert (
        paths and [path for path in (*paths, *few_tests.LONG) if not (ROOT / path).exists()] == []
    )
