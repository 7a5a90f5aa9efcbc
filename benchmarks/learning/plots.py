"""The study's pictures. An arm has one colour in all of them, and every band is a 95% interval."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .statistics import Estimate, arms_of, iqm, resampled, score
from .study import LARGE, RING, Results

_COLOURS = {
    "10x": "#000000",
    "uniform": "#CC79A7",
    "ring": "#999999",
    "refreshed": "#009E73",
    ", 0)": "#E69F00",
    "KeepTop(0.75, 0.5)": "#8C510A",
    "KeepTop(half": "#D55E00",
    "KeepTop": "#7B3294",
    "KeepRandom(half": "#56B4E9",
    "KeepRandom": "#0072B2",
}


def _colour(arm: str) -> str:
    return next(colour for part, colour in _COLOURS.items() if part in arm)


def _panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(size[0] * columns + 1, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=8)
    return figure, axes


def three_bars(
    bars: Mapping[str, Sequence[Estimate]], colour: str, names: Sequence[str], scale: str, note: str
) -> Figure:
    """A small ring, an arm in `colour` and a large ring, by their labels, on each named trial."""
    figure = Figure(figsize=(9, 2.7), dpi=130, layout="constrained")
    ax = figure.add_subplot(xmargin=0.01)
    styles = zip((-0.27, 0, 0.27), ("#999999", colour, "#444444"), bars.items(), strict=True)
    for shift, shade, (label, estimates) in styles:
        value, low, high = np.array(estimates).T
        places = np.arange(len(names)) + shift
        ax.bar(places, value, 0.25, color=shade, label=label)
        ax.vlines(places, low, high, color="black", linewidth=1)
    ax.set_xticks(range(len(names)), names, fontsize=8)
    ax.set_ylabel(f"return over the run\n({scale})", fontsize=9)
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.supxlabel(note, fontsize=8, color="#555555")
    return figure


def headline(results: Results, default: str) -> Figure:
    """The default between a ring of its size and one ten times larger, on every trial."""
    arms = {
        "prioritized ring": RING,
        f"the default, {default}, in the same memory": default,
        "prioritized ring in 10x the memory": LARGE,
    }
    bars = {label: [score(results, [t], arm) for t in results] for label, arm in arms.items()}
    names = [textwrap.fill(trial, 11) for trial in results]
    note = "Interquartile means with 95% intervals."
    return three_bars(bars, _colour(default), names, "0 untrained, 1 good", note)


def curves(results: Results, arms: Sequence[str]) -> Figure:
    figure, axes = _panels(len(results), 3, (3.2, 2.6))
    for ax, (trial, cells) in zip(axes, results.items(), strict=True):
        for arm in (arm for arm in arms if arm in cells):
            returns, colour = cells[arm], _colour(arm)
            done = np.linspace(0, 100, returns.shape[1] + 1)[1:]
            band = np.quantile(
                resampled(returns, np.random.default_rng(0), 1000), [0.025, 0.975], 0
            )
            style = ("o" if len(done) < 8 else "") + ("--" if "10x" in arm else "-")
            ax.plot(done, iqm(returns), style, color=colour, label=arm)
            ax.fill_between(done, *band, color=colour, alpha=0.12, linewidth=0)
        ax.set_title(f"{trial} ({len(cells[RING])} seeds)", fontsize=10)
        ax.set_xlabel("% of the run", fontsize=8)
    figure.supylabel("return of the greedy policy", fontsize=9)
    entries = axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def differences(results: Results) -> Figure:
    """Every arm's lead over the prioritized ring. Filled marks are clear of zero."""
    figure, axes = _panels(len(results), 3, (3, 2.8))
    arms = [arm for arm in arms_of(results, list(results)[:1]) if arm != RING]
    for i, (ax, trial) in enumerate(zip(axes, results, strict=True)):
        for place, arm in enumerate(arms):
            if arm in results[trial]:
                lead, colour = score(results, [trial], arm, less=RING), _colour(arm)
                ax.hlines(place, lead.low, lead.high, color=colour)
                ax.plot(lead.value, place, "o", color=colour, mfc=colour if lead.sign else "white")
        ax.axvline(0, color=_colour(RING), linewidth=1)
        ax.set_yticks(range(len(arms)), arms if i % 3 == 0 else [""] * len(arms))
        ax.set_ylim(len(arms) - 0.5, -0.5)
        ax.set_title(trial, fontsize=10)
    figure.supxlabel("score, less the prioritized ring's", fontsize=9)
    return figure


def cliffwalk(cases: Mapping[str, Mapping[str, float]]) -> Figure:
    """From the figures of `benchmarks.cliffwalk`, by case and name."""
    figure, (ax,) = _panels(1, 1, (5, 3.2))
    rows = [2 ** (int(case.removeprefix("n = ")) + 1) - 2 for case in cases]
    for name, colour in [("uniform", "#999999"), ("prioritized", "#0072B2")]:
        median, fewest, most = (
            [figures[f"{name}: {which}"] for figures in cases.values()]
            for which in ("median", "fewest", "most")
        )
        ax.loglog(rows, median, "o-", color=colour, label=name)
        ax.fill_between(rows, fewest, most, color=colour, alpha=0.2, linewidth=0)
    ax.set(xlabel="transitions in the buffer", ylabel="updates to learn Q")
    ax.set_title("Blind Cliffwalk: the median and range of the seeds", fontsize=10)
    ax.legend(frameon=False)
    return figure
