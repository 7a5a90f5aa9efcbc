"""Moving a store's rows into memory of another capacity."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import Backend
from ..kernels.fading import Ranking
from ..kernels.spans import Plan
from ..kernels.state import State
from . import evict

_CHUNK_BYTES = 1 << 22
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_rows(
    kernels: Backend, old: State, new: State, scores: Callable[[State], Ranking], recent: int
) -> int:
    """Fill `new` with all the rows that fit, or else the best. Returns its longest length."""
    for name in ("counts", "counters", "params"):
        getattr(new, name).copy_(getattr(old, name))
    new.lengths.copy_(old.lengths.clamp(max=new.slots))
    longest = int(new.lengths.max())
    step = max(1, _CHUNK_BYTES // (old.envs * (new.row_bytes + 64)))
    # Short lanes bring some empty slots along, which the rebuild at the end clears.
    for start in range(0, longest, step):
        slot = torch.arange(start, min(start + step, longest), device=old.device)[None]
        if old.ring:
            slot = slot + new.counts[:, None] - longest
        _copy(old, new, slot % old.slots, slot % new.slots)
    if not old.ring and int(old.lengths.max()) > new.slots:
        # As in a compaction, the best rows beyond the new end replace the worst before it.
        by = scores(old)
        plans: list[Plan] = []
        old.journal.attempt(
            lambda: plans.append(evict.plan_for(kernels, old, by, new.slots, recent)),
            lambda: kernels.rebuild_index_and_tree(old),
        )
        (plan,) = plans
        for start in range(0, plan.most, step):
            holes, movers = plan.padded(start, min(start + step, plan.most))
            _copy(old, new, movers, holes)
    kernels.rebuild_index_and_tree(new)
    return longest


def _copy(old: State, new: State, source: Tensor, target: Tensor) -> None:
    """`source` and `target` are slots, as `[envs, some]`."""
    env = torch.arange(old.envs, device=old.device)
    source, target = ((slot.T * old.envs + env).reshape(-1) for slot in (source, target))
    for name, (before, size) in old.per_row().items():
        # `index_copy_` goes element by element, so the widest that divide a row are fastest.
        word = _WORDS[math.gcd(8, size)]
        before, after = (
            array.view(word).view(-1, size // word.itemsize)
            for array in (before, new.per_row()[name][0])
        )
        after.index_copy_(0, target, before.index_select(0, source))
