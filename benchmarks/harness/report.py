"""One comparison's results: printed as they come, and saved as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from .machine import describe, in_words
from .timer import Contender, Timing, race

_SMALL = "small run, not a result"


@dataclass(frozen=True)
class Target:
    relation: Literal["at least", "at most"]
    bound: float

    def met_by(self, value: float) -> bool:
        return value >= self.bound if self.relation == "at least" else value <= self.bound


def at_least(bound: float) -> Target:
    return Target("at least", bound)


def at_most(bound: float) -> Target:
    return Target("at most", bound)


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str
    target: Target | None

    @property
    def met(self) -> bool | None:
        return None if self.target is None else bool(self.target.met_by(self.value))

    def __str__(self) -> str:
        text = _amount(self.value, self.unit)
        if self.target is None:
            return text
        bound = _amount(self.target.bound, self.unit)
        return (
            f"{text}  (target: {self.target.relation} {bound}, {'met' if self.met else 'MISSED'})"
        )


class Report:
    """Results by case, which names one workload, and then by contender or figure.

    Args:
        small: Use sizes that take seconds. They check the benchmark, so targets do not apply,
            and every printed line and saved file is marked as no result.
    """

    def __init__(self, name: str, device: torch.device | str = "cpu", *, small: bool = False):
        self.name, self.device, self.small = name, torch.device(device), small
        self.timings: dict[str, dict[str, Timing]] = {}
        self.figures: dict[str, dict[str, Figure]] = {}
        self.skipped: dict[str, str] = {}
        self._case: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def race(
        self, case: str, contenders: Mapping[str, Contender], *, rounds: int, warmup: int = 1
    ) -> dict[str, Timing]:
        """Time the contenders in turns, and record their times."""
        timings = race(contenders, self.device, rounds=rounds, warmup=warmup)
        for name, timing in timings.items():
            self.timing(case, name, timing)
        return timings

    def timing(self, case: str, name: str, timing: Timing) -> None:
        self.timings.setdefault(case, {})[name] = timing
        self._print(case, name, _spread(timing.median, *timing.quartiles))

    def figure(
        self, case: str, name: str, value: float, unit: str = "x", target: Target | None = None
    ) -> None:
        figure = Figure(float(value), unit, None if self.small else target)
        self.figures.setdefault(case, {})[name] = figure
        self._print(case, name, str(figure))

    def skip(self, what: str, why: str) -> None:
        if what not in self.skipped:
            self.skipped[what] = why
            print(f"  Skipped {what}: {why}.", flush=True)

    def installed(self, module: str) -> bool:
        """Whether a peer's top-level module is there. If not, the report says so."""
        found = find_spec(module) is not None
        if not found:
            self.skip(module, "it is not installed")
        return found

    def save(self, folder: Path) -> Path:
        """Write `<folder>/<device>/<name>.json`, or for a small run `<name>.small.json`."""
        cases: dict[str, dict[str, Any]] = {}
        for case, timings in self.timings.items():
            cases.setdefault(case, {})["seconds"] = {
                name: {
                    "median": _rounded(timing.median),
                    "quartiles": [_rounded(each) for each in timing.quartiles],
                    "rounds": len(timing.seconds),
                }
                for name, timing in timings.items()
            }
        for case, figures in self.figures.items():
            cases.setdefault(case, {})["figures"] = {
                name: asdict(figure) | {"value": _rounded(figure.value), "met": figure.met}
                for name, figure in figures.items()
            }
        record: dict[str, Any] = {
            "machine": describe(self.device),
            "skipped": self.skipped,
            "cases": cases,
        }
        if self.small:
            record = {"warning": _SMALL, **record}
        path = folder / self.device.type / f"{self.name}{'.small' * self.small}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=1) + "\n")
        return path

    @classmethod
    def show(cls, path: Path) -> None:
        """Print a file that `save` wrote, with the machine that it came from."""
        record = json.loads(path.read_text())
        report = cls(path.stem, small="warning" in record)
        print(f"\n{report.name}, on {in_words(record['machine'])}")
        for what, why in record["skipped"].items():
            report.skip(what, why)
        for case, results in record["cases"].items():
            for name, timing in results.get("seconds", {}).items():
                report._print(case, name, _spread(timing["median"], *timing["quartiles"]))
            for name, figure in results.get("figures", {}).items():
                target = figure["target"] and Target(**figure["target"])
                report.figure(case, name, figure["value"], figure["unit"], target)

    def _print(self, case: str, name: str, text: str) -> None:
        if case != self._case:
            self._case = case
            print(f"  {case}")
        mark = f"  ({_SMALL})" if self.small else ""
        print(f"    {name:<48} {text}{mark}", flush=True)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _amount(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return number + (unit if unit in ("x", "%") else f" {unit}")


def _spread(median: float, low: float, high: float) -> str:
    return f"{_duration(median)}  [{_duration(low)}, {_duration(high)}]"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return _amount(seconds * scale, unit)
