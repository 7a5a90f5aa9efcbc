"""The memory notebook's plots. Ours are the blue bars."""

from __future__ import annotations

from collections.abc import Mapping

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .memory import CPPRB, DEFAULT, EXTRA, RING, SB3, TIGHT, TORCHRL, Sizes

_COLOURS = {
    DEFAULT: "#0072B2",
    RING: "#56B4E9",
    TIGHT: "#A6D8F5",
    SB3: "#888888",
    CPPRB: "#E69F00",
    TORCHRL: "#D55E00",
    EXTRA: "#009E73",
}


def bars(panels: Mapping[str, Mapping[str, Sizes]]) -> Figure:
    """A panel for each title, with a group of bars for each setting."""
    lines = max(sum(len(sizes) + 1.5 for sizes in groups.values()) for groups in panels.values())
    size = 10, 0.19 * lines + 0.6
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=size, squeeze=False, layout="constrained"
    )
    for ax, (title, groups) in zip(axes[0], panels.items(), strict=True):
        _groups(ax, groups)
        ax.set_title(title, fontsize=11, loc="left")
    figure.supxlabel("Bytes for each transition held; shorter is better.", fontsize=9)
    return figure


def _groups(ax: Axes, groups: Mapping[str, Sizes]) -> None:
    line, ticks = 0.0, {}
    for setting, sizes in groups.items():
        ax.text(0, line, setting, fontsize=9, fontweight="bold", va="center")
        for name in (name for name in _COLOURS if name in sizes):
            ticks[line := line + 1] = name
            bar = ax.barh(line, sizes[name], color=_COLOURS[name])
            ax.bar_label(bar, [f"{sizes[name]:,.0f}"], padding=3, fontsize=8)
        line += 1.5
    ax.margins(x=0.12)
    ax.set(xticks=[], ylim=(line - 0.8, -0.8), frame_on=False)
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.tick_params(length=0, labelsize=8)


def by_game(games: Mapping[str, Sizes]) -> Figure:
    figure, ax = pyplot.subplots(figsize=(10, 3.6), layout="constrained")
    names = [name for name in _COLOURS if any(name in sizes for sizes in games.values())]
    width = 0.84 / len(names)
    for place, name in enumerate(names):
        shift = (place - (len(names) - 1) / 2) * width
        found = {at + shift: each[name] for at, each in enumerate(games.values()) if name in each}
        drawn = ax.bar(list(found), list(found.values()), width, color=_COLOURS[name], label=name)
        ax.bar_label(drawn, fmt="{:,.0f}", padding=2, fontsize=7)
    ax.set_title("Compressed: bytes for each transition held", fontsize=11, loc="left")
    ax.set(yticks=[], frame_on=False)
    ax.set_xticks(range(len(games)), list(games))
    ax.tick_params(length=0)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=9)
    return figure


def print_smallest(groups: Mapping[str, Sizes]) -> None:
    """For each group, the smallest peer, and ours as multiples of it."""
    ours = DEFAULT, RING, TIGHT
    for setting, sizes in groups.items():
        if peers := {name: size for name, size in sizes.items() if name not in ours and size}:
            best = min(peers, key=peers.__getitem__)
            ratios = "".join(
                f"  {name.split(', ')[-1]} {sizes[name] / peers[best]:.2f}x"
                for name in ours
                if name in sizes
            )
            print(f"  {setting:32}{best:>18} {peers[best]:6,.0f} B {ratios}")
