"""Moving a store's rows into memory of another capacity."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.spans import Plan
from ..kernels.state import State
from . import evict
from .rows import RowStore

_CHUNK_BYTES = 1 << 22


def resize(store: RowStore, capacity: int) -> None:
    """The old rows are only read, so a failure at any point leaves the store as it was."""
    with store.lock:
        store.recover()
        new = store.allocate(capacity)
        for name in ("counts", "counters", "law"):
            getattr(new, name).copy_(getattr(store.state, name))
        new.lengths.copy_(store.state.lengths.clamp(max=new.slots))
        longest = int(new.lengths.max())
        for source, target in _routes(store, new, longest):
            _copy(store.state, new, source, target)
        store.kernels.settle(new)
        store.move_in(new, min(store.fill.most, longest + store.fill.rows_held))
    if store.device.type == "cuda":
        torch.cuda.empty_cache()


def _routes(store: RowStore, new: State, longest: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Old and new slots as `[envs, some]`, a chunk at a time. Later ones overrule earlier ones.

    Short lanes bring some empty slots along, which `settle` clears.
    """
    old = store.state
    step = max(1, _CHUNK_BYTES // (store.envs * (new.row_bytes + 64)))
    for start in range(0, longest, step):
        slot = torch.arange(start, min(start + step, longest), device=store.device)[None]
        if old.ring:
            slot = slot + new.counts[:, None] - longest
        yield slot % old.slots, slot % new.slots
    if store.layout and not old.ring and int(old.lengths.max()) > new.slots:
        by = store.scores(old)
        recent = evict.slots_for(store.retention.recent, new.slots)
        plans: list[Plan] = []
        old.journal.attempt(
            lambda: plans.append(evict.plan_for(store.kernels, old, by, new.slots, recent)),
            lambda: store.kernels.settle(old),
        )
        (plan,) = plans
        for start in range(0, plan.most, step):
            holes, movers = plan.padded(start, min(start + step, plan.most))
            yield movers, holes


def _copy(old: State, new: State, source: Tensor, target: Tensor) -> None:
    env = torch.arange(old.envs, device=old.device)
    source, target = ((slot.T * old.envs + env).reshape(-1) for slot in (source, target))
    for name, (before, size) in old.per_row().items():
        width = size // before.itemsize
        rows = before.view(-1, width).index_select(0, source)
        new.per_row()[name][0].view(-1, width).index_copy_(0, target, rows)
