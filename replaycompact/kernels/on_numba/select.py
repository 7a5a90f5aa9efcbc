"""Radix selection of each lane's threshold, and the pairing of holes with movers."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..spans import Plan, Scores
from ..workspace import Workspace
from .machine import Pointer, address_of, at, bit_length, helper, kernel, on_stack, words
from .threads import Parallel

Form = tuple[int, int, int, int, int]  # stride, size, signed, infinity, magnitude

_BLOCK = 8192  # scores held at once, which is a whole lane more often than not
_DIGIT = 11
_BINS = 1 << _DIGIT
_ALL_BINS = _BINS + 8
_SPARE = _BLOCK + 1  # a filter without branches writes one past its last match


def select(scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace) -> Plan:
    plan, span = Plan.empty(scores, keep, workspace), scores.span
    job = [span.slot_stride, span.run, scores.signed, scores.infinity, scores.magnitude]
    job += (span.address, span.env_stride, scores.slots, keep, address_of(lengths))
    job += (plan.pairs.data_ptr(), plan.counts.data_ptr(), plan.pitch)
    _select(scores.envs, 16 * scores.envs * scores.slots, job)
    return plan


@helper
def _widen(address: int, stride: int, size: int, dtype: type, count: int, out: Pointer) -> None:
    if stride == size:
        values = at(address, dtype)
        for i in range(count):
            out[i] = values[i]
    else:
        for i in range(count):
            out[i] = at(address + i * stride, dtype)[0]


@kernel
def _load(address: int, form: Form, count: int, out: Pointer) -> None:
    """Read `count` scores as unsigned integers of the same order."""
    stride, size, signed, infinity, magnitude = form
    if size == 4:
        _widen(address, stride, 4, np.uint32, count, out)
    elif size == 8:
        _widen(address, stride, 8, np.uint64, count, out)
    elif size == 2:
        _widen(address, stride, 2, np.uint16, count, out)
    else:
        _widen(address, stride, 1, np.uint8, count, out)
    half = np.uint64(1) << np.uint64(8 * size - 1)
    if infinity:
        flip = np.uint64(0) if magnitude else half
        for i in range(count):
            bulk = out[i] & ~half
            value = half - bulk if out[i] & flip else half + bulk
            out[i] = np.uint64(0) if np.int64(bulk) > infinity else value
    elif signed and magnitude:
        for i in range(count):
            out[i] = half + half - out[i] if out[i] & half else out[i]
    elif signed:
        for i in range(count):
            out[i] ^= half


@helper
def _pick(bins: Pointer, top: int, need: int) -> tuple[int, int]:
    """The bin that holds the `need`-th largest value, and that value's rank within it."""
    while bins[top] < need:
        need -= bins[top]
        top -= 1
    return top, need


@kernel
def _threshold(
    values: Pointer, count: int, need: int, spare: Pointer, bins: Pointer
) -> tuple[np.uint64, int]:
    """The `need`-th largest of `values`, and how many that equal it are kept."""
    while True:
        low = high = values[0]
        for i in range(count):
            low, high = min(low, values[i]), max(high, values[i])
        if low == high:
            return low, need
        # The bins span just the values that are left, so ties and unused bits cost no pass.
        shift = np.uint64(max(bit_length(high - low) - min(bit_length(count), _DIGIT), 0))
        top = np.int64((high - low) >> shift)
        for i in range(top + 1):
            bins[i] = 0
        for i in range(count):
            bins[(values[i] - low) >> shift] += 1
        top, need = _pick(bins, top, need)
        left = 0
        for i in range(count):
            value = values[i]
            spare[left] = value
            left += np.int64((value - low) >> shift) == top
        values, count = spare, left


@kernel
def _long_threshold(
    address: int,
    form: Form,
    length: int,
    need: int,
    block: Pointer,
    spare: Pointer,
    bins: Pointer,
) -> tuple[np.uint64, int]:
    """`_threshold` for a lane that is read again for each digit, until what is left fits."""
    low, bits, left = np.uint64(0), 8 * form[1], length
    while left > _BLOCK:
        if bits == 0:
            return low, need
        digit = min(bits, _DIGIT)
        bits -= digit
        for i in range(_ALL_BINS):
            bins[i] = 0
        for start in range(0, length, _BLOCK):
            count = min(_BLOCK, length - start)
            _load(address + start * form[0], form, count, block)
            for i in range(count):
                place = (block[i] - low) >> np.uint64(bits)
                # Values out of the running go to spare bins, in turn, so no branch is missed.
                bins[_BINS + (i & 7) if place >> np.uint64(digit) else np.int64(place)] += 1
        top, need = _pick(bins, (1 << digit) - 1, need)
        low += np.uint64(top) << np.uint64(bits)
        left = bins[top]
    left = 0
    for start in range(0, length, _BLOCK):
        count = min(_BLOCK, length - start)
        _load(address + start * form[0], form, count, block)
        for i in range(count):
            spare[left] = block[i]
            left += not (block[i] - low) >> np.uint64(bits)
    return _threshold(spare, left, need, spare, bins)


@Parallel
def _select(first: int, last: int, job: int) -> None:
    form = words(job, 5)
    scores, env_stride, slots, keep, lengths, pairs, counts, pitch = words(job + 8 * 5, 8)
    block, spare = on_stack(_BLOCK, np.uint64), on_stack(_SPARE, np.uint64)
    bins = on_stack(_ALL_BINS, np.int32)
    for env in range(first, last):
        length = min(at(lengths, np.int64)[env], slots) if lengths else slots
        at(counts, np.int32)[env] = 0
        if length <= keep:
            continue
        lane = scores + env * env_stride
        if length <= _BLOCK:
            _load(lane, form, length, block)
            threshold, ties = _threshold(block, length, keep, spare, bins)
        else:
            threshold, ties = _long_threshold(lane, form, length, keep, block, spare, bins)

        for side in range(2):
            found, out = 0, at(pairs + 4 * (2 * env + side) * pitch, np.int32)
            begin, end = (keep, length) if side else (0, keep)
            for start in range(begin, end, _BLOCK):
                count, offset = min(_BLOCK, end - start), start
                if length > _BLOCK:
                    _load(lane + start * form[0], form, count, block)
                    offset = 0
                for i in range(count):
                    tied = block[offset + i] == threshold
                    kept = (block[offset + i] > threshold) | (tied & (ties > 0))
                    ties -= tied
                    if found < pitch:
                        out[found] = start + i
                    found += kept == side
            at(counts, np.int32)[env] = found
