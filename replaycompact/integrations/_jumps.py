"""Noticing resets that a program does not report, since its observations jump."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import nest
from ..base.inputs import as_tensor
from ..buffer import ReplayBuffer
from ..core.buffer import intake_of
from ..store import RowStore


def arrays_of(name: str, obs: Any) -> dict[str, Tensor]:
    """The arrays of an observation, by their paths inside it."""
    if isinstance(obs, Tensor):
        return {"": obs}
    spec = nest.spec_of(name, obs)
    leaves = zip(nest.paths(spec, ""), nest.flatten(spec, name, obs), strict=True)
    return {path: as_tensor(name + path, leaf) for path, leaf in leaves}


def jumped_from_stored(buffer: ReplayBuffer, obs: dict[str, Tensor]) -> Tensor | None:
    """As `jumped`, from the newest steps of a buffer that was loaded or filled some other way."""
    intake = intake_of(buffer)
    if intake.store.layout is None or not (len(buffer) or intake.collector):
        return None
    layout, last, narrowed = intake.store.layout.served, {}, {}
    rows = arrays_of("next_obs", buffer.get(buffer.newest_keys(), ("next_obs",)).next_obs)
    for column, (path, newest) in zip(layout.fields["next_obs"].columns, rows.items(), strict=True):
        if path not in obs:
            return None
        newest = newest.to(column.stored)
        if (collector := intake.collector) is not None:
            # A step that waits for its n-step return is newer than any row.
            waits = (collector.counts > 0).to(newest.device)
            held = _held(intake.store, collector.held, layout.columns.index(column))
            newest[waits] = held.to(newest.device)[waits]
        last[path], narrowed[path] = newest, obs[path].to(column.dtype).to(column.stored)
    return jumped(last, narrowed)


def _held(store: RowStore, held: Sequence[Tensor], number: int) -> Tensor:
    """One column of each env's last waiting step, with any shared frames put together."""
    assert store.layout is not None
    columns: list[Tensor | None] = [None] * len(store.layout.columns)
    columns[number] = values = store.layout.served.columns[number].empty(store.envs, store.device)

    def gather(stored: Any) -> None:
        stored[number].view(store.envs, -1).view(torch.uint8).copy_(held[number][:, 0])

    with store.lock:
        if store.codec is None:
            gather(columns)
        else:
            store.codec.decode(store, columns, store.envs, gather, often=False)
    return values


def jumped(last: dict[str, Tensor], obs: dict[str, Tensor]) -> Tensor | None:
    """The envs whose `obs` is not where their `last` step led, or None if there is surely none.

    It is None too for an `obs` of another form, which `add` will refuse.
    """
    found = None
    for path, before in last.items():
        if (now := obs.get(path)) is None or now.shape != before.shape:
            return None
        if now.dtype != before.dtype:  # the same state may come as float64 and then as float32
            now, before = now.float(), before.float()
        if now.is_cpu and before.is_cpu and _bytes(now) == _bytes(before):
            continue
        before = before.to(now.device)
        differs = (now != before) & ((now == now) | (before == before))
        differs = differs.reshape(len(now), -1).any(1)
        found = differs if found is None else found | differs.to(found.device)
    return found


def _bytes(tensor: Tensor) -> bytes:
    """Comparing these takes a tenth of the time of torch's operations on one observation."""
    try:
        array: np.ndarray = tensor.numpy()
    except (TypeError, RuntimeError):  # NumPy has no bfloat16, and takes nothing with a gradient
        array = tensor.detach().to(torch.float64).numpy()
    return array.tobytes()
