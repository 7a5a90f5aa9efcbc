import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import benchmarks
from benchmarks import __main__ as runner
from benchmarks.harness import (
    Contender,
    Report,
    Timing,
    at_least,
    at_most,
    footprint,
    latencies,
    peak_bytes,
    race,
    timer,
)

CPU = torch.device("cpu")
DEVICES = [CPU, *([torch.device("cuda")] if torch.cuda.is_available() else [])]


def test_turns_are_interleaved_and_only_their_work_counts(monkeypatch):
    clock, turns = [0.0], []
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def spend(seconds, name=None):
        clock[0] += seconds
        turns.extend(name or "")

    costs = iter([500, 1, 2, 3, 4, 50])
    contenders = {
        "a": Contender(lambda: spend(next(costs)), setup=partial(spend, 1000, "a")),
        "b": Contender(partial(spend, 7), setup=partial(spend, 1000, "b"), calls=3),
    }
    times = race(contenders, CPU, rounds=5)

    assert (times["a"].median, times["a"].quartiles) == (3, (2, 4))
    assert times["b"].seconds == (7,) * 5
    assert {"".join(turns[i : i + 2]) for i in range(0, 12, 2)} == {"ab", "ba"}


def test_latencies_keep_one_slow_call_apart(monkeypatch):
    clock, costs = [0.0], iter([500, 500, 1, 1, 90, 1])
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def spend():
        clock[0] += next(costs)

    assert latencies({"a": spend}, CPU, calls=2, rounds=2)["a"].seconds == (1, 1, 90, 1)


def test_targets_are_judged_printed_and_saved(tmp_path, capsys):
    report = Report("example")
    report.timing("case", "ours", Timing((0.001, 0.002, 0.003)))
    report.figure("case", "gain", 7.9, "x", at_least(8))
    report.figure("case", "peak", 0, "bytes", at_most(0))
    assert not report.installed("no_such_peer")
    runner.summarize([report])

    output = capsys.readouterr().out
    assert "2 ms  [1.5 ms, 2.5 ms]" in output
    assert (
        "1 of 2 targets met.\n  example: case: gain: 7.9x  (target: at least 8x, MISSED)" in output
    )
    assert "Skipped no_such_peer" in output

    report.save(tmp_path)
    saved = json.loads((tmp_path / "cpu/example.json").read_text())
    case = saved["cases"]["case"]
    assert case["seconds"]["ours"] == {"median": 0.002, "quartiles": [0.0015, 0.0025], "rounds": 3}
    assert {name: f["met"] for name, f in case["figures"].items()} == {"gain": False, "peak": True}
    assert saved["machine"]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert list(saved["skipped"]) == ["no_such_peer"]


def test_saved_results_are_shown_as_they_were_printed(tmp_path, monkeypatch, capsys):
    report = Report("example")
    report.skip("a peer", "it is not installed")
    report.timing("case", "ours", Timing((0.001, 0.002, 0.003)))
    report.figure("case", "gain", 7.9, "x", at_least(8))
    report.figure("another case", "peak", 12, "bytes")
    report.save(tmp_path / "results")
    printed = capsys.readouterr().out
    for name in ("example", "unsaved"):
        (tmp_path / f"{name}.py").write_text("raise AssertionError('--show must run nothing')")
    monkeypatch.setattr(runner, "_HERE", tmp_path)

    runner.main(["--show"])

    shown = capsys.readouterr().out
    assert printed in shown and "threads" in shown and "unsaved has no saved JSON" in shown


def test_a_small_run_marks_what_it_prints_and_saves(tmp_path, capsys):
    report = Report("example", small=True)
    report.timing("case", "ours", Timing((0.001,)))
    report.figure("case", "gain", 9, "x", at_least(8))
    runner.summarize([report])
    output = capsys.readouterr().out
    assert output.count("not a result") == 2 and "1 figure, no targets" in output
    path = report.save(tmp_path)
    assert path.name == "example.small.json" and "warning" in json.loads(path.read_text())


def test_a_new_file_is_found_and_one_that_lacks_its_peer_is_skipped(tmp_path, monkeypatch, capsys):
    (tmp_path / "whole.py").write_text("def run(report): report.figure('case', 'gain', 2)")
    (tmp_path / "lacking.py").write_text("import no_such_peer.buffers")
    monkeypatch.setattr(runner, "_HERE", tmp_path)
    monkeypatch.setattr(benchmarks, "__path__", [str(tmp_path)])

    runner.main(["--device", "cpu", "--save"])

    assert "Skipped no_such_peer: it is not installed" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "results/cpu").iterdir()] == ["whole.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compactoin"], "Choose from"),
        (["--small", "--save"], "overwrite"),
        (["--show", "--save"], "Leave out"),
        (["nstep", "--small", "--save", f"{runner._HERE}/harness/../results/cpu"], "overwrite"),
        (["--device", "cuda:99"], "This machine has cpu"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        runner.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_the_probe_sees_memory_that_is_freed_again(device):
    size = 16 * 2**20
    work = partial(torch.ones, size, dtype=torch.uint8, device=device)
    # Repeated, since malloc soon starts to serve this size from pages that it has kept.
    for _ in range(4):
        assert peak_bytes(work, device) == pytest.approx(size, rel=0.25)
    assert peak_bytes(lambda: None, device) < size / 16


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_footprint_counts_what_is_kept_and_what_use_takes(device):
    def ones(mebibytes):
        return torch.ones(mebibytes * 2**20, dtype=torch.uint8, device=device)

    found = footprint(lambda: ones(96)[: 2**25].clone(), lambda _: ones(16), device)
    assert found == pytest.approx(48 * 2**20, rel=0.15)
