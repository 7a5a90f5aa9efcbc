"""TorchRL's `Writer`. It runs under the buffer's locks, and so does any compaction."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torchrl.data import Writer

from ...base import checks
from ...checkpoint.archive import replacing
from .storage import CompactingStorage, append


class CompactingWriter(Writer):
    """Appends to a `CompactingStorage`, and returns each new row's lifelong `index`."""

    _goes_by_key = True  # for `composition.check_parts`

    def __init__(self) -> None:
        super().__init__()
        self._write_count = 0

    def register_storage(self, storage: Any) -> None:
        """Join a `CompactingStorage`. Any other is refused."""
        if not isinstance(storage, CompactingStorage):
            raise TypeError(
                f"storage is a {type(storage).__name__}. Pass a CompactingStorage, or use one of "
                "TorchRL's own writers."
            )
        super().register_storage(storage)

    def add(self, data: Any) -> int | Tensor:
        """Store one row, or with `ndim=2` one step of every env, and return the `index`."""
        index = self._write(data, self._storage.ndim - 1)
        return index if index.ndim else int(index)

    def extend(self, data: Any) -> Tensor:
        """Store a batch of any length, even beyond the capacity, and return each row's `index`.

        If the batch has a `td_error`, a compaction on its way in ranks its rows by that. With
        `ndim=2`, an `index` is still one number, and `write_count` counts rows, not time steps.
        """
        return self._write(data, self._storage.ndim)

    def _write(self, data: Any, axes: int) -> Tensor:
        index = append(self._storage, data, axes)
        self._write_count += index.numel()
        return index

    @property
    def _cursor(self) -> int:
        """The slot after the newest row, under the name that TorchRL's writers give it."""
        table = self._storage.table
        state = table.store.state
        return table.written % state.capacity if state.ring else len(table.store)

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        """The count of rows written."""
        return {"write_count": self._write_count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore that count."""
        self._write_count = checks.integer("write_count", state_dict["write_count"], 0)

    def dumps(self, path: str | Path) -> None:
        """Write `state_dict` into a folder."""
        with replacing(Path(path) / "metadata.json") as file:
            file.write(json.dumps(self.state_dict()).encode())

    def loads(self, path: str | Path) -> None:
        """Read what `dumps` wrote."""
        self.load_state_dict(json.loads((Path(path) / "metadata.json").read_text()))
