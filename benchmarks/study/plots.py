"""The study's learning curves and scores, with 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from ..learning.plots import three_bars
from ..learning.statistics import iqm, resampled
from . import rule
from .arms import RINGS, UNIFORM
from .rule import Trials

_COLOURS = "#D55E00", "#E69F00", "#009E73", "#56B4E9", "#0072B2", "#CC79A7", "#8C510A"


def curves(trials: Trials) -> Figure:
    """Rings are grey, darker with more rows, and dashed if uniform. The other arms have colours."""
    columns = min(len(trials), 4)
    rows = math.ceil(len(trials) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
    others = [arm for trial in trials.values() for arm in trial.runs if not arm.startswith(RINGS)]
    colours = dict(zip(dict.fromkeys(others), cycle(_COLOURS)))
    for i, (name, trial) in enumerate(trials.items()):
        ax = figure.add_subplot(rows, columns, i + 1, title=name, xlabel="thousands of steps")
        sizes = sorted({trial.rows(arm) for arm in trial.runs}, reverse=True)
        for arm in trial.runs:
            values = trial.curves(arm)
            steps = np.arange(1, values.shape[1] + 1) * trial.steps / values.shape[1] / 1000
            colour = colours.get(arm, str(0.35 * sizes.index(trial.rows(arm))))
            style = "--" if arm.startswith(UNIFORM) else "-"
            ax.plot(steps, iqm(values), style, color=colour, label=arm)
            draws = resampled(values, np.random.default_rng(0), 1000)
            low, high = np.quantile(draws, [0.025, 0.975], 0)
            ax.fill_between(steps, low, high, color=colour, alpha=0.1, linewidth=0)
        ax.set_ylabel("training return")
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(fontsize=6, frameon=False)
    return figure


def headline(trials: Trials, arm: str, matters: Collection[str]) -> Figure:
    """An arm between the better ring of its size and the large one, on every trial."""
    names = sorted(trials, key=lambda name: name in matters)
    arms = {
        "the better of two rings": rule.BETTER,
        f"{arm}, in the same memory": arm,
        "a ring in 10x the memory": rule.LARGE,
    }
    bars = {
        label: [rule.combined([trials[name]], {each: 1}) for name in names]
        for label, each in arms.items()
    }
    labels = [f"{name}\n{trials[name].rows(arm):,} transitions" for name in names]
    seeds = min(trial.seeds for trial in trials.values())
    note = f"Interquartile means of {seeds} seeds, with 95% intervals."
    return three_bars(bars, _COLOURS[0], labels, "0 random, 1 the best ring", note)
