"""One pass that moves the raw bytes of every field."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..spans import Plan, Span
from .machine import (
    Pointer,
    at,
    copy_bytes,
    exchange_bytes,
    kernel,
    prefetch_bytes,
    share,
    table,
)
from .threads import parts_for, spread

_AHEAD = 2048  # bytes of rows that are fetched before their turn


def move(plan: Plan, spans: Sequence[Span], exchange: Sequence[bool]) -> None:
    fields: list[int] = []
    for span, both_ways in zip(spans, exchange, strict=True):
        fields += (*span[:4], both_ways, len(span.inner))
        for axis in span.inner:
            fields += axis
    work = plan.envs * plan.most * sum([max(span.row_bytes, 32) for span in spans])
    pairs, counts = plan.pairs.data_ptr(), plan.counts.data_ptr()
    spread(_move, parts_for(work), table(fields), pairs, counts, plan.envs, plan.pitch)


@kernel
def _move_runs(
    lane: int, stride: int, run: int, both_ways: int, holes: Pointer, movers: Pointer, count: int
) -> None:
    ahead = max(1, min(_AHEAD // run, 16))
    for i in range(-ahead, count):
        if i + ahead < count:
            prefetch_bytes(lane + holes[i + ahead] * stride, run)
            prefetch_bytes(lane + movers[i + ahead] * stride, run)
        if i < 0:
            continue
        if both_ways:
            exchange_bytes(lane + holes[i] * stride, lane + movers[i] * stride, run)
        else:
            copy_bytes(lane + holes[i] * stride, lane + movers[i] * stride, run)


@kernel
def _move(
    fields: np.ndarray, pairs: int, counts: int, envs: int, pitch: int, part: int, parts: int
) -> None:
    # The parts divide the lanes laid end to end, so few long lanes split as well as many short.
    first, last = share(envs * parts, part, parts)
    for env in range(first // parts, (last + parts - 1) // parts):
        count = at(counts, np.int32)[env]
        begin = count * max(first - env * parts, 0) // parts
        end = count * min(last - env * parts, parts) // parts
        field = 0
        while field < len(fields):
            lane = fields[field] + env * fields[field + 1]
            stride, run, both_ways = fields[field + 2], fields[field + 3], fields[field + 4]
            axes, field = field + 6, field + 6 + 2 * fields[field + 5]
            runs = 1
            for axis in range(axes, field, 2):
                runs *= fields[axis]
            # A row of many runs is finished while its cache lines are still near.
            stretch = 32 if runs > 1 else pitch
            for start in range(begin, end, stretch):
                holes = at(pairs + 4 * (2 * env * pitch + start), np.int32)
                movers = at(pairs + 4 * ((2 * env + 1) * pitch + start), np.int32)
                for number in range(runs):
                    offset, rest = 0, number
                    for axis in range(axes, field, 2):
                        offset += rest % fields[axis] * fields[axis + 1]
                        rest //= fields[axis]
                    size = min(stretch, end - start)
                    _move_runs(lane + offset, stride, run, both_ways, holes, movers, size)
