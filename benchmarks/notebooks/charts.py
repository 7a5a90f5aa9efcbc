"""The throughput notebook's plots. A contender has one name and one colour in all of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..harness import Report, Timing
from ..harness.machine import describe, hardware
from .sweeps import Sweep, Times

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_STYLES = {
    "ours": ("replaycompact", "#0072B2"),
    "Cpprb": ("cpprb", "#E69F00"),
    "TorchRL": ("TorchRL", "#D55E00"),
    "Tianshou": ("Tianshou", "#009E73"),
    "Flashbax": ("flashbax", "#CC79A7"),
    "SB3": ("SB3 (no priorities)", "#888888"),
    "PlainTorch": ("plain torch", "#000000"),
    "discard": ("compact_, discard", "#0072B2"),
    "tail": ("compact_, tail", "#56B4E9"),
    "topk, gather": ("topk + gather", "#D55E00"),
    "topk": ("topk + index_select", "#E69F00"),
    "topk, preallocated": ("topk + index_select, staged", "#CC79A7"),
    "copy": ("plain copy (the floor)", "#888888"),
}
_ON_THE_HOST = ("Cpprb", "TorchRL", "Tianshou", "Flashbax", "SB3")
_AXES = {
    "envs": "envs",
    "rows": "capacity (rows)",
    "row_bytes": "row width (bytes)",
    "keep": "keep fraction",
    "batch": "batch",
}


def headline(report: Report, step: Times, compaction: Times, *, sizes: tuple[Any, Any]) -> Figure:
    """Both base cases side by side. `sizes` are those of the step and of the compaction."""
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 2.6), dpi=130, layout="constrained")
    _time_bars(left, report, step, "ours", f"Add + sample + update\n{_case(sizes[0])}")
    _time_bars(right, report, compaction, "discard", f"Compaction\n{_case(sizes[1])}")
    note = f"Median times; shorter is better. {hardware(describe(report.device))}."
    figure.supxlabel(note, fontsize=8, color="#555555")
    return figure


def sweep(report: Report, swept: Sweep, title: str) -> Figure:
    """Median time against each size, with the quartiles as a band."""
    figure, axes = pyplot.subplots(
        1, len(swept.times), figsize=(11, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for ax, (size, points) in zip(axes[0], swept.times.items(), strict=True):
        values = list(points)
        for name in _ordered(points[values[0]]):
            timings, style = [times[name] for times in points.values()], _line(report, name)
            ax.plot(values, [timing.median for timing in timings], marker="o", ms=3.5, **style)
            low, high = zip(*(timing.quartiles for timing in timings), strict=True)
            ax.fill_between(values, low, high, color=style["color"], alpha=0.15, linewidth=0)
        ax.set(xlabel=_AXES[size], xscale="linear" if size == "keep" else "log")
        ax.set_xticks(values, [_count(value) for value in values])
        _time_axis(ax)
    figure.suptitle(f"{title}. Unless swept: {_case(swept.base)}", fontsize=11)
    _legend(figure, axes[0, 0])
    return figure


def memory(
    report: Report,
    step: Mapping[str, int],
    compaction: Mapping[str, int],
    *,
    sizes: tuple[Any, Any],
) -> Figure:
    figure, axes = pyplot.subplots(1, 2, figsize=(11, 2.8), layout="constrained")
    titles = "Peak memory of a full buffer", "Peak memory of a compaction, beyond the data"
    for ax, peaks, title, size in zip(axes, (step, compaction), titles, sizes, strict=True):
        labels = {
            name: f"{peak / 1e6:,.{0 if peak > 1e7 else 1}f} MB" for name, peak in peaks.items()
        }
        _bars(ax, report, peaks, labels, f"{title}\n{_case(size)}")
    return figure


def tails(report: Report, times: Times, *, size: Mapping[str, float]) -> Figure:
    """Each contender's step times in order, on an axis that stretches the slowest few."""
    figure, ax = pyplot.subplots(figsize=(9, 3.8), layout="constrained")
    count = len(times["ours"].seconds)
    one_in = count / np.arange(count, 0, -1)
    for name in _ordered(times):
        ax.plot(
            one_in, sorted(times[name].seconds), marker="o", markevery=[-1], **_line(report, name)
        )
    ticks = {2: "median", 10: "90%", 100: "99%", 1000: "99.9%"}
    ticks = {at: label for at, label in ticks.items() if at < count / 1.5} | {count: "slowest"}
    ax.set(xscale="log", xlabel=f"percentile of {count:,} steps", xlim=(1, count * 1.3))
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_title(f"Time of a single step. {_case(size)}", fontsize=11)
    _time_axis(ax)
    _legend(figure, ax)
    return figure


def print_tails(report: Report, times: Times) -> None:
    print(
        f"{'':28}"
        + "".join(f"{name:>11}" for name in ("mean", "median", "99%", "99.9%", "slowest"))
    )
    for name in _ordered(times):
        seconds = np.array(times[name].seconds)
        row = seconds.mean(), *np.quantile(seconds, [0.5, 0.99, 0.999, 1])
        print(f"{_label(report, name):28}" + "".join(f"{_duration(each):>11}" for each in row))


def _time_bars(
    ax: Axes, report: Report, times: Mapping[str, Timing], ours: str, title: str
) -> None:
    medians = {name: timing.median for name, timing in times.items()}
    labels = {
        name: _duration(median) + ("" if name == ours else f"  ({median / medians[ours]:.1f}x)")
        for name, median in medians.items()
    }
    _bars(ax, report, medians, labels, title)


def _bars(
    ax: Axes, report: Report, values: Mapping[str, float], labels: Mapping[str, str], title: str
) -> None:
    names = sorted(values, key=values.__getitem__, reverse=True)
    bars = ax.barh(
        [_label(report, name) for name in names],
        [values[name] for name in names],
        color=[_STYLES[name][1] for name in names],
    )
    ax.bar_label(bars, [labels[name] for name in names], padding=4, fontsize=9)
    ax.margins(x=0.45)
    ax.set_title(title, fontsize=10, loc="left")
    ax.set_xticks([])
    ax.tick_params(length=0, labelsize=9)
    ax.spines[["top", "right", "bottom"]].set_visible(False)


def _time_axis(ax: Axes) -> None:
    ax.set_yscale("log")
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    ax.yaxis.set_major_formatter(lambda seconds, _: _duration(seconds))
    ax.minorticks_off()
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def _legend(figure: Figure, ax: Axes) -> None:
    entries = ax.get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=6, frameon=False, fontsize=9)


def _ordered(times: Times) -> list[str]:
    return [name for name in _STYLES if name in times]


def _label(report: Report, name: str) -> str:
    return _STYLES[name][0] + (", on the CPU" if report.on_gpu and name in _ON_THE_HOST else "")


def _line(report: Report, name: str) -> dict[str, Any]:
    return {
        "label": _label(report, name),
        "color": _STYLES[name][1],
        "linewidth": 2.5 if name in ("ours", "discard") else 1.3,
        "linestyle": "--" if name in ("SB3", "copy") else "-",
    }


def _case(size: Mapping[str, float]) -> str:
    last = f"batch {size['batch']:,}" if "batch" in size else f"keep {size['keep']:.0%}"
    return f"{size['rows']:,} rows of {size['row_bytes']:,} B, {size['envs']:,} envs, {last}"


def _count(value: float) -> str:
    return (
        f"{value / 1e6:.2g}M"
        if value >= 1e6
        else f"{value / 1e3:.0f}k"
        if value >= 1e4
        else f"{value:g}"
    )


def _duration(seconds: float) -> str:
    scale, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 9.995e-4 else (1e6, "µs")
    )
    return f"{seconds * scale:.3g} {unit}"
