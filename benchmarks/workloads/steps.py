"""A stream of made-up steps and TD errors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    """In the order that `ReplayBuffer.add` takes them."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor


@dataclass(frozen=True)
class Workload:
    rows: int
    envs: int
    batch: int
    state: int
    action: int
    device: torch.device

    @property
    def slots(self) -> int:
        return self.rows // self.envs

    @property
    def capacity(self) -> int:
        return self.slots * self.envs

    def transitions(self, *lead: int) -> Step:
        """Random fields of shape `[*lead, ...]`. One row in a hundred ends an episode."""
        shapes = [(self.state,), (self.action,), (), (self.state,), ()]
        *fields, luck = (torch.rand((*lead, *shape), device=self.device) for shape in shapes)
        return Step._make([*fields, luck < 0.01])

    def errors(self, *lead: int) -> Tensor:
        """Positive, since not every peer takes the magnitude itself."""
        return torch.randn(*lead, device=self.device).abs_().add_(1e-3)

    def steps(self) -> list[Step]:
        """A few steps to take in turn, so that making data is no part of the timing."""
        return [self.transitions(self.envs) for _ in range(4)]

    def updates(self) -> list[Tensor]:
        return [self.errors(self.batch) for _ in range(61)]

    def pieces(self, count: int, most: int = 2**16) -> list[int]:
        """`count`, split into parts that bound the memory needed to fill a buffer."""
        return [min(most, count - start) for start in range(0, count, most)]
