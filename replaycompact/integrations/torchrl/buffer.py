"""TorchRL's `TensorDictReplayBuffer`, where a call of its own would miss our rows."""

from __future__ import annotations

from typing import Any

from torchrl.data import TensorDictReplayBuffer

from .slices import CompactingSliceSampler


class CompactingReplayBuffer(TensorDictReplayBuffer):
    """What `make_replay_buffer` returns."""

    def update_tensordict_priority(self, data: Any) -> None:
        # TorchRL takes each line of a `[slices, time]` batch for one row, and updates its first.
        if data.ndim > 1 and isinstance(self.sampler, CompactingSliceSampler):
            data = data.select("index", self.priority_key, strict=False).reshape(-1)
        super().update_tensordict_priority(data)
