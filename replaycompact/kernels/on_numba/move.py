"""One pass that moves the raw bytes of every field."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..spans import Plan, Span
from .bundles import COMPACTION
from .machine import (
    Pointer,
    at,
    copy_bytes,
    exchange_bytes,
    fence,
    on_stack,
    prefetch_bytes,
    prefetch_edges,
    stream_bytes,
    words,
)
from .threads import parallel
from .translate import helper, subroutine

_AHEAD = 2048  # bytes of rows that are fetched before their turn
_PARTS = 6  # sweeps that take turns in a long lane
_SLICES = 1024  # tasks to a lane, so that threads can share even a single long one
_LANES, _TILE = 128, 1024  # the lanes and the pairs that a time-major move takes at once
_LARGE = 1 << 22  # bytes, beyond which the rows that move would only flush the cache
_COPY, _STREAM, _EXCHANGE = range(3)


def move(plan: Plan, spans: Sequence[Span], exchange: Sequence[bool]) -> None:
    work = plan.envs * plan.most * sum([max(span.row_bytes, 32) for span in spans])
    job = [plan.pairs.data_ptr(), plan.counts.data_ptr(), plan.pitch, len(spans)]
    for span, both_ways in zip(spans, exchange, strict=True):
        streams = span.run >= 64 and work >= _LARGE
        job += (*span[:4], _EXCHANGE if both_ways else _STREAM if streams else _COPY)
        job += (len(span.inner), *[number for axis in span.inner for number in axis])
    envs = plan.envs
    if envs * plan.slots < 2**31 and all(
        not span.inner and span.slot_stride == envs * span.env_stride for span in spans
    ):
        _move_across(-(-envs // _LANES) * _SLICES, work, [envs, *job])
    else:
        _move(envs * _SLICES, work, job)


@helper
def _move_dense(lane: int, run: int, how: int, holes: Pointer, movers: Pointer, count: int) -> None:
    for i in range(count):
        if how == _EXCHANGE:
            exchange_bytes(lane + holes[i] * run, lane + movers[i] * run, run)
        else:
            copy_bytes(lane + holes[i] * run, lane + movers[i] * run, run)


@subroutine
def _move_runs(
    lane: int, stride: int, run: int, how: int, holes: Pointer, movers: Pointer, count: int
) -> None:
    """Move `run` bytes for each of `count` pairs of slots, which lie `stride` bytes apart."""
    if run == stride and run <= 16:
        # Dense enough for the hardware to fetch ahead, and too short to repay a choice of width
        # for each row. With a constant, the choice compiles away.
        if run == 1:
            return _move_dense(lane, 1, how, holes, movers, count)
        if run == 4:
            return _move_dense(lane, 4, how, holes, movers, count)
        if run == 8:
            return _move_dense(lane, 8, how, holes, movers, count)
        return _move_dense(lane, run, how, holes, movers, count)
    # Memory serves several sweeps at once faster than one, so the pairs are cut into parts that
    # take turns. Wide rows, and rows with gaps between them, gain nothing from it.
    part, ahead = count, max(1, min(_AHEAD // run, 24))
    if run == stride and run <= 1024 and count >= 512:
        part, ahead = (count + _PARTS - 1) // _PARTS, max(1, ahead // 3)
    for turn in range(-ahead, part):
        i = turn
        while i - turn < count:
            if turn + ahead < part and i + ahead < count:
                prefetch_bytes(lane + movers[i + ahead] * stride, run)
                if how == _STREAM:
                    prefetch_edges(lane + holes[i + ahead] * stride, run)
                else:
                    prefetch_bytes(lane + holes[i + ahead] * stride, run)
            if turn >= 0 and i < count:
                hole, mover = lane + holes[i] * stride, lane + movers[i] * stride
                if how == _STREAM:
                    stream_bytes(hole, mover, run)
                elif how == _COPY:
                    copy_bytes(hole, mover, run)
                else:
                    exchange_bytes(hole, mover, run)
            i += part


@parallel(COMPACTION)
def _move(first: int, last: int, job: int) -> None:
    pairs, counts, pitch, fields = words(job, 4)
    for env in range(first // _SLICES, (last + _SLICES - 1) // _SLICES):
        count = at(counts, np.int32)[env]
        begin = count * max(first - env * _SLICES, 0) // _SLICES
        end = count * min(last - env * _SLICES, _SLICES) // _SLICES
        field = job + 8 * 4
        for _ in range(fields):
            address, env_stride, stride, run, how, depth = words(field, 6)
            axes, field = at(field + 8 * 6, np.int64), field + 8 * (6 + 2 * depth)
            runs = 1
            for axis in range(depth):
                runs *= axes[2 * axis]
            # A row of many runs is finished while its cache lines are still near.
            stretch = 32 if runs > 1 else pitch
            for start in range(begin, end, stretch):
                holes = at(pairs + 4 * (2 * env * pitch + start), np.int32)
                movers = at(pairs + 4 * ((2 * env + 1) * pitch + start), np.int32)
                for number in range(runs):
                    lane, rest = address + env * env_stride, number
                    for axis in range(depth):
                        lane += rest % axes[2 * axis] * axes[2 * axis + 1]
                        rest //= axes[2 * axis]
                    _move_runs(lane, stride, run, how, holes, movers, min(stretch, end - start))
    fence()


@parallel(COMPACTION)
def _move_across(first: int, last: int, job: int) -> None:
    """For time-major arrays, where neighbouring lanes share cache lines and pages."""
    envs, pairs, counts, pitch, fields = words(job, 5)
    holes, movers = on_stack(_TILE, np.int32), on_stack(_TILE, np.int32)
    sizes, slots = at(counts, np.int32), at(pairs, np.int32)
    for group in range(first // _SLICES, (last + _SLICES - 1) // _SLICES):
        lanes, most = range(group * _LANES, min((group + 1) * _LANES, envs)), 0
        for env in lanes:
            most = max(most, sizes[env])
        begin = most * max(first - group * _SLICES, 0) // _SLICES
        end = most * min(last - group * _SLICES, _SLICES) // _SLICES
        stretch = _TILE // len(lanes)
        for start in range(begin, end, stretch):
            count = np.int64(0)
            for env in lanes:
                for i in range(start, min(min(start + stretch, end), sizes[env])):
                    holes[count] = slots[2 * env * pitch + i] * envs + env
                    movers[count] = slots[(2 * env + 1) * pitch + i] * envs + env
                    count += 1
            for field in range(fields):
                address, stride, _, run, how = words(job + 8 * (5 + 6 * field), 5)
                _move_runs(address, stride, run, how, holes, movers, count)
    fence()
