"""Priorities: how a TD error becomes a sampling mass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .base import checks


class PriorityParams(NamedTuple):
    """mass = (max(|error|, floor) + eps)^alpha, and weight = (least mass / mass)^beta."""

    alpha: float
    eps: float = 0.0
    floor: float = 0.0
    beta: float = 0.0
    weighted: bool = False
    by_buffer: bool = False


@dataclass(frozen=True)
class Proportional:
    """Mass (|error| + eps)^alpha, with importance weights (Schaul et al., 2016).

    Weights are divided by the largest in the `"batch"`, or by that of the least positive mass
    in the `"buffer"`.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    normalize: Literal["batch", "buffer"] = "batch"

    def __post_init__(self) -> None:
        checks.one_of("normalize", self.normalize, ("batch", "buffer"))
        object.__setattr__(self, "alpha", checks.real("alpha", self.alpha, 0))
        object.__setattr__(self, "beta", checks.real("beta", self.beta, 0, 1))
        object.__setattr__(self, "eps", checks.real("eps", self.eps, 0))

    def params(self) -> PriorityParams:
        by_buffer = self.normalize == "buffer"
        return PriorityParams(
            self.alpha, self.eps, beta=self.beta, weighted=True, by_buffer=by_buffer
        )


@dataclass(frozen=True)
class LossAdjusted:
    """Mass max(|error|, floor)^alpha and unit weights, for a Huber loss (Fujimoto et al., 2020)."""

    alpha: float = 0.4
    floor: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.real("alpha", self.alpha, 0))
        object.__setattr__(self, "floor", checks.real("floor", self.floor, 0))

    def params(self) -> PriorityParams:
        return PriorityParams(self.alpha, floor=self.floor)


@dataclass(frozen=True)
class Uniform:
    """Equal masses and unit weights. Errors are still recorded, for retention to rank by."""

    def params(self) -> PriorityParams:
        return PriorityParams(alpha=0.0)


Priority = Proportional | LossAdjusted | Uniform


def check_priority(priority: object) -> Priority:
    if not isinstance(priority, Priority):
        raise TypeError(
            f"priority is {priority!r}. Pass rc.Proportional(), rc.LossAdjusted() or rc.Uniform()."
        )
    return priority
