"""Which stored rows are consecutive steps, judged by the entries that TorchRL's collectors write.

The answer follows any later write to those entries. All that is kept is where a new run began.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...retention import KeepAll, is_ring, run_of
from ...store import RowStore
from .structure import ROOT, column_name

# A policy with `run="episode"` reads the ends from these fields. No entry can have their names.
END_FIELDS = ("terminated", "truncated")

_IDS = column_name(("collector", "traj_ids")), column_name("episode")
_ENDS = tuple(column_name(("next", flag)) for flag in ("done", "terminated", "truncated"))
_START, _STEP, _NEXT_STEP = map(column_name, ("is_init", "step_count", ("next", "step_count")))
_NEXT = column_name("next")
_NO_EVIDENCE = (*_IDS, *_ENDS, _START, column_name("reward"))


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

    def joined(self, store: RowStore, keys: Tensor, restarts: Tensor | None) -> Tensor:
        """For `[batch, n]` consecutive keys, `[batch, n - 1]`: whether each leads to the next.

        Args:
            restarts: The rising keys that follow no row, whatever their entries say.
        """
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
        if restarts is not None:
            later = keys[:, 1:].contiguous()
            joined &= restarts[torch.searchsorted(restarts[:-1], later)] != later
        return joined

    def mark_ends(self, store: RowStore, restarts: Tensor | None) -> None:
        """Bring `END_FIELDS` up to date in a full store, for the compaction that is to come."""
        keys = store.state.keys[: store.state.capacity]
        ends = ~self.joined(store, torch.stack([keys, keys + store.envs], 1), restarts)
        _columns(store, END_FIELDS)["truncated"][:-1] = ends

    def go_on(self, store: RowStore, keys: Tensor, steps: Mapping[str, Tensor]) -> Tensor:
        """Whether each env's next step, `[envs, ...]`, shows that it follows the row of its key.

        Ids and end flags show nothing, since a new run begins with the same ones. An observation
        that is the stored row's next does, and so does a step count that goes up by one.
        """
        assert store.layout is not None
        at, stored = store.find(keys), _columns(store, store.layout.fields)
        silent = {*self._ids(), *self._ends(), *_NO_EVIDENCE}
        expected = {_STEP: stored[_STEP][at] + 1} if _STEP in stored else {}
        for name in stored:
            following = _NEXT + name.removeprefix(ROOT)
            if following in stored and silent.isdisjoint((name, following)):
                expected[name] = stored[following][at]
        agree = [
            (values == steps[name].reshape(len(keys), -1)).all(1)
            for name, values in expected.items()
            if values.numel() == steps[name].numel()
        ]
        return torch.stack(agree).all(0) if agree else torch.zeros_like(keys, dtype=torch.bool)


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
