"""A store's memory as one kernel argument."""

from typing import Any, NamedTuple

import torch

from ..state import State
from .launch import cdiv, encode_unspecialized


class Store(NamedTuple):
    """`State` inside a kernel, and the scratch that passes from one launch to the next."""

    envs: Any
    slots: Any
    keys: Any
    errors: Any
    masses: Any
    sums: Any
    peaks: Any
    lows: Any
    middle: Any  # where the tree's middle level begins in the three above
    top: Any  # and its top level
    index: Any
    counts: Any
    lengths: Any
    settled: Any
    counters: Any
    params: Any
    # The rest is int32, and all but `queue` is zero between calls.
    taken: Any  # for each env, the rows that a write has stored and not yet counted
    new_errors: Any  # for each row, the error that an update has not yet put in place
    queued: Any  # for each bottom node, whether it is in `queue`
    queue: Any  # for each top node, the bottom nodes beneath it whose leaves have changed
    queue_lengths: Any
    finished: Any  # the programs of a draw that have their rows


def header(state: State) -> Store:
    if state.prepared is None:
        s, (_, middle, top) = state, state.levels
        # A ring has no index, and a kernel cannot take a null pointer.
        index = s.errors if s.ring else s.index.view(torch.int32)
        beneath = s.fans[1] * s.fans[2]
        sizes = {
            "new_errors": len(s.errors),
            "queued": middle,
            "queue": cdiv(middle, beneath) * beneath,
            "queue_lengths": s.fans[3],
            "finished": 1,
        }
        state.prepared = Store._make([
            *encode_unspecialized(s.envs, s.slots),
            s.keys, s.errors, s.masses, s.sums, s.peaks, s.lows,
            *encode_unspecialized(middle, top),
            index, s.counts, s.lengths, s.settled, s.counters, s.params, s.taken,
            *[s.workspace.take(n, size, torch.int32, s.device, 0) for n, size in sizes.items()],
        ])  # fmt: skip
    return state.prepared
