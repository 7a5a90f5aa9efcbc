"""A store's memory as one kernel argument."""

from typing import Any, NamedTuple

import torch

from ..state import State
from .launch import hide


class Store(NamedTuple):
    """`State`, inside a kernel. The tree's three levels are the leaves, the middle and the top."""

    envs: Any
    slots: Any
    keys: Any
    errors: Any
    masses: Any
    sums: Any
    peaks: Any
    lows: Any
    top: Any  # where the top level begins in the three above
    dirty: Any
    index: Any
    counts: Any
    lengths: Any
    settled: Any
    taken: Any
    counters: Any
    law: Any


def header(state: State) -> Store:
    if state.bound is None:
        s = state
        # A ring has no index, and a kernel cannot take a null pointer.
        index = s.errors if s.ring else s.index.view(torch.int32)
        envs, slots, top = hide(s.envs, s.slots, s.levels[1])
        state.bound = Store(
            envs, slots, s.keys, s.errors, s.masses, s.sums, s.peaks, s.lows, top, s.dirty,
            index, s.counts, s.lengths, s.settled, s.taken, s.counters, s.law,
        )  # fmt: skip
    return state.bound
