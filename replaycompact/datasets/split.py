"""Dividing a dataset among a buffer's lanes, as one unbroken stretch for each."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from .source import Indices

# To end with an episode, a lane may take this share of the room that an even split would leave it.
# More would fill some lanes, and so compact all of them, while the buffer is far from full.
_LEEWAY = 1 / 8


def split(ends: Indices, free: Indices) -> Indices:
    """`[envs + 1]` edges of the stretches, for lanes with that many `free` slots.

    If the dataset fits at all, each stretch fits its lane.
    """
    total, envs = int(ends[-1]), len(free)
    if total > free.sum():
        return np.arange(envs + 1) * total // envs
    shares = _levelled(total, free)
    most = shares + ((free - shares) * _LEEWAY).astype(np.int64)
    stops, later = np.concatenate([[0], ends]), most.sum() - most.cumsum()
    edges = [0]
    for env, even in enumerate(shares.cumsum().tolist()):
        low, high = max(edges[-1], total - later[env]), min(edges[-1] + most[env], total)
        even = min(max(even, low), high)
        after = int(np.searchsorted(stops, even))
        near = [stop for stop in stops[max(after - 1, 0) : after + 1] if low <= stop <= high]
        edges.append(min(near, key=lambda stop: abs(stop - even), default=even))
    return np.array(edges, np.int64)


def _levelled(total: int, free: Indices) -> Indices:
    """The shares of `total` that leave the lanes' free slots as even as they can be."""
    left = bisect_left(
        range(int(free.max()) + 1), True, key=lambda n: bool((free - n).clip(0).sum() <= total)
    )
    shares = (free - left).clip(0)
    shares[np.flatnonzero(free >= left)[: total - shares.sum()]] += 1
    return shares
