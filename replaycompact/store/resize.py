"""Moving a store's rows into memory of another capacity."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.state import State
from . import evict
from .rows import RowStore

_CHUNK_BYTES = 1 << 24


def resize(store: RowStore, capacity: int) -> None:
    """The old memory is only read, so a failure at any point leaves the store as it was."""
    with store.lock:
        new = store.allocate(capacity)
        for name in ("counts", "counters", "law"):
            getattr(new, name).copy_(getattr(store.state, name))
        new.lengths.copy_(store.state.lengths.clamp(max=new.slots))
        if longest := int(new.lengths.max()):
            _copy(store.state, new, *_routes(store, new, longest))
        store.kernels.settle(new)
        store.adopt(new, longest)
    if store.device.type == "cuda":
        torch.cuda.empty_cache()


def _routes(store: RowStore, new: State, longest: int) -> tuple[Tensor, Tensor]:
    """The old and the new position of each row that stays."""
    old = store.state
    target = torch.arange(longest, device=store.device).expand(store.envs, -1)
    live, source = target < new.lengths[:, None], target
    if old.ring:
        serial = (new.counts - new.lengths)[:, None] + target
        source, target = serial % old.slots, serial % new.slots
    elif store.layout and int(old.lengths.max()) > new.slots:
        by = evict.scores_of(old, store.layout, store.retention)
        recent = evict.slots_for(store.retention.recent, new.slots)
        ranks = torch.empty_like(old.index)
        plan = evict.plan_for(store.kernels, old, by, new.slots, recent, ranks)
        source = source.scatter(1, *plan.padded())
    env = torch.arange(store.envs, device=store.device)
    return (source.T * store.envs + env)[live.T], (target.T * store.envs + env)[live.T]


def _copy(old: State, new: State, source: Tensor, target: Tensor) -> None:
    for name, (before, size) in old.per_row().items():
        width, step = size // before.itemsize, max(1, _CHUNK_BYTES // size)
        after = new.per_row()[name][0].view(-1, width)
        for taken, placed in zip(source.split(step), target.split(step), strict=True):
            after.index_copy_(0, placed, before.view(-1, width).index_select(0, taken))
