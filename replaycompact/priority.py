"""Priorities: how a TD error becomes a transition's *mass*, to which its draws are proportional."""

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
    """Draw in proportion to (|error| + eps)^alpha, with importance weights (Schaul et al., 2016).

    A transition that is drawn with probability p has the weight (least p / p)^beta, so no weight
    is above 1. If every priority is 0, draws are uniform.

    Args:
        alpha: How strongly errors count. With 0, draws are uniform.
        beta: How far the weights undo the bias of the draws, from 0 to 1. To anneal it, assign
            `buffer.beta`.
        eps: Added to each |error|, so that a transition with no error can still be drawn.
        normalize: Whether the least p is that of the `"batch"`, or the least positive one in the
            `"buffer"`.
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
    """Draw in proportion to max(|error|, floor)^alpha, with unit weights (Fujimoto et al., 2020).

    It is meant for a Huber loss.

    Args:
        alpha: How strongly errors count. With 0, draws are uniform.
        floor: Smaller errors count as this much. Use the Huber loss's threshold.
    """

    alpha: float = 0.4
    floor: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.real("alpha", self.alpha, 0))
        object.__setattr__(self, "floor", checks.real("floor", self.floor, 0))

    def params(self) -> PriorityParams:
        return PriorityParams(self.alpha, floor=self.floor)


@dataclass(frozen=True)
class Uniform:
    """Equal chances and unit weights. Errors are still recorded, for retention to rank by."""

    def params(self) -> PriorityParams:
        return PriorityParams(alpha=0.0)


Priority = Proportional | LossAdjusted | Uniform


def check_priority(priority: object) -> Priority:
    if not isinstance(priority, Priority):
        raise TypeError(
            f"priority is {priority!r}. Pass rc.Proportional(), rc.LossAdjusted() or rc.Uniform()."
        )
    return priority
