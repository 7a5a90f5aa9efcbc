"""Giving each row the best score of its run, with a hash table for each lane in place of a sort."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..state import State
from .bundles import RUNS
from .machine import at, words
from .threads import parallel

_VACANT = -2  # empty slots make up run -1


def best_of_runs(state: State, scores: Tensor, length: int) -> Tensor:
    workers, bits = min(state.envs, torch.get_num_threads()), state.slots.bit_length()
    tables = scores.new_empty(workers, 2 << bits)
    out = scores.new_empty(scores.shape, dtype=torch.int32)
    arrays = state.keys, state.errors, scores, tables, out
    job = [workers, state.envs, state.slots, length, bits, *[a.data_ptr() for a in arrays]]
    _best_of_runs(workers, 64 * state.capacity, job)
    return out


@parallel(RUNS)
def _best_of_runs(first: int, last: int, job: int) -> None:
    workers, envs, slots, length, bits, keys, errors, scores, tables, outs = words(job, 10)
    size = 1 << bits
    table = at(tables + 16 * size * first, np.int64)  # each entry is a run and its best claim
    for env in range(first * envs // workers, last * envs // workers):
        out = at(outs + 4 * env * slots, np.int32)
        for entry in range(size):
            table[2 * entry] = _VACANT
        for slot in range(slots):
            key, error = at(keys, np.int64)[slot * envs + env], at(errors, np.int32)
            run = -1 if key < 0 else np.int64(np.uint64(key) // np.uint64(envs * length))
            claim = at(scores, np.int64)[env * slots + slot]
            claim += np.int64(error[slot * envs + env] >= 0) << 32
            entry = (run * 2654435761 & 0xFFFFFFFF) >> (32 - bits)
            while table[2 * entry] != run and table[2 * entry] != _VACANT:
                entry = (entry + 1) & (size - 1)
            if table[2 * entry] == run:
                claim = max(claim, table[2 * entry + 1])
            table[2 * entry], table[2 * entry + 1], out[slot] = run, claim, entry
        for slot in range(slots):
            out[slot] = table[2 * out[slot] + 1]
