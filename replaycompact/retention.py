"""Retention: which transitions stay when a buffer is full."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from .base import checks
from .kernels.on_torch.compact import ages, by_lane, row_random_bits
from .kernels.state import MAGNITUDE, State

Run = int | Literal["episode"] | None
_OPTIONS = "fraction", "recent", "run", "half_life"


class Rows:
    """What a policy ranks by. Everything is `[envs, slots, ...]`, on the store's device.

    The fields (`rows.obs`, `rows.reward`, `rows.extras`, ...) are views of the store, in their
    stored dtypes: never write to them. Empty slots hold leftovers, whose scores are ignored.
    """

    def __init__(self, state: State, fields: Mapping[str, Any]) -> None:
        self._state, self._fields = state, fields

    @cached_property
    def key(self) -> Tensor:
        """int64: the row's key, as in `batch.key`, and -1 in an empty slot."""
        return by_lane(self._state, self._state.keys).clone()

    @cached_property
    def error(self) -> Tensor:
        """float32: the last |TD error|, or the one that an unmeasured row was given."""
        self._state.ranked_by_error = True
        return (by_lane(self._state, self._state.errors) & MAGNITUDE).view(torch.float32)

    @cached_property
    def measured(self) -> Tensor:
        """bool: whether the error is the row's own."""
        self._state.ranked_by_error = True
        return by_lane(self._state, self._state.errors) >= 0

    @cached_property
    def age(self) -> Tensor:
        """int64: the rows that its env has added since. The newest has 0."""
        return ages(self._state)

    @cached_property
    def random(self) -> Tensor:
        """float64 in [0, 1), fixed for the row's life."""
        return row_random_bits(self._state).double() / 2**32

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._fields:
            known = ", ".join(["key", "error", "measured", "age", "random", *self._fields])
            raise AttributeError(f"rows has no {name!r}. It has {known}.")
        return self._fields[name]


class Retention(ABC):
    """A policy for what stays. Subclass it and define `score`.

    When any env's share of the buffer is full, every env is compacted. A setting that you assign
    later takes effect at the next compaction.

    Args:
        fraction: The share of its capacity that a full buffer is compacted to, under 1.
        recent: The share of the capacity, at most `fraction`, that the newest rows always keep.
        run: Keep or evict an env's consecutive rows together: this many, counted off from its
            first row, or each `"episode"`.

    `fraction` and `recent` default to the class attributes of the same names, 0.75 and 0.25.
    """

    fraction, recent = 0.75, 0.25
    run: Run = None
    run_passed = False

    def __init__(
        self, fraction: float | None = None, recent: float | None = None, *, run: Run = None
    ) -> None:
        self.fraction, self.recent = _checked_shares(
            self.fraction if fraction is None else fraction,
            self.recent if recent is None else recent,
        )
        if run is not None:
            self.run, self.run_passed = _checked_run(run), True

    def __setattr__(self, name: str, value: Any) -> None:
        """A new setting takes effect at the next compaction, so a bad one is refused now."""
        if name in _OPTIONS and value and type(self) in (KeepNewest, KeepAll):
            raise AttributeError(
                f"{name} cannot be set to {value!r}, since {self!r} ranks no rows. Make the buffer "
                "with retention=rc.KeepTop(...) or rc.KeepRandom(...)."
            )
        if name == "fraction":
            value, _ = _checked_shares(value, 0)
        elif name == "recent":
            value = checks.real(name, value, 0, 1)
        elif name == "run" and value is not None and _takes_run(self):
            value = _checked_run(value)
        elif name == "half_life" and value is not None and _takes_half_life(self):
            value = _checked_half_life(value)
        super().__setattr__(name, value)

    @abstractmethod
    def score(self, rows: Rows) -> Tensor:
        """A score for each row, as `[envs, slots]`, float or integer.

        High scores stay, the newer among equals, and NaN goes. Scores of 64 bits cost a sort.
        """

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in options_of(self).items())
        return f"{type(self).__name__}({options})"


class _Fading(Retention):
    """A policy that takes `half_life`."""

    half_life: float | None = None
    half_life_passed = False

    def __init__(
        self,
        fraction: float | None = None,
        recent: float | None = None,
        *,
        run: Run = None,
        half_life: float | None = None,
    ) -> None:
        super().__init__(fraction, recent, run=run)
        if half_life is not None:
            self.half_life, self.half_life_passed = _checked_half_life(half_life), True


class KeepTop(_Fading):
    """Keep the largest |TD errors|. With `recent=0`, that is plain top-K.

    Args:
        fraction: The share of its capacity that a full buffer is compacted to; 0.75 by default.
        recent: The share, at most `fraction`, that the newest rows always keep; 0.25 by default.
        run: Keep or evict this many consecutive rows together, or each `"episode"`.
        half_life: A row's error counts half as much for every so many capacities of newer rows.
            None by default, though a buffer that is given no `retention` has 1. Sampling
            priorities do not fade. A subclass gets the faded errors from `super().score(rows)`
            if it was passed `half_life=`.
    """

    def score(self, rows: Rows) -> Tensor:
        half_life = half_life_of(self)
        return rows.error if half_life is None else _faded(rows.error, rows, half_life)


class KeepRandom(_Fading):
    """Keep a uniform sample of the whole history: a reservoir.

    Args:
        fraction: The share of its capacity that a full buffer is compacted to; 0.75 by default.
        recent: The share, at most `fraction`, that the newest rows always keep; 0.25 by default.
        run: Keep or evict this many consecutive rows together, or each `"episode"`.
        half_life: A row's chance to be kept halves for every so many capacities of newer rows.
    """

    def score(self, rows: Rows) -> Tensor:
        half_life = half_life_of(self)
        # `weight / uniform` passes any threshold with a chance that is proportional to the weight.
        return rows.random if half_life is None else _faded(1 / (1 - rows.random), rows, half_life)


class KeepNewest(Retention):
    """The classic ring: each new row overwrites its env's oldest, and nothing moves.

    It never compacts by itself. It ranks nothing, so a subclass that only changes `score` is
    refused.
    """

    def __init__(self) -> None:
        super().__init__(0, 0)

    def score(self, rows: Rows) -> Tensor:
        return -rows.age

    def __repr__(self) -> str:
        return "KeepNewest()"


class KeepAll(Retention):
    """Never evict. A write that would overfill any env raises `ValueError` and stores nothing.

    Call `resize`, and write it again. A `compact`, `resize` or `reserve` that would cost a row
    raises too, and so does a step whose shared frames have no room. `compact(0)` still empties the
    buffer.

    A step that only waits for its n-step return or its window is taken, and the call that would
    store its row is the one refused. A subclass that changes `score` is refused.
    """

    def __init__(self) -> None:
        super().__init__(0, 0)

    def score(self, rows: Rows) -> Tensor:
        raise TypeError("KeepAll() evicts no row, so it ranks none.")

    def __repr__(self) -> str:
        return "KeepAll()"


def default_retention(*, run: Run = None) -> Retention:
    """What a buffer gets when it is given none. `run` is for one that needs consecutive rows."""
    return KeepTop(run=run, half_life=1)


def is_ring(retention: Retention) -> bool:
    return type(retention).score is KeepNewest.score


def reads_errors(retention: Retention, state: State) -> bool:
    """Whether it ranks these rows by their errors. A user's own shows that at a compaction."""
    return getattr(retention.score, "__func__", None) is KeepTop.score or state.ranked_by_error


def run_of(retention: Retention) -> Run:
    return retention.run if _takes_run(retention) else None


def half_life_of(retention: object) -> float | None:
    return getattr(retention, "half_life", None) if _takes_half_life(retention) else None


# A subclass with a score of its own may have attributes by these names for its own purposes, so
# they count only if they were passed to `__init__`.


def _takes_run(retention: Retention) -> bool:
    return retention.run_passed or type(retention).score in (KeepTop.score, KeepRandom.score)


def _takes_half_life(retention: object) -> bool:
    if not isinstance(retention, _Fading):
        return False
    return retention.half_life_passed or type(retention).score in (KeepTop.score, KeepRandom.score)


def options_of(retention: Retention) -> dict[str, Any]:
    """Its settings by argument name, without those that are None."""
    options: dict[str, Any] = {name: getattr(retention, name) for name in ("fraction", "recent")}
    options |= {
        "run": run_of(retention),
        "half_life": half_life_of(retention),
    }
    return {name: value for name, value in options.items() if value is not None}


def check_retention(retention: object) -> Retention:
    """Its settings are checked again, since a subclass may set them without `__init__`."""
    if not isinstance(retention, Retention):
        raise TypeError(
            f"retention is {retention!r}. Pass rc.KeepTop(), rc.KeepRandom(), "
            "rc.KeepNewest() or an instance of your own subclass of rc.Retention."
        )
    if not {"fraction", "recent"} <= set(vars(retention)):  # or `__setattr__` has checked them
        _checked_shares(retention.fraction, retention.recent)
    if (run := run_of(retention)) is not None:
        _checked_run(run)
    if (half_life := half_life_of(retention)) is not None:
        _checked_half_life(half_life)
    for kind in (KeepNewest, KeepAll):
        own_score = getattr(retention.score, "__func__", None) is not kind.score
        # One that has given itself a `fraction` compacts like any other policy.
        compacts = kind is KeepNewest and retention.fraction > 0 and not is_ring(retention)
        if isinstance(retention, kind) and own_score and not compacts:
            raise TypeError(
                f"retention is a {type(retention).__name__} with a score of its own, but "
                f"{kind.__name__} never ranks its rows. Subclass rc.Retention to rank them, or "
                "leave score as it is."
            )
    return retention


def _faded(score: Tensor, rows: Rows, half_life: float) -> Tensor:
    halvings = rows.age.double() / (half_life * score.shape[1])
    return (score * torch.exp2(-halvings)).to(score.dtype)


def _checked_shares(fraction: Any, recent: Any) -> tuple[float, float]:
    shares = checks.real("fraction", fraction, 0, 1), checks.real("recent", recent, 0, 1)
    if shares[0] == 1:
        raise ValueError(
            "fraction is 1, which would free no slot. Pass a smaller one, or use rc.KeepAll()."
        )
    if shares[1] > shares[0]:
        raise ValueError(
            f"recent is {recent}, but only fraction={fraction} of the slots are kept. "
            f"Pass recent={fraction} or less."
        )
    return shares


def _checked_run(run: Any) -> Run:
    if not isinstance(run, str):
        return checks.integer("run", run, 1, 2**31, ", or 'episode'")
    if run != "episode":
        raise ValueError(f"run is {run!r}. Pass a number of rows, or 'episode'.")
    return "episode"


def _checked_half_life(half_life: Any) -> float:
    if not (capacities := checks.real("half_life", half_life, 0)):
        raise ValueError("half_life is 0. Pass a number of capacities above 0, or None.")
    return capacities
