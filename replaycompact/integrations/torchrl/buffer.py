"""TorchRL's `TensorDictReplayBuffer`, where a call of its own would miss our rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import unravel_key
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from ...base import inputs
from . import composition
from .lost_writes import entries_in, is_key
from .slices import CompactingSliceSampler
from .structure import column_name


class CompactingReplayBuffer(TensorDictReplayBuffer):
    """What `make_replay_buffer` returns."""

    def __setattr__(self, name: str, value: Any) -> None:
        composition.refuse_setting(name)
        super().__setattr__(name, value)

    def update_tensordict_priority(self, data: Any) -> None:
        # TorchRL takes each line of a `[slices, time]` batch for one row, and updates its first.
        if data.ndim > 1 and isinstance(self.sampler, CompactingSliceSampler):
            data = data.select("index", self.priority_key, strict=False).reshape(-1)
        super().update_tensordict_priority(data)

    # TorchRL makes these writes to `storage[:]`. Ours is put together for each read, so only what
    # is written into its tensors would last.

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_key(index):
            self._edit(lambda rows: rows.set(index, value), [index], in_place=False)
        else:
            super().__setitem__(index, value)

    def set_(self, key: Any, value: Any) -> Any:
        self._refuse_overflow({key: value})
        return self._edit(lambda rows: rows.set_(key, value), [key])

    def set_at_(self, key: Any, value: Any, index: Any) -> Any:
        self._refuse_overflow({key: value})
        return self._edit(lambda rows: rows.set_at_(key, value, index), [key])

    def update_(
        self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None
    ) -> Any:
        def update(rows: Any) -> None:
            rows.update_(input_dict_or_td, clone=clone, keys_to_update=keys_to_update)

        keys = [key for key in keys_to_update or input_dict_or_td.keys() if key != "index"]
        self._refuse_overflow(input_dict_or_td, keys_to_update)
        return self._edit(update, keys)

    def _refuse_overflow(self, entries: Any, only: Any = None) -> None:
        """These are copied straight into the stored tensors, so no other check sees them."""
        layout = self.storage.table.store.layout
        for key, value in entries_in(entries):
            field = layout and layout.fields.get(name := column_name(key))
            if field and isinstance(value, Tensor) and value.is_floating_point():
                dtype = field.columns[0].dtype
                if dtype.is_floating_point and (not only or key in map(unravel_key, only)):
                    inputs.cast(name, value.detach(), dtype)

    def _edit(self, change: Callable[[Any], Any], keys: list[Any], in_place: bool = True) -> Any:
        for key in {"index", "priority_weight"}.intersection(keys):
            raise ValueError(
                f"{key!r} is written into each batch and never stored. Use another name, or call "
                "update_priority to change priorities."
            )
        storage = self.storage
        with self._replay_lock:
            change(rows := storage[:])
            rows = rows.select(*keys, strict=False)
            if in_place:  # which strings cannot be
                rows = rows.select(*[k for k, v in rows.items(True) if is_non_tensor(v)])
            if not rows.is_empty():
                storage[:] = rows
        return self
