"""`Infos`: each row's `info` dict, by key, for as long as the row is stored."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np

from ...buffer import ReplayBuffer
from ...core.buffer import intake_of


class Infos:
    def __init__(self) -> None:
        self._by_key: dict[int, dict[str, Any]] = {}
        self._generation: int | None = None  # the store's, when all keys were last checked

    def __len__(self) -> int:
        return len(self._by_key)

    def expect(self, replay: ReplayBuffer, infos: Any) -> None:
        """Copy the dicts of the step that is about to be added."""
        if not isinstance(infos, list | tuple | np.ndarray) or len(infos) != replay.num_envs:
            size = f" of {len(infos)}" if hasattr(infos, "__len__") else ""
            raise ValueError(
                f"infos is a {type(infos).__name__}{size}, and copy_info_dict is on. Pass a list "
                f"of {replay.num_envs}, with a dict for each env."
            )
        self._by_key.update(zip(_next_keys(replay).tolist(), deepcopy(infos), strict=True))

    def adopt(self, replay: ReplayBuffer, infos: np.ndarray) -> None:
        """Copy the `[steps, envs]` dicts of the steps that were added last."""
        keys = _next_keys(replay) - replay.num_envs * np.arange(len(infos), 0, -1)[:, None]
        self._by_key.update(zip(keys.ravel().tolist(), deepcopy(infos).ravel(), strict=True))
        self._generation = None
        self.forget_evicted(replay)

    def forget_evicted(self, replay: ReplayBuffer) -> None:
        """Call it after each step. It visits every key only if rows have been evicted."""
        store, held = intake_of(replay).store, self._by_key
        if store.state.ring:  # each env's newest row has overwritten one
            for key in (replay.newest_keys() - replay.capacity).tolist():
                held.pop(key, None)
        if self._generation != store.generation or len(held) > replay.capacity:
            self._by_key = {key: held[key] for key in store.stored_keys().tolist() if key in held}
            self._generation = store.generation

    def of(self, keys: Any) -> np.ndarray:
        """An array of these rows' dicts. A row that came without one has an empty one."""
        found = np.empty(len(keys), object)
        found[:] = [self._by_key.get(key, {}) for key in keys.tolist()]
        return found

    def copies(self, keys: Any) -> np.ndarray:
        found = self.of(keys)
        found[:] = [deepcopy(info) for info in found]
        return found

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generation": None}


def _next_keys(replay: ReplayBuffer) -> np.ndarray:
    newest, envs = replay.newest_keys().cpu().numpy(), replay.num_envs
    return np.where(newest < 0, np.arange(envs), newest + envs)
