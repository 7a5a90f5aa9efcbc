"""TorchRL's `Storage`, on the row store."""

from __future__ import annotations

from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection, lazy_stack
from torch import Tensor
from torch.utils import _pytree as pytree
from torchrl.data import Storage
from torchrl.data.replay_buffers.utils import _reduce

from ... import disk
from ...base import checks, devices
from ...checkpoint import stores
from ...checkpoint.archive import PathLike
from ...checkpoint.settings import Choices
from ...checkpoint.snapshot import from_dict
from ...priority import Priority, Proportional
from ...retention import Retention, default_retention, run_of
from ...store import RowStore
from ...store.stats import stats
from . import composition, lost_writes, saving
from .structure import ROOT, Structure, column_name
from .table import FIRST_INDEX, Table
from .trajectories import Trajectories, check_runs

# `TensorDictReplayBuffer` writes these into every batch, so they are no part of a row.
_ADDED = ("index", "priority_weight")


class CompactingStorage(Storage):
    """A TorchRL storage that, when full, keeps its best rows by compacting in place.

    Use it with `CompactingSampler` and `CompactingWriter`. The `index` that `extend` and `sample`
    give names a row for life; a number below `len(storage)` means whichever row is in that slot.

    Rows are TensorDicts, tensorclasses, tensors or pytrees, with any nesting, dtypes and inner
    batch sizes. Strings are stored as codes, and each distinct one stays in memory until `empty()`.
    An entry that first appears in a later batch is added, with a warning, and older rows get zeros.
    A missing entry is an error, except for `td_error`, which is stored as NaN. A retention policy
    of your own reads an entry as `getattr(rows, "data['next']['reward']")`.

    `max_size`, `ndim` and `device` cannot be assigned.

    Args:
        max_size: Rows in all.
        ndim: 2 stores each step of an `[envs, time]` batch as a row. With 1, as in TorchRL, each
            entry of the first axis is a row.
        priority: By default `rc.Proportional(eps=1e-8, normalize="buffer")`, as TorchRL has it.
        retention: What stays when it fills, by default as in `rc.ReplayBuffer`.
        device, folder, seed, backend: As for `rc.ReplayBuffer`.
    """

    _default_checkpointer = saving.Checkpointer
    # A `CompactingSliceSampler` sets these.
    slice_len: int | None = None
    trajectories = Trajectories()

    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        priority: Priority | None = None,
        retention: Retention | None = None,
        folder: PathLike | None = None,
        seed: int | None = None,
        backend: str | None = None,
    ) -> None:
        max_size = checks.integer("max_size", max_size, 1)
        self.ndim = checks.integer("ndim", ndim, 1, 2, ", or flatten the batches")
        priority = Proportional(eps=1e-8, normalize="buffer") if priority is None else priority
        retention = default_retention() if retention is None else retention
        allocator = disk.allocator_for(folder)
        store = RowStore(
            max_size, 1, device, priority, retention, seed, backend, allocator=allocator
        )
        # The rows. It is for the sampler, the writer and the checkpointer, and not for programs.
        self.table = Table(store)
        self.device = self.table.store.device
        self._attaching: Any = None
        super().__init__(max_size)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is CompactingStorage:  # a subclass may have its own by those names
            composition.refuse_setting(name)
        if name in ("max_size", "ndim", "device") and name in vars(self):
            wanted = devices.resolve(name, value) if name == "device" else value
            if wanted != getattr(self, name):
                raise AttributeError(
                    f"{name} cannot be set to {value!r}, since the rows would not follow it. Make "
                    "a new buffer with that value. If only its capacity or device differs, it can "
                    "load this one's state_dict()."
                )
            return
        super().__setattr__(name, value)

    def attach(self, buffer: Any) -> None:
        """Join a buffer, or refuse one whose options compaction would break."""
        composition.adapt(buffer, self.ndim)
        self._attaching = buffer

    def use_table(self, table: Table) -> None:
        self.__dict__.update(table=table, max_size=table.store.state.capacity)

    def serve_slices(self, length: int, trajectories: Trajectories) -> None:
        """Keep each env's steps in order from now on, or say why that cannot be."""
        if (length, trajectories) != (self.slice_len, self.trajectories):
            self.check_table(self.table, length, "retention")
            self.slice_len, self.trajectories = length, trajectories

    def check_table(self, table: Table, slice_len: int | None, policy: str) -> None:
        """Refuse rows that this storage could not go on from. `policy` names their retention."""
        if table.by_env and self.ndim != 2:
            raise ValueError(
                "ndim is 1, but the saved rows came as [envs, time]. Make the buffer with ndim=2."
            )
        if slice_len is None:
            return
        check_runs(table.store, slice_len, policy)
        if self.ndim == 2 and table.written and not table.by_env:
            raise ValueError(
                f"slice_len is {slice_len}, but these rows were stored with no record of their "
                "envs. Extend a new buffer that has slice_len with the [envs, time] batches."
            )

    @property
    def checkpointer(self) -> saving.Checkpointer:
        """What `dumps` and `loads` use. It cannot be replaced by one of TorchRL's."""
        return self._checkpointer

    @checkpointer.setter
    def checkpointer(self, value: Any) -> None:
        # A buffer assigns this as soon as it has all its parts, and calls nothing else then.
        buffer, self._attaching = self._attaching, None
        if not isinstance(value, saving.Checkpointer | None):
            raise TypeError(
                f"checkpointer is a {type(value).__name__}, which would lose the rows' indices and "
                "priorities. Leave it out."
            )
        self._checkpointer = value or saving.Checkpointer()
        if buffer is not None:
            composition.check_parts(buffer)
            composition.sampler_of(buffer).register_storage(self, new_buffer=True)
            super().attach(buffer)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Overwrite stored rows, or with `set_cursor`, fill the next free slots."""
        table, size = self.table, len(self)
        if set_cursor and not isinstance(cursor, slice):
            wanted = table.integers(cursor)
            following = list(range(size, min(size + wanted.numel(), self.max_size)))
            if wanted.ndim < 2 and wanted.reshape(-1).tolist() == following:
                append(self, data, wanted.ndim)
                return
        without = _ADDED if composition.check_buffers(self) is not None else ()
        with table.store.lock:
            keys = table.keys_to_write(cursor)
            data = _stacked(data) if keys.ndim and isinstance(data, list) else data
            nodes, columns = table.structure.split(data, keys.ndim, without)
            if not keys.ndim:
                keys, columns = keys[None], {name: t[None] for name, t in columns.items()}
            table.overwrite(keys, nodes, columns)

    def get(self, index: Any) -> Any:
        """The rows that these indices or slots name. A slice or a single slot gives a view."""
        buffer, table = composition.check_buffers(self), self.table
        drawn, table.drawn = table.drawn, None
        if drawn is not None and drawn[1] is index:
            columns = drawn[0]
        else:
            with table.store.lock:
                if not len(self):
                    raise IndexError("The storage is empty. Add rows before you read any.")
                index = slice(None) if index is ... else index
                if isinstance(index, slice):
                    lost_writes.refuse(table.structure)
                slots = index if isinstance(index, slice) else table.slots(index)
                columns, index = table.read(slots)
        assert table.store.layout is not None
        named = dict(zip(table.store.layout.fields, columns, strict=True))
        rows = table.structure.join(named, index.shape, self.device)
        if buffer is not None and type(rows) is TensorDict:
            lead = rows.batch_size
            if len(lead) > index.ndim:
                index = index[(...,) + (None,) * (len(lead) - index.ndim)].expand(lead)
            rows._tensordict["index"] = index  # noqa: SLF001, to skip the checks of `set`
        return rows

    def contains(self, item: Any) -> Any:
        """Whether each index or slot names a stored row."""
        with self.table.store.lock:
            found = self.table.find(self.table.integers(item)) >= 0
        return found if isinstance(item, Tensor) or found.ndim else bool(found)

    def priorities(self, index: Any) -> Tensor:
        """The last |`td_error`| for each index or slot, with NaN where there is no such row."""
        table = self.table
        with table.store.lock:
            keys = table.keys(table.integers(index))
            return table.store.errors(keys.reshape(-1)).view(keys.shape)

    def stats(self) -> dict[str, float]:
        """As `rc.ReplayBuffer.stats`, counted since the storage was last emptied."""
        return stats(self.table.store)

    def __len__(self) -> int:
        return len(self.table.store)

    def _empty(self) -> None:
        table, old = self.table, self.table.store
        # Later indices follow the earlier ones, so that a late update reaches no new row.
        base = table.base + table.written
        self.table = Table(_like(old, self.max_size, 1, old.seed ^ (base - FIRST_INDEX)), base=base)

    @property
    def shape(self) -> torch.Size:
        """`[len(storage)]`, whatever `ndim` is."""
        return torch.Size([len(self)])

    def flatten(self) -> CompactingStorage:
        """The storage itself, which is flat already."""
        return self

    @property
    def _last_cursor_index(self) -> int:
        # Everything in TorchRL that looks for trajectories asks for this.
        raise TypeError(f"A CompactingStorage has no trajectories: {composition.UNORDERED}.")

    def _max_size_along_dim0(self, **_: Any) -> int:
        raise TypeError(
            "A CompactingStorage chooses its own slots. Write to it with CompactingWriter()."
        )

    def _share_memory_(self) -> None:
        raise ValueError(f"A CompactingStorage cannot be shared: {composition.UNSHARED}.")

    def state_dict(self) -> dict[str, Any]:
        """The rows, with their indices and priorities, beta and the random state."""
        with self.table.store.lock:
            return stores.state_dict(self.table.store, saving.capture(self.table))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a `state_dict`.

        As with `loads`, a larger storage keeps its capacity, and a smaller one grows, with a
        warning.
        """
        saving.load_into(self, saving.from_state(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            self._share_memory_()
        store = self.table.store
        # The base class's two counters live in shared memory, and serve only other samplers.
        state = {name: value for name, value in vars(self).items() if not name.endswith("_value")}
        table = self.state_dict(), Choices(store.device, None, store.backend, store.retention)
        del state["table"]
        return state | {"_table": table, "_folder": disk.folder_of(store), "_rng": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved, choices = state["_table"]
        allocator = disk.allocator_for(disk.unpickled_folder(state.get("_folder"), choices.device))
        state = {k: v for k, v in state.items() if k not in ("_table", "_folder", "_drawn")}
        super().__setstate__(
            state | {"table": saving.restore(from_dict(saved), choices, allocator)}
        )

    def __repr__(self) -> str:
        store = self.table.store
        return (
            f"CompactingStorage({len(self):,} of {self.max_size:,} rows, device='{self.device}', "
            f"ndim={self.ndim}, priority={store.priority}, retention={store.retention})"
        )


def append(storage: CompactingStorage, data: Any, axes: int) -> Tensor:
    """Store rows that have that many leading axes, and return their indices in that shape."""
    buffer, table = composition.check_buffers(storage), storage.table
    data = _stacked(data) if axes and isinstance(data, list) else data
    ordered = storage.slice_len is not None or (run_of(table.store.retention) or 1) != 1
    by_env = table.by_env or (ordered and storage.ndim == 2 and not table.written)
    if is_tensor_collection(data):
        if by_env and data.ndim < axes:
            raise ValueError(
                f"data has batch_size {list(data.batch_size)}, but ndim is 2. Pass [envs, time], "
                "or make the buffer with ndim=1 for one env or for whole trajectories."
            )
        if axes and not data.ndim:
            raise ValueError("data has batch_size []. Give it a batch axis, or pass it to add.")
        axes = min(axes, data.ndim)
    nodes, columns = table.structure.split(data, axes, _ADDED if buffer is not None else ())
    lead = _batch_shape(columns, axes)
    if not (count := lead.numel()):
        return torch.empty(lead, dtype=torch.int64, device=storage.device)
    if storage.slice_len is not None or run_of(table.store.retention) == "episode":
        storage.trajectories.check_entries(columns)
    if storage.slice_len is not None and (further := nodes[ROOT].shape):
        raise ValueError(
            f"data has batch_size {[*lead, *further]}, but slices need a row for each step. Pass "
            "[time], or make the buffer with ndim=2 and pass [envs, time]."
        )
    if by_env:
        table = _table_by_env(storage, lead[0] if lead else 1)
    if axes == 2:
        # By time first, so that the newest rows are every env's newest.
        columns = {name: t.transpose(0, 1).flatten(0, 1) for name, t in columns.items()}
    rows = {name: t.unsqueeze(0) if axes else t[None, None] for name, t in columns.items()}
    entry = None if buffer is None else column_name(buffer.priority_key)
    with table.store.lock:
        if count > 1 and entry in columns and table.compacts_for(count):
            # TorchRL reports a batch's errors only after the write. This write compacts, so it
            # must rank the new rows by them now.
            sampler = composition.sampler_of(buffer)
            errors = one_each(columns[entry].detach(), torch.Size([count]), sampler.reduction)
            default = table.store.default_error()
            index = table.append(nodes, rows, count, entry, storage.trajectories, errors)
            # Then the rows get the default, as new ones do, in case TorchRL never reports them
            # (`update_priority=False`). Indices of rows that are gone already are replaced by the
            # newest, since filtering them out would wait for a GPU.
            sampler.update_priority(index.where(table.holds(index), index[-1]), default)
        else:
            index = table.append(nodes, rows, count, entry, storage.trajectories)
    if by_env:
        storage.use_table(table)
    return index if axes == 1 else index.view(lead[::-1]).t().contiguous()


def one_each(errors: Tensor, shape: torch.Size, reduction: str) -> Tensor:
    """One error for each index of that shape, reduced from several if need be."""
    if errors.numel() == 1:
        return errors.reshape(()).expand(shape)
    if errors.shape in (shape, (*shape, 1), (1, *shape)):
        return errors
    if errors.shape[: len(shape)] != shape:
        raise ValueError(
            f"priority has shape {list(errors.shape)}, but index has {list(shape)}. "
            "Pass one for each index, or a single number for all."
        )
    return _reduce(errors.reshape(shape.numel(), -1), reduction, dim=1)


def _table_by_env(storage: CompactingStorage, envs: int) -> Table:
    """The storage's table, with a lane for each env. The first batch says how many there are."""
    table, old = storage.table, storage.table.store
    if table.written and envs != old.envs:
        raise ValueError(
            f"data has {envs} envs on its first axis, but the stored rows have {old.envs}, and "
            "each env's steps are joined to its earlier ones. Pass the same envs in every batch."
        )
    if not table.written:
        needed = envs * (storage.slice_len or 1)
        checks.integer("capacity", storage.max_size, needed, why=f", for data's {envs} envs")
        store = _like(old, storage.max_size, envs, old.seed)
        storage.table = Table(
            store, Structure(words=table.structure.words), table.base, by_env=True
        )
    return storage.table


def _like(old: RowStore, capacity: int, envs: int, seed: int) -> RowStore:
    store = RowStore(
        capacity,
        envs,
        old.device,
        old.priority,
        old.retention,
        seed,
        old.backend,
        allocator=old.allocator,
    )
    store.set_beta(old.beta)
    return store


def _stacked(rows: list[Any]) -> Any:
    if not rows:
        raise ValueError("data is an empty list. Pass one row or more.")
    try:
        if is_tensor_collection(rows[0]):
            return lazy_stack(rows)
        return pytree.tree_map(lambda *ts: torch.stack([torch.as_tensor(t) for t in ts]), *rows)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ValueError(
            "data is a list whose rows cannot be stacked. Give them one structure and shape."
        ) from error


def _batch_shape(columns: Mapping[str, Tensor], axes: int) -> torch.Size:
    if not columns:
        raise ValueError("data has no values to store. Pass rows with at least one tensor.")
    lead = next(iter(columns.values())).shape[:axes]
    for name, column in columns.items():
        if column.ndim < axes or column.shape[:axes] != lead:
            raise ValueError(
                f"{name} has shape {list(column.shape)}. Every entry must begin with the same "
                f"{axes} batch axes, which for the first are {list(lead)}."
            )
    return lead
