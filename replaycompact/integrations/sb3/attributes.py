"""The attributes of SB3's own buffers that other code reads, answered from the rows."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

from ...batch import Batch
from ...buffer import ReplayBuffer
from . import stock
from .arrays import Array, Arrays
from .places import Places
from .uses import use_at

_CHUNK_BYTES = 1 << 26


def _refusal(name: str, field: str) -> str:
    return (
        f"{name} is read-only, since it is copied from buffer.store. To change rows, call "
        f"buffer.store.update(buffer.row_keys[index], {field}=values)."
    )


class ReadOnly:
    """A property whose error, when it is assigned, says what to do instead."""

    def __init__(self, read: Callable[[Any], Any], remedy: str = "add() or reset()") -> None:
        self._read, self._remedy = read, remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        value = self._read(buffer)
        if not isinstance(value, Array | Arrays):
            return value
        caller = sys._getframe(1)  # noqa: SLF001
        return value.given_to(use_at(caller.f_code, caller.f_lasti, self._name))

    def __set__(self, buffer: Any, value: Any) -> None:
        # SB3's constructor assigns `buffer_size`, `pos` and `full` the values that they have.
        now = self._read(buffer) if isinstance(value, int) else None
        if not isinstance(now, int | np.ndarray) or not np.array_equal(value, now):
            raise AttributeError(
                f"{self._name} cannot be assigned, since it is read from buffer.store. "
                f"Use {self._remedy}."
            )


class Fixed:
    """A setting that the rows are built from, so that a later change would do nothing.

    Args:
        until: The attribute whose presence fixes it.
    """

    def __init__(self, until: str, remedy: str) -> None:
        self._until, self._remedy = until, remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        if self._name not in vars(buffer):
            raise AttributeError(f"The buffer has no {self._name}. See buffer.store.")
        return vars(buffer)[self._name]

    def __set__(self, buffer: Any, value: Any) -> None:
        if self._refuses(buffer, value):
            raise AttributeError(
                f"Assigning {self._name} = {value!r} would have no effect. {self._remedy}"
            )
        vars(buffer)[self._name] = value

    def _refuses(self, buffer: Any, value: Any) -> bool:
        return self._until in vars(buffer) and value != vars(buffer)[self._name]


class Elsewhere(Fixed):
    """An option that the buffer only passes on. A user's subclass may have the name for its own."""

    def __init__(self, remedy: str) -> None:
        super().__init__("", remedy)

    def _refuses(self, buffer: Any, value: Any) -> bool:
        return type(buffer).__module__.startswith(f"{__package__}.")


class _ClosesEpisodes:
    """Read-only, but for the write that `learn()` makes under `optimize_memory_usage`.

    SB3 marks the newest step as done because its `next_obs` is about to be overwritten. Here it is
    not, so the step keeps its bootstrap and only its episode is closed.
    """

    buffer: Any = None

    def __setitem__(self, index: Any, value: Any) -> None:
        b = self.buffer
        closes = b is not None and b.optimize_memory_usage and value is True
        if closes and np.array_equal(index, (b.pos - 1) % b.buffer_size):
            b.flush().end_episodes()
        else:
            super().__setitem__(index, value)  # type: ignore[misc]


class _WholeDones(_ClosesEpisodes, np.ndarray):
    pass


class _Dones(_ClosesEpisodes, Array):
    def whole(self) -> np.ndarray:
        if not self.buffer.optimize_memory_usage:
            return super().whole()
        dones = super().whole().view(_WholeDones)
        dones.buffer = self.buffer
        return dones


class StockAttributes(buffers.ReplayBuffer):
    """Each array is `[buffer_size, n_envs, ...]`: an env's rows, oldest first, and then zeros.

    SB3's `full` promises two things: it stays true, and every slot then holds a row. So after a
    compaction, `buffer_size` and the arrays are as long as the rows that are left.
    """

    # A subclass provides these.
    flush: Callable[[], ReplayBuffer]
    _slots: Callable[[], int]  # for each env
    _steps_taken: Callable[[], int]  # by every env, since the last reset
    _spaces: tuple[Any, Any]  # of observations and actions

    _places: Places | None = None

    def _current_places(self) -> Places:
        replay = self.flush()
        if self._places is None:
            self._places = Places(replay)
        return self._places

    def _keys_at(self, slots: np.ndarray, envs: np.ndarray) -> np.ndarray:
        places = self._current_places()
        with places.store.lock:
            return places.keys(slots, envs)

    def _slots_of(self, keys: np.ndarray) -> np.ndarray:
        places = self._current_places()
        with places.store.lock:
            return places.slots(keys)

    def _read(
        self, field: str, entry: str | None, space: Any, slots: np.ndarray, envs: np.ndarray
    ) -> np.ndarray:
        replay, keys = self.flush(), self._keys_at(slots, envs)
        values = stock.zeros((len(keys),), space)
        stored = (keys >= 0).nonzero()[0]  # memory for the other slots stays untouched
        count = max(1, _CHUNK_BYTES // stock.row_bytes(replay))
        for start in range(0, len(stored), count):
            part = stored[start : start + count]
            found = getattr(replay.get(keys[part], fields=(field,)), field)
            values[part] = (found if entry is None else found[entry]).cpu().numpy()
        return values

    def _array(self, name: str, field: str, space: Any, entry: str | None = None) -> Any:
        if isinstance(space, spaces.Dict):
            return Arrays({key: self._array(name, field, part, key) for key, part in space.items()})
        shape, dtype = ((), np.float32) if space is None else (space.shape, space.dtype)
        read = partial(self._read, field, entry, space)
        return Array(read, (self.buffer_size, self.n_envs, *shape), dtype, _refusal(name, field))

    def _read_ends(self, timeouts: bool, slots: np.ndarray, envs: np.ndarray) -> np.ndarray:
        keys, following = self._keys_at(np.stack([slots, slots + 1]), envs)
        rows: Batch = self.flush().get(keys, fields=("terminated", "truncated"))
        terminated, truncated = rows.terminated.cpu().numpy(), rows.truncated.cpu().numpy()
        # Where the next step was evicted, the next slot is not this episode going on.
        truncated |= (following > keys + self.n_envs) & ~terminated
        return (truncated if timeouts else terminated | truncated).astype(np.float32)

    def _dones(self) -> Array:
        shape, refusal = (self.buffer_size, self.n_envs), _refusal("dones", "terminated")
        dones = _Dones(partial(self._read_ends, False), shape, np.float32, refusal)
        dones.buffer = self
        return dones

    def _timeouts(self) -> Array:
        shape, refusal = (self.buffer_size, self.n_envs), _refusal("timeouts", "truncated")
        return Array(partial(self._read_ends, True), shape, np.float32, refusal)

    def _row_keys(self) -> Array:
        refusal = "row_keys is read-only, since a row keeps its key for life."
        return Array(self._keys_at, (self.buffer_size, self.n_envs), np.int64, refusal)

    _UPDATE = "buffer.store.update()"
    buffer_size: Any = ReadOnly(
        lambda self: self.size() if self.full else self._slots(), "buffer.store.resize()"
    )
    pos: Any = ReadOnly(lambda self: self.size() % self._slots())
    full: Any = ReadOnly(lambda self: self.size() > 0 and self._steps_taken() >= self._slots())
    observations: Any = ReadOnly(
        lambda self: self._array("observations", "obs", self._spaces[0]), _UPDATE
    )
    next_observations: Any = ReadOnly(
        lambda self: self._array("next_observations", "next_obs", self._spaces[0]), _UPDATE
    )
    actions: Any = ReadOnly(lambda self: self._array("actions", "action", self._spaces[1]), _UPDATE)
    rewards: Any = ReadOnly(lambda self: self._array("rewards", "reward", None), _UPDATE)
    dones: Any = ReadOnly(_dones, _UPDATE)
    timeouts: Any = ReadOnly(_timeouts, _UPDATE)
    row_keys: Any = ReadOnly(_row_keys)
