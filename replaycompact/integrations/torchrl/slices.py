"""Batches in the form of TorchRL's `SliceSampler`, drawn by priority."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base import checks
from ...base.inputs import as_tensor
from ...samplers.on_torch import random_words
from .sampler import CompactingSampler
from .storage import CompactingStorage
from .structure import column_name
from .table import NO_ROW, Table
from .trajectories import Trajectories

# Draws that fall on stretches too short for a slice are replaced from a further draw, which starts
# at the first size and doubles. Its rows and their neighbours stay within the second.
_FIRST_POOL, _MOST_KEYS, _MOST_POOLS = 256, 2**22, 16


class CompactingSliceSampler(CompactingSampler):
    """Draws `batch_size // slice_len` slices of consecutive steps, laid end to end.

    A row is drawn by its priority, and then one of the whole slices that contain it, uniformly.
    Every step has the drawn row's `priority_weight`, and its own `index`. In a buffer that you
    composed, report errors from the flat batch: given `[slices, time]`, TorchRL's own class updates
    only the first steps. `num_slices`, `span` and `output_layout` are not taken.

    The storage's retention needs `run="episode"` or a run of at least `slice_len`, or to be
    `rc.KeepNewest()` or `rc.KeepAll()`. Others are refused, as are dumps made with them. With
    `ndim=2`, each env's steps are joined from one batch to the next. The first batch fixes the
    number of envs, and the capacity is rounded down to a multiple of it. With `ndim=1`, rows are
    joined in the order that they came.

    Besides `traj_key` and `end_key`, a slice stops at an evicted row, before a stored `is_init`,
    and where `step_count` jumps. Entries that the rows lack are ignored, but they need an id or an
    end flag. Nothing else shows a break, so steps that you drop need `step_count`.

    A new run repeats an old one's ids. So after a load, an env's next step is joined to its stored
    ones only if its entries are those under the last row's `"next"`, such as the observation, or
    its `step_count` goes on. On a GPU, that first `extend` waits.

    Args:
        traj_key: A slice stops where this entry changes. By default, `("collector", "traj_ids")`
            and `"episode"`.
        end_key: A slice stops after a row that has this set. By default, `done`, `terminated` and
            `truncated` under `"next"`.
        truncated_key: Set at each slice's last step, as is `done` beside it. None leaves the flags
            as stored.
        init_key: Set at each slice's first step, if the rows have it. None leaves it as stored.
        strict_length: Serve only whole slices. On a GPU, checking that waits. A finished stretch
            that is too short can then never be sampled, so when a draw falls on it, its errors are
            lowered to the least in the batch, and it leaves early. With False, it is served as it
            is, and the batch is shorter.
        pad_output: With `strict_length=False`, repeat a short slice's last step, and add
            `("collector", "mask")`. Padding has weight 0 and an `index` that updates skip. This
            form never waits for a GPU.
        reduction: As for `CompactingSampler`.
    """

    def __init__(
        self,
        slice_len: int,
        *,
        traj_key: Any = None,
        end_key: Any = None,
        truncated_key: Any = ("next", "truncated"),
        init_key: Any = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        reduction: str = "max",
    ) -> None:
        super().__init__(reduction=reduction)
        if pad_output and strict_length:
            raise ValueError(
                "pad_output is True, but with strict_length=True no slice is short. Pass "
                "strict_length=False too."
            )
        self.slice_len, self.traj_key, self.end_key = slice_len, traj_key, end_key
        self.truncated_key, self.init_key = truncated_key, init_key
        self.strict_length, self.pad_output = strict_length, pad_output

    @property
    def slice_len(self) -> int:
        """Steps in a slice."""
        return self._length

    @slice_len.setter
    def slice_len(self, value: int) -> None:
        length = checks.integer("slice_len", value, 1, 2**30)
        if self._storage is not None:
            self._storage.serve_slices(length, self._storage.trajectories)
        self._length = length

    def register_storage(self, storage: CompactingStorage, *, new_buffer: bool = False) -> None:
        storage.serve_slices(self._length, Trajectories(self.traj_key, self.end_key))
        super().register_storage(storage, new_buffer=new_buffer)

    def _draw(self, storage: CompactingStorage, size: int) -> tuple[Tensor, dict[Any, Tensor]]:
        self.register_storage(storage)
        table, length, store = storage.table, self._length, storage.table.store
        if size % length:
            raise ValueError(
                f"batch_size is {size}, which counts steps. Pass a multiple of slice_len={length}."
            )
        with store.lock:
            storage.trajectories.check_entries(store.require_rows().fields)
            slices = _slices(table, storage.trajectories, size // length, length)
            if self.strict_length:
                slices = _made_whole(table, storage.trajectories, slices)
            keys, weight, _ = slices
            real = keys >= 0
            first, last = torch.zeros_like(real), real.clone()
            first[:, 0] = True
            last[:, :-1] &= ~real[:, 1:]
            # As in TorchRL, padding repeats the last real step.
            steps = [
                keys.where(real, keys.amax(1, True)),
                weight[:, None] * real,
                first,
                last,
                real,
            ]
            if not (self.strict_length or self.pad_output):
                steps = [values[real] for values in steps]
            keys, weight, first, last, real = (values.reshape(-1) for values in steps)
            index = (keys + table.base).where(real, NO_ROW)
            columns = table.gather(keys, index)

        info = {"priority_weight": weight, **self._marks(columns, first, last)}
        return index, info | ({("collector", "mask"): real} if self.pad_output else {})

    def _marks(self, columns: dict[str, Tensor], first: Tensor, last: Tensor) -> dict[Any, Tensor]:
        """The flags that stop value estimators and recurrent modules at each slice's edges."""
        marks = {}
        if (key := self.truncated_key) is not None:
            done, terminated = (
                flag if isinstance(key, str) else (*key[:-1], flag)
                for flag in ("done", "terminated")
            )
            marks[key] = last[:, None]
            marks[done] = _or(columns.get(column_name(done), marks[key]), last)
            marks[terminated] = columns.get(column_name(terminated), torch.zeros_like(marks[key]))
        if self.init_key is not None and (name := column_name(self.init_key)) in columns:
            marks[self.init_key] = _or(columns[name], first)
        return marks

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """`priority` has an error for each step, or one for each slice."""
        index, errors = self._using(storage).table.integers(index), as_tensor("priority", priority)
        by_slice = errors.ndim and len(errors) * self._length == index.numel()
        if by_slice and errors.numel() == len(errors) > 1 and errors.stride(0):
            errors = errors.reshape(-1, 1).expand(-1, self._length).reshape(index.shape)
        super().update_priority(index, errors, storage=storage)

    def _sampleable_count(self, storage: Any, batch_size: int) -> int:
        """What `can_sample` and `sample(wait=True)` ask. This reads every row."""
        storage = self._using(storage)
        if not self.strict_length or not len(storage):
            return len(storage)
        with storage.table.store.lock:
            return _whole_slices(storage.table, storage.trajectories, self._length)

    def __repr__(self) -> str:
        return (
            f"CompactingSliceSampler(slice_len={self._length}, strict_length={self.strict_length}, "
            f"reduction={self.reduction!r})"
        )


class _Slices(NamedTuple):
    keys: Tensor  # [slices, length], with -1 past the end of a short stretch
    weight: Tensor
    drawn: Tensor  # the key of the row that each was drawn by

    def take(self, chosen: Tensor) -> _Slices:
        return _Slices(*(values[chosen] for values in self))


def _slices(table: Table, rule: Trajectories, count: int, length: int) -> _Slices:
    store = table.store
    assert store.layout is not None
    weight = torch.empty(count, dtype=torch.float32, device=store.device)
    drawn = torch.empty(count, dtype=torch.int64, device=store.device)
    store.sample([None] * len(store.layout.columns), weight, drawn, None)

    reach = length - 1
    around = torch.arange(-reach, length, device=store.device)
    joined = rule.joined(store, drawn[:, None] + around * store.envs, table.restarts)
    before, after = (
        side.cumprod(1).sum(1) for side in (joined[:, :reach].flip(1), joined[:, reach:])
    )
    choices = (before + after + 1 - reach).clamp_(min=1)
    back = before - random_words(store, count, 0) % choices
    steps = around[reach:] - back[:, None]
    keys = (drawn[:, None] + steps * store.envs).where(steps <= after[:, None], -1)
    return _Slices(keys, weight, drawn)


def _made_whole(table: Table, rule: Trajectories, slices: _Slices) -> _Slices:
    """Draw again in place of the short slices. On a GPU, this waits."""
    store, (count, length) = table.store, slices.keys.shape
    whole = slices.keys[:, -1] >= 0
    if whole.all():
        return slices
    short, slices, found = slices.keys[~whole], slices.take(whole), int(whole.sum())
    for number in range(_MOST_POOLS):
        pool = min(max(count, _FIRST_POOL) << number, max(_MOST_KEYS // length, 1))
        more = _slices(table, rule, pool, length)
        more = more.take((more.keys[:, -1] >= 0).nonzero()[: count - found, 0])
        slices = _Slices(*map(torch.cat, zip(slices, more, strict=True)))
        if (found := len(slices.keys)) == count:
            break
        if not found and number == 0 and not _whole_slices(table, rule, length):
            break
    if not found:
        raise RuntimeError(
            f"No draw found slice_len={length} consecutive steps of one trajectory. Add longer "
            "trajectories first, or pass a smaller slice_len or strict_length=False. To join an "
            "env's steps across batches, pass them as [envs, time], with ndim=2."
        )
    if found < count:  # only if whole slices have next to none of the priority
        slices = slices.take(torch.arange(count, device=store.device) % found)
    if not store.params.by_buffer:  # each draw has scaled its weights by its own rows
        masses = store.state.masses[store.find(slices.drawn)]
        slices = slices._replace(weight=(masses.min() / masses).nan_to_num(1) ** store.beta)
    _demote(table, short, store.errors(slices.keys.view(-1)).min())
    return slices


def _demote(table: Table, short: Tensor, error: Tensor) -> None:
    """Lower the errors of finished stretches that are too short for a slice.

    No batch holds them, so no update reaches them, and they would keep a high priority for ever.
    """
    store = table.store
    keys = short[short.amax(1) + store.envs < table.written].view(-1)
    keys = keys[store.errors(keys) > error]
    store.update(keys, error.expand(keys.shape))


def _whole_slices(table: Table, rule: Trajectories, length: int) -> int:
    store = table.store
    keys = store.stored_keys()
    joined = rule.joined(store, torch.stack([keys, keys + store.envs], 1), table.restarts)
    breaks = (~joined).view(-1).nonzero()[:, 0]
    lengths = breaks.diff(prepend=breaks.new_full((1,), -1))
    return int((lengths - length + 1).clamp_(min=0).sum())


def _or(stored: Tensor, marks: Tensor) -> Tensor:
    return stored.bool() | marks.view(-1, *[1] * (stored.ndim - 1))
