"""Which stored rows are consecutive steps, judged by the entries that TorchRL's collectors write.

Nothing is kept, so the answer follows any later write to those entries.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...retention import KeepAll, is_ring, run_of
from ...store import RowStore
from .structure import column_name

# A policy with `run="episode"` reads the ends from these fields. No entry can have their names.
END_FIELDS = ("terminated", "truncated")

_IDS = column_name(("collector", "traj_ids")), column_name("episode")
_ENDS = tuple(column_name(("next", flag)) for flag in ("done", "terminated", "truncated"))
_START, _STEP, _NEXT_STEP = map(column_name, ("is_init", "step_count", ("next", "step_count")))


class Trajectories(NamedTuple):
    """A trajectory goes on only where every entry that could say otherwise agrees."""

    traj_key: Any = None
    end_key: Any = None

    def _ids(self) -> tuple[str, ...]:
        return _IDS if self.traj_key is None else (column_name(self.traj_key),)

    def _ends(self) -> tuple[str, ...]:
        return _ENDS if self.end_key is None else (column_name(self.end_key),)

    def check_entries(self, names: Collection[str]) -> None:
        """Refuse rows in which no trajectory's end could be seen."""
        for argument, key in self._asdict().items():
            if key is not None and column_name(key) not in names:
                raise ValueError(
                    f"{argument} is {key!r}, but the rows have no such entry. Name one of "
                    f"{list(names)}, or leave it out."
                )
        if not any(name in names for name in (*self._ids(), *self._ends())):
            raise ValueError(
                f"The rows have none of {', '.join((*_IDS, *_ENDS))}, so the ends of trajectories "
                "cannot be told. Add one, or name your own with traj_key= or end_key=."
            )

    def joined(self, store: RowStore, keys: Tensor) -> Tensor:
        """For `[batch, n]` consecutive keys, `[batch, n - 1]`: whether each leads to the next."""
        at = store.find(keys.reshape(-1)).view(keys.shape)
        names = (*self._ids(), *self._ends(), _START, _STEP, _NEXT_STEP)
        found = {name: column[at] for name, column in _columns(store, names).items()}
        before = {name: values[:, :-1] for name, values in found.items()}
        after = {name: values[:, 1:] for name, values in found.items()}

        breaks = [before[name] != after[name] for name in self._ids() if name in found]
        breaks += [before[name].bool() for name in self._ends() if name in found]
        if _START in found:
            breaks.append(after[_START].bool())
        if _STEP in found:
            skipped = after[_STEP] != before[_STEP] + 1
            if _NEXT_STEP in found:  # one stored step may span several, as with a frame skip
                skipped &= after[_STEP] != before[_NEXT_STEP]
            breaks.append(skipped)
        joined = (at[:, :-1] >= 0) & (at[:, 1:] >= 0)
        for broken in breaks:
            joined &= ~broken.any(2)
        return joined

    def mark_ends(self, store: RowStore) -> None:
        """Bring `END_FIELDS` up to date in a full store, for the compaction that is to come."""
        keys = store.state.keys[: store.state.capacity]
        ends = ~self.joined(store, torch.stack([keys, keys + store.envs], 1))
        _columns(store, END_FIELDS)["truncated"][:-1] = ends


def check_runs(store: RowStore, length: int, owner: str = "retention") -> None:
    """Refuse a policy that does not keep `length` consecutive rows together."""
    policy, run = store.retention, run_of(store.retention) or 1
    if not (is_ring(policy) or isinstance(policy, KeepAll) or run == "episode" or run >= length):
        raise ValueError(
            f"{owner} is {policy}, which would evict rows from within slices of slice_len="
            f"{length}. Give the policy run='episode' or run={length} or more, or use "
            "rc.KeepNewest() or rc.KeepAll()."
        )


def _columns(store: RowStore, names: Collection[str]) -> Mapping[str, Tensor]:
    """Those of the columns that the rows have, as `[positions, numbers]` views."""
    layout, rows = store.layout, store.packed_rows
    assert layout is not None
    return {
        column.name: rows[:, offset : offset + size].view(column.stored)
        for column, (offset, size) in zip(layout.columns, layout.places, strict=True)
        if column.name in names
    }
