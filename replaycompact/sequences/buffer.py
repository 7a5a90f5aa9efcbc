"""`SequenceBuffer`: windows of consecutive steps on top of the row store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..front import Front
from ..priority import Priority, Proportional
from ..retention import Retention, default_retention
from ..store import inputs
from ..store.layout import Layout
from ..store.rows import RowStore
from . import saving, windows
from .cutter import Cutter
from .saving import Parts
from .windows import SequenceBatch

_ARGUMENTS = ("obs", "next_obs", "state", *windows.GIVEN)


class SequenceBuffer(Front[SequenceBatch, Parts]):
    """A prioritized, compacting buffer whose rows are windows of one episode's steps.

    The first `add` fixes the fields' structure, shapes and dtypes.

    Args:
        capacity: Windows in all, rounded down to a multiple of `num_envs`.
        length: Steps in a window. An episode's last window may have fewer that are valid.
        overlap: Steps that a window shares with the one before it.
        gamma: The discount for one step.
        eta: A window's error is `eta` of its steps' largest, plus `1 - eta` of their mean.

    The other arguments are `ReplayBuffer`'s.
    """

    _kind, _saving, _own = SequenceBatch, saving, ("_cutter", "_settings")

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
        seed: int | None = None,
        backend: str | None = None,
    ) -> None:
        chosen = saving.checked(length, overlap, gamma, eta, storage_dtypes)
        priority = Proportional() if priority is None else priority
        retention = default_retention() if retention is None else retention
        store = RowStore(capacity, num_envs, device, priority, retention, seed, backend)
        store.fill.hold_back(1)  # the open window
        self._install(Parts(store, None, chosen, sample_device))

    def _install(self, parts: Parts) -> None:
        self._store, self._cutter, self._settings, _ = parts
        self._store.when_stored = (
            f"a window is stored once it has {self.length} steps, or its episode ends"
        )
        super()._install(parts)

    def _unknown(self) -> Layout:
        return windows.unknown(self.length)

    def _parts(self) -> Parts:
        return Parts(self._store, self._cutter, self._settings, self._sample_device)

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

        Args:
            state: The agent's recurrent state before it saw `obs`, as `[envs, ...]` or a tuple
                or dict of such. A window keeps that of its first step.
            td_error: The steps' first errors. A window has its own if all of its steps had one.
            mask: False where an env made no transition. Gymnasium's vector envs by default spend
                the step after an episode's end on the reset, which must be masked.
        """
        truncated = self._untruncated if truncated is None else truncated
        values = obs, next_obs, state, action, extras, terminated, truncated, reward
        with self._store.lock:
            cutter, sources, td_error, mask = self._checked(values, td_error, mask, ())
            cutter.add(sources, td_error, mask)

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
        if len(shape := inputs.as_tensor("reward", reward).shape) < 2:
            raise ValueError(f"reward has shape {list(shape)}. Pass [num_envs, steps] to extend.")
        if truncated is None:
            truncated = self._untruncated[:, None].expand(-1, shape[1])
        values = obs, next_obs, state, action, extras, terminated, truncated, reward
        with self._store.lock:
            cutter, sources, *optional = self._checked(values, td_error, mask, (shape[1],))
            for step in range(shape[1]):
                error, mask = (None if t is None else t[:, step].contiguous() for t in optional)
                cutter.add([source[:, step] for source in sources], error, mask)

    def _checked(
        self, given: tuple[Any, ...], td_error: Any, mask: Any, steps: tuple[int, ...]
    ) -> tuple[Cutter, list[Tensor], Tensor | None, Tensor | None]:
        """The arguments as the kernels take them. The first that pass fix the layout."""
        if self._store.journal.owed:
            self._store.recover()
        store, cutter, values = self._store, self._cutter, dict(zip(_ARGUMENTS, given, strict=True))
        lead = (store.envs, *steps)
        store.refuse_capture("A SequenceBuffer may compact at any step", "Add steps")
        if td_error is not None:
            td_error = inputs.numbers("td_error", td_error, lead, torch.float32, store.device)
        if mask is not None:
            mask = inputs.numbers("mask", mask, lead, torch.bool, store.device)
        if cutter is not None:
            return cutter, cutter.sources(values, lead), td_error, mask
        if values["state"] is not None:
            windows.check_first_state(values["state"], lead)
        layout = windows.layout_of(values, len(lead), self.length, self._settings.storage_dtypes)
        cutter = Cutter(store, layout, self._settings)
        sources = cutter.sources(values, lead)

        def install() -> None:
            if store.layout is layout:
                self._cutter = cutter

        store.journal.attempt(lambda: store.define(layout), install)
        return cutter, sources, td_error, mask

    def end_episodes(self, mask: Any = None) -> None:
        """Close the episodes that you abandon, in all envs or those of `mask`, before a reset.

        Each unfinished window is stored, with its last step as truncated.
        """
        if mask is not None:
            mask = inputs.numbers("mask", mask, (self.num_envs,), torch.bool, self.device)
        with self._store.lock:
            self._store.recover()
            if self._cutter is not None:
                self._cutter.end_episodes(mask)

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
            errors = inputs.numbers("td_error", errors, shape, torch.float32, self.device)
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
            if self._cutter is None or not len(keys):
                return store.update(keys, errors[:, 0])
            counted = self._cutter.valid_steps(keys)
            counted = counted if mask is None else counted & mask
            store.update(keys, windows.window_errors(errors, counted, self._settings.eta))

    def stats(self) -> dict[str, float]:
        """`ReplayBuffer`'s numbers, counted in windows, and `broken_episodes`."""
        with self._store.lock:
            broken = self._cutter.breaks() if self._cutter else 0
            return super().stats() | {"broken_episodes": broken}

    def __repr__(self) -> str:
        return (
            f"SequenceBuffer({len(self):,} of {self.capacity:,} windows, "
            f"{self.nbytes / 1e6:,.1f} MB, length={self.length}, overlap={self.overlap}, "
            f"num_envs={self.num_envs}, device='{self.device}', backend={self.backend!r}, "
            f"priority={self.priority}, retention={self.retention}, gamma={self.gamma})"
        )

    @property
    def nbytes(self) -> int:
        """All the memory held, unfinished windows included. Rows count from the first `add`."""
        return self._store.state.nbytes + (self._cutter.nbytes if self._cutter else 0)

    @property
    def length(self) -> int:
        return self._settings.length

    @property
    def overlap(self) -> int:
        return self._settings.overlap

    @property
    def gamma(self) -> float:
        return self._settings.gamma
