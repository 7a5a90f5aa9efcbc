"""Finding each lane's threshold, and pairing holes with movers. A short lane is one block."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..spans import Plan, Scores
from ..workspace import Workspace
from .bundles import COMPACTION
from .long_lanes import select_long
from .machine import address_of, at, on_stack, words
from .scores import BINS, SPARE, list_moves, load, threshold_of, threshold_of_64
from .threads import parallel

_SHORT = 8192
_ROOM = _SHORT + SPARE


def select(scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace) -> Plan:
    plan, span = Plan.empty(scores, keep, workspace), scores.span
    job = [span.slot_stride, span.run, scores.signed, scores.infinity, scores.magnitude]
    job += (span.address, span.env_stride, scores.slots, keep, address_of(lengths))
    job += (plan.pairs.data_ptr(), plan.counts.data_ptr(), plan.pitch)
    if scores.slots > _SHORT:
        select_long(scores, job, workspace)
    else:
        _select(scores.envs, 16 * scores.envs * scores.slots, job)
    return plan


@parallel(COMPACTION)
def _select(first: int, last: int, job: int) -> None:
    form = words(job, 5)
    scores, env_stride, slots, keep, lengths, pairs, counts, pitch = words(job + 8 * 5, 8)
    block, spare = on_stack(_ROOM, np.uint64), on_stack(_ROOM, np.uint64)
    bins = on_stack(BINS, np.int32)
    for env in range(first, last):
        length = min(at(lengths, np.int64)[env], slots) if lengths else slots
        found = none = np.int64(0)
        if length > keep:
            load(scores + env * env_stride, form, length, block)
            if length <= 64:
                threshold, ties = threshold_of_64(block, length, keep)
            else:
                threshold, ties = threshold_of(block, length, keep, spare, bins)
            for side in range(2):
                out = at(pairs + 4 * (2 * env + side) * pitch, np.int32)
                start, stop = (keep, length) if side else (none, keep)
                ties, found = list_moves(
                    block, start, stop, none, threshold, ties, side, out, none, pitch
                )
        at(counts, np.int32)[env] = found
