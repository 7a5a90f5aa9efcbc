"""Transitions by key: rewriting them, and going from one to the next. Nothing waits for a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base import nest
from ..store import RowStore
from ..store.layout import Layout
from .transitions import DISCOUNT, TERMINATED, TRUNCATED


def update(store: RowStore, keys: Tensor, values: Mapping[str, Any], gamma: float | None) -> None:
    """`ReplayBuffer.update`. Hold the lock. `gamma` is None if rows may span several steps."""
    if not values:
        raise TypeError("update was given no field. Pass one or more, as update(keys, reward=r).")
    if store.layout is None:
        raise ValueError("The buffer is empty, so there is nothing to update. Add rows first.")
    layout = store.layout.served
    columns: list[Tensor | None] = [None] * len(layout.columns)
    for number, value in _columns_in(layout, values).items():
        if (column := layout.columns[number]).name in layout.encoded:
            raise ValueError(
                f"{column.name} has shared frames, which other rows hold too, so it cannot be "
                "updated. Keep what must change in extras, or leave it out of SharedFrames(keys=)."
            )
        columns[number] = layout.conform(column, value, tuple(keys.shape), store.device, "keys")
    if (terminated := columns[TERMINATED]) is not None and columns[DISCOUNT] is None:
        if gamma is None:
            raise ValueError(
                "terminated is given without discount. With n_step > 1 the discount depends on "
                "how many steps a row sums, which a terminated row does not record. Pass both."
            )
        columns[DISCOUNT] = (~terminated).float() * gamma
    store.put(
        keys.view(-1), columns, flags=terminated is not None or columns[TRUNCATED] is not None
    )


def _columns_in(layout: Layout, values: Mapping[str, Any]) -> dict[int, Any]:
    """The arrays among `values`, by the number of their column."""
    numbers = {column.name: number for number, column in enumerate(layout.columns)}
    found = {}
    for name, value in values.items():
        if name not in layout.fields:
            remedy = "Call update_priorities." if name in ("td_error", "weight") else ""
            raise TypeError(
                f"update was given {name}, which is no field of a row. "
                + (remedy or f"Pass some of {list(layout.fields)}.")
            )
        nest.check_names(layout.fields[name].spec, name, spec := nest.spec_of(name, value))
        for path, leaf in zip(nest.paths(spec, name), nest.flatten(spec, name, value), strict=True):
            if path not in numbers:
                stored = [column.name for column in layout.fields[name].columns]
                raise ValueError(
                    f"{path} is not an array of the stored rows, whose {name} has "
                    f"{stored or 'none'}. The first rows fix the fields, so pass only those."
                )
            found[numbers[path]] = leaf
    return found


def follow(store: RowStore, keys: Tensor, length: int, across_episodes: bool) -> Tensor:
    """`ReplayBuffer.follow`. Hold the lock."""
    steps = torch.arange(0, length * store.envs, store.envs, device=store.device)
    keys = (keys[..., None] + steps).masked_fill_(keys[..., None] < 0, -1)
    if store.layout is None:
        return keys.fill_(-1)
    columns: list[Tensor | None] = [None] * len(store.layout.columns)
    ends = torch.empty(2, *keys.shape, dtype=torch.bool, device=store.device)
    if not across_episodes:
        columns[TERMINATED], columns[TRUNCATED] = ends.unbind()
    found = torch.empty_like(keys)
    store.get(keys.view(-1), columns, torch.empty_like(keys, dtype=torch.float32), found)
    broken = found < 0
    if not across_episodes:
        broken[..., 1:] |= ends[..., :-1].any(0)
    return found.masked_fill_(broken.cumsum(-1) > 0, -1)


def mark_truncated(store: RowStore, mask: Tensor | None) -> None:
    """End these envs' episodes at their newest rows, unless those have ended them already."""
    if (layout := store.layout) is None:
        return
    flags = store.packed_rows.view(torch.bool)
    terminated, truncated = (flags[:, layout.places[i][0]] for i in (TERMINATED, TRUNCATED))
    positions = store.find(store.newest_keys())
    ends = (positions >= 0) & ~terminated[positions]
    truncated[positions] |= ends if mask is None else ends & mask
