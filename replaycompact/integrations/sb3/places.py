"""`Places`: which row stands at each `[slot, env]` of SB3's arrays."""

from __future__ import annotations

import numpy as np

from ...buffer import ReplayBuffer
from ...core.buffer import intake_of


class Places:
    """Each env's rows are numbered oldest first. Hold the store's lock during each call.

    Only an eviction leaves gaps among an env's keys. So they are sorted once after each, and those
    of later rows are counted back from the newest.
    """

    def __init__(self, replay: ReplayBuffer) -> None:
        self.store = intake_of(replay).store
        self._generation: int | None = None
        self._sorted = np.empty(0, np.int64)  # by env, and oldest first
        self._lengths = np.zeros(replay.num_envs, np.int64)  # of each env's part of those

    def keys(self, slots: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The key at each place, or -1 where there is no row."""
        lengths, newest = self._catch_up()
        keys = np.array(newest[envs] - (lengths[envs] - 1 - slots) * self.store.envs)
        old = slots < self._lengths[envs]
        starts = self._lengths.cumsum() - self._lengths
        keys[old] = self._sorted[(starts[envs] + slots)[old]]
        keys[slots >= lengths[envs]] = -1
        return keys

    def slots(self, keys: np.ndarray) -> np.ndarray:
        """The slot of each stored key, in its own env."""
        lengths, newest = self._catch_up()
        envs = keys % self.store.envs
        slots = lengths[envs] - 1 - (newest[envs] - keys) // self.store.envs
        stops = self._lengths.cumsum()
        for env in np.unique(envs):
            rows = (envs == env) & (slots < self._lengths[env])
            lane = self._sorted[stops[env] - self._lengths[env] : stops[env]]
            slots[rows] = lane.searchsorted(keys[rows])
        return slots

    def _catch_up(self) -> tuple[np.ndarray, np.ndarray]:
        """Each env's number of rows, and its newest key."""
        store = self.store
        newest = store.newest_keys().cpu().numpy()
        lengths = store.state.lengths.cpu().numpy()
        if self._generation != store.generation:
            self._generation = None
            if store.state.ring:
                self._lengths = np.zeros_like(lengths)
            else:
                self._sorted, self._lengths = store.stored_keys().cpu().numpy(), lengths.copy()
            self._generation = store.generation
        return lengths, newest
