"""A row store, addressed as TorchRL addresses a storage.

It has one lane, or one for each env where the order of an env's steps matters. Lanes are always
equally long, so either way the rows fill the first positions, and keys count up with no gaps.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...base.devices import moved
from ...base.inputs import as_tensor
from ...retention import run_of
from ...store import RowStore, Write
from ...store.layout import Field, Layout
from .structure import Node, Structure
from .trajectories import END_FIELDS, Trajectories

# TorchRL uses one integer both for `rb[3]` and to name a row in a later update. Ours are told
# apart by size: a slot is below 2^31, and a row's `index` is its key plus at least this.
FIRST_INDEX = 10**12
NO_ROW = FIRST_INDEX - 1  # the index of padding, which updates skip


@dataclass
class Table:
    """A store, and the structure that its rows came in. The caller holds the buffer's lock."""

    store: RowStore
    structure: Structure = field(default_factory=Structure)
    base: int = FIRST_INDEX  # the index of key 0
    by_env: bool = False  # whether each env of `[envs, time]` batches has a lane
    # The rows written before the latest load, after which another run's steps may come.
    loaded: int = 0
    restarts: Tensor | None = None  # the rising keys of such runs' first steps, if there are any

    # The last draw's columns and indices. TorchRL asks the sampler for indices and then the
    # storage for their rows, but the store gives both at once.
    drawn: tuple[list[Tensor], Tensor] | None = field(default=None, init=False)
    # The rows ever written, or None until the device is asked, as after a write that raised.
    _written: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._written = self.written

    @property
    def written(self) -> int:
        if self._written is None:
            self.store.recover()
            self._written = int(self.store.state.counts.sum())
        return self._written

    def compacts_for(self, count: int) -> bool:
        """Whether rows will move before the last of that many new ones is stored."""
        return not self.store.state.ring and count > self.store.fill.room * self.store.envs

    def append(
        self,
        nodes: dict[str, Node],
        columns: dict[str, Tensor],
        count: int,
        error_column: str | None,
        rule: Trajectories,
        errors: Tensor | None = None,
    ) -> Tensor:
        """Store `[1, count, ...]` columns, by time and then env, and return their indices."""
        store, layout, merged = self.store, self.store.layout, None
        by_episode, has_ends = (
            run_of(store.retention) == "episode",
            layout and END_FIELDS[0] in layout.fields,
        )
        if by_episode or has_ends:
            never = torch.zeros((), dtype=torch.bool, device=store.device).expand(1, count)
            columns |= dict.fromkeys(END_FIELDS, never)
        if layout is None or nodes != self.structure.nodes or (by_episode and not has_ends):
            merged, layout = self.structure.merged(nodes), self._widened(columns, 2)
            for name, (_, (column,)) in layout.fields.items():
                if name == error_column and name not in columns:
                    blank = torch.full((), _blank(column.dtype, True), dtype=column.dtype)
                    columns[name] = blank.expand(1, count, *column.shape)
                elif name not in columns:
                    raise ValueError(
                        f"{name} is missing, but the stored rows have it. Pass it with every "
                        "batch, or exclude it from all."
                    )
        columns = {name: columns[name] for name in layout.fields}
        sources = layout.sources(columns, (1, count), store.device)
        if self.compacts_for(count):
            # `rb.extend(rb[:n])` passes views of the very rows that are about to move.
            own = store.state.rows
            inside = range(own.data_ptr(), own.data_ptr() + own.nbytes)
            sources = [t.clone() if t.data_ptr() in inside else t for t in sources]
        steps = count // store.envs
        if store.envs > 1:
            sources = [t[0].unflatten(0, (steps, -1)).transpose(0, 1) for t in sources]
        if errors is not None:
            errors = moved(errors.reshape(steps, -1).t().float(), store.device).contiguous()
        if self.loaded and self.loaded == self.written:
            firsts = {name: t[:, 0] for name, t in zip(layout.fields, sources, strict=True)}
            self._note_restarts(rule, firsts)
        if merged is not None:
            self._adopt(merged, layout, error_column)
        written, self._written = self.written, None
        with store.lock:
            write = Write(sources, steps, errors)
            if by_episode and self.compacts_for(count):
                self._extend_marking_ends(write, steps, rule)
            else:
                (store.write if steps == 1 else store.extend)(write)
        first, self._written = self.base + written, written + count
        return torch.arange(first, first + count, device=store.device)

    def _note_restarts(self, rule: Trajectories, steps: Mapping[str, Tensor]) -> None:
        """Note the envs whose first steps since a load begin anew. On a GPU, this waits."""
        store = self.store
        keys = torch.arange(self.written, self.written + store.envs, device=store.device)
        keys = keys[~rule.go_on(store, keys - store.envs, steps)]
        if (earlier := self.restarts) is not None:
            keys = torch.cat([earlier[store.find(earlier) >= 0], keys])
        self.restarts = keys if len(keys) else None

    def _extend_marking_ends(self, write: Write, steps: int, rule: Trajectories) -> None:
        """Write up to each compaction, so that it sees where all the stored episodes end."""
        store, done = self.store, 0
        while done < steps:
            fill = store.fill
            if not (room := fill.room if fill.exact else fill.slots - len(store) // store.envs):
                rule.mark_ends(store, self.restarts)
            stop = min(done + max(room, 1), steps)
            store.extend(write.part(done, stop))
            done = stop

    def grow(self, capacity: int) -> None:
        """Resize a table that nothing else uses yet."""
        store, state, size = self.store, self.store.state, len(self.store)
        if state.ring and (gone := self.written - size):
            # A ring's rows lie where their keys say, and must fill the first positions of the
            # larger one too. So the keys start again from 0, and `base` keeps the indices.
            for array in (store.packed_rows, state.keys, state.errors, state.masses):
                array[:size] = array[:size].roll(-gone, 0)
            state.keys[:size] -= gone
            state.counts.copy_(state.lengths)
            store.kernels.rebuild_index_and_tree(state)
            store.loaded()
            self.base, self._written = self.base + gone, size
            self.loaded -= gone
            self.restarts = None if self.restarts is None else self.restarts - gone
        store.resize(capacity)

    def overwrite(self, keys: Tensor, nodes: dict[str, Node], columns: dict[str, Tensor]) -> None:
        """Replace these columns of some rows, which keep their indices and priorities."""
        merged, layout = self.structure.merged(nodes), self._widened(columns, keys.ndim)
        sources = layout.sources(columns, tuple(keys.shape), self.store.device)
        self._adopt(merged, layout, None)
        named = {name: t.contiguous() for name, t in zip(columns, sources, strict=True)}
        self.store.put(keys.reshape(-1), [named.get(name) for name in layout.fields])

    def keys_to_write(self, index: Any) -> Tensor:
        """A bad slot is an error. An index may name a row that has gone, which a write skips."""
        if not isinstance(index, slice):
            index = self.integers(index)
            by_slot = index < NO_ROW
            return self.keys(index.masked_scatter(by_slot, self.slots(index[by_slot])))
        return self.keys(self.slots(index))

    def _widened(self, columns: Mapping[str, Tensor], axes: int) -> Layout:
        """The store's layout, with a field added for each of `columns` that it lacks."""
        known = self.store.layout
        fields = known.fields if known else {}
        new = {name: Field.like(name, t, axes) for name, t in columns.items() if name not in fields}
        return Layout(fields | new) if new or known is None else known

    def _adopt(self, nodes: dict[str, Node], layout: Layout, error_column: str | None) -> None:
        """Make room for new entries, such as a policy's outputs after a spell of random actions."""
        store, known = self.store, self.store.layout
        size, old = 0, {}
        if known is not None and layout is not known:
            size, added = len(store), [name for name in layout.fields if name not in known.fields]
            if unknown := [name for name in added if name not in (error_column, *END_FIELDS)]:
                warnings.warn(
                    f"The rows have the new entries {', '.join(unknown)}, which the {size:,} "
                    "stored rows lack. Those now hold zeros, or None for a string.",
                    stacklevel=2,
                )
            old = dict(zip(known.fields, known.views(self.store.packed_rows[:size]), strict=True))

        def move_rows() -> None:
            if store.layout is not layout:
                return
            for name, view in zip(
                layout.fields, layout.views(self.store.packed_rows[:size]), strict=True
            ):
                if name in old:
                    view.copy_(old[name])
                else:
                    view.fill_(_blank(view.dtype, name == error_column))
            self.structure.nodes = nodes

        if layout is known:
            self.structure.nodes = nodes
        else:
            store.journal.attempt(lambda: store.define(layout), move_rows)

    def read(self, slots: Tensor | slice) -> tuple[list[Tensor], Tensor]:
        """Columns and indices. As in torch, one slot or a slice gives views."""
        layout, size = self.store.require_rows(), len(self.store)
        if isinstance(slots, Tensor) and slots.ndim:
            columns = [view.contiguous() for view in layout.views(self.store.packed_rows[slots])]
        else:
            at = slots if isinstance(slots, slice) else int(slots)
            rows = self.store.packed_rows[:size][at]
            # Sending a tensor to another process moves its storage, and the kernels keep the
            # address of ours. By way of NumPy, the same memory gets a storage of its own.
            columns = layout.views(torch.from_numpy(rows.numpy()) if rows.is_cpu else rows)
        return columns, self.store.state.keys[:size][slots] + self.base

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        """Indices and weights. The rows wait in `drawn`."""
        store, device = self.store, self.store.device
        columns = store.require_rows().empty(size, device)
        weight = torch.empty(size, dtype=torch.float32, device=device)
        index = torch.empty(size, dtype=torch.int64, device=device)
        store.sample(columns, weight, index, None)
        self.drawn = columns, index.add_(self.base)
        return index, weight

    def gather(self, keys: Tensor, index: Tensor) -> dict[str, Tensor]:
        """The columns of these rows, which also wait in `drawn` for that `index`."""
        store, layout = self.store, self.store.require_rows()
        columns = layout.empty(len(keys), store.device)
        weight, found = torch.empty_like(keys, dtype=torch.float32), torch.empty_like(keys)
        store.get(keys, columns, weight, found)
        self.drawn = columns, index
        return dict(zip(layout.fields, columns, strict=True))

    def integers(self, index: Any) -> Tensor:
        """Indices, slots or a mask of all rows, as int64 on the store's device."""
        given = as_tensor("index", index)
        if given.dtype == torch.bool and given.shape == (len(self.store),):
            given = given.nonzero()[:, 0]
        elif given.numel() and (given.is_floating_point() or given.dtype == torch.bool):
            raise TypeError(
                f"index is {given.dtype} {list(given.shape)}. Pass a batch's 'index', slots, or a "
                "mask of all rows."
            )
        if given.dtype == torch.int64 and given.device == self.store.device:
            return given
        return moved(given.long(), self.store.device)

    def keys(self, index: Tensor) -> Tensor:
        """The keys for indices or slots. Where there is no such row, the key matches none."""
        if index.is_cpu and index.numel() and index.numpy().min() >= self.base:
            return index - self.base
        state = self.store.state
        slots = index.where(index >= 0, state.capacity).clamp(max=state.capacity)
        keys = torch.where(index >= FIRST_INDEX, index - self.base, state.keys[slots])
        keys.masked_fill_(keys == -1, -2)  # an update to -1 would go uncounted
        return keys.masked_fill_(index == NO_ROW, -1)

    def find(self, index: Tensor) -> Tensor:
        """The slots for indices or slots, with -1 where there is no such row."""
        keys = self.keys(torch.where(index < 0, index + len(self.store), index)).reshape(-1)
        return self.store.find(keys).view(index.shape)

    def holds(self, index: Tensor) -> Tensor:
        """Whether each of some indices names a stored row. Unlike `find`, it needs no length."""
        return self.store.find(index - self.base) >= 0

    def slots(self, index: Any) -> Tensor:
        """As `find`, for any form of index, but a missing row is an error."""
        if isinstance(index, slice):
            return torch.arange(*index.indices(len(self.store)), device=self.store.device)
        index = self.integers(index)
        slots = self.find(index)
        if (slots < 0).any():
            bad = int(index[slots < 0][0])
            why = "whose row is gone" if bad >= FIRST_INDEX else "which is no slot"
            raise IndexError(
                f"index holds {bad}, {why}. The storage has {len(self.store)} rows; "
                "storage.contains(index) says which are among them."
            )
        return slots


def _blank(dtype: torch.dtype, is_error: bool) -> float:
    # An update with NaN is dropped and counted, where one with 0 would starve the row.
    return torch.nan if is_error and dtype.is_floating_point else 0
