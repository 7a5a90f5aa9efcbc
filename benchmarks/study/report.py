"""Markdown tables of every arm that ran. Differences that are clear of zero are bold."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..learning.statistics import Estimate, weighted_sum
from . import phases, results, rule
from .arms import PRIORITIZED
from .results import Trial
from .rule import BETTER, Trials
from .tasks import Task


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"{title}\n", *(f"| {' | '.join(line)} |" for line in lines)])


def _difference(estimate: Estimate) -> str:
    return f"**{estimate:+.2f}**" if estimate.sign else f"{estimate:+.2f}"


def _arms(trials: Trials) -> list[str]:
    return list(dict.fromkeys(arm for trial in trials.values() for arm in trial.runs))


def returns(trials: Trials) -> str:
    def cell(trial: Trial, arm: str) -> str:
        if arm not in trial.runs:
            return ""
        estimate = weighted_sum([(1, trial.returns(arm))])
        return format(estimate, ".0f" if abs(estimate.value) >= 100 else ".2f")

    rows = [[arm, *(cell(trial, arm) for trial in trials.values())] for arm in _arms(trials)]
    rows += [
        ["*random actions*", *(f"{trial.random_return:.2f}" for trial in trials.values())],
        ["*seeds*", *(str(trial.seeds) for trial in trials.values())],
        ["*learned*", *("yes" if rule.learned(trial) else "no" for trial in trials.values())],
    ]
    return _table("Returns, averaged over the run", ["", *trials], rows)


def leads(trials: Trials, over: str, matters: Collection[str]) -> str:
    """`matters` names the trials in which memory does. Means leave out those not learned."""
    counted = rule.counted(trials)
    columns = {name + "*" * (name in matters): [trial] for name, trial in trials.items()}
    gapped = rule.gapped(trials, matters)
    if len(trials) > 1:
        means = {"mean": list(counted.values()), "mean of *": gapped}
        columns |= {name: group for name, group in means.items() if group}
    everywhere = [arm for arm in _arms(trials) if all(arm in t.runs for t in trials.values())]
    rows = []
    for arm in [*(arm for arm in everywhere if not arm.endswith(("2x", "10x"))), rule.LARGE]:
        if arm != over:
            rows.append(
                [arm, *(_difference(rule.lead(each, arm, over)) for each in columns.values())]
            )
            if over == BETTER:
                share = rule.gap_closed(gapped, arm)
                rows[-1].append("" if share is None else f"{share:.0%}")
    header = ["", *columns, *["gap closed"] * (over == BETTER)]
    return _table(f"Scores, less those of: {over} (* where memory matters)", header, rows)


def holdings(trials: Trials) -> str:
    def mean(runs: Sequence[results.Record], part: str, key: str) -> str:
        return f"{np.mean([run[part][key] for run in runs]):.3g}"

    makeup, ages = ("terminal", "rewarded", "reward"), ("age 50%", "age 90%", "age 99%")
    rows = [
        [
            name,
            arm,
            *(f"{mean(runs, 'held', key)} ({mean(runs, 'stream', key)})" for key in makeup),
            *(mean(runs, "held", key) for key in ages),
        ]
        for name, trial in trials.items()
        for arm, runs in trial.runs.items()
    ]
    title = "What buffers hold in a run's last quarter (and what it adds). Ages are in capacities"
    return _table(title, ["", "", *makeup, *ages], rows)


def _sizes(trials: Trials, tasks: Mapping[str, Task]) -> str:
    rows = []
    for name, trial in trials.items():
        chosen = rule.size(trial, tasks[name].ladder)
        for size in (rule.size_at(trial, each) for each in tasks[name].ladder):
            flags = ["yes" * flag for flag in (size.matters, size.rows == chosen.rows)]
            rows.append([name, str(size.rows), size.ring, _difference(size.gain), *flags])
    header = ["", "rows", "better ring", "gain from 10x", "memory matters", "chosen"]
    return _table("Sizes", header, rows)


def _verdict(phase: str, folder: Path, trials: Trials, matters: Collection[str]) -> str:
    choosing = results.load(folder, "choosing")
    if not rule.counted(choosing):
        return "No ring learned any choosing task, so nothing can be chosen."
    arm = rule.to_confirm(choosing)
    if phase == "choosing":
        return f"On {', '.join(trials)}, the rule chooses {rule.choose(trials)} and confirms {arm}."
    if any(arm not in trial.runs for trial in trials.values()):
        return f"{arm} has yet to be confirmed."
    verdict = _judged(trials, arm, matters)
    if rule.counted(trials) and not rule.meets_target(trials, matters, arm):
        fallback = rule.least_harmful(trials)
        verdict += f"\n\nThe least harmful is {fallback}."
        verdict += f" {_judged(trials, fallback, matters)}" * (fallback != arm)
    return verdict


def _judged(trials: Trials, arm: str, matters: Collection[str]) -> str:
    met = "meets" if rule.meets_target(trials, matters, arm) else "misses"
    worse = ", ".join(rule.losses(trials, arm)) or "no trial"
    verdict = f"{arm} {met} the target. It is clearly worse than the better ring on {worse}."
    if gapped := rule.gapped(trials, matters):
        verdict += (
            f" Where memory matters, it is worth a ring of {rule.worth(gapped, arm)}x its size, "
            f"and its score less the 2x ring's is {rule.lead(gapped, arm, rule.DOUBLE):+.2f}."
        )
    return verdict


def summary(folder: Path, phase: str, tasks: Mapping[str, Task], *, held: bool = False) -> str:
    if not (trials := results.load(folder, phase)):
        return f"## {phase}\n\nNothing has run."
    parts = [f"## {phase}", returns(trials)]
    if held or phase == "own":
        parts.append(holdings(trials))
    if phase == "sizing":
        parts.append(_sizes(trials, tasks))
    elif phase == "own":
        for name, trial in trials.items():
            gains = rule.lead([trial], rule.LARGE, BETTER).sign > 0
            parts.append(leads({name: trial}, BETTER, [name] * gains))
    else:
        matters = phases.memory_matters(folder, tasks)
        parts += [leads(trials, over, matters) for over in (PRIORITIZED, BETTER)]
        parts.append(_verdict(phase, folder, trials, matters))
    return "\n\n".join(parts)
