"""Check the library on this machine's GPU and measure it, in under ten minutes, into one report."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]

KERNELS = ["tests/kernels/test_triton.py"]
WAITS = [
    *KERNELS,
    "tests/test_history.py",
    "tests/integrations/test_simulator.py",
    "tests/programs/test_td3_many_envs.py",
]
GRAPHS = ["tests/test_captured.py", "tests/test_compiled.py"]
SANITIZED = [*KERNELS, "tests/store/test_resize.py", "tests/test_nstep.py"]
BENCHMARKS = [
    "compaction",
    "captured_step",
    "memory",
    "replay_step",
    "history",
    "simulator",
    "nstep",
    "lane_shapes",
    "scaling",
]


class Stage(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Sequence[tuple[str, str]] = ()


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    output: str


def sanitizer() -> str | None:
    """CUDA's installers leave their tools off the PATH."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def checks() -> list[Stage]:
    """They run side by side, since most of their time goes to compiling kernels."""
    workers = str(max(1, min((os.cpu_count() or 1) * 2 // 3, 12)))
    on_gpu = [*PYTEST, "-k", "cuda or gpu or sample_device"]
    # Most of these files' slow tests are slow only in Triton's interpreter.
    slow_too = [*on_gpu, "-m", "", "-n", "3"]
    others = [f"--ignore={path}" for path in (*WAITS, *GRAPHS, "tests/test_gpu_check.py")]
    stages = [
        Stage("Conformance", [*on_gpu, "-n", workers, *others, "tests"]),
        Stage("Host waits and allocations", [*slow_too, *WAITS]),
        Stage("CUDA graphs and torch.compile", [*slow_too, *GRAPHS]),
    ]
    if path := sanitizer():
        for tool, tests in (("memcheck", SANITIZED), ("racecheck", KERNELS)):
            command = [path, "--tool", tool, "--error-exitcode", "1"]
            command += [*PYTEST, "-k", "triton-cuda", *tests]
            # In the caching allocator's large blocks, a stray access would look valid.
            uncached = [("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")]
            stages.append(Stage(f"compute-sanitizer, {tool}", command, uncached))
    return stages


def run(stages: Sequence[Stage], deadline: float) -> list[Outcome]:
    """Run the stages at once. One that misses `deadline` is stopped, and keeps its output."""
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(number)) for number in range(len(stages))]
        processes = [start(stage, log) for stage, log in zip(stages, logs, strict=True)]
        try:
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            late = [process for process in processes if process.poll() is None]
            for process in late:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        for stage, process, log in zip(stages, processes, logs, strict=True):
            ended = "FAILED" if process.returncode else "passed"
            verdict = "OUT OF TIME" if process in late else ended
            outcomes.append(Outcome(stage, verdict, log.read_text(errors="replace")))
            print(f"{stage.name}: {verdict}", flush=True)
    return outcomes


def start(stage: Stage, log: Path) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **dict(stage.environment)}
    environment.pop("TRITON_INTERPRET", None)
    with log.open("w") as file:
        return subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


def report(title: str, outcomes: Sequence[Outcome], notes: Sequence[str]) -> str:
    lines = [f"# {title}", "", "| stage | verdict |", "|---|---|"]
    lines += [f"| {outcome.stage.name} | {outcome.verdict} |" for outcome in outcomes]
    lines += ["", *notes]
    for stage, _, output in outcomes:
        lines += [
            "",
            f"## {stage.name}",
            "",
            "```",
            f"$ {shlex.join(stage.command)}",
            output,
            "```",
        ]
    return "\n".join(lines) + "\n"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time allowed in all")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the benchmarks' results")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        sys.exit(f"There is no GPU that torch {torch.__version__} can use, so nothing was checked.")

    began, seconds = time.monotonic(), 60 * options.minutes
    options.report.write_text("The check did not finish.\n")
    outcomes = run(checks(), began + 0.65 * seconds)
    saving = ["--save", str(options.save.resolve())] if options.save else []
    benchmarks = Stage("Benchmarks", [sys.executable, "-m", "benchmarks", *BENCHMARKS, *saving])
    outcomes += run([benchmarks], began + seconds)

    notes = [f"It took {time.monotonic() - began:.0f} s. Missed speed targets are listed last."]
    if not sanitizer():
        notes.append("compute-sanitizer is not on the PATH or in CUDA_HOME, so it did not run.")
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    options.report.write_text(report(title, outcomes, notes))
    print(*notes, f"The report is {options.report}.", sep="\n")
    sys.exit(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
