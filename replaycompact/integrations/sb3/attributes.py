"""The attributes of SB3's own buffers that other code reads, answered from the rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common import buffers

from ...buffer import ReplayBuffer
from . import stock


class _ReadOnly:
    """A property whose error, when it is assigned, says what to do instead."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        return self if buffer is None else self._read(buffer)

    def __set__(self, buffer: Any, value: Any) -> None:
        # SB3's constructor assigns `buffer_size`, `pos` and `full` the values that they have.
        if not isinstance(value, int) or not np.array_equal(value, self._read(buffer)):
            remedy = "buffer.store.resize()" if self._name == "buffer_size" else "add() or reset()"
            raise AttributeError(
                f"{self._name} cannot be assigned, since it is read from buffer.store. "
                f"Use {remedy}."
            )


class _Dones(np.ndarray):
    """Read-only, but for the write that `learn()` makes under `optimize_memory_usage`.

    SB3 marks the newest step as done because its `next_obs` is about to be overwritten. Here it is
    not, so the step keeps its bootstrap and only its episode is closed.
    """

    buffer: Any = None

    def __setitem__(self, index: Any, value: Any) -> None:
        b = self.buffer
        if b is not None and value is True and np.array_equal(index, (b.pos - 1) % len(self)):
            b.flush().end_episodes()
        else:
            super().__setitem__(index, value)


class StockAttributes(buffers.ReplayBuffer):
    """Each array is a fresh copy of `[buffer_size, n_envs, ...]`, oldest first."""

    # A subclass provides these.
    flush: Callable[[], ReplayBuffer]
    _slots: Callable[[], int]
    _spaces: tuple[Any, Any]  # of observations and actions

    def _array(self, field: str, space: Any) -> Any:
        return stock.array_of(self.flush(), lambda rows: getattr(rows, field), space)

    def _dones(self) -> np.ndarray:
        dones: Any = stock.numbers_of(self.flush(), lambda rows: rows.terminated | rows.truncated)
        if self.optimize_memory_usage:
            dones = dones.view(_Dones)
            dones.buffer = self
        return dones

    buffer_size: Any = _ReadOnly(lambda self: self._slots())
    pos: Any = _ReadOnly(lambda self: self.size() % self.buffer_size)
    full: Any = _ReadOnly(lambda self: self.size() == self.buffer_size)
    observations: Any = _ReadOnly(lambda self: self._array("obs", self._spaces[0]))
    next_observations: Any = _ReadOnly(lambda self: self._array("next_obs", self._spaces[0]))
    actions: Any = _ReadOnly(lambda self: self._array("action", self._spaces[1]))
    rewards: Any = _ReadOnly(lambda self: stock.numbers_of(self.flush(), lambda r: r.reward))
    dones: Any = _ReadOnly(_dones)
    timeouts: Any = _ReadOnly(lambda self: stock.numbers_of(self.flush(), lambda r: r.truncated))
