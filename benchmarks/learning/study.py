"""Which buffers meet which tasks, and the results on disk.

This is a cheap screen for `benchmarks.study`. Its rule for `fraction` and `recent`, fixed before
any comparison was run:

1. The candidates are the arms of `CANDIDATES`: all that compact and need nothing from the agent.
2. A seed's score is its mean return over the run, scaled so that the task's `span` is 0 to 1.
3. An arm is *clearly worse* on a task if the 95% interval of its interquartile mean, less the
   prioritized ring's, lies below 0.
4. Take the candidates that are clearly worse on the fewest tasks of `CHOOSING`, and of those the
   one with the highest interquartile mean, averaged over the tasks.
5. An arm *matches* the large ring on a task if that ring is clearly better than the small one, and
   the interval of the arm's difference from it lies above -0.05.

`CONFIRMING` then tries the choice on other tasks and seeds, and does not change it.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

import replaycompact as rc

from ..harness.machine import describe
from . import tasks
from .train import Arm, train

RESULTS = Path(__file__).parents[1] / "results" / "learning"

RING, LARGE = "prioritized ring", "prioritized ring, 10x"
CANDIDATES = {
    f"{policy.__name__}({fraction}, {recent})": Arm(policy(fraction, recent))
    for policy, fraction, recent in [
        (rc.KeepTop, 0.75, 0),
        (rc.KeepTop, 0.75, 0.25),
        (rc.KeepTop, 0.75, 0.5),
        (rc.KeepTop, 0.9, 0.1),
        (rc.KeepRandom, 0.75, 0.25),
        (rc.KeepRandom, 0.75, 0.5),
        (rc.KeepRandom, 0.9, 0.1),
    ]
}
# These were added after the rule had chosen, so they are no candidates.
FADING = {
    f"{policy.__name__}(half_life={half_life})": Arm(policy(half_life=half_life))
    for policy, half_life in [(rc.KeepTop, 1), (rc.KeepTop, 2), (rc.KeepRandom, 1)]
}
ARMS = {
    "uniform ring": Arm(rc.KeepNewest(), rc.Uniform()),
    RING: Arm(rc.KeepNewest()),
    **CANDIDATES,
    **FADING,
    "KeepTop(0.75, 0.25), refreshed": Arm(rc.KeepTop(0.75, 0.25), refresh=True),
    "uniform ring, 10x": Arm(rc.KeepNewest(), rc.Uniform(), memory=10),
    LARGE: Arm(rc.KeepNewest(), memory=10),
}


@dataclass(frozen=True)
class Trial:
    task: tasks.Task
    seeds: range
    steps: int = 32_000
    rows: int = 1024
    points: int = 16


CHOOSING = {
    "CartPole": Trial(tasks.CartPole(), range(16)),
    "sparse Acrobot": Trial(tasks.SparseAcrobot(), range(16)),
    "Pendulum": Trial(tasks.Pendulum(), range(16)),
    "sparse MountainCar": Trial(tasks.SparseMountainCar(), range(16)),
    "noisy CartPole": Trial(tasks.NoisyCartPole(), range(16)),
    "long CartPole": Trial(tasks.CartPole(), range(16, 28), steps=128_000),
}
CONFIRMING = {
    "FrozenLake": Trial(tasks.FrozenLake(), range(100, 124)),
    "PuddleWorld": Trial(tasks.PuddleWorld(), range(100, 124)),
    "CartPole, new seeds": Trial(tasks.CartPole(), range(100, 148)),
    "Acrobot, new seeds": Trial(tasks.SparseAcrobot(), range(100, 132)),
    "Pendulum, new seeds": Trial(tasks.Pendulum(), range(100, 124)),
    "long noisy CartPole": Trial(tasks.NoisyCartPole(), range(200, 212), steps=128_000),
}
CONFIRMED = [RING, "KeepTop(0.75, 0.25)", "KeepTop(0.75, 0.5)", "KeepRandom(0.75, 0.25)", LARGE]
CONFIRMED += FADING
TRIALS = CHOOSING | CONFIRMING

# Returns, [seeds, points], by trial and arm.
Results = dict[str, dict[str, NDArray]]


def run(
    trials: Mapping[str, Trial], arms: Iterable[str], folder: Path, device: torch.device
) -> None:
    """Train every arm on every trial, with a file for each trial. Cells already there are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    for arm in arms:
        for name, trial in trials.items():
            path = folder / f"{name.lower().replace(',', '').replace(' ', '_')}.json"
            sizes = {"steps": trial.steps, "rows": trial.rows, "points": trial.points}
            setup = {"trial": name, "seeds": [trial.seeds.start, trial.seeds.stop], **sizes}
            record = {"setup": setup, "machine": describe(device), "returns": {}}
            if path.exists() and (record := json.loads(path.read_text()))["setup"] != setup:
                raise ValueError(f"{path} holds {record['setup']}, not {setup}. Use a new folder.")
            if arm in record["returns"]:
                continue
            start = time.process_time()
            returns = train(trial.task, ARMS[arm], seeds=trial.seeds, device=device, **sizes)
            record["returns"][arm] = returns.round(2).tolist()
            path.with_suffix(".part").write_text(json.dumps(record).replace("]], ", "]],\n") + "\n")
            path.with_suffix(".part").replace(path)
            print(f"{name}: {arm}: {time.process_time() - start:.0f} CPU seconds", flush=True)


def rerun(folder: Path, device: torch.device, *, small: bool = False) -> None:
    """The whole study, or with `small` a few seconds of it, whose figures mean nothing."""
    if small:
        trials = {
            name: Trial(TRIALS[name].task, range(4), steps=256, rows=128, points=2)
            for name in ("CartPole", "PuddleWorld")
        }
        run(trials, CONFIRMED, folder, device)
    else:
        run(CHOOSING, ARMS, folder, device)
        run(CONFIRMING, CONFIRMED, folder, device)


def load(folder: Path = RESULTS) -> Results:
    records = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    found = {record["setup"]["trial"]: record["returns"] for record in records}
    return {
        name: {arm: np.array(found[name][arm]) for arm in ARMS if arm in found[name]}
        for name in TRIALS
        if name in found
    }
