"""Ranking the rows of an episode together, so that a compaction keeps or evicts them together."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.on_torch.compact import by_lane
from ..kernels.on_torch.runs import best_of_groups
from ..kernels.state import State
from .layout import Layout

# An adapter that flattens nested data names each field by its whole path.
_END_FLAG = re.compile(r"\b(terminated|truncated|done)\W*$")


def of_episodes(state: State, scores: Tensor, flags: Sequence[Tensor], *, held: bool) -> Tensor:
    """Give each row the score of its episode, or of as much of it as has no gap.

    Args:
        flags: The `end_flags` of every row, each `[envs, slots, ...]`.
        held: Whether the rows come from a collector.
    """
    serials, slots = (by_lane(state, state.keys) // state.envs).sort()
    ends = torch.cat([flag.reshape(*slots.shape, -1).bool() for flag in flags], 2).any(2)
    ends = ends.gather(1, slots)
    after_end = ends.roll(1, 1)
    if held and flags[0].ndim == 2:
        # Several n-step rows carry each end, so only a row without one surely begins an episode.
        after_end &= ~ends
    after_gap = (serials != serials.roll(1, 1) + 1) | (serials == 0)
    return best_of_groups(state, scores, slots, after_end | after_gap)


def end_flags(layout: Layout) -> list[str]:
    """The fields that say where an episode ends. Rows without any are refused."""
    names = [name for name in layout.fields if _END_FLAG.search(name)]
    if not names:
        raise ValueError(
            f"retention has run='episode', but the rows have only {', '.join(layout.fields)}. "
            "Add rows with a terminated, truncated or done flag, or pass a number of rows as run."
        )
    return names
