"""What the n-step kernels see, and what each back end provides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.transitions import REWARD, TERMINATED, TRUNCATED
from ..kernels.journal import Journal
from ..kernels.state import Write

# Where the two flags are in `Pending.held`, counting from its end.
HELD_TERMINATED, HELD_TRUNCATED = TERMINATED - REWARD, TRUNCATED - REWARD


@dataclass(eq=False)
class Pending:
    """Each lane's steps that wait for their n-step return, in a ring of `n` cells."""

    envs: int
    n: int
    device: torch.device
    # One for each field before the reward. uint8 `[envs, n, bytes]` if a row takes it from its
    # first step, like `obs`, and `[envs, 1, bytes]` if from its last, like `next_obs`. In memory
    # the cell is the outer axis, so that one step of all envs is one block.
    held: Sequence[Tensor]
    rewards: Tensor  # float32 [envs, n]
    errors: Tensor  # int32 [envs, n], the bits of each step's float32 TD error
    heads: Tensor  # int32 [envs], the cell of the oldest waiting step
    counts: Tensor  # int32 [envs], how many steps wait
    powers: Tensor  # float64 [n + 1], gamma ** k
    # What the last `fold` finished, by cell: `[envs, n]` each.
    returns: Tensor
    discounts: Tensor
    order: Tensor  # as in `Write`: 1 for a lane's oldest finished row, and 0 for no row
    journal: Journal
    prepared: Any = None  # whatever the back end derives from the above


class RunPlan(NamedTuple):
    """What `fold` would do in a run of steps, with no field copied yet.

    Finished rows lie in `[envs, columns]`. Each step has columns of its own, enough for the most
    rows that it finishes in any lane. An *origin* says where a step's fields are: below `n` it is
    a cell of `Pending`, and `n + t` is step `t` of the run.
    """

    first_column: Tensor  # int64 [columns], the first column of the same step
    # `[envs, columns]` each.
    is_row: Tensor
    first: Tensor  # the origin of the row's first step
    last: Tensor  # and of its last
    returns: Tensor
    discounts: Tensor
    # `Pending` after the run.
    cells: Tensor  # [envs, n], the origin of what each cell holds
    newest: Tensor  # [envs, 1], the origin of the lane's last step
    heads: Tensor
    counts: Tensor


class NStepKernels(Protocol):
    def fold(
        self, pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]
    ) -> None:
        """Queue a step, then finish the rows that have all `n` rewards or whose episode ended.

        `ends` is the two flags, terminated and truncated. With no step, it only ends episodes.
        """

    def plan_run(
        self, pending: Pending, reward: Tensor, ends: Sequence[Tensor], mask: Tensor | None
    ) -> RunPlan:
        """Plan a `fold` of each step in turn, from contiguous `[envs, steps]`. Changes nothing."""

    def pick(self, pending: Pending, held: Tensor, source: Tensor, origins: Tensor) -> Tensor:
        """One field at a plan's `origins`, as uint8 `[*origins.shape, bytes]`.

        Args:
            held: The field in the cells, in the form of `Pending.held`.
            source: The field in the run, in the form of `Write.sources`.
        """
