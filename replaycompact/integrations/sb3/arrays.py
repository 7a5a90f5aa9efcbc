"""Stand-ins for SB3's `[slots, envs, ...]` arrays, which copy only the rows that are indexed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .uses import IN_PLACE_METHODS, Use

Read = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _ReadOnly:
    """Refuses writes with `refusal`, and computes as the plain array that it stands for."""

    refusal = "This copy of a buffer's rows is read-only."

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for target in (*options.get("out", ()), *inputs[: method == "at"]):
            if isinstance(target, _ReadOnly) and target.is_locked():
                raise ValueError(target.refusal)
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        if "where" in options:
            options["where"] = _plain(options["where"])
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def is_locked(self) -> bool:
        return True


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _ReadOnly) else value


class _Copy(_ReadOnly, np.ndarray):
    """Rows that are about to be written to. In SB3 they are a view, so that must not pass."""

    def __array_finalize__(self, source: Any) -> None:
        self.refusal = getattr(source, "refusal", self.refusal)

    def is_locked(self) -> bool:
        return not self.flags.writeable

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.is_locked():
            raise ValueError(self.refusal)
        super().__setitem__(index, value)


class Array(_ReadOnly, NDArrayOperatorsMixin):
    """Indexing reads those rows as they are now. Only an expression that does so gets one.

    Args:
        read: From flat slots and envs to a new `[rows, ...]` array of what they hold.
        refusal: The error for a write.
    """

    _written = False

    def __init__(self, read: Read, shape: tuple[int, ...], dtype: Any, refusal: str) -> None:
        self._read, self.shape, self.dtype, self.refusal = read, shape, np.dtype(dtype), refusal
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def given_to(self, use: Use) -> Any:
        """This stand-in if `use` looks into it at once, and otherwise a real array."""
        self._written = use.writes
        return self if use.lookups else self.whole()

    def whole(self) -> np.ndarray:
        rows: np.ndarray = self[:]
        rows.flags.writeable = False
        return rows

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(p) if isinstance(p, list | _ReadOnly) else p for p in parts)
        if parts and getattr(parts[0], "dtype", None) == np.bool_ and np.ndim(parts[0]) == 2:
            np.broadcast_to(0, self.shape[:2])[parts[0]]  # refuses a mask of another shape
            parts = (*parts[0].nonzero(), *parts[1:])
        # Read the slots that the first part names, and leave the rest of the index to NumPy.
        slots, first = self._slots_for(parts[0] if parts else Ellipsis)
        envs = np.arange(self.shape[1])
        rows = self._read(slots.repeat(len(envs)), np.tile(envs, len(slots)))
        within = (first, *parts[1:])
        found: Any = rows.reshape(len(slots), *self.shape[1:])[within]
        # As in NumPy, an index that holds an array gives a copy, which is the caller's to change.
        if not np.may_share_memory(found, rows):
            return found
        if self._written:
            found = found.view(_Copy)
            found.refusal = self.refusal
        found.flags.writeable = False
        return found

    def _slots_for(self, part: Any) -> tuple[np.ndarray, Any]:
        """The slots to read, and what takes the place of `part` among just those."""
        count = len(self)
        if isinstance(part, slice):
            return np.arange(*part.indices(count)), slice(None)
        if part is None or part is Ellipsis:
            return np.arange(count), part
        slots = np.asarray(part)
        if slots.dtype == np.bool_ and slots.ndim != 1:
            return np.arange(count), part
        if not slots.size:
            slots = slots.astype(np.int64)
        np.broadcast_to(0, (count,))[slots]  # NumPy's own errors for a bad index
        slots = slots.nonzero()[0] if slots.dtype == np.bool_ else slots.astype(np.int64) % count
        return slots.reshape(-1), np.arange(slots.size).reshape(slots.shape) if slots.ndim else 0

    def __setitem__(self, index: Any, value: Any) -> None:
        raise ValueError(self.refusal)

    def __getattr__(self, name: str) -> NoReturn:
        if name in IN_PLACE_METHODS:
            raise ValueError(self.refusal)
        raise AttributeError(name)


class Arrays:
    """The arrays of Dict observations. Looking one up reads no other."""

    def __init__(self, parts: dict[str, Array]) -> None:
        self._parts, self._use = parts, Use()

    def given_to(self, use: Use) -> Any:
        if not use.lookups:
            return {key: part.whole() for key, part in self._parts.items()}
        self._use = use._replace(lookups=use.lookups - 1)
        return self

    def __getitem__(self, key: str) -> Any:
        return self._parts[key].given_to(self._use)

    def __setitem__(self, key: str, value: Any) -> NoReturn:
        raise ValueError(next(iter(self._parts.values())).refusal)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The observations are a dict of arrays, which has no {name!r}.")
