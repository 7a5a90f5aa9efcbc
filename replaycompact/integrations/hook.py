"""Maintenance for scripts that keep their own replay arrays, or a CleanRL or SB3 buffer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base import checks, inputs
from ..compaction import Array, Workspace, warm_up_cpu_compaction
from ..compaction.compact import compact_named_
from ..compaction.compactor import Five, InplacePERCompactor
from ..compaction.targets import device_of, map_arrays
from . import _stock

__all__ = ["CleanRLReplayBufferInplaceHook", "buffer_td_errors", "compact_buffer"]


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
        self._compactor = InplacePERCompactor(
            state_dim, action_dim, time_major=time_major, backend=backend
        )
        if backend in (None, "numba"):  # its first call comes in mid-run, mostly on NumPy arrays
            warm_up_cpu_compaction()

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
        return self._compactor.compact(
            *arrays, self.capacity, lengths=lengths, time_major=time_major
        )

    def compact_buffer(self, rb: Any, td_errors: Array) -> int:
        """`compact_buffer`, to `capacity` rows of each env and with the hook's own scratch."""
        own, keep = self._compactor, ("capacity", self.capacity)
        return _compact_buffer(rb, td_errors, keep, own.workspace, own.backend)


def compact_buffer(rb: Any, td_errors: Array, *, keep: int | None = None) -> int:
    """Cut a CleanRL or stock SB3 replay buffer to its largest |TD errors|, in place.

    Every per-row array of `rb` moves, and `pos` and `full` are set so that the next `add` fills
    the freed slots, where the evicted rows lie until then. Call it when `rb.full`, before the
    ring overwrites what was kept.

    It takes `ReplayBuffer` and `DictReplayBuffer`, part-filled or wrapped, and moves a subclass's
    arrays too. Buffers that rely on the order of their rows are refused: n-step, hindsight and
    `optimize_memory_usage=True`. A row whose error is NaN goes first, with a warning.

    Args:
        td_errors: `[rb.size(), rb.n_envs]` or `[rb.buffer_size, rb.n_envs]`, by slot, as from
            `buffer_td_errors`. They move with the rows, so you can keep one array for the run.
        keep: Rows to keep for each env. Three quarters of `rb.buffer_size` by default.

    Returns:
        The rows that each env now has.
    """
    return _compact_buffer(rb, td_errors, ("keep", keep), Workspace(), None)


def _compact_buffer(
    rb: Any,
    td_errors: Array,
    named_keep: tuple[str, int | None],
    workspace: Workspace,
    backend: str | None,
) -> int:
    size, arrays = _stock.filled(rb), _stock.movable_arrays(rb)
    slots, envs = rb.buffer_size, rb.n_envs
    label, keep = named_keep
    keep = max(slots * 3 // 4, 1) if keep is None else keep
    keep = checks.integer(label, keep, 1, slots, ", the slots that each env has")
    if not isinstance(td_errors, Tensor | np.ndarray):
        raise TypeError(f"td_errors is a {type(td_errors).__name__}. Pass a tensor or an array.")
    errors: Any = td_errors[:, None] if td_errors.ndim == 1 and envs == 1 else td_errors
    if errors.shape[:1] not in ((size,), (slots,)) or errors.shape[1:] not in ((envs,), (envs, 1)):
        raise ValueError(
            f"td_errors has shape {list(td_errors.shape)}. Pass one for each stored row, as "
            f"[rb.size(), rb.n_envs] = {[size, envs]}; buffer_td_errors(rb, fn) computes them."
        )
    if size <= keep:
        return size

    errors = (errors.detach() if isinstance(errors, Tensor) else errors)[:size]
    device = device_of(arrays["rb.rewards"])
    scores = errors if device_of(errors) == device else torch.as_tensor(errors, device=device)
    if (scores != scores).any():
        warnings.warn(
            "td_errors holds NaN, so the learner may have diverged. Those rows are evicted first.",
            RuntimeWarning,
            stacklevel=2,
        )
    compact_named_(
        {name: array[:size].swapaxes(0, 1) for name, array in arrays.items()},
        ("td_errors", scores.swapaxes(0, 1)),
        ("keep", keep),
        magnitude=True,
        lengths=None,
        exchange=True,
        contiguous=False,
        workspace=workspace,
        backend=backend,
    )
    if scores is not errors:
        torch.as_tensor(errors).copy_(scores)
    rb.pos, rb.full = keep, False
    return keep


class _Chunk(NamedTuple):
    observations: Any
    actions: Tensor
    next_observations: Any
    dones: Tensor
    rewards: Tensor

    @property
    def discounts(self) -> None:
        """As in SB3's one-step samples. It is no field, since CleanRL's unpack into five."""


@torch.no_grad()
def buffer_td_errors(
    rb: Any, fn: Callable[[Any], Any], *, chunk: int = 4096, env: Any = None
) -> np.ndarray:
    """The TD error of every row of a CleanRL or stock SB3 buffer, as `[rb.size(), rb.n_envs]`.

    Args:
        fn: Takes rows in the form that `rb.sample` gives, and returns one error for each. It runs
            without gradients.
        chunk: The most rows that are copied and passed to `fn` at a time.
        env: SB3's `VecNormalize`, as for `rb.sample`.
    """
    size, chunk = _stock.filled(rb), checks.integer("chunk", chunk, 1)
    errors = np.empty(size * rb.n_envs, np.float32)
    for start in range(0, len(errors), chunk):
        slot, lane = np.divmod(np.arange(start, min(start + chunk, len(errors))), rb.n_envs)
        found = fn(_rows_at(rb, (slot, lane), env))
        errors[start : start + chunk] = inputs.errors_of(found, len(slot), torch.device("cpu"))
    return errors.reshape(size, rb.n_envs)


def _rows_at(rb: Any, at: tuple[np.ndarray, np.ndarray], env: Any) -> _Chunk:
    obs, next_obs = map_arrays((rb.observations, rb.next_observations), lambda a: a[at], 0)
    rewards, dones = rb.rewards[at].reshape(-1, 1), rb.dones[at].reshape(-1, 1)
    if hasattr(rb, "timeouts"):
        dones = dones * (rb.timeouts[at].reshape(-1, 1) == 0)
    if env is not None:
        obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
        rewards = env.normalize_reward(rewards).astype(np.float32)
    rows = _Chunk(obs, rb.actions[at], next_obs, dones, rewards)
    return map_arrays(rows, lambda array: torch.as_tensor(array, device=rb.device), 0)
