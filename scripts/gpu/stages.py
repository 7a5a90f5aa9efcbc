"""What a GPU is checked for, in the order that makes the most of a few minutes on it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

KERNELS = ["tests/kernels/test_triton.py"]
QUICK = [*KERNELS, "tests/benchmarks/test_timed_work.py"]
GRAPHS = ["tests/core/test_captured.py", "tests/core/test_compiled.py"]
WAITS = [
    "tests/simulation/test_history.py",
    "tests/integrations/test_simulator.py",
    "tests/programs/test_td3_many_envs.py",
]
SANITIZED = [*KERNELS, "tests/store/test_resize.py", "tests/nstep/test_returns.py"]
RACES = [*KERNELS, "tests/kernels/test_triton_shapes.py"]
# Each adapter's tests are in the folder of its name, and need this module.
ADAPTERS = {"sb3": "stable_baselines3", "torchrl": "torchrl", "cleanrl": "gymnasium"}

TARGETS = {
    "compaction": "compact_ on 32 lanes of 8,192 rows; an H100 should do 2,000M rows/s",
    "bandwidth": "compact_ that moves 1 GB; it should reach 70% of copy bandwidth",
    "captured_step": "add + sample + update as a CUDA graph; an H100 should take 30 us",
}
BENCHMARKS = {
    "memory": "the extra peak memory of a compaction",
    "replay_step": "add + sample + update, against plain torch",
    "history": "observation history and action delay, against plain torch",
    "simulator": "the many-env TD3 program, against plain torch",
    "nstep": "an add that folds n-step returns",
    "lane_shapes": "compact_ on thousands of short lanes, and on one long one",
    "scaling": "ten times the rows",
}


class Stage(NamedTuple):
    """One command, run in a process of its own."""

    name: str
    purpose: str
    command: Sequence[str]
    # A pattern for the line of output that shows work done. pytest also succeeds by skipping all.
    evidence: str = r"\d+ passed"
    success: str = "passed"
    environment: Sequence[tuple[str, str]] = ()
    lacks: str | None = None  # what this machine would need to run it


def plan(*, small: bool = False, save: Path | None = None) -> list[Stage]:
    """Every stage, most valuable first."""

    def tests(name: str, purpose: str, *arguments: str, needs: Sequence[str] = ()) -> Stage:
        command = _pytest("cuda or gpu or sample_device", small, parallel=not small)
        return Stage(name, purpose, [*command, *arguments], lacks=_absent("pytest", *needs))

    def benchmark(name: str, purpose: str, needs: Sequence[str] = ()) -> Stage:
        command = [sys.executable, "-m", "benchmarks", name, "--device", "cuda"]
        command += ["--small"] if small else ["--save", str(save.resolve())] if save else []
        return Stage(name, purpose, command, r"\d+ figures?\b", "measured", lacks=_absent(*needs))

    # Most of these files' slow tests are slow only in Triton's interpreter.
    slow_too = [] if small else ["-m", ""]
    folders = {name: f"tests/integrations/{name}" for name in ADAPTERS}
    covered = (*QUICK, *GRAPHS, *WAITS, *folders.values(), "tests/test_gpu_check.py")
    others = ["tests", *(f"--ignore={path}" for path in covered)]
    return [
        tests("kernels", "the results of the work that is timed next", *slow_too, *QUICK),
        *(benchmark(name, purpose) for name, purpose in TARGETS.items()),
        *(
            tests(name, "the main job through this adapter", folders[name], needs=[module])
            for name, module in ADAPTERS.items()
        ),
        tests("conformance", "the library against its naive models", *others, needs=["scipy"]),
        tests("graphs", "CUDA graphs and torch.compile", *slow_too, *GRAPHS),
        tests("waits", "no host waits or allocations in a simulator's loop", *slow_too, *WAITS),
        *(benchmark(name, purpose) for name, purpose in BENCHMARKS.items()),
        benchmark("sb3_learn", "SB3's learn(), against its own buffer", [ADAPTERS["sb3"]]),
        _sanitized("memcheck", "stray and misaligned accesses", SANITIZED, small),
        _sanitized("racecheck", "races on shared memory", RACES, small),
    ]


def _pytest(selection: str, small: bool, *, parallel: bool) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "-rfEs"]
    command += ["--durations=3", "-p", "no:cacheprovider", "-k", selection]
    if small:
        command += ["-p", "scripts.gpu.few_tests"]
    if parallel and find_spec("xdist"):
        # Most of the time goes to compiling kernels, which takes a core each.
        workers = max(1, min((os.cpu_count() or 1) * 2 // 3, 12))
        command += ["-n", str(workers), "--dist", "loadgroup"]
    return command


def _sanitized(tool: str, purpose: str, paths: Sequence[str], small: bool) -> Stage:
    # CUDA's installers leave their tools off the PATH.
    name, toolkit = "compute-sanitizer", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    found = shutil.which(name) or shutil.which(name, path=toolkit)
    command = [found or name, "--tool", tool, "--error-exitcode", "1"]
    return Stage(
        tool,
        f"{purpose}, by {name}",
        [*command, *_pytest("triton-cuda", small, parallel=False), *paths],
        # In the caching allocator's large blocks, a stray access would look valid.
        environment=[("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")],
        lacks=_absent("pytest") if found else f"{name} on the PATH or in CUDA_HOME",
    )


def _absent(*modules: str) -> str | None:
    return ", ".join(module for module in modules if find_spec(module) is None) or None
