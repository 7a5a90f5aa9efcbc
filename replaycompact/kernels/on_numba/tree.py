"""The tree of sums, peaks and lows, with 16 children to a node."""

from __future__ import annotations

import numpy as np

from ..state import ALPHA, EMPTY, EPS, FLOOR, HUGE, MAGNITUDE, TINY
from .header import Store, unpack
from .machine import Pointer, at, helper, kernel, prefetch
from .power import power

FAN = 16
_TINY_BITS = int(np.float32(TINY).view(np.int32))
_HUGE_BITS = int(np.float32(HUGE).view(np.int32))


def fans(leaves: int) -> tuple[int, ...]:
    return (FAN,) * max(2, ((leaves - 1).bit_length() + 3) // 4)


@helper
def law_of(s: Store) -> tuple[float, float, float]:
    return s.law[ALPHA], s.law[EPS], s.law[FLOOR]


@helper
def mass_of(law: tuple[float, float, float], bits: int) -> np.float32:
    alpha, eps, floor = law
    error = np.float64(np.int32(bits & MAGNITUDE).view(np.float32))
    return np.float32(min(max(power(max(error, floor) + eps, alpha), TINY), HUGE))


@helper
def sum_of(children: Pointer) -> float:
    # The order is spelled out, so a node's sum depends on its children and on nothing else.
    a = b = c = d = 0.0
    for i in range(0, FAN, 4):
        a, b, c, d = a + children[i], b + children[i + 1], c + children[i + 2], d + children[i + 3]
    return (a + c) + (b + d)


@helper
def peak_of(children: int) -> np.int32:
    peak = np.int32(EMPTY)
    for i in range(FAN):
        peak = max(peak, at(children, np.int32)[i])
    return peak


@helper
def low_of(children: int) -> np.int32:
    """The bits of the least mass above TINY. Positive floats order as their bits do."""
    low = np.int32(_HUGE_BITS)
    for i in range(FAN):
        bits = at(children, np.int32)[i]
        low = min(low, bits if bits > _TINY_BITS else np.int32(_HUGE_BITS))
    return low


@helper
def touch(s: Store, position: int, queued: int) -> int:
    """Queue the parent of a changed row, unless it is queued. Returns the queue's length."""
    node = position >> 4
    if s.dirty[node]:
        return queued
    s.dirty[node] = 1
    s.queue[queued] = node
    return queued + 1


@kernel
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
            if level == 0:
                total = sum_of(at(s.masses + 4 * FAN * node, np.float32))
                peaks, lows = s.errors + 4 * FAN * node, s.masses + 4 * FAN * node
            else:
                child = s.levels[level - 1] + FAN * node
                total = sum_of(at(s.sums + 8 * child, np.float64))
                peaks, lows = s.peaks + 4 * child, s.lows + 4 * child
            at(s.sums, np.float64)[start + node] = total
            at(s.peaks, np.int32)[start + node] = peak_of(peaks)
            if s.by_buffer:
                at(s.lows, np.int32)[start + node] = low_of(lows)
            if level + 1 < s.depth:
                parent = s.levels[level + 1] + (node >> 4)
                s.queue[parents] = node >> 4
                parents += 1 - s.dirty[parent]
                s.dirty[parent] = 1
        queued = parents
