"""The attributes of SB3's buffers that other code reads, answered from the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from ...batch import Batch
from . import stock


class _Reading:
    """A read-only attribute, whose error says what to do instead."""

    def __init__(self, read: Callable[[Any], Any], remedy: str = "Use add() or reset().") -> None:
        self._read, self._remedy = read, remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        return self if buffer is None else self._read(buffer)

    def __set__(self, buffer: Any, value: Any) -> None:
        # SB3's constructor assigns the cursor the values that it already has.
        if not isinstance(value, int) or not np.array_equal(value, self._read(buffer)):
            raise AttributeError(
                f"{self._name} cannot be assigned, since it is read from buffer.store. "
                f"{self._remedy}"
            )


def _slots(buffer: Any) -> int:
    made = "_writer" in vars(buffer)
    return (buffer._current.capacity if made else buffer._capacity) // buffer.n_envs


def _array(field: Callable[[Batch], Any], space: int) -> _Reading:
    return _Reading(lambda b: stock.array_of(b._current, field, b._spaces[space]))


def _numbers(field: Callable[[Batch], Any]) -> _Reading:
    return _Reading(lambda b: stock.numbers_of(b._current, field))


class _Dones(np.ndarray):
    """Read-only, but for the write that `learn()` makes under `optimize_memory_usage`.

    SB3 marks the newest step as done because its `next_obs` is about to be overwritten. Here it is
    not, so the step keeps its bootstrap and only its episode is closed.
    """

    buffer: Any = None

    def __setitem__(self, index: Any, value: Any) -> None:
        b = self.buffer
        if b is not None and value is True and np.array_equal(index, (b.pos - 1) % len(self)):
            b._current.end_episodes()
        else:
            super().__setitem__(index, value)


def _dones(buffer: Any) -> np.ndarray:
    dones: Any = stock.numbers_of(buffer._current, lambda rows: rows.terminated | rows.truncated)
    if buffer.optimize_memory_usage:
        dones = dones.view(_Dones)
        dones.buffer = buffer
    return dones


class StockAttributes(ReplayBuffer):
    """Each array is a fresh copy of `[buffer_size, n_envs, ...]`, oldest first."""

    buffer_size: Any = _Reading(_slots, "Use buffer.store.resize().")
    pos: Any = _Reading(lambda b: b.size() % b.buffer_size)
    full: Any = _Reading(lambda b: b.size() == b.buffer_size)
    observations: Any = _array(lambda rows: rows.obs, space=0)
    next_observations: Any = _array(lambda rows: rows.next_obs, space=0)
    actions: Any = _array(lambda rows: rows.action, space=1)
    rewards: Any = _numbers(lambda rows: rows.reward)
    dones: Any = _Reading(_dones)
    timeouts: Any = _numbers(lambda rows: rows.truncated)
