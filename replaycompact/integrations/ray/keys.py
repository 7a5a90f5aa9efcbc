"""Keys that name one row for ever, although a restart takes its shard's store back in time.

A key is `serial * num_shards + shard`. A shard's serials only rise: a restart goes on after the
last one that any of its lives gave out, so restarts use up nothing. A load cannot know that one,
and skips to a new *era*.
"""

from __future__ import annotations

import numpy as np

ERA = 2**44


def eras(num_shards: int) -> int:
    return 2**63 // num_shards // ERA


class Keys:
    """Translates between a shard's keys and its store's, which count the rows of one lane.

    Args:
        runs: For each life whose rows the store may hold, its first store key and first serial.
    """

    def __init__(self, shard: int, num_shards: int, runs: list[tuple[int, int]]) -> None:
        self._shard, self._count, self.runs = shard, num_shards, runs
        self._starts, self._serials = np.array(runs, np.int64).T
        self._stops = np.append(self._starts[1:], np.iinfo(np.int64).max)

    def outer(self, inner: np.ndarray) -> np.ndarray:
        run = self._starts.searchsorted(inner, "right") - 1
        return (inner + (self._serials - self._starts)[run]) * self._count + self._shard

    def inner(self, outer: np.ndarray) -> np.ndarray:
        """The store's keys, with -1 for rows that a restart lost."""
        serial = outer // self._count
        run = self._serials.searchsorted(serial, "right") - 1
        inner = serial - (self._serials - self._starts)[run]
        return np.where((run >= 0) & (inner < self._stops[run]), inner, -1)

    def since(self, serial: int, added: int) -> int:
        """How many of the store's `added` rows have this serial or a later one."""
        lengths = np.minimum(self._stops, added) - self._starts
        return int((self._serials + lengths - serial).clip(0, lengths).sum())
