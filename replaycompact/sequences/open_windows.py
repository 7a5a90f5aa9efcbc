"""What the window kernels see: each lane's unfinished window, and the step that joins it.

A lane builds its window in one of two *sides*. The next window begins in the other, so the
overlap is copied between places that are apart, and one step can finish a window in each.

`append` does this in each lane that is not masked, and clears `order` in the rest:

1. If an episode is open and `step.obs` is not its last `next_obs`, the episode was abandoned. A
   window with steps that are not yet stored is finished, as truncated.
2. With no episode open, an empty window begins. After a full one, the next begins with its overlap.
3. The step is written. The window is finished if it is now full or the episode has ended.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..kernels.journal import Journal


class Track(NamedTuple):
    """One column of a window, in bytes."""

    offset: int  # in the window's row
    size: int  # of one step's entry
    ring_offset: int = 0  # for a recurrent state, its offset in an entry of `OpenWindows.states`


class Step(NamedTuple):
    """`[envs, ...]` sources, one for each track, with any stride from env to env."""

    obs: Sequence[Tensor]
    next_obs: Sequence[Tensor]
    entries: Sequence[Tensor]  # `OpenWindows.discounts` is among them
    state: Sequence[Tensor]
    terminated: Tensor  # this and the rest are contiguous
    truncated: Tensor
    mask: Tensor | None


@dataclass(eq=False)
class OpenWindows:
    envs: int
    length: int
    overlap: int
    gamma: float
    obs: Sequence[Track]  # of `length + 1` entries
    entries: Sequence[Track]  # of `length`: action, reward and all else that each step has
    state: Sequence[Track]  # of one
    truncated_offset: int  # of these two columns in a row
    start_offset: int
    rows: Tensor  # uint8 [envs, 2, bytes]: the two sides, each laid out as a stored row
    # uint8 [envs, entries, bytes]: a ring of recurrent states. A window begins with its overlap, so
    # the state of its first step came some steps earlier, and waits here.
    states: Tensor
    # Each int64 [envs].
    sides: Tensor  # 0 or 1: the side that is being filled
    fills: Tensor  # steps in the window, and 0 if no episode is open
    starts: Tensor  # the episode's steps before the window
    breaks: Tensor  # episodes found to be abandoned
    # The results of the last call.
    discounts: Tensor  # float32 [envs]
    order: Tensor  # int32 [envs, 2], as `Write.order`
    # int64 [envs, 2], from Triton's first launch to its second: the step's place in its window, or
    # -1 if it is masked; and `2 * calls`, plus 1 if the step begins a window.
    cursors: Tensor
    journal: Journal
    calls: int  # of `append`, on Triton
    prepared: Any = None  # whatever the back end derives from the above


class WindowKernels(Protocol):
    def append(self, windows: OpenWindows, step: Step) -> None:
        """Add a step to each lane's window, and mark the finished ones in `windows.order`."""
