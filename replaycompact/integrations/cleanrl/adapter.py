"""What the two CleanRL buffers share."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from ...batch import Batch
from ...buffer import ReplayBuffer
from ...priority import Uniform
from ...retention import KeepTop

_PATIENCE = 1000  # samples with no TD error reported, before a buffer that needs them warns


def device_for(device: torch.device | str) -> torch.device | str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return device


class Adapter:
    """Holds an `rc.ReplayBuffer` as `buffer`, where `stats()`, `save` and the rest are."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        uniform = isinstance(buffer.priority, Uniform)
        needs_errors = isinstance(buffer.retention, KeepTop) or not uniform
        self._patience = _PATIENCE if needs_errors else 0  # samples left, or 0 never to warn

    def _draw(self, batch_size: int) -> Batch:
        batch = self.buffer.sample(batch_size)
        if self._patience == 1:
            warnings.warn(
                f"After {_PATIENCE} samples no TD error has been reported, so draws are uniform "
                "and KeepTop keeps the newest rows. Call rb.update_priorities(data.indices, td).",
                RuntimeWarning,
                stacklevel=3,
            )
        self._patience = max(self._patience - 1, 0)
        return batch

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """Record TD errors, `[batch]` or `[batch, 1]`, for the rows of `data.indices`."""
        self.buffer.update_priorities(indices, priorities)
        self._patience = 0

    @property
    def beta(self) -> float:
        """The importance weights' exponent. Assign to it to anneal."""
        return self.buffer.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.buffer.beta = value

    @property
    def device(self) -> torch.device:
        """Where samples are served."""
        return self.buffer.sample_device

    @device.setter
    def device(self, value: torch.device | str) -> None:
        self.buffer.sample_device = device_for(value)

    def __len__(self) -> int:
        return len(self.buffer)
