"""Retention: which rows stay when a lane fills."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .base import checks
from .kernels.on_torch.compact import ages, by_lane, row_random_bits
from .kernels.state import MAGNITUDE, State


class Rows:
    """What a policy ranks by. Everything is `[envs, slots, ...]`, on the store's device.

    The fields (`rows.obs`, `rows.reward`, `rows.extras`, ...) are views of the store: read them,
    and never write to them. Empty slots hold leftovers, and their scores are ignored.
    """

    def __init__(self, state: State, fields: Mapping[str, Any]) -> None:
        self._state, self._fields = state, fields

    @cached_property
    def error(self) -> Tensor:
        """float32: the last |TD error|, or the one that an unmeasured row was given."""
        return (by_lane(self._state, self._state.errors) & MAGNITUDE).view(torch.float32)

    @cached_property
    def measured(self) -> Tensor:
        """bool: whether the error is the row's own."""
        return by_lane(self._state, self._state.errors) >= 0

    @cached_property
    def age(self) -> Tensor:
        """int64: the rows that its lane has taken since. The newest has 0."""
        return ages(self._state)

    @cached_property
    def random(self) -> Tensor:
        """float64 in [0, 1), fixed for the row's life."""
        return row_random_bits(self._state).double() / 2**32

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._fields:
            known = ", ".join(["error", "measured", "age", "random", *self._fields])
            raise AttributeError(f"rows has no {name!r}. It has {known}.")
        return self._fields[name]


class Retention(ABC):
    """A policy for what stays. Subclass it and define `score`.

    Args:
        fraction: The share of its slots that a lane is compacted to when one fills.
        recent: The share of the slots, at most `fraction`, that the newest rows always keep.

    They default to the class attributes of the same names.
    """

    fraction, recent = 0.75, 0.25

    def __init__(self, fraction: float | None = None, recent: float | None = None) -> None:
        fraction = self.fraction if fraction is None else fraction
        recent = self.recent if recent is None else recent
        self.fraction = checks.real("fraction", fraction, 0, 1)
        self.recent = checks.real("recent", recent, 0, 1)
        if self.fraction == 1:
            raise ValueError("fraction is 1, which would free no slot. Pass a smaller one.")
        if self.recent > self.fraction:
            raise ValueError(
                f"recent is {recent}, but only fraction={fraction} of the slots are kept. "
                f"Pass recent={fraction} or less."
            )

    @abstractmethod
    def score(self, rows: Rows) -> Tensor:
        """`[envs, slots]`, float or integer. High scores stay, the newer among equals; NaN goes."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(fraction={self.fraction}, recent={self.recent})"


class KeepTop(Retention):
    """Keep the largest |TD errors|. With `recent=0`, that is plain top-K."""

    def score(self, rows: Rows) -> Tensor:
        return rows.error


class KeepRandom(Retention):
    """Keep a uniform sample of the whole history: a reservoir."""

    def score(self, rows: Rows) -> Tensor:
        return rows.random


class KeepNewest(Retention):
    """The classic ring: each new row overwrites its lane's oldest, and nothing moves."""

    def __init__(self) -> None:
        super().__init__(0, 0)

    def score(self, rows: Rows) -> Tensor:
        return -rows.age

    def __repr__(self) -> str:
        return "KeepNewest()"


def default_retention() -> Retention:
    return KeepTop()


def check_retention(retention: object) -> Retention:
    if not isinstance(retention, Retention):
        raise TypeError(
            f"retention is {retention!r}. Pass rc.KeepTop(), rc.KeepRandom(), "
            "rc.KeepNewest() or an instance of your own subclass of rc.Retention."
        )
    return retention


def is_ring(retention: Retention) -> bool:
    return type(retention).score is KeepNewest.score
