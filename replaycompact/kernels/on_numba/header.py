"""A store's memory as one int64 array, which crosses into a kernel far faster than its parts."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np
import torch

from ..state import State
from .machine import Pointer, at
from .translate import helper


class Store(NamedTuple):
    """`State`, inside a kernel. What is prefetched or copied stays an address."""

    envs: int
    slots: int
    capacity: int
    ring: int
    by_buffer: int
    depth: int
    width: int  # columns
    row_bytes: int
    rows: int
    keys: int
    errors: int
    masses: int
    sums: int
    peaks: int
    lows: int
    table: int  # `State.index`
    dirty: Pointer
    queue: Pointer
    counts: Pointer
    lengths: Pointer
    settled: Pointer
    counters: Pointer
    params: Pointer
    taken: Pointer
    drawn: Pointer  # where the last batch's first `noted` rows were, or else leftovers
    noted: int
    levels: Pointer
    columns: Pointer


def header(state: State) -> int:
    """The address that `unpack` takes."""
    if state.prepared is None:
        queue = state.workspace.take("queue", len(state.masses) // 16, torch.int32, state.device)
        noted = min(state.capacity // 8 + 1, 1 << 13)
        drawn = state.workspace.take("drawn", noted, torch.int32, state.device)
        arrays = [state.rows, state.keys, state.errors, state.masses, state.sums, state.peaks]
        arrays += [state.lows, state.index, state.dirty, queue, state.counts, state.lengths]
        arrays += [state.settled, state.counters, state.params, state.taken, drawn]
        state.prepared = array(
            "q",
            [
                *(state.envs, state.slots, state.ring, state.by_buffer),
                *(len(state.levels), len(state.columns), state.row_bytes),
                *[tensor.data_ptr() for tensor in arrays],
                noted,
                *state.levels,
                *[number for column in state.columns for number in column],
            ],
        )
    return state.prepared.buffer_info()[0]


@helper
def unpack(address: int) -> Store:
    h, levels = at(address, np.int64), address + 8 * 25
    return Store(
        h[0], h[1], h[0] * h[1], h[2], h[3], h[4], h[5], h[6],
        h[7], h[8], h[9], h[10], h[11], h[12], h[13], h[14],
        at(h[15], np.uint8), at(h[16], np.int32),
        at(h[17], np.int64), at(h[18], np.int64), at(h[19], np.int64),
        at(h[20], np.int64), at(h[21], np.float64), at(h[22], np.int32),
        at(h[23], np.uint32), h[24],
        at(levels, np.int64), at(levels + 8 * h[4], np.int64),
    )  # fmt: skip
