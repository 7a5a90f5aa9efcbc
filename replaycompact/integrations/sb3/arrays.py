"""Stand-ins for SB3's `[slots, envs, ...]` arrays, which copy only the rows that are indexed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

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
    """What indexing gives. In SB3 it may be a view, so a write to it must not pass unnoticed."""

    def __array_finalize__(self, source: Any) -> None:
        self.refusal = getattr(source, "refusal", self.refusal)

    def is_locked(self) -> bool:
        return not self.flags.writeable

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.is_locked():
            raise ValueError(self.refusal)
        super().__setitem__(index, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Array(_ReadOnly, NDArrayOperatorsMixin):
    """Indexing reads those rows as they are now. Any other use reads all of them.

    Args:
        read: From flat slots and envs to a new `[rows, ...]` array of what they hold.
        refusal: The error for a write.
    """

    def __init__(self, read: Read, shape: tuple[int, ...], dtype: Any, refusal: str) -> None:
        self._read, self.shape, self.dtype, self.refusal = read, shape, np.dtype(dtype), refusal
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Code that was written for SB3's arrays asks `isinstance(array, np.ndarray)`."""
        return np.ndarray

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
        found = found.view(_Copy)
        found.refusal, found.flags.writeable = self.refusal, False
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

    def __iter__(self) -> Iterator[Any]:
        return (self[slot] for slot in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.asarray(self[:], dtype)
        return whole.copy() if copy else whole

    def __getattr__(self, name: str) -> Any:
        # NumPy would take `__array_interface__` for a pointer into a copy that is already gone.
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array of a replay buffer has no {name!r}.")
        if name in ("fill", "put", "sort", "partition", "resize"):
            raise ValueError(self.refusal)
        return getattr(np.asarray(self) if name in ("copy", "astype") else self[:], name)

    def __bool__(self) -> bool:
        return bool(self[:])

    def __reduce__(self) -> Any:
        return np.array(self).__reduce__()

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} array of a replay buffer's rows>"


class Arrays(dict[str, Array]):
    """The arrays of Dict observations."""

    def __setitem__(self, key: str, value: Any) -> NoReturn:
        raise ValueError(next(iter(self.values())).refusal)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
