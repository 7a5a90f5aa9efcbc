"""`ReplayBuffer`: transitions on top of the row store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch.compiler import is_dynamo_compiling

from . import checks, compiled, declared, transitions
from .batch import Batch
from .checkpoint import buffers
from .checkpoint.buffers import Parts
from .frames.options import SharedFrames
from .frames.stage import first_stage
from .frames.store import FrameStore
from .front import Front
from .kernels.state import Write
from .nstep import Folder
from .priority import Priority, Proportional
from .retention import Retention, default_retention
from .store import inputs
from .store.layout import Layout
from .store.rows import RowStore
from .versions import Self


class ReplayBuffer(Front[Batch, Parts]):
    """A prioritized replay buffer that, when full, keeps its best rows by compacting in place.

    The first `add` fixes the fields' structure, shapes and dtypes.

    Args:
        capacity: Rows in all, rounded down to a multiple of `num_envs`.
        num_envs: Envs, each with a lane of its own.
        device: Where the rows are kept: the CPU or a CUDA device.
        sample_device: Where batches are served, if elsewhere.
        priority: How a TD error becomes a sampling mass. `Proportional()` by default.
        retention: What stays when a lane fills. `KeepTop()` by default.
        n_step: Steps whose rewards are summed into each row.
        gamma: The discount for one step.
        storage_dtypes: Float fields to store narrower, as `{"obs": torch.bfloat16}`. `"obs"`
            covers `next_obs` too, and `"obs.camera"` names one entry.
        frames: Store each frame of stacked observations once, as `SharedFrames(stack=4)`.
        seed: For draws and `KeepRandom`. By default it comes from torch's global generator.
        backend: `"triton"`, `"numba"` or `"torch"`. By default the device chooses.
    """

    _kind, _saving = Batch, buffers
    _own = (*[f"_{name}" for name in Parts._fields], "_stage")

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        sample_device: torch.device | str | None = None,
        priority: Priority | None = None,
        retention: Retention | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        storage_dtypes: Mapping[str, torch.dtype] | None = None,
        frames: SharedFrames | None = None,
        seed: int | None = None,
        backend: str | None = None,
    ) -> None:
        n_step = checks.integer("n_step", n_step, 1)
        gamma = checks.real("gamma", gamma, 0, 1)
        narrowed = transitions.check_storage_dtypes(storage_dtypes)
        priority = Proportional() if priority is None else priority
        retention = default_retention() if retention is None else retention
        rows = capacity, num_envs, device, priority, retention, seed, backend
        store = (
            RowStore(*rows) if frames is None else FrameStore(*rows, frames=frames, n_step=n_step)
        )
        store.fill.hold_back(n_step - 1)
        self._install(Parts(store, None, n_step, gamma, narrowed, sample_device, fixed=False))

    def _install(self, parts: Parts) -> None:
        self._store, self._folder, self._fixed = parts.store, parts.folder, parts.fixed
        self._stage = first_stage(parts.store, parts.folder)
        self._n_step, self._gamma = parts.n_step, parts.gamma
        self._storage_dtypes = parts.storage_dtypes
        super()._install(parts)

    def _unknown(self) -> Layout:
        return transitions.UNKNOWN

    def _parts(self) -> Parts:
        settings = self._n_step, self._gamma, self._storage_dtypes, self._sample_device
        return Parts(self._store, self._folder, *settings, self._fixed)

    @classmethod
    def from_env(cls, envs: Any, capacity: int, **options: Any) -> Self:
        """A buffer for a Gymnasium env, vector or single, with `options` as for the constructor.

        The spaces give the shapes and dtypes, to which writes are cast. The first `add` fixes
        only `extras`.
        """
        from .spaces import buffer_for, spaces_of

        obs, action, lanes = spaces_of(envs, options.pop("num_envs", None))
        return cast(Self, buffer_for(obs, action, capacity, cls=cls, num_envs=lanes, **options))

    def _declare(self, obs: Any, action: Any) -> None:
        self._define(declared.without_extras(obs, action, self._storage_dtypes))

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        *,
        truncated: Any = None,
        td_error: Any = None,
        mask: Any = None,
        extras: Any = None,
    ) -> None:
        """Store one step of every env, from `[envs, ...]` tensors or arrays, which are copied.

        Args:
            next_obs: At an episode's end, its last observation, not the next episode's first.
            td_error: The rows' first errors. Without them they take the largest measured one.
            mask: False where an env made no transition.
            extras: A dict of anything else to keep with each row.
        """
        values = {
            "obs": obs,
            "action": action,
            "extras": extras,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": self._untruncated if truncated is None else truncated,
            "reward": reward,
        }
        if is_dynamo_compiling():
            arguments = {**values, "td_error": td_error, "mask": mask}
            return compiled.write(self._handle, "add", arguments)
        with self._store.lock:
            write = self._checked(values, td_error, mask, None)
            if self._stage is None:
                self._store.write(write)
            else:
                self._stage.add(write)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        *,
        truncated: Any = None,
        td_error: Any = None,
        mask: Any = None,
        extras: Any = None,
    ) -> None:
        """Store `[envs, steps, ...]`, with the same result as `add` for each step in turn."""
        values = {
            "obs": obs,
            "action": action,
            "extras": extras,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
            "reward": reward,
        }
        if is_dynamo_compiling():
            arguments = {**values, "td_error": td_error, "mask": mask}
            return compiled.write(self._handle, "extend", arguments)
        values["reward"] = reward = inputs.as_tensor("reward", reward)
        if reward.ndim < 2:
            raise ValueError(
                f"reward has shape {list(reward.shape)}. Pass [num_envs, steps] to extend, with "
                "[None] in front for a single env, or one step to add."
            )
        steps = reward.shape[1]
        if truncated is None:
            values["truncated"] = self._untruncated[:, None].expand(-1, steps)
        with self._store.lock:
            write = self._checked(values, td_error, mask, steps)
            if self._stage is None:
                self._store.extend(write)
            else:
                self._stage.extend(write)

    def _checked(
        self, values: dict[str, Any], td_error: Any, mask: Any, steps: int | None
    ) -> Write:
        """The arguments as the kernels take them. The first that pass fix the layout."""
        store, device = self._store, self._store.device
        if store.journal.owed:
            store.recover()
        lead = (store.envs,) if steps is None else (store.envs, steps)
        if (layout := store.layout and store.layout.served) is None:
            layout = transitions.layout_of(values, len(lead), self._storage_dtypes)
        elif not self._fixed:
            layout = declared.with_extras(layout, values["extras"], len(lead), self._storage_dtypes)
        sources = layout.sources(values, lead, device)
        if td_error is not None:
            td_error = inputs.numbers("td_error", td_error, lead, torch.float32, device)
        if mask is not None:
            mask = inputs.numbers("mask", mask, lead, torch.bool, device)
        if not self._fixed:
            store.refuse_capture("The first add allocates the rows", "Add a step")
            if store.layout is None or store.layout.served.fields != layout.fields:
                self._define(layout, fixed=True)
            self._fixed = True
        if self._folder is not None:
            return Write(sources, steps, td_error, mask)
        # The last column, the discount, is gamma gated by the terminated flag.
        sources.append(sources[transitions.TERMINATED + 1])
        return Write(sources, steps, td_error, mask, None, len(sources) - 1, self._gamma)

    def _define(self, layout: Layout, *, fixed: bool = False) -> None:
        store, n, old = self._store, self._n_step, self._store.layout
        layout = store.packed(layout)
        folder = Folder(store, layout, n, self._gamma) if n > 1 else None
        if folder is None:
            store.warm_up(layout)  # here, so that a signal's handler can still save meanwhile

        def allocate() -> None:
            # Rows declared without extras are still empty, and both sets may not fit at once.
            store.state.add_rows((), 0)
            store.define(layout)

        def install_or_undo() -> None:
            if store.layout is layout:
                self._folder, self._stage, self._fixed = folder, first_stage(store, folder), fixed
            else:
                store.state.add_rows(*((old.places, old.row_bytes) if old else ((), 0)))

        store.journal.attempt(allocate, install_or_undo)

    def end_episodes(self, mask: Any = None) -> None:
        """Close the episodes that you abandon, in all envs or those of `mask`, before a reset.

        Steps that wait for their n-step return are stored with the horizon that they have, as
        truncated, so that no return spans the reset.
        """
        if is_dynamo_compiling():
            return compiled.write(self._handle, "end_episodes", {"mask": mask})
        store = self._store
        if mask is not None:
            mask = inputs.numbers("mask", mask, (store.envs,), torch.bool, store.device)
        with store.lock:
            store.recover()
            if self._folder is not None:
                self._folder.end_episodes(mask)

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """Record new TD errors, `[batch]` or `[batch, 1]`, for the rows of `batch.key`.

        Signs are ignored, and a repeated key takes its largest error. An update to a row that is
        gone, or with NaN or inf, is dropped and counted in `stats()`.
        """
        if is_dynamo_compiling():
            return compiled.update(self._handle, keys, td_error)
        self._store.update(keys, td_error)

    def reserve(self, steps: int) -> None:
        """Make room for that many more steps, compacting now if they would not fit.

        Call it before replaying a CUDA graph that adds, since a replay cannot compact. It holds
        until the next `reserve`, and steps added outside the graph count too.
        """
        self._store.reserve(steps)

    def __repr__(self) -> str:
        layout = self._store.layout
        fields = ", ".join(
            f"{c.name}: {str(c.stored).removeprefix('torch.')}{list(c.shape)}"
            for c in (layout.served.columns if layout else ())
            if not c.scalar
        )
        frames = "" if self.frames is None else f"frames={self.frames}, "
        return (
            f"ReplayBuffer({len(self):,} of {self.capacity:,} rows, {self.nbytes / 1e6:,.1f} MB, "
            f"num_envs={self.num_envs}, device='{self.device}', backend={self.backend!r}, "
            f"priority={self.priority}, retention={self.retention}, n_step={self.n_step}, "
            f"gamma={self.gamma}, {frames}fields={{{fields}}})"
        )

    @property
    def nbytes(self) -> int:
        """All the memory held: rows, bookkeeping and scratch. Rows count from the first `add`."""
        return self._store.state.nbytes + (self._stage.nbytes if self._stage else 0)

    @property
    def frames(self) -> SharedFrames | None:
        return self._store.frames if isinstance(self._store, FrameStore) else None

    @property
    def n_step(self) -> int:
        return self._n_step

    @property
    def gamma(self) -> float:
        return self._gamma
