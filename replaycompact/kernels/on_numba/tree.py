"""The tree of sums, peaks and lows, with 16 children to a node."""

from __future__ import annotations

import numpy as np

from ..state import ALPHA, EPS, FLOOR, HUGE, MAGNITUDE, TINY
from .header import Store, unpack
from .machine import as_float, at, prefetch
from .maths import max_of_16, min_of_16, power, sum_of_16
from .translate import helper, subroutine

FAN = 16
_TINY_BITS = int(np.float32(TINY).view(np.int32))
_HUGE_BITS = int(np.float32(HUGE).view(np.int32))


def fans(leaves: int) -> tuple[int, ...]:
    return (FAN,) * max(2, ((leaves - 1).bit_length() + 3) // 4)


@helper
def params_of(s: Store) -> tuple[float, float, float]:
    return s.params[ALPHA], s.params[EPS], s.params[FLOOR]


@helper
def mass_of(params: tuple[float, float, float], bits: int) -> np.float32:
    alpha, eps, floor = params
    error = np.float64(as_float(np.int32(bits & MAGNITUDE)))
    return np.float32(min(max(power(max(error, floor) + eps, alpha), TINY), HUGE))


@helper
def peak_of(children: int) -> np.int32:
    return max_of_16(at(children, np.int32))


@helper
def low_of(children: int) -> np.int32:
    """The bits of the least mass above TINY. Positive floats order as their bits do."""
    return min_of_16(at(children, np.int32), _TINY_BITS, _HUGE_BITS)


@helper
def touch(s: Store, position: int, queued: int) -> int:
    """Queue the parent of a changed row, unless it is queued. Returns the queue's length."""
    node = position >> 4
    if s.dirty[node]:
        return queued
    s.dirty[node] = 1
    s.queue[queued] = node
    return queued + 1


@helper
def recompute(s: Store, level: int, node: int) -> None:
    if level == 0:
        total = sum_of_16(at(s.masses + 4 * FAN * node, np.float32))
        peaks, lows = s.errors + 4 * FAN * node, s.masses + 4 * FAN * node
    else:
        child = s.levels[level - 1] + FAN * node
        total = sum_of_16(at(s.sums + 8 * child, np.float64))
        peaks, lows = s.peaks + 4 * child, s.lows + 4 * child
    here = s.levels[level] + node
    at(s.sums, np.float64)[here], at(s.peaks, np.int32)[here] = total, peak_of(peaks)
    if s.by_buffer:
        at(s.lows, np.int32)[here] = low_of(lows)


@subroutine
def refresh(h: int, queued: int) -> None:
    """Recompute the queued nodes and their ancestors, each once, from its children."""
    s = unpack(h)
    for level in range(s.depth):
        start, parents = s.levels[level], 0
        for i in range(queued):
            node = s.queue[i]
            if level == 0:
                ahead = s.queue[min(i + 8, queued - 1)]
                prefetch(s.masses + 4 * FAN * ahead)
                prefetch(s.errors + 4 * FAN * ahead)
            s.dirty[start + node] = 0
            recompute(s, level, node)
            if level + 1 < s.depth:
                parent = s.levels[level + 1] + (node >> 4)
                s.queue[parents] = node >> 4
                parents += 1 - s.dirty[parent]
                s.dirty[parent] = 1
        queued = parents
