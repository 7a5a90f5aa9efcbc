"""A picture of what retention has kept: each row's age against its priority."""

from __future__ import annotations

import math

import numpy as np

from ..base import optional
from ..store import RowStore
from ..store.stats import ages_and_errors

optional.require("matplotlib", "plot")

from matplotlib import colors, pyplot, ticker  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402

# More dots than this hide one another, so they are counted in cells instead.
_MOST_DOTS = 2000
_AGE_CELLS, _ERROR_CELLS = 100, 60


def plot(store: RowStore, ax: Axes | None) -> Axes:
    if not isinstance(ax, Axes | None):
        raise TypeError(f"ax is a {type(ax).__name__}. Pass one matplotlib Axes, or None.")
    with store.lock:
        store.recover()
        ages, errors, measured = (part.cpu().numpy() for part in ages_and_errors(store.state))
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(
        title=f"{len(ages):,} of {store.state.capacity:,} rows, {store.retention}",
        xlabel="age (rows that the env has added since)",
        ylabel="priority (|TD error|)",
        yscale="log",
    )
    ax.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    if not len(ages):
        return ax

    # A log axis has no place for 0, and a few tiny errors would squeeze all the rest.
    positive = errors[errors > 0]
    floor = float(np.quantile(positive, 0.001, method="lower")) if len(positive) else 1e-9
    if low := np.count_nonzero(errors < floor):
        floor /= 2
        ax.axhline(floor, color="gray", linestyle=":", label=f"{low:,} at or near 0, drawn here")
    errors = np.maximum(errors.astype(np.float64), floor)
    ax.set_ylim(floor / 1.5, errors.max() * 1.5)

    # Cells a whole number of steps wide, or some would cover one more age and show as stripes.
    width = math.ceil((int(ages.max()) + 1) / _AGE_CELLS)
    if np.count_nonzero(measured) > _MOST_DOTS:
        _density(ax, ages[measured], errors[measured], width)
    elif measured.any():
        ax.scatter(ages[measured], errors[measured], s=10, alpha=0.6, label="measured")
    if not measured.all():
        _unmeasured(ax, ages[~measured], errors[~measured], width)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="lower right")
    return ax


def _density(ax: Axes, ages: np.ndarray, errors: np.ndarray, width: int) -> None:
    age_edges = np.arange(ages.max() // width + 2) * width - 0.5
    error_edges = np.geomspace(*ax.get_ylim(), _ERROR_CELLS + 1)
    counts = np.histogram2d(ages, errors, (age_edges, error_edges))[0]
    norm = colors.LogNorm(1, max(counts.max(), 10))
    mesh = ax.pcolormesh(age_edges, error_edges, counts.T, norm=norm, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="measured rows in a cell")


def _unmeasured(ax: Axes, ages: np.ndarray, errors: np.ndarray, width: int) -> None:
    """Rows that only inherited their priority, with one mark for all that would overlap."""
    level = np.digitize(errors, np.geomspace(*ax.get_ylim(), _ERROR_CELLS + 1))
    marks = np.unique(ages // width * (_ERROR_CELLS + 2) + level, return_index=True)[1]
    label = f"{len(ages):,} unmeasured"
    ax.scatter(ages[marks], errors[marks], s=14, marker="x", color="tab:red", label=label)
