"""The trajectories notebook's pictures. Each draws what the library really gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib import patches, pyplot
from matplotlib.figure import Figure
from torch import Tensor

import replaycompact as rc

_EVICTED, _STORED, _READ, _FIRST = "#EEEEEE", "#56B4E9", "#E69F00", "#A33A00"


class Strip(NamedTuple):
    """One line of a timeline: a buffer whose observations have a `step`, and steps read from it."""

    label: str
    buffer: rc.ReplayBuffer
    read: Tensor | Sequence[int] = ()


def timeline(strips: Sequence[Strip], errors: Tensor, ends: Tensor, first: str = "") -> Figure:
    """Every step that was added, under its error.

    Args:
        ends: Whether each step ended an episode.
        first: What to call the first step that was read, if it is to stand out.
    """
    heights = 0.7, 0.27 * len(strips)
    figure, (top, ax) = pyplot.subplots(
        2,
        figsize=(10, sum(heights) + 0.9),
        sharex=True,
        height_ratios=heights,
        layout="constrained",
    )
    steps = range(len(errors))
    top.bar(steps, errors.tolist(), color="#555555")
    top.set_yticks([float(errors.max()) / 2], ["|TD error|"])
    for line, strip in enumerate(strips):
        read = [int(step) for step in strip.read]
        colours = dict.fromkeys(strip.buffer.contents().obs["step"].tolist(), _STORED)
        colours |= dict.fromkeys(read, _READ) | dict.fromkeys(read[:1] if first else (), _FIRST)
        ax.bar(steps, 0.7, 0.85, line - 0.35, color=[colours.get(t, _EVICTED) for t in steps])
    ax.set(xlim=(-1, len(errors)), ylim=(len(strips) - 0.5, -0.5))
    ax.set_xlabel("step; a line ends each episode", fontsize=9)
    ax.set_yticks(range(len(strips)), [strip.label for strip in strips])
    for each in (top, ax):
        for end in ends.nonzero()[:, 0].tolist():
            each.axvline(end + 0.5, color="black", linewidth=0.8)
        each.set_frame_on(False)
        each.tick_params(length=0, labelsize=9)

    legend = {"evicted": _EVICTED, "stored": _STORED}
    if any(len(strip.read) for strip in strips):
        legend |= {first: _FIRST, "read with it": _READ} if first else {"read": _READ}
    handles = [patches.Patch(color=colour, label=name) for name, colour in legend.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=4, frameon=False, fontsize=9)
    return figure


def goals(buffer: rc.ReplayBuffer, batches: Mapping[str, rc.Batch], episode: Tensor) -> Figure:
    """For each strategy, the goals that one episode's middle transition was given.

    Args:
        episode: The keys of that episode's steps, in order.
    """
    figure, axes = pyplot.subplots(
        1, len(batches), figsize=(10, 3), squeeze=False, layout="constrained"
    )
    steps, middle = buffer.get(episode).to("cpu"), len(episode) // 2
    starts, stops = steps.obs["achieved_goal"], steps.next_obs["achieved_goal"]
    path = [starts[0].tolist(), *stops.tolist()]
    for ax, (strategy, batch) in zip(axes[0], batches.items(), strict=True):
        given = batch.obs["desired_goal"][batch.key == episode[middle]].cpu()
        ax.plot(*zip(*path, strict=True), ".-", color=_STORED, label="the stored episode")
        step = zip(*path[middle : middle + 2], strict=True)
        ax.plot(*step, color=_FIRST, linewidth=3, label="the transition")
        ax.scatter(*given.unique(dim=0).T, s=130, color=_READ, label="its new goals")
        ax.scatter(*steps.obs["desired_goal"][0], s=130, c="k", marker="*", label="its stored goal")
        ax.annotate("start", path[0], (0, 7), textcoords="offset points", ha="center", size=9)
        ax.set_title(f'strategy="{strategy}"', fontsize=10)
        ax.set(xticks=[], yticks=[])
        ax.margins(0.15)
    entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure
