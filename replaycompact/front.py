"""What every buffer offers of the row store beneath it, whatever its rows are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import checks, devices
from .priority import Priority
from .retention import Retention
from .store.resize import resize
from .store.rows import RowStore

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Front:
    _store: RowStore

    def priorities(self, keys: Any) -> Tensor:
        """Each row's last |TD error|, as float32 `[batch]`, with NaN where the row is gone."""
        return devices.moved(self._store.errors(keys), self._sample_device)

    def compact(self, keep: int) -> None:
        """Evict now, down to the best `keep // num_envs` rows of each lane."""
        keep = checks.integer("keep", keep, 0, self.capacity, ", the capacity")
        self._store.compact(keep // self.num_envs)

    def resize(self, capacity: int) -> None:
        """Move to new memory, keeping all that fits, or else what the retention policy values.

        The old and the new memory are both held until the move is done.
        """
        resize(self._store, capacity)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the rows' age against their priority, on `ax` or a new figure. Needs matplotlib."""
        from .plot import plot

        return plot(self._store, ax)

    def __len__(self) -> int:
        return len(self._store)

    @property
    def beta(self) -> float:
        """The importance weights' exponent. Assign to it to anneal. It stays 0 for unit weights."""
        return self._store.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._store.set_beta(value)

    @property
    def sample_device(self) -> torch.device:
        """Where batches are served. Assign None for the store's own device."""
        return self._sample_device

    @sample_device.setter
    def sample_device(self, value: torch.device | str | None) -> None:
        chosen = self.device if value is None else value
        self._sample_device = devices.resolve("sample_device", chosen)

    @property
    def capacity(self) -> int:
        return self._store.state.capacity

    @property
    def num_envs(self) -> int:
        return self._store.envs

    @property
    def device(self) -> torch.device:
        return self._store.device

    @property
    def backend(self) -> str:
        return self._store.backend

    @property
    def priority(self) -> Priority:
        return self._store.priority

    @property
    def retention(self) -> Retention:
        return self._store.retention
