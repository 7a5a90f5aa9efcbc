"""Checks of plain arguments, with errors that name the argument, its value and the remedy."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar


def integer(name: str, value: Any, low: int, high: float = math.inf, why: str = "") -> int:
    """`value` as an int in `[low, high]`. A whole float such as 1e6 will do."""
    if type(value) is not int:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
            raise TypeError(f"{name} is {value!r}. Pass a whole number.")
        value = math.floor(value)
    if not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} is {value}. Pass a number {wanted}{why}.")
    return value


def real(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """`value` as a finite float in `[low, high]`."""
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}. Pass a number.")
    if not (low <= float(value) <= high and math.isfinite(value)):
        wanted = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} is {value}. Pass a finite number {wanted}.")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass {' or '.join(map(repr, choices))}.")


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


_MADE_WITH = "Pass {} when you make the buffer"
_SETTINGS = {
    **dict.fromkeys(("alpha", "eps", "floor", "normalize"), _MADE_WITH.format("it in priority=")),
    **dict.fromkeys(("fraction", "recent", "half_life"), _MADE_WITH.format("it in retention=")),
    **dict.fromkeys(("n_step", "gamma"), _MADE_WITH.format("it") + ", or sample with rc.Returns"),
    **dict.fromkeys(
        ("num_envs", "priority", "storage_dtypes", "frames", "folder", "length", "overlap", "eta"),
        _MADE_WITH.format("it"),
    ),
    **dict.fromkeys(("device", "backend", "retention"), "Save the buffer, and pass it to load"),
    "capacity": "Call the buffer's resize",
    "seed": "Call the buffer's reseed",
    "beta": "Assign the buffer's own beta",
}


class FixedSettings:
    """Refuses `x.alpha = 0.5`, which Python would take as a new attribute that nothing reads."""

    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # this class's own, which are fixed too

    if not TYPE_CHECKING:  # where it would make every misspelt attribute pass

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _SETTINGS or name in self._ARGUMENTS:
                known = getattr(type(self), name, None)
                # A user's subclass may have attributes of its own by these names.
                ours = type(self).__module__.startswith("replaycompact.")
                if known.fset is None if isinstance(known, property) else ours:
                    kind, own = type(self).__name__, name in self._ARGUMENTS
                    remedy = f"Make a new {kind} with it" if own else _SETTINGS[name]
                    raise AttributeError(f"{name} of a {kind} cannot be assigned. {remedy}.")
            super().__setattr__(name, value)
