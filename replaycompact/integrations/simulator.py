"""Storing the steps of a batched simulator that resets each env in the step that ends it."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..background import BackgroundWriter
from ..base import nest
from ..base.devices import zeros
from ..base.inputs import cast, shaped
from ..base.traceable import as_tensor, flags_
from ..buffer import ReplayBuffer

__all__ = ["Recorder"]


class Recorder:
    """Turns a simulator's steps, as torch tensors or JAX arrays, into a buffer's rows.

    It keeps its own copy of the last observation, so the simulator may write over its own.

    Args:
        buffer: A `ReplayBuffer`, or a `BackgroundWriter` in front of one.
    """

    def __init__(self, buffer: ReplayBuffer | BackgroundWriter) -> None:
        inner = buffer.buffer if isinstance(buffer, BackgroundWriter) else buffer
        if not isinstance(inner, ReplayBuffer):
            raise TypeError(
                f"buffer is {buffer!r}. Pass an rc.ReplayBuffer or an rc.BackgroundWriter."
            )
        self.buffer, self._lead = buffer, (inner.num_envs,)
        self._spec: nest.Spec = None
        self._obs: list[Tensor] = []  # the last observation's arrays, and empty until `reset`
        # Other libraries' arrays that a GPU may still be reading; see `_hold`.
        self._borrowed: deque[tuple[torch.cuda.Event, Any]] = deque()

    def reset(self, obs: Any, *, mask: Any = None) -> None:
        """Take every env's observation, at the start and after each reset that you ask for.

        Args:
            mask: The envs that were reset, if not all. Their episodes are ended, and so are those
                of any others whose observations have changed.
        """
        if self._obs:
            leaves, broken = self._leaves("obs", obs), None
            if mask is not None:
                broken = self._or_changed_(flags_(self._flags[0], "mask", mask), leaves)
            self.buffer.end_episodes(broken)
        else:
            # Allocating comes last, since `record` takes it to mean that the observation is known.
            spec, leaves = self._first_leaves(obs)
            if mask is not None:
                flags_(zeros(*self._lead, torch.bool, leaves[0].device), "mask", mask)
            self.buffer.end_episodes()  # whatever the mask, no env goes on from a stored row
            self._allocate(spec, leaves)
        self._remember(leaves, (obs, mask))

    def record(
        self,
        action: Any,
        reward: Any,
        obs: Any,
        *,
        truncated: Any,
        terminated: Any = None,
        done: Any = None,
        final_obs: Any = None,
        mask: Any = None,
        td_error: Any = None,
        extras: Any = None,
    ) -> None:
        """Store the step that `action` made. Give either `terminated` or `done`.

        Without `final_obs`, a terminating step's `next_obs` repeats its `obs`, and its discount is
        0. With `mask` or without `final_obs`, and `n_step` of 1, marking the breaks allocates a few
        tensors of one number for each env. The buffer's first `sample` may wait, to check that
        there are rows.

        `action` and `extras` are read now, so if the simulator clips an action in place, the
        clipped one is stored. Copy anything that must be from before the step.

        On a CPU, JAX may donate the arrays that you record. On a GPU they are held until the device
        has read them, and XLA refuses to donate a held array, so leave `donate_argnums` out.

        Args:
            obs: What the step returned: where an episode ended, the next one's first observation.
            truncated: Where time ran out. None says that the task has no time limit.
            terminated: Where the task itself ended the episode.
            done: Where the episode ended for either reason.
            final_obs: Like `obs`, from before the resets. It is read only where an episode ended.
                Without it, a truncating step is dropped, since nothing shows where it led.
            mask: False where an env made no transition. If it has ended or its observation has
                changed all the same, its stored episode ends there.
            td_error: As for `ReplayBuffer.add`, as is `extras`.
        """
        if not self._obs:
            raise RuntimeError("The observations before this step are unknown. Call reset(obs).")
        if (terminated is None) == (done is None):
            raise TypeError(
                f"terminated and done are both {'missing' if done is None else 'given'}. Pass "
                "done= if the simulator's flag includes timeouts, and terminated= if it does not."
            )
        given = action, reward, obs, truncated, terminated, done, final_obs, mask, td_error, extras
        leaves = self._leaves("obs", obs)
        # Without `final_obs`, an ended episode's `next_obs` repeats its last known observation. It
        # must not be the next episode's first.
        lasts = self._obs if final_obs is None else self._leaves("final_obs", final_obs)
        ended, timeout, terminal, broken, stored = self._flags

        if truncated is None:
            timeout.zero_()
        else:
            flags_(timeout, "truncated", truncated)
        if done is None:
            torch.logical_or(flags_(terminal, "terminated", terminated), timeout, out=ended)
        else:
            # Some simulators refresh their timeouts only in steps with a reset.
            timeout.logical_and_(flags_(ended, "done", done))
            torch.logical_xor(ended, timeout, out=terminal)
        if mask is not None:
            mask = flags_(stored, "mask", mask)
        masked = mask is not None
        if final_obs is None and truncated is not None:
            torch.logical_xor(ended, terminal, out=broken)
            if mask is None:
                mask = torch.logical_not(broken, out=stored)
            else:
                mask.logical_and_(broken.logical_not_())

        for after, last, leaf in zip(self._after, lasts, leaves, strict=True):
            torch.where(ended.view(-1, *[1] * (leaf.ndim - 1)), last, leaf, out=after)
        before, next_obs = (
            nest.unflatten(self._spec, iter(arrays), self._lead)
            for arrays in (self._obs, self._after)
        )
        options = {"truncated": timeout, "mask": mask, "td_error": td_error, "extras": extras}
        self.buffer.add(before, action, reward, next_obs, terminal, **options)
        if masked:
            self._or_changed_(broken.copy_(ended), leaves).logical_and_(stored.logical_not_())
        if mask is not None:
            self.buffer.end_episodes(broken)
        self._remember(leaves, given)

    def _or_changed_(self, flags: Tensor, leaves: list[Tensor]) -> Tensor:
        """Also set the flags of the envs whose last observation is not this one."""
        changed = self._flags[1]
        for differs, kept, leaf in zip(self._differs, self._obs, leaves, strict=True):
            torch.ne(kept, leaf, out=differs)
            flags.logical_or_(torch.any(differs.view(*self._lead, -1), 1, out=changed))
        return flags

    def _first_leaves(self, obs: Any) -> tuple[nest.Spec, list[Tensor]]:
        spec = nest.spec_of("obs", obs)
        names = nest.paths(spec, "obs")
        leaves = list(map(as_tensor, names, nest.flatten(spec, "obs", obs)))
        if not leaves:
            raise ValueError(f"obs is {obs!r}. Pass an array, or a dict with at least one.")
        pairs = zip(names, leaves, strict=True)
        return spec, [shaped(name, leaf, self._lead, leaf.shape[1:]) for name, leaf in pairs]

    def _allocate(self, spec: nest.Spec, leaves: list[Tensor]) -> None:
        self._spec, self._device = spec, leaves[0].device
        self._names = {name: nest.paths(spec, name) for name in ("obs", "final_obs")}
        self._flags = [zeros(*self._lead, torch.bool, self._device) for _ in range(5)]
        with torch.inference_mode(False):
            self._differs = _flags_like(leaves, self._device)
            self._after, self._obs = (
                [torch.empty(leaf.shape, dtype=leaf.dtype, device=self._device) for leaf in leaves]
                for _ in range(2)
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._obs and "_differs" not in state:  # pickled by an earlier release
            self._differs = _flags_like(self._obs, self._device)

    def _leaves(self, name: str, value: Any) -> list[Tensor]:
        """The arrays of an observation, in the form that the first one had."""
        leaves, found = [], nest.flatten(self._spec, name, value)
        for path, leaf, first in zip(self._names[name], found, self._obs, strict=True):
            leaf = shaped(path, as_tensor(path, leaf), self._lead, first.shape[1:])
            leaf = cast(path, leaf, first.dtype)
            leaves.append(leaf if leaf.device == self._device else leaf.to(self._device))
        return leaves

    def _remember(self, leaves: list[Tensor], given: Any) -> None:
        # Copied, not swapped, so that a CUDA graph finds each step's input at one address.
        for kept, leaf in zip(self._obs, leaves, strict=True):
            kept.copy_(leaf)
        if self._device.type == "cuda" and not is_dynamo_compiling():
            self._hold(given)

    def _hold(self, given: Any) -> None:
        """Keep other libraries from reusing their arrays until torch's stream has read them."""
        arrays = nest.flatten(nest.spec_of("step", given), "step", given)
        foreign = [
            a for a in arrays if hasattr(a, "__dlpack__") and not isinstance(a, Tensor | np.ndarray)
        ]
        if foreign:
            while self._borrowed and self._borrowed[0][0].query():
                self._borrowed.popleft()
            read = torch.cuda.current_stream(self._device).record_event()
            self._borrowed.append((read, [as_tensor("step", array) for array in foreign]))


def _flags_like(leaves: list[Tensor], device: torch.device) -> list[Tensor]:
    return [torch.empty(leaf.shape, dtype=torch.bool, device=device) for leaf in leaves]
