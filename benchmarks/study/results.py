"""Results on disk: a JSON file for each phase, which gains each cohort's record as it finishes."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESULTS = Path(__file__).parents[1] / "results" / "study"

Record = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One task in one phase. `runs` are by arm, and `arms` describes their buffers."""

    steps: int
    random_return: float
    arms: dict[str, str]
    runs: dict[str, list[Record]]

    @property
    def seeds(self) -> int:
        return min(map(len, self.runs.values()))

    def rows(self, arm: str) -> int:
        return int(self.arms[arm].split()[0])

    def curves(self, arm: str) -> NDArray:
        """Returns, `[seeds, bins]`.

        A bin in which no episode ended repeats the one before, or at first has the random return.
        """
        curves = np.array([[self.random_return, *run["curve"]] for run in self.runs[arm]], float)
        for i in range(1, curves.shape[1]):
            curves[:, i] = np.where(np.isnan(curves[:, i]), curves[:, i - 1], curves[:, i])
        return curves[:, 1:]

    def returns(self, arm: str) -> NDArray:
        """Each seed's mean over the run."""
        return self.curves(arm).mean(1)


def records(folder: Path, phase: str) -> list[Record]:
    path = folder / f"{phase}.json"
    return json.loads(path.read_text()) if path.exists() else []


def save(folder: Path, phase: str, record: Record) -> None:
    text = json.dumps([*records(folder, phase), record], separators=(",", ":"))
    folder.mkdir(parents=True, exist_ok=True)
    part = folder / f"{phase}.part"
    part.write_text(text.replace('{"arm":', '\n{"arm":').replace('{"trial":', '\n{"trial":') + "\n")
    part.replace(folder / f"{phase}.json")


def load(folder: Path, phase: str) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for record in sorted(records(folder, phase), key=lambda record: record["trial"]):
        new = Trial(record["setup"]["steps"], record["random_return"], {}, defaultdict(list))
        trial = trials.setdefault(record["trial"], new)
        trial.arms.update(record["arms"])
        for run in record["runs"]:
            trial.runs[run["arm"]].append(run)
    return trials
