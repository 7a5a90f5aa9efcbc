"""A maintenance hook for scripts that keep their own replay arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import checks
from ..compaction.compactor import Five, InplacePERCompactor
from ..kernels.spans import Array


class CleanRLReplayBufferInplaceHook:
    """An `InplacePERCompactor` that always keeps `capacity` rows of each env."""

    def __init__(
        self,
        state_dim: int | Sequence[int],
        action_dim: int | Sequence[int],
        capacity: int,
        *,
        time_major: bool = False,
        backend: str | None = None,
    ) -> None:
        self.capacity = checks.integer("capacity", capacity, 0)
        self.compactor = InplacePERCompactor(
            state_dim, action_dim, time_major=time_major, backend=backend
        )

    def __call__(
        self,
        states: Array,
        actions: Array,
        rewards: Array,
        next_states: Array,
        dones: Array,
        td_errors: Array,
        *,
        lengths: Any = None,
        time_major: bool | None = None,
    ) -> Five:
        """Move the rows with the largest |`td_errors`| to the front, and return views of them."""
        arrays = states, actions, rewards, next_states, dones, td_errors
        return self.compactor.compact(
            *arrays, self.capacity, lengths=lengths, time_major=time_major
        )
