"""`ReplayBuffer`: transitions on top of the row store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import datasets, disk
from .base import checks, devices, inputs
from .base.versions import Self
from .batch import Batch
from .checkpoint import stores
from .checkpoint.archive import PathLike
from .checkpoint.settings import Choices
from .checkpoint.snapshot import Snapshot, parsing, whole
from .core import by_key, compiled, transitions
from .core.buffer import BaseBuffer, intake_of
from .core.intake import Saved, Settings, TransitionIntake
from .frames import saving as frames_saving
from .frames.codec import FrameCodec
from .frames.options import SharedFrames
from .nstep.collector import NStepCollector
from .priority import Priority, Proportional
from .retention import KeepAll, Retention, default_retention
from .store import RowStore
from .store.protocols import Allocator


class ReplayBuffer(BaseBuffer[Batch, TransitionIntake]):
    """A prioritized replay buffer that, when full, keeps its best transitions in place.

    The first `add` fixes the fields' structure, shapes and dtypes. Several threads may call it.

    The settings can be read back as attributes, except `storage_dtypes`, `folder` and `seed`. Only
    `sample_device` and `beta` can be assigned. Assigning another raises, and names the call to use.

    Args:
        capacity: Transitions in all, under 2^31, and rounded down to a multiple of `num_envs`. If
            they cannot fit in free memory, the buffer raises as soon as it knows their size. A
            container's limit (cgroup v1 or v2) counts, with its page cache taken as free.
        num_envs: The envs that each `add` takes a step from. Each has an equal share of `capacity`.
        device: Where transitions are kept: the CPU or a CUDA (or ROCm) device. Apple's MPS has no
            float64, so it can only be the `sample_device`.
        sample_device: Where batches are served, if elsewhere.
        priority: How a TD error becomes a chance to be drawn. `Proportional()` by default.
        retention: What stays when the buffer is full. `KeepTop(half_life=1)` by default.
        n_step: Steps whose rewards are summed into each transition. The steps that wait for later
            ones hold room, so a compaction can come `2 * (n_step - 1)` steps early. Let a
            compaction free at least `n_step` transitions of each env. Otherwise every `add` reads
            the envs' lengths, which waits on a GPU, and episode ends force compactions.
        gamma: The discount for one step.
        storage_dtypes: Float fields to store narrower, as `{"obs": torch.bfloat16}`. They are
            served in the dtype that they came in. `"obs"` covers `next_obs` too, and
            `"obs.camera"` names one entry.
        frames: Store each frame of stacked observations once, as `SharedFrames(stack=4)`.
        folder: Keep transitions in scratch files there, for a CPU buffer larger than memory.
        seed: For draws and `KeepRandom`. By default it comes from torch's global generator. A seed
            gives the same draws on every back end, up to the rounding of float64 sums.
        backend: `"triton"`, `"numba"` or `"torch"`. By default the device chooses. Where Triton
            cannot run, `"triton"` raises and the default falls back to `"torch"`.
    """

    batch_type, _section, _unfixed_fields = Batch, "buffer", ("extras",)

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
        folder: PathLike | None = None,
        seed: int | None = None,
        backend: str | None = None,
    ) -> None:
        settings = Settings(
            checks.integer("n_step", n_step, 1),
            checks.real("gamma", gamma, 0, 1),
            transitions.check_storage_dtypes(storage_dtypes),
        )
        store = RowStore(
            capacity,
            num_envs,
            device,
            Proportional() if priority is None else priority,
            default_retention() if retention is None else retention,
            seed,
            backend,
            rows_held=settings.n_step - 1,
            codec=None if frames is None else FrameCodec(frames, settings.n_step),
            allocator=disk.allocator_for(folder),
        )
        self._install(TransitionIntake(store, settings, NStepCollector), sample_device)

    @classmethod
    def from_env(cls, envs: Any, capacity: int, **options: Any) -> Self:
        """A buffer for a Gymnasium env, vector or single, with `options` as for the constructor.

        The spaces give the shapes and dtypes, to which writes are cast. The first `add` fixes
        only `extras`.
        """
        from .core.spaces import buffer_for, spaces_of

        obs, action, lanes = spaces_of(envs, options.pop("num_envs", None))
        return buffer_for(cls, obs, action, capacity, num_envs=lanes, **options)

    @classmethod
    def from_dataset(
        cls,
        source: Any,
        capacity: int | None = None,
        *,
        like: ReplayBuffer | None = None,
        **options: Any,
    ) -> Self:
        """A buffer that holds `source`, as `add_dataset` reads it, and by default keeps all of it.

        Args:
            capacity: By default, the least that holds the dataset.
            like: A buffer whose dtypes, devices, `n_step` and `gamma` to take, so that the two can
                be mixed.
            options: As for the constructor. They override those of `like`.
        """
        if like is not None:
            on_disk = {} if options.get("folder") is None else {"device": "cpu"}
            options = datasets.options_like(like) | on_disk | options
        if options.get("retention") is None:
            options["retention"] = KeepAll()
        buffer = cls(options.get("num_envs", 1) if capacity is None else capacity, **options)
        model = None if like is None else intake_of(like)
        datasets.load(intake_of(buffer), source, new=True, like=model, resize=capacity is None)
        return buffer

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
        """Store one step of every env, from `[envs, ...]` values, which are copied and detached.

        Values may be torch, NumPy, DLPack or lists, on any device. Rewards, flags, errors and masks
        may be `[envs]` or `[envs, 1]`, and rewards are stored as float32.

        Values are cast to the dtypes of the first write. Floats for an integer field, integers that
        do not fit and floats that overflow are refused. Values that are already on a GPU are not
        read, so there any non-zero flag is true, narrowing an integer is refused, and floats may
        overflow. Sparse, quantized and nested tensors, wrappers such as DTensor, and NumPy masked
        arrays with hidden entries are refused.

        Args:
            obs: An array, or nested dicts, tuples, namedtuples and TensorDicts of them. A list is
                an array. A loaded buffer serves your namedtuple's class if the program has it, and
                otherwise one like it.
            action: An array, or nested like `obs`.
            next_obs: At an episode's end, its last observation, not the next episode's first.
            terminated: The episode reached a final state, so `discount` is 0, even if `truncated`.
            truncated: The episode was cut short, as by a time limit.
            td_error: The transitions' first errors. One that has none is *unmeasured*: it takes the
                largest measured error in the buffer, or 1, and never counts towards that maximum.
            mask: False where an env made no transition.
            extras: A dict of anything else to keep with each transition.
        """
        values = obs, action, extras, next_obs, terminated, truncated, reward
        if is_dynamo_compiling():
            return compiled.write_steps(self._handle, "add", values, td_error, mask)
        with self._store.lock:
            self._intake.add(values, td_error, mask)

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
        values = obs, action, extras, next_obs, terminated, truncated, reward
        if is_dynamo_compiling():
            return compiled.write_steps(self._handle, "extend", values, td_error, mask)
        with self._store.lock:
            self._intake.extend(values, td_error, mask)

    def add_dataset(self, source: Any) -> None:
        """Store a Minari dataset, or a mapping of `[steps, ...]` arrays such as an open file.

        The arrays have the names of `add`'s arguments, or D4RL's. All of the dataset is checked
        before any is stored. Each env takes a stretch of it, and episodes are closed at both ends.
        """
        with self._store.lock:
            datasets.load(self._intake, source)

    def end_episodes(self, mask: Any = None) -> None:
        """Close the episodes that you abandon, in all envs or those of `mask`, before a reset.

        The last step becomes truncated, unless it has ended its episode. Steps that wait for their
        n-step return are stored with the horizon that they have. So nothing spans the reset.
        """
        if is_dynamo_compiling():
            return compiled.write(self._handle, "end_episodes", {"mask": mask})
        with self._store.lock:
            self._intake.end_episodes(mask)

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """Record new TD errors, `[batch]` or `[batch, 1]`, for the transitions of `batch.key`.

        Keys of shape `[batch, length]` take errors of that shape, or `[batch]`. Signs are ignored,
        a repeated key takes its largest error, and -1 is skipped. An update to a transition that
        is gone is dropped, and counted in `stats()`.

        A NaN or inf is counted too, and warns once (on a GPU, at the next `len` or `stats`). Its
        transition is drawn as often as before, but its error reads as 0. Unless a finite error
        comes first, any compacting policy evicts it first once it is not among the recent ones.
        """
        if is_dynamo_compiling():
            return compiled.update(self._handle, keys, td_error)
        self._store.update(keys, td_error)

    def update(self, keys: Any, **fields: Any) -> None:
        """Rewrite stored fields, as `update(keys, reward=r, extras={"latent": z})`.

        Each is given as a batch has it, with the shape of `keys` in front, and a nested one may
        have just some of its entries. Arrays with shared frames are refused. A transition keeps its
        key, priority and age. A repeated key takes one of its values whole, for all fields. -1 is
        skipped, and `stats()` counts updates to transitions that are gone.

        Changing `terminated` changes `discount`, unless you pass that too. With `n_step > 1` you
        must, since a terminated transition does not record how many steps it sums. There `reward`
        is the sum.
        """
        if is_dynamo_compiling():
            return compiled.write(self._handle, "update", {"keys": keys, **fields})
        store = self._store
        keys = inputs.shaped_keys(keys, store.device)
        with store.lock:
            store.recover()
            by_key.update(store, keys, fields, self.gamma if self.n_step == 1 else None)

    def follow(self, keys: Any, length: int, across_episodes: bool = False) -> Tensor:
        """Each key and then those of its env's next steps, as `[..., length]`.

        From a step that is gone or not yet added, or past an episode's end, the rest are -1.

        Args:
            across_episodes: Go on past an episode's end. A buffer with `n_step > 1` needs this,
                since several of its transitions carry each end.
        """
        if is_dynamo_compiling():
            return compiled.follow(self._handle, keys, length, across_episodes, self._sample_device)
        store, length = self._store, checks.integer("length", length, 1, 2**31)
        keys = inputs.shaped_keys(keys, store.device)
        with store.lock:
            if self.n_step > 1 and not across_episodes:
                raise ValueError(
                    f"n_step is {self.n_step}, so several rows carry each episode's end, and "
                    "follow cannot tell the last. Make the buffer with n_step=1, and sample it "
                    "through rc.Returns."
                )
            store.recover()
            found = by_key.follow(store, keys, length, across_episodes)
        return devices.moved(found, self._sample_device)

    def newest_keys(self) -> Tensor:
        """The key of each env's latest transition, as `[envs]`, or -1 if it has had none."""
        if is_dynamo_compiling():
            return compiled.newest_keys(self._handle, self._store.envs, self._sample_device)
        return devices.moved(self._store.newest_keys(), self._sample_device)

    def reserve(self, steps: int) -> None:
        """Make room for that many more steps, compacting now if they would not fit.

        Call it before replaying a CUDA graph that adds, since a replay cannot compact. It holds
        until the next `reserve`, and steps added outside the graph count too. A ring needs none.

        If `steps` is more than a compaction would free, it evicts more. It waits for the GPU only
        when its count reaches capacity, to read the true fill.

        Replayed steps that find no room are not stored. They are counted, and the next `len`,
        `stats`, save or waiting `reserve` raises an error.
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
            f"ReplayBuffer({len(self):,} of {self.capacity:,} rows, {self._described()}, "
            f"n_step={self.n_step}, gamma={self.gamma}, {frames}fields={{{fields}}})"
        )

    @property
    def frames(self) -> SharedFrames | None:
        """How frames are shared, or None if each observation is stored whole."""
        return self._store.codec.frames if isinstance(self._store.codec, FrameCodec) else None

    @property
    def n_step(self) -> int:
        """The most steps whose rewards are summed into one transition."""
        return self._intake.settings.n_step

    @property
    def gamma(self) -> float:
        """The discount for one step."""
        return self._intake.settings.gamma

    # What a checkpoint holds besides the store's rows

    def _capture(self) -> Snapshot:
        snapshot = super()._capture()
        if isinstance(self._store.codec, FrameCodec):
            frames_saving.capture(snapshot, self._store, self._store.codec)
        return snapshot

    @classmethod
    def _refuse_other_kinds(cls, snapshot: Snapshot) -> None:
        if "buffer" not in snapshot.settings:
            held = "a SequenceBuffer" if "sequences" in snapshot.settings else "an adapter's rows"
            raise ValueError(
                f"{snapshot.origin} holds {held}, not a ReplayBuffer. Load it with the class that "
                "saved it."
            )

    def _refuse_unlike(self, snapshot: Snapshot) -> None:
        if (shared := "frames" in snapshot.settings) != (self.frames is not None):
            raise ValueError(
                f"The state dict was saved with{'' if shared else 'out'} shared frames, and this "
                f"buffer was made with{'out' if shared else ''} them. Load it into a buffer that "
                "was made as the saved one was."
            )

    @classmethod
    def _restore_intake(
        cls, snapshot: Snapshot, choices: Choices, allocator: Allocator
    ) -> TransitionIntake:
        shared = "frames" in snapshot.settings
        with parsing(snapshot.origin):
            served = snapshot.settings["frames" if shared else "store"]["layout"]
            saved = Saved.parse(snapshot.settings["buffer"], served)
            envs = whole("num_envs", snapshot.settings["store"]["num_envs"], 1)
        n_step = saved.settings.n_step
        if n_step > 1 and served is not None:
            # A damaged n_step must not decide how much is allocated, so an array must confirm it.
            snapshot.stream("pending.rewards", torch.float32, (envs, n_step))
        codec, layout = frames_saving.saved_codec(snapshot, n_step) if shared else (None, None)
        store = stores.restore(
            snapshot, choices, allocator, rows_held=n_step - 1, codec=codec, layout=layout
        )
        intake = TransitionIntake(store, saved.settings, NStepCollector)
        intake.restore(snapshot, saved)
        if codec:
            frames_saving.restore_pool(snapshot, store, codec)
        return intake
