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
from torchrl.data.replay_buffers.storages.utils import _collate_id

from ...base import checks
from ...checkpoint import stores
from ...checkpoint.settings import Choices
from ...checkpoint.snapshot import Snapshot, from_dict, to_dict
from ...priority import Priority, Proportional
from ...retention import Retention, default_retention
from ...store import RowStore
from ...store.stats import stats
from . import composition, saving
from .structure import ROOT
from .table import FIRST_INDEX, Table

# `TensorDictReplayBuffer` writes these into every batch, so they are no part of a row.
_ADDED = ("index", "priority_weight")


class CompactingStorage(Storage):
    """A TorchRL storage that, when full, keeps its best rows by compacting in place.

    Use it with `CompactingSampler` and `CompactingWriter`. The `index` that `extend` and `sample`
    give names a row for life; a number below `len(storage)` means whichever row is in that slot.

    Args:
        max_size: Rows in all.
        ndim: 2 stores each step of an `[envs, time]` batch as a row. With 1, as in TorchRL, each
            entry of the first axis is a row.
        priority: By default `rc.Proportional(eps=1e-8, normalize="buffer")`, as TorchRL has it.
        retention: What stays when it fills. `rc.KeepTop()` by default.
        device, seed, backend: As for `rc.ReplayBuffer`.
    """

    _default_checkpointer = saving.Checkpointer

    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        priority: Priority | None = None,
        retention: Retention | None = None,
        seed: int | None = None,
        backend: str | None = None,
    ) -> None:
        max_size = checks.integer("max_size", max_size, 1)
        self.ndim = checks.integer("ndim", ndim, 1, 2, ", or flatten the batches")
        priority = Proportional(eps=1e-8, normalize="buffer") if priority is None else priority
        retention = default_retention() if retention is None else retention
        self._table = Table(RowStore(max_size, 1, device, priority, retention, seed, backend))
        self.device = self._table.store.device
        self._drawn: tuple[list[Tensor], Tensor] | None = None
        self._attaching: Any = None
        super().__init__(max_size)

    def attach(self, buffer: Any) -> None:
        composition.check_options(buffer)
        if buffer._dim_extend not in (None, self.ndim - 1):
            raise ValueError(
                f"dim_extend is {buffer._dim_extend}. Leave it out, and pass batches as [rows], "
                "or as [envs, time] with ndim=2."
            )
        # Rows lie in one lane whatever `ndim` is, so the buffer must transpose nothing.
        buffer._dim_extend = 0
        # TorchRL knows a default only for its own storages.
        buffer._init_collate_fn = buffer._init_collate_fn or _collate_id
        self._attaching = buffer

    @property
    def checkpointer(self) -> saving.Checkpointer:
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
            buffer._sampler._bind(self)
            super().attach(buffer)

    def _check_buffers(self) -> Any:
        """Returns an attached `TensorDictReplayBuffer`, if there is one."""
        found = None
        for buffer in self._attached_entities:
            composition.check_parts(buffer)
            buffer._sampler._storage = self  # `set_sampler` tells the sampler nothing
            found = buffer if buffer._is_tensordict else found
        return found

    def _append(self, data: Any, axes: int) -> Tensor:
        """Store rows that have that many leading axes, and return their indices in that shape."""
        buffer, table = self._check_buffers(), self._table
        data = _stacked(data) if axes and isinstance(data, list) else data
        if is_tensor_collection(data):
            if axes and not data.ndim:
                raise ValueError("data has batch_size []. Give it a batch axis, or pass it to add.")
            axes = min(axes, data.ndim)
        nodes, columns = table.structure.split(data, axes, _ADDED if buffer is not None else ())
        lead = _lead(columns, axes)
        if not (count := lead.numel()):
            return torch.empty(lead, dtype=torch.int64, device=self.device)
        if axes == 2:
            # By time first, so that the newest rows are every env's newest.
            columns = {name: t.transpose(0, 1).flatten(0, 1) for name, t in columns.items()}
        rows = {name: t.unsqueeze(0) if axes else t[None, None] for name, t in columns.items()}
        entry = None if buffer is None else _entry(buffer)
        with table.store.lock:
            if count > 1 and entry in columns and table.compacts_for(count):
                # The buffer reports the batch's errors only afterwards, too late to rank it by.
                sampler = buffer._sampler
                errors = sampler._one_each(columns[entry].detach(), torch.Size([count]))
                default = self._table.store.default_error()
                index = table.append(nodes, rows, count, entry, errors)
                # Under `update_priority=False` it never does, and the rows are due the default.
                # The newest stands in for those already gone: to drop them would wait for a GPU.
                sampler.update_priority(index.where(table.holds(index), index[-1]), default)
            else:
                index = table.append(nodes, rows, count, entry)
        return index if axes == 1 else index.view(lead[::-1]).t().contiguous()

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Overwrite stored rows, or with `set_cursor`, fill the next free slots."""
        table, size = self._table, len(self)
        if set_cursor and not isinstance(cursor, slice):
            wanted = table.integers(cursor)
            following = list(range(size, min(size + wanted.numel(), self.max_size)))
            if wanted.ndim < 2 and wanted.reshape(-1).tolist() == following:
                self._append(data, wanted.ndim)
                return
        without = _ADDED if self._check_buffers() is not None else ()
        with table.store.lock:
            slots = table.slots(cursor)
            data = _stacked(data) if slots.ndim and isinstance(data, list) else data
            nodes, columns = table.structure.split(data, slots.ndim, without)
            if not slots.ndim:
                slots, columns = slots[None], {name: t[None] for name, t in columns.items()}
            table.overwrite(slots, nodes, columns)

    def get(self, index: Any) -> Any:
        buffer, table = self._check_buffers(), self._table
        drawn, self._drawn = self._drawn, None
        if drawn is not None and drawn[1] is index:
            columns = drawn[0]
        else:
            with table.store.lock:
                if not len(self):
                    raise IndexError("The storage is empty. Add rows before you read any.")
                index = slice(None) if index is ... else index
                slots = index if isinstance(index, slice) else table.slots(index)
                columns, index = table.read(slots)
        assert table.store.layout is not None
        named = dict(zip(table.store.layout.fields, columns, strict=True))
        rows = table.structure.join(named, index.shape, self.device)
        if buffer is not None and type(rows) is TensorDict:
            lead = rows.batch_size
            if len(lead) > index.ndim:
                index = index[(...,) + (None,) * (len(lead) - index.ndim)].expand(lead)
            rows._tensordict["index"] = index
        return rows

    def _draw(self, size: int) -> tuple[Tensor, Tensor]:
        """Indices and weights. The rows come from the same pass, and wait for `get`."""
        columns, index, weight = self._table.draw(size)
        self._drawn = columns, index
        return index, weight

    def contains(self, item: Any) -> Any:
        """Whether each index or slot names a stored row."""
        with self._table.store.lock:
            found = self._table.find(self._table.integers(item)) >= 0
        return found if isinstance(item, Tensor) or found.ndim else bool(found)

    def priorities(self, index: Any) -> Tensor:
        """The last |`td_error`| for each index or slot, with NaN where there is no such row."""
        table = self._table
        with table.store.lock:
            keys = table.keys(table.integers(index))
            return table.store.errors(keys.reshape(-1)).view(keys.shape)

    def stats(self) -> dict[str, float]:
        """As `rc.ReplayBuffer.stats`, counted since the storage was last emptied."""
        return stats(self._table.store)

    def __len__(self) -> int:
        return len(self._table.store)

    def _empty(self) -> None:
        table, old = self._table, self._table.store
        # Later indices follow the earlier ones, so that a late update reaches no new row.
        base = table.base + table.written
        seed = old.seed ^ (base - FIRST_INDEX)
        store = RowStore(
            self.max_size, 1, self.device, old.priority, old.retention, seed, old.backend
        )
        store.set_beta(old.beta)
        self._table, self._drawn = Table(store, base=base), None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def flatten(self) -> CompactingStorage:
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
        with self._table.store.lock:
            return to_dict(saving.capture(self._table))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._restore(from_dict(state_dict))

    def _restore(self, snapshot: Snapshot) -> None:
        self._table = saving.restore(snapshot, stores.choices_of(self._table.store))
        self.max_size, self._drawn = self._table.store.state.capacity, None

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            self._share_memory_()
        store = self._table.store
        # The base class's two counters live in shared memory, and serve only other samplers.
        state = {name: value for name, value in vars(self).items() if not name.endswith("_value")}
        table = self.state_dict(), Choices(store.device, None, store.backend, store.retention)
        return state | {"_table": table, "_drawn": None, "_rng": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved, choices = state["_table"]
        super().__setstate__(state | {"_table": saving.restore(from_dict(saved), choices)})

    def __repr__(self) -> str:
        store = self._table.store
        return (
            f"CompactingStorage({len(self):,} of {self.max_size:,} rows, device='{self.device}', "
            f"ndim={self.ndim}, priority={store.priority}, retention={store.retention})"
        )


def _entry(buffer: Any) -> str:
    """The name of the column that holds a buffer's `priority_key`."""
    key = buffer.priority_key
    return ROOT + "".join([f"[{part!r}]" for part in ((key,) if isinstance(key, str) else key)])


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


def _lead(columns: Mapping[str, Tensor], axes: int) -> torch.Size:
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
