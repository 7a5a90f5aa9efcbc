"""`ShardedReplayBuffer`: a *handle*, through which one process uses the shards.

Its rows go through `packer` and `outbox`, and its batches come through `draws`. Both ways use
`links` to call the actors, each of which is a `shard.Shard`.
"""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from ...base import checks, devices, inputs
from ...base.versions import Self, add_note
from ...batch import Batch
from ...checkpoint.archive import PathLike
from ...core import serving
from ...priority import Priority, Proportional
from ...retention import Retention, default_retention
from ...store.layout import Layout
from . import launch, saving, totals
from .draws import Draws
from .launch import ShardOptions
from .ledger import Ledger
from .links import Links
from .messages import Settings
from .outbox import IdleFlusher, Outbox
from .packer import Packer

_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}


def _as_tensor(raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if dtype in _NUMPY:  # whose views cost far less than torch's
        return torch.from_numpy(np.ndarray(shape, _NUMPY[dtype], raw))
    return torch.frombuffer(raw.data, dtype=dtype).view(shape)


class ShardedReplayBuffer(checks.FixedSettings):
    """A `ReplayBuffer` that is spread over Ray actors, and sampled as one.

    Pass it to tasks and actors. Each copy is a handle on the same shards, with its own envs, n-step
    returns, random stream and `beta`. The shards live until `close()`, until every handle is gone,
    or until the process that made them ends.

    The first rows from any handle fix the fields for all. A handle deals its rows evenly over the
    shards. A row without a `td_error` takes the largest measured error of all shards, as the handle
    knew it up to about a second ago, or at its last `flush()`.

    Args:
        capacity: Rows in all, rounded down to a multiple of `num_shards`.
        num_shards: At most 1,024.
        num_envs: The envs that each handle adds for.
        device: Where each shard keeps its rows. `"cuda"` asks Ray for a GPU for each.
        sample_device: Where batches are served. Rows travel through host memory.
        folder: Where each shard keeps its rows in scratch files, on its own machine.
        write_batch: The most rows that a handle gathers before it sends them. A write is also held
            to 8 MB and an eighth of a shard.
        max_in_flight: The most unanswered writes from one handle to one shard, up to 32. Beyond it,
            `add` waits.
        prefetch: Batches to fetch at a time, ahead of their use, within 8 MB. With 0, each is drawn
            on demand.
        timeout: Seconds without an answer after which a call raises `TimeoutError`. It must cover a
            shard's save, and the kernels' first compilation.
        shard_options: Ray's actor options, for all shards or in a list for each. Shards are spread
            over the nodes and restart without limit, unless these say otherwise.

    The other arguments are `ReplayBuffer`'s.
    """

    def __init__(
        self,
        capacity: int,
        num_shards: int,
        *,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        sample_device: torch.device | str = "cpu",
        priority: Priority | None = None,
        retention: Retention | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        storage_dtypes: Mapping[str, torch.dtype] | None = None,
        folder: PathLike | None = None,
        seed: int | None = None,
        write_batch: int = 8192,
        max_in_flight: int = 4,
        prefetch: int = 16,
        timeout: float = 120.0,
        shard_options: ShardOptions = None,
    ) -> None:
        num_shards = checks.integer("num_shards", num_shards, 1, 1024)
        why = ": it counts the rows of all shards, and each needs a slot"
        given: dict[str, Any] = {
            "slots": checks.integer("capacity", capacity, num_shards, why=why) // num_shards,
            "num_shards": num_shards,
            "num_envs": num_envs,
            "device": device,
            "sample_device": sample_device,
            "priority": Proportional() if priority is None else priority,
            "retention": default_retention() if retention is None else retention,
            "n_step": n_step,
            "gamma": gamma,
            "storage_dtypes": storage_dtypes,
            "folder": folder,
            "write_batch": write_batch,
            "max_in_flight": max_in_flight,
            "prefetch": prefetch,
            "timeout": timeout,
            "seed": int(torch.randint(2**62, (), device="cpu")) if seed is None else seed,
        }
        settings = launch.checked(Settings(**given, lineage=secrets.token_hex(8)))
        ledger, actors = launch.start(settings, shard_options, None)
        self._attach(settings, ledger, actors, settings.priority.params().beta, settings.seed)

    def _attach(
        self, settings: Settings, ledger: Ledger, actors: list[Any], beta: float, seed: int | None
    ) -> None:
        self._settings, self._ledger, self._actors, self._beta = settings, ledger, actors, beta
        self._params, rng = settings.priority.params(), np.random.default_rng(seed)
        self._links = links = Links(actors, ledger, settings.timeout)
        self._packer = Packer(settings, ledger)
        self._intake = self._packer.intake()
        self._outbox = Outbox(settings, self._packer, links, int(rng.integers(len(actors))))
        self._draws = Draws(settings, links, self._outbox, rng)
        self._turn = IdleFlusher(links, self._outbox).turn
        self._prepared = False
        self._served: tuple[Layout, torch.device] | None = None

    def __getstate__(self) -> tuple[Settings, Ledger, list[Any], float]:
        return self._settings, self._ledger, self._actors, self._beta

    def __setstate__(self, state: tuple[Settings, Ledger, list[Any], float]) -> None:
        # One pickle may be opened by many actors, so a seed inside it would be shared by them all.
        self._attach(*state, seed=None)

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
        """As `ReplayBuffer.add`. The step is copied now, and sent within about 0.2 s."""
        values = obs, action, extras, next_obs, terminated, truncated, reward
        self._write(self._intake.add, values, td_error, mask)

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
        self._write(self._intake.extend, values, td_error, mask)

    def end_episodes(self, mask: Any = None) -> None:
        """Store this handle's steps that wait for their n-step return, as truncated."""
        self._write(self._intake.end_episodes, mask)

    def _write(self, method: Callable[..., None], *args: Any) -> None:
        with self._turn(writes=True):
            method(*args)
            try:
                if not self._prepared and self._intake.fixed:
                    # The shards allocate now, so that a lack of memory is this call's error.
                    self._links.ask("A write", "prepare", dict.fromkeys(self._links.up(), ()))
                    self._prepared = True
                if self._packer.blocks:
                    self._links.poll()
                    self._links.until("A write", self._outbox.send_rows)
                    self._outbox.note_rows_sent()
            except Exception as error:
                add_note(error, "The rows themselves were taken, so do not add them again.")
                raise

    def flush(self) -> None:
        """Wait until the shards have this handle's rows and updates, and drop prefetched batches.

        Steps that wait for their n-step return stay here; `end_episodes` releases them.
        """
        with self._turn():
            self._draws.forget()
            self._outbox.expire_peaks()
            self._links.until("flush", self._outbox.landed)

    def sample(
        self, batch_size: int, *, beta: float | None = None, out: Batch | None = None
    ) -> Batch:
        """Draw from the shards that are up, with the probabilities and weights of one buffer.

        Each shard gives its share of the total priority, to within a row, and the batch is
        shuffled. A prefetched batch was drawn at most `2 * prefetch` batches or 2 s ago. Its rows
        may have been evicted since, and updates to those are dropped and counted. A change of batch
        size discards prefetched batches, and a change of `beta` applies at once.

        Args:
            beta: The weights' exponent for this call, in place of `buffer.beta`.
            out: An earlier batch of this size, to fill instead of returning a new one.
        """
        size = checks.integer("batch_size", batch_size, 1, 2**30)
        beta = (
            self._beta if beta is None else checks.real("beta", beta, 0, 1) * self._params.weighted
        )
        with self._turn():
            raw, keys, masses, low = self._draws.take(size)
            if self._served is None:
                layout = self._ledger.layout()
                assert layout is not None
                self._served = layout, self.sample_device
        layout, device = self._served
        low = low if self._params.by_buffer else masses.min()
        weights = np.minimum(low / masses, 1) ** beta
        weight, key = torch.from_numpy(weights.astype(np.float32)), torch.from_numpy(keys)
        columns = [
            _as_tensor(array, column.stored, (size, *column.shape))
            for array, column in zip(raw, layout.columns, strict=True)
        ]
        if out is None:
            return serving.batch_of(Batch, layout, [*columns, weight, key], device)
        targets = serving.targets_in(Batch, out, layout, size, device)
        serving.copy_into(targets, (*columns, weight, key))
        return out

    def update_priorities(self, keys: Any, td_error: Any) -> None:
        """As `ReplayBuffer.update_priorities`. They are sent with the next draw, if not sooner."""
        given, measured, _ = inputs.updates_of(keys, td_error, devices.CPU)
        keys, errors = given.numpy(), measured.numpy()
        if not (named := keys != -1).all():
            keys, errors = keys[named], errors[named]
        finite = np.isfinite(errors)
        with self._turn(writes=True):
            if not finite.all():
                # The packer counts these, and warns here rather than in a shard's log.
                self._packer.store.update(np.full_like(keys[~finite], -2), errors[~finite])
            self._outbox.hold(keys.copy(), errors.copy())

    def priorities(self, keys: Any) -> Tensor:
        """Each row's last |TD error|, with NaN where the row is gone or its shard is down."""
        keys = inputs.keys_of(keys, devices.CPU).numpy()
        errors, shards = np.full(len(keys), np.nan, np.float32), keys % self.num_shards
        with self._turn():
            self._catch_up("priorities")
            own = {link: (keys[shards == link.index],) for link in self._links.up()}
            for link, call in self._links.ask("priorities", "priorities", own).items():
                if call.status:
                    errors[shards == link.index] = call.value
        return devices.moved(torch.from_numpy(errors), self.sample_device)

    def stats(self) -> dict[str, float]:
        """Totals, what restarts have lost, and each shard's own numbers as `shard0/size`, ..."""
        with self._turn():
            self._catch_up("stats")
            return totals.stats(self._links, self._ledger, self.capacity) | {"beta": self._beta}

    def __len__(self) -> int:
        """The rows in the shards that are up."""
        with self._turn():
            self._catch_up("len")
            calls = self._links.ask("len", "prepare", dict.fromkeys(self._links.up(), ()))
        return sum(call.status.size for call in calls.values() if call.status)

    def _catch_up(self, what: str) -> None:
        """Send all that waits, so that the call which follows it to each shard sees it."""
        self._links.revive()
        if self._links.up():
            self._links.until(what, self._outbox.send_all)

    def save(self, path: PathLike) -> None:
        """Flush, and write a checkpoint to a folder that all nodes share.

        It replaces the folder's last one only once it is whole. A shard that dies from now on
        restarts from it.

        It holds what this handle has added and what others have flushed, but no steps that wait for
        their n-step return. Each shard writes an ordinary checkpoint, and answers nothing else
        meanwhile. This waits for a shard that is down, and raises if one dies during it.
        """
        with self._turn():
            self.flush()
            saving.save(path, self._settings, self._beta, self._links, self._ledger)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str | None = None,
        sample_device: torch.device | str | None = None,
        retention: Retention | None = None,
        folder: PathLike | None = None,
        timeout: float | None = None,
        shard_options: ShardOptions = None,
    ) -> Self:
        """New shards with the saved rows, keys and settings. Arguments replace what was saved.

        Your own retention policy, `folder` and `shard_options` are not saved, so pass them again.
        """
        saved = saving.read(path, retention)
        given: dict[str, Any] = {
            "device": device,
            "sample_device": sample_device,
            "folder": folder,
            "timeout": timeout,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        settings = launch.checked(dataclasses.replace(saved.settings, **changes))
        ledger, actors = launch.start(settings, shard_options, saved)
        buffer = cls.__new__(cls)
        buffer.__setstate__((settings, ledger, actors, saved.beta))
        return buffer

    def close(self) -> None:
        """Stop the shards, for every handle. Rows that were not saved are gone."""
        if not self._links.closed and ray.is_initialized():
            self._links.closed = True
            launch.stop(self._ledger, self._actors)

    def __repr__(self) -> str:
        settings = self._settings
        return (
            f"ShardedReplayBuffer({self.capacity:,} rows, num_shards={self.num_shards}, "
            f"num_envs={self.num_envs}, device='{settings.device}', priority={settings.priority}, "
            f"retention={settings.retention}, n_step={settings.n_step}, gamma={settings.gamma})"
        )

    @property
    def beta(self) -> float:
        """The weights' exponent for this handle. It stays 0 for unit weights."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = checks.real("beta", value, 0, 1) * self._params.weighted

    @property
    def sample_device(self) -> torch.device:
        # Resolved only when asked for, since actors that never sample may have no GPU.
        return devices.resolve("sample_device", self._settings.sample_device)

    @property
    def capacity(self) -> int:
        return self._settings.slots * self.num_shards

    @property
    def num_shards(self) -> int:
        return self._settings.num_shards

    @property
    def num_envs(self) -> int:
        return self._settings.num_envs
