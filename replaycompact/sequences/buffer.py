"""`SequenceBuffer`: windows of consecutive steps on top of the row store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import disk
from ..base import inputs
from ..checkpoint.archive import PathLike
from ..checkpoint.settings import Choices
from ..checkpoint.snapshot import Snapshot
from ..core.buffer import BaseBuffer
from ..core.collector import write_whole
from ..priority import Priority, Proportional
from ..retention import Retention, default_retention
from ..store import RowStore
from ..store.protocols import Allocator
from . import windows
from .intake import ROWS_HELD, WindowIntake, checked_settings
from .windows import SequenceBatch


class SequenceBuffer(BaseBuffer[SequenceBatch, WindowIntake]):
    """A prioritized, compacting buffer whose rows are windows of one episode's steps.

    The first `add` fixes the fields' structure, shapes and dtypes.

    A window holds each of its observations once, and a step lies in about
    `length / (length - overlap)` windows. Each env also has two windows of working memory.
    `storage_dtypes` narrows float fields other than `state`. A retention policy of your own sees a
    batch's fields, as `rows.valid`, `rows.reward` and so on.

    Args:
        capacity: Windows in all, rounded down to a multiple of `num_envs`.
        length: Steps in a window. An episode's last window may have fewer that are valid.
        overlap: Steps that a window shares with the one before it.
        gamma: The discount for one step.
        eta: A window's error is `eta` of its steps' largest, plus `1 - eta` of their mean.

    The other arguments are `ReplayBuffer`'s.
    """

    batch_type, _section = SequenceBatch, "sequences"

    def __init__(
        self,
        capacity: int,
        length: int,
        overlap: int,
        *,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        sample_device: torch.device | str | None = None,
        priority: Priority | None = None,
        retention: Retention | None = None,
        gamma: float = 0.99,
        eta: float = 0.9,
        storage_dtypes: Mapping[str, torch.dtype] | None = None,
        folder: PathLike | None = None,
        seed: int | None = None,
        backend: str | None = None,
    ) -> None:
        settings = checked_settings(length, overlap, gamma, eta, storage_dtypes)
        priority = Proportional() if priority is None else priority
        retention = default_retention() if retention is None else retention
        store = RowStore(
            capacity,
            num_envs,
            device,
            priority,
            retention,
            seed,
            backend,
            rows_held=ROWS_HELD,
            allocator=disk.allocator_for(folder),
        )
        self._install(WindowIntake(store, settings), sample_device)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        *,
        truncated: Any = None,
        state: Any = None,
        td_error: Any = None,
        mask: Any = None,
        extras: Any = None,
    ) -> None:
        """Take one step of every env, as `ReplayBuffer.add` does, and store the finished windows.

        A window is finished when it is full, or when its episode ends with steps that no window has
        yet. Within an episode, each `obs` must be the step before's `next_obs`, bit for bit. If it
        is not, the buffer takes it for a reset: it closes the window, warns once (on a GPU, at the
        next `stats()`), and counts it in `stats()["broken_episodes"]`.

        On a GPU this is four launches. It waits only as a masked `ReplayBuffer.add` does, to learn
        how full the buffer is. That is at most steps while an env is within a few windows of full,
        and never under `KeepNewest`.

        Args:
            state: The agent's recurrent state before it saw `obs`, as `[envs, ...]` or a tuple or
                dict of such. A window keeps that of its first step. Pass it always or never. With
                as many layers as envs, no check can tell that the layers come first.
            td_error: The steps' first errors. A window has its own if all of its steps had one, and
                otherwise the largest stored.
            mask: False where an env made no transition. Gymnasium's vector envs by default spend
                the step after an episode's end on the reset, which must be masked, or the next
                window begins with the old episode's last observation.
        """
        values = obs, next_obs, state, action, extras, terminated, truncated, reward
        with self._store.lock:
            self._intake.take(values, td_error, mask, None)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        *,
        truncated: Any = None,
        state: Any = None,
        td_error: Any = None,
        mask: Any = None,
        extras: Any = None,
    ) -> None:
        """Take `[envs, steps, ...]`, with the same result as `add` for each step in turn."""
        values = obs, next_obs, state, action, extras, terminated, truncated, reward
        with self._store.lock:
            self._intake.take(values, td_error, mask, inputs.steps_in(reward))

    def end_episodes(self, mask: Any = None) -> None:
        """Close the episodes that you abandon, in all envs or those of `mask`, before a reset.

        Each unfinished window is stored, with its last step as truncated.
        """
        if mask is not None:
            mask = inputs.numbers("mask", mask, (self.num_envs,), torch.bool, self.device)
        with self._store.lock:
            self._store.recover()
            if (collector := self._intake.collector) is not None:
                write_whole(self._store, collector, 0, collector.end_episodes, self._store, mask)

    def update_priorities(self, keys: Any, td_error: Any, *, mask: Any = None) -> None:
        """Record each step's TD error, `[batch, length]`, for the windows of `batch.key`.

        Only valid steps count, whatever the rest hold. Errors of shape `[batch]` are taken as the
        windows' own. Otherwise, this is as `ReplayBuffer.update_priorities`.

        Args:
            mask: `[batch, length]` or `[length]`, False for more steps to leave out, such as a
                burn-in. A window with no step left gets the error 0.
        """
        store, keys = self._store, inputs.keys_of(keys, self.device)
        errors, shape = inputs.as_tensor("td_error", td_error), (len(keys), self.length)
        if errors.shape in (shape, (*shape, 1)):
            errors = inputs.td_errors(errors, shape, self.device)
        elif errors.shape in (shape[:1], (len(keys), 1)) and mask is None:
            return store.update(keys, errors)
        else:
            raise ValueError(
                f"td_error has shape {list(errors.shape)}, for {len(keys)} keys. Pass "
                f"{list(shape)}: an error for every step, with mask= to leave out a burn-in. "
                f"Without a mask, [{len(keys)}] gives each window's own."
            )
        if mask is not None:
            mask = inputs.as_tensor("mask", mask)
            if mask.shape not in (shape, (*shape, 1), shape[1:]):
                raise ValueError(
                    f"mask has shape {list(mask.shape)}. Pass {list(shape)} or [{self.length}]."
                )
            mask = inputs.numbers("mask", mask, mask.shape[:2], torch.bool, self.device)
        with store.lock:
            if self._intake.collector is None or not len(keys):
                return store.update(keys, errors[:, 0])
            counted = self._valid_steps(keys)
            counted = counted if mask is None else counted & mask
            store.update(keys, windows.window_errors(errors, counted, self._intake.settings.eta))

    def _valid_steps(self, keys: Tensor) -> Tensor:
        """The `valid` of these stored windows, and all False for those that are gone."""
        positions, layout = self._store.find(keys), self._store.layout
        assert layout is not None
        offset, size = layout.places[layout.columns.index(layout.fields["valid"].columns[0])]
        valid = self._store.packed_rows.view(torch.bool)[:, offset : offset + size]
        return valid[positions] & (positions >= 0)[:, None]

    def stats(self) -> dict[str, float]:
        """`ReplayBuffer`'s numbers, counted in windows, and `broken_episodes`."""
        with self._store.lock:
            broken = self._intake.collector.breaks() if self._intake.collector else 0
            return super().stats() | {"broken_episodes": broken}

    def __repr__(self) -> str:
        return (
            f"SequenceBuffer({len(self):,} of {self.capacity:,} windows, {self._described()}, "
            f"length={self.length}, overlap={self.overlap}, gamma={self.gamma})"
        )

    @property
    def length(self) -> int:
        return self._intake.settings.length

    @property
    def overlap(self) -> int:
        return self._intake.settings.overlap

    @property
    def gamma(self) -> float:
        return self._intake.settings.gamma

    @classmethod
    def _refuse_other_kinds(cls, snapshot: Snapshot) -> None:
        if "sequences" not in snapshot.settings:
            raise ValueError(
                f"{snapshot.origin} does not hold a SequenceBuffer. Load it with the class that "
                "saved it."
            )

    @classmethod
    def _restore_intake(
        cls, snapshot: Snapshot, choices: Choices, allocator: Allocator
    ) -> WindowIntake:
        return WindowIntake.restore(snapshot, choices, allocator)
