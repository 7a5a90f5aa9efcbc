"""Which arms meet which tasks and seeds in each phase. No two phases share a seed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import replaycompact as rc

from . import results, rule
from .arms import CANDIDATES, OLD_DEFAULT, RINGS, Arm, ring, rung, tenfold
from .cohort import Cohort
from .tasks import TASKS, Task

# The first seed of each phase, and how many it has unless told otherwise.
SEEDS = {
    "bias": (900, 1),
    "sizing": (0, 4),
    "choosing": (1000, 7),
    "confirming": (2000, 6),
    "own": (0, 5),
}
MAX_SEEDS = 100
STUDY = "bias", "sizing", "choosing", "confirming"

BIAS_ARMS = OLD_DEFAULT, "KeepTop(half_life=1)", "KeepRandom(half_life=1)"
BIAS_ROWS = {"Breakout": 5120}
CHOOSING = "Breakout", "Freeway", "HalfCheetah", "InvertedDoublePendulum"


class NotReady(Exception):
    """An earlier phase has not finished."""


def _cohort(
    phase: str, name: str, task: Task, arms: Mapping[str, Arm], seeds: int | None
) -> Cohort:
    first, usual = SEEDS[phase]
    chosen = range(first, first + (seeds or usual))
    return Cohort(name, task, arms, [(arm, seed) for arm in arms for seed in chosen])


def sizes(folder: Path, tasks: Mapping[str, Task] = TASKS) -> dict[str, rule.Size]:
    sized = results.load(folder, "sizing")
    return {name: rule.size(sized[name], tasks[name].ladder) for name in tasks if name in sized}


def _ladder(task: Task) -> dict[str, Arm]:
    rungs = sorted({*task.ladder, *(10 * rows for rows in task.ladder)})
    return {rung(name, rows): ring(name, rows) for rows in rungs for name in RINGS}


def _compared(size: rule.Size, candidates: Sequence[str]) -> dict[str, Arm]:
    return {
        **{name: ring(name, size.rows) for name in RINGS},
        tenfold(size.ring): ring(size.ring, 10 * size.rows),
        **{name: Arm(CANDIDATES[name], size.rows) for name in candidates},
    }


def plan(
    phase: str, folder: Path, seeds: int | None = None, tasks: Mapping[str, Task] = TASKS
) -> list[Cohort]:
    """All of a phase's runs, given the results of the earlier ones."""
    if phase == "bias":
        return [
            _cohort(
                phase,
                name,
                replace(tasks[name], steps=20 * rows),
                {arm: Arm(CANDIDATES[arm], rows) for arm in BIAS_ARMS},
                seeds,
            )
            for name, rows in BIAS_ROWS.items()
            if name in tasks
        ]
    if phase == "sizing":
        return [_cohort(phase, name, task, _ladder(task), seeds) for name, task in tasks.items()]
    names, candidates = [name for name in tasks if name in CHOOSING], list(CANDIDATES)
    if phase == "confirming":
        choosing = results.load(folder, "choosing")
        _require("choosing", names, choosing)
        names, candidates = list(tasks), [OLD_DEFAULT, rule.to_confirm(choosing)]
    sized = sizes(folder, tasks)
    _require("sizing", names, sized)
    return [
        _cohort(phase, name, tasks[name], _compared(sized[name], candidates), seeds)
        for name in names
    ]


def _require(phase: str, names: Sequence[str], done: Mapping[str, object]) -> None:
    if absent := [name for name in names if name not in done]:
        raise NotReady(f"There is no {phase} of {', '.join(absent)} yet. Run --phase {phase}.")


def own(task: Task, rows: int, policies: Mapping[str, rc.Retention], seeds: int | None) -> Cohort:
    """Without sizing to say which is better, both rings run at 10x."""
    arms = {
        **{name: ring(name, rows) for name in RINGS},
        **{tenfold(name): ring(name, 10 * rows) for name in RINGS},
        **{name: Arm(policy, rows) for name, policy in policies.items()},
    }
    return _cohort("own", f"{task.env}, {rows} rows, {task.steps} steps", task, arms, seeds)


def rehearsal() -> dict[str, Task]:
    """A task for each agent, so short that its figures mean nothing."""
    short = {}
    for name in "Breakout", "InvertedDoublePendulum":
        training = replace(TASKS[name].training, batch=32, updates=2, warmup=12)
        short[name] = replace(
            TASKS[name], training=training, steps=20 * training.envs, ladder=(256,)
        )
    return short


def remaining(cohort: Cohort, folder: Path, phase: str) -> Cohort:
    """The cohort without the runs that are saved already."""
    done = set()
    for record in results.records(folder, phase):
        if record["trial"] != cohort.trial:
            continue
        shared = [arm for arm in record["arms"] if arm in cohort.arms]
        pairs = [(record["arms"][arm], str(cohort.arms[arm])) for arm in shared]
        for saved, asked in [(record["setup"], cohort.setup), *pairs]:
            if saved != asked:
                raise ValueError(
                    f"{folder / phase}.json holds {cohort.trial} with {saved}, not {asked}. "
                    "Use a new folder."
                )
        done |= {(run["arm"], run["seed"]) for run in record["runs"]}
    return replace(cohort, runs=[run for run in cohort.runs if run not in done])
