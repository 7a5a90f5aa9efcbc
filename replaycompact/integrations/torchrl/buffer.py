"""TorchRL's `TensorDictReplayBuffer`, where a call of its own would miss our rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import unravel_key
from tensordict.utils import is_non_tensor
from torchrl.data import TensorDictReplayBuffer

from .slices import CompactingSliceSampler


class CompactingReplayBuffer(TensorDictReplayBuffer):
    """What `make_replay_buffer` returns."""

    def update_tensordict_priority(self, data: Any) -> None:
        # TorchRL takes each line of a `[slices, time]` batch for one row, and updates its first.
        if data.ndim > 1 and isinstance(self.sampler, CompactingSliceSampler):
            data = data.select("index", self.priority_key, strict=False).reshape(-1)
        super().update_tensordict_priority(data)

    # TorchRL makes these writes to `storage[:]`. Ours is put together for each read, so only what
    # is written into its tensors would last.

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str) or (isinstance(index, tuple) and unravel_key(index)):
            self._edit(lambda rows: rows.set(index, value), [index], in_place=False)
        else:
            super().__setitem__(index, value)

    def set_(self, key: Any, value: Any) -> Any:
        return self._edit(lambda rows: rows.set_(key, value), [key])

    def set_at_(self, key: Any, value: Any, index: Any) -> Any:
        return self._edit(lambda rows: rows.set_at_(key, value, index), [key])

    def update_(
        self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None
    ) -> Any:
        def update(rows: Any) -> None:
            rows.update_(input_dict_or_td, clone=clone, keys_to_update=keys_to_update)

        keys = [key for key in keys_to_update or input_dict_or_td.keys() if key != "index"]
        return self._edit(update, keys)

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
