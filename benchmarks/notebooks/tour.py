"""The tour's pictures. Each draws what the library really did."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib import colors, patches, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import replaycompact as rc

_FATES = {"stayed": "#9ECAE1", "moved": "#E69F00", "evicted": "#E5E5E5"}


def draws(buffer: rc.ReplayBuffer, batch: rc.Batch, *, alpha: float) -> Figure:
    """How often each transition was drawn, beside the share that its error is due, and weights."""
    keys = buffer.contents().key.sort().values
    errors, rows = buffer.priorities(keys).cpu(), torch.searchsorted(keys, batch.key).cpu()
    due, order = errors**alpha / (errors**alpha).sum() * len(rows), errors.argsort()
    weights = torch.full_like(errors, torch.nan).index_put_((rows,), batch.weight.cpu())

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.scatter(errors, rows.bincount(minlength=len(keys)), s=10, label="a transition")
    left.plot(errors[order], due[order], "k", linewidth=1, label=f"due: |error| ^ {alpha}")
    left.set(xlabel="|TD error|", ylabel=f"draws, of {len(rows):,}")
    left.legend(frameon=False)
    right.scatter(errors, weights, s=10)
    right.set(xlabel="|TD error|", ylabel="batch.weight", ylim=(0, 1.05))
    return figure


def moves(scores: Tensor, origins: Tensor, keep: int) -> Figure:
    """Lanes before and after a compaction, from `[envs, slots]` tensors that it has permuted.

    Args:
        origins: The slot that each row had before.
    """
    envs, slots = scores.shape
    figure, axes = pyplot.subplots(
        envs, figsize=(9, 1.35 * envs + 0.5), squeeze=False, layout="constrained"
    )
    for env, ax in enumerate(axes[:, 0]):
        for slot, (score, origin) in enumerate(
            zip(scores[env].tolist(), origins[env].tolist(), strict=True)
        ):
            fate = "evicted" if slot >= keep else "stayed" if origin == slot else "moved"
            _cell(ax, origin, 2, score, fate)
            _cell(ax, slot, 0, score, fate)
            if fate == "moved":
                arrow = {"arrowstyle": "->", "color": "#B87800", "shrinkA": 0, "shrinkB": 0}
                ax.annotate("", (slot, 0.45), (origin, 1.55), arrowprops=arrow)
        ax.axvline(keep - 0.5, color="black", linestyle="--", linewidth=1)
        ax.set(
            xlim=(-0.6, slots - 0.4),
            ylim=(-0.6, 2.6),
            xticks=[],
            ylabel=f"env {env}",
            frame_on=False,
        )
        ax.set_yticks([0, 2], ["after", "before"])
        ax.tick_params(length=0)
    axes[0, 0].set_title(f"Scores by slot. The best {keep} end up left of the line.", fontsize=11)
    handles = [patches.Patch(color=color, label=fate) for fate, color in _FATES.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _cell(ax: Axes, slot: int, height: int, score: float, fate: str) -> None:
    ax.add_patch(patches.Rectangle((slot - 0.45, height - 0.45), 0.9, 0.9, color=_FATES[fate]))
    ax.text(slot, height, f"{score:g}", ha="center", va="center_baseline", fontsize=9)


def lives(held: Mapping[str, list[Tensor]], errors: Tensor) -> Figure:
    """Each transition as a line, for as long as it was stored.

    Args:
        held: For each policy and each step, the steps at which the rows then stored were added.
        errors: The error of the row added at each step.
    """
    figure, axes = pyplot.subplots(
        1, len(held), figsize=(11, 3), sharey=True, squeeze=False, layout="constrained"
    )
    norm = colors.Normalize(0, float(errors.max()))
    for ax, (policy, steps) in zip(axes[0], held.items(), strict=True):
        picture = np.full((len(steps), len(steps)), np.nan)
        for step, rows in enumerate(steps):
            picture[rows.cpu().numpy(), step] = errors[rows].cpu().numpy()
        image = ax.imshow(picture, origin="lower", norm=norm, interpolation="nearest")
        ax.set_xlabel("step")
        ax.set_title(policy, fontsize=10)
    axes[0, 0].set_ylabel("step at which it was added")
    figure.colorbar(image, ax=axes[0], label="|TD error|", shrink=0.8)
    return figure
