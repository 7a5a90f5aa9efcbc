"""Which arms meet which tasks and seeds in each phase. No two phases share a seed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import replaycompact as rc

from . import results, rule
from .arms import CANDIDATES, FALLBACK, OLD_DEFAULT, RINGS, Arm, enlarged, ring, rung
from .cohort import Cohort
from .tasks import TASKS, Task

# The first seed of each phase, and how many it has unless told otherwise.
SEEDS = {"sizing": (0, 4), "choosing": (1000, 5), "confirming": (2000, 5), "own": (0, 5)}
SEEDS_WITH_ONE_SIZE = 2  # in sizing, which then only has to pick the large ring
MAX_SEEDS = 100
STUDY = "sizing", "choosing", "confirming"
CHOOSING = "Breakout", "HalfCheetah", "InvertedDoublePendulum"


class NotReady(Exception):
    """An earlier phase has not finished."""


def _usual_seeds(phase: str, task: Task) -> int:
    return SEEDS_WITH_ONE_SIZE if phase == "sizing" and len(task.ladder) == 1 else SEEDS[phase][1]


def _cohort(
    phase: str, name: str, task: Task, arms: Mapping[str, Arm], seeds: int | None
) -> Cohort:
    first = SEEDS[phase][0]
    chosen = range(first, first + (seeds or _usual_seeds(phase, task)))
    return Cohort(name, task, arms, [(arm, seed) for arm in arms for seed in chosen])


def sizes(folder: Path, tasks: Mapping[str, Task] = TASKS) -> dict[str, rule.Size]:
    sized = results.load(folder, "sizing")
    return {name: rule.size(sized[name], tasks[name].ladder) for name in tasks if name in sized}


def memory_matters(folder: Path, tasks: Mapping[str, Task] = TASKS) -> list[str]:
    return [name for name, size in sizes(folder, tasks).items() if size.matters]


def _ladder(task: Task) -> dict[str, Arm]:
    rungs = sorted({*task.ladder, *(10 * rows for rows in task.ladder)})
    return {rung(name, rows): ring(name, rows) for rows in rungs for name in RINGS}


def _compared(phase: str, size: rule.Size, candidates: Sequence[str]) -> dict[str, Arm]:
    larger = (2, 10) if phase == "confirming" and size.matters else (10,)
    return {
        **{name: ring(name, size.rows) for name in RINGS},
        **{enlarged(size.ring, times): ring(size.ring, times * size.rows) for times in larger},
        **{name: Arm(CANDIDATES[name], size.rows) for name in candidates},
    }


def plan(
    phase: str, folder: Path, seeds: int | None = None, tasks: Mapping[str, Task] = TASKS
) -> list[Cohort]:
    """All of a phase's runs, given the results of the earlier ones."""
    if phase == "sizing":
        return [_cohort(phase, name, task, _ladder(task), seeds) for name, task in tasks.items()]
    chosen = {name: task for name, task in tasks.items() if name in CHOOSING}
    candidates = list(CANDIDATES)
    if phase == "confirming":
        _require("choosing", folder, chosen, seeds)
        chosen = dict(tasks)
        candidates = [OLD_DEFAULT, rule.to_confirm(results.load(folder, "choosing")), FALLBACK]
    _require("sizing", folder, chosen, seeds)
    sized = sizes(folder, tasks)
    return [
        _cohort(phase, name, task, _compared(phase, sized[name], candidates), seeds)
        for name, task in chosen.items()
    ]


def _require(phase: str, folder: Path, tasks: Mapping[str, Task], seeds: int | None) -> None:
    done = {name: trial.seeds for name, trial in results.load(folder, phase).items()}
    if short := [
        name
        for name, task in tasks.items()
        if done.get(name, 0) < min(_usual_seeds(phase, task), seeds or MAX_SEEDS)
    ]:
        raise NotReady(f"The {phase} of {', '.join(short)} is not done. Run --phase {phase}.")


def own(task: Task, rows: int, policies: Mapping[str, rc.Retention], seeds: int | None) -> Cohort:
    """Without sizing to say which is better, both rings run at 10x."""
    arms = {
        **{name: ring(name, rows) for name in RINGS},
        **{enlarged(name): ring(name, 10 * rows) for name in RINGS},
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
