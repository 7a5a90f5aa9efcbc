"""What the n-step kernels see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..kernels.journal import Journal
from ..kernels.state import Write


@dataclass(eq=False)
class Pending:
    """Each lane's steps that wait for their n-step return, in a ring of `n` cells."""

    envs: int
    n: int
    device: torch.device
    # uint8 `[envs, n, bytes]` for what a row takes from its first step, and `[envs, 1, bytes]`
    # for what it takes from its last. In memory they are time-major.
    held: Sequence[Tensor]
    rewards: Tensor  # float32 [envs, n]
    errors: Tensor  # int32 [envs, n], the bits of each step's error
    heads: Tensor  # int32 [envs], the oldest cell
    counts: Tensor  # int32 [envs]
    powers: Tensor  # float64 [n + 1], of gamma
    # The result of the last fold, each `[envs, n]`.
    returns: Tensor
    discounts: Tensor
    order: Tensor
    journal: Journal
    prepared: Any = None


class NStepKernels(Protocol):
    def fold(
        self, pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]
    ) -> None:
        """Queue a step, then finish the rows that have their horizon or whose episode ended.

        `ends` is the two flags, terminated and truncated. With no step, only they apply.
        """
