"""Selection in lanes that are too long to hold, cut into chunks that threads share.

The *threshold* is the least score that is kept. A random sample gives a *bracket*, a range of
scores that probably holds it. Each pass then counts the scores in the bracket into bins, and the
bracket shrinks to one bin, until it holds one value or few enough scores to gather. Most lanes
take two such passes, and one more lists the moves.
"""

from __future__ import annotations

import numpy as np
import torch

from ..spans import Scores
from ..workspace import Workspace
from .bundles import COMPACTION
from .machine import Pointer, at, bit_length, on_stack, words
from .maths import bit_count, compare_64, lowest_bit
from .sample import random_word
from .scores import (
    BINS,
    DIGIT,
    SPARE,
    first_bits,
    list_moves,
    load,
    order,
    pick,
    read,
    threshold_of,
)
from .threads import parallel
from .translate import helper

_BLOCK = 2048  # scores read at once, and the most that are sampled
_ROOM = _BLOCK + SPARE
_FEW = BINS // 2  # scores that fit, as uint64, where a chunk's int32 bins are
_PART = 1 << 16  # the least slots that are worth a thread

# A lane's words: its phase, and its bracket of `_LOW` to `_LOW + _SPAN`.
_PHASE, _LOW, _SPAN, _LANE = range(4)
_COUNT, _GATHER, _LIST, _SKIP = range(4)  # the phases: what the next pass does in a lane
# A chunk's words, before its bins: scores above the bracket and in it, and then the ties that it
# may keep and where its moves begin.
_ABOVE, _INSIDE, _TIES, _FIRST, _HEAD = range(5)
_CHUNK = _HEAD + _FEW


def select_long(scores: Scores, job: list[int], workspace: Workspace) -> None:
    """Fill the plan that `job` names. Each side of `keep` has `parts` chunks."""
    envs, work = scores.envs, 8 * scores.envs * scores.slots
    parts = max(1, min(-(-16 // envs), scores.slots // _PART))
    pitch = _LANE + 2 * parts * _CHUNK
    scratch = workspace.take("chunks", envs * pitch, torch.int64, scores.device)
    phases, job = scratch.numpy()[: envs * pitch : pitch], [*job, scratch.data_ptr(), parts]
    _bracket(envs, envs * _BLOCK * 64, job)
    # At worst the bracket misses, narrows six times and is gathered. The loop is bounded in case
    # another thread changes the scores.
    for _ in range(8):
        if phases.min() < _LIST:
            _scan(2 * envs * parts, work, job)
            _narrow(envs, envs * parts * _CHUNK * 32, job)
    _scan(2 * envs * parts, work, [*job[:-1], -parts])


@helper
def _lane(job: int, env: int) -> tuple[int, int, int]:
    """The address of a lane's scores, its length, and the address of its words."""
    scores, env_stride, slots, _, lengths, _, _, _, scratch, parts = words(job + 8 * 5, 10)
    length = min(at(lengths, np.int64)[env], slots) if lengths else slots
    return scores + env * env_stride, length, scratch + 8 * env * (_LANE + 2 * abs(parts) * _CHUNK)


@helper
def _chunk(lane: int, number: int) -> tuple[Pointer, Pointer, Pointer]:
    """A chunk's words, its bins, and the scores that it has gathered."""
    head = lane + 8 * (_LANE + number * _CHUNK)
    return at(head, np.int64), at(head + 8 * _HEAD, np.int32), at(head + 8 * _HEAD, np.uint64)


@helper
def _shift(span: np.uint64) -> np.uint64:
    return np.uint64(max(bit_length(span) - DIGIT, 0))


@parallel(COMPACTION)
def _bracket(first: int, last: int, job: int) -> None:
    form, keep, counts = words(job, 5), at(job, np.int64)[8], at(job, np.int64)[11]
    sample, spare = on_stack(_ROOM, np.uint64), on_stack(_ROOM, np.uint64)
    bins = on_stack(BINS, np.int32)
    for env in range(first, last):
        scores, length, address = _lane(job, env)
        lane, at(counts, np.int32)[env] = at(address, np.uint64), 0
        lane[_PHASE] = _COUNT if length > keep else _SKIP
        if length > keep:
            size = min(length // 64 + 1, _BLOCK)
            for i in range(size):
                slot = np.int64(random_word(0, i) >> np.uint64(33)) * length >> 31
                read(scores + slot * form[0], 0, form[1], 1, spare)
                sample[i] = spare[0]
            order(form, size, sample)
            # Where the threshold falls in the sample, and three standard deviations of that.
            rank, reach = keep * size // length, np.int64(1.5 * size**0.5) + 1
            low, _ = threshold_of(sample, size, min(rank + reach, size), spare, bins)
            high, _ = threshold_of(sample, size, max(rank - reach, 1), spare, bins)
            lane[_LOW], lane[_SPAN] = low, high - low


@parallel(COMPACTION)
def _scan(first: int, last: int, job: int) -> None:
    """One pass over these chunks. With `parts` negated, it is the last, which lists the moves."""
    form, block = words(job, 5), on_stack(_ROOM, np.uint64)
    keep, _, pairs, _, pitch, _, parts = words(job + 8 * 8, 7)
    listing, parts = parts < 0, abs(parts)
    for task in range(first, last):
        # The sides take turns, so that each thread has its share of both.
        (env, part), side = divmod(task >> 1, parts), task & 1
        scores, length, address = _lane(job, env)
        phase = at(address, np.int64)[_PHASE]
        if phase == _SKIP or (phase == _LIST) != listing:
            continue
        low, span = at(address, np.uint64)[_LOW], at(address, np.uint64)[_SPAN]
        head, bins, gathered = _chunk(address, side * parts + part)
        begin, size = (keep, length - keep) if side else (0, keep)
        stop, shift = begin + size * (part + 1) // parts, _shift(span)
        out = at(pairs + 4 * (2 * env + side) * pitch, np.int32)
        above, inside, ties, found = 0, 0, head[_TIES], head[_FIRST]
        for i in range(BINS):
            bins[i] = 0
        for start in range(begin + size * part // parts, stop, _BLOCK):
            count = min(_BLOCK, stop - start)
            load(scores + start * form[0], form, count, block)
            if listing:
                ties, found = list_moves(
                    block, np.int64(0), count, start, low, ties, side, out, found, pitch
                )
                continue
            for i in range(0, count, 64):
                real, over = first_bits(count - i), compare_64(block, i, ">", low + span)
                within = real & ~over & ~compare_64(block, i, "<", low)
                above += bit_count(over & real)
                while within:
                    value, within = block[i + lowest_bit(within)], within & (within - 1)
                    if phase == _COUNT:
                        bins[(value - low) >> shift] += 1
                    elif inside < _FEW:
                        gathered[inside] = value
                    inside += 1
        head[_ABOVE], head[_INSIDE] = above, inside


@parallel(COMPACTION)
def _narrow(first: int, last: int, job: int) -> None:
    """Shrink each lane's bracket by what the last pass found."""
    keep, _, _, counts, _, _, parts = words(job + 8 * 8, 7)
    values, totals = on_stack(_ROOM, np.uint64), on_stack(BINS, np.int32)
    one = np.uint64(1)
    for env in range(first, last):
        address = _lane(job, env)[2]
        lane, phase = at(address, np.uint64), at(address, np.int64)[_PHASE]
        if phase >= _LIST:
            continue
        low, span, need, inside = lane[_LOW], lane[_SPAN], keep, 0
        for number in range(2 * parts):
            head = _chunk(address, number)[0]
            need, inside = need - head[_ABOVE], inside + head[_INSIDE]
        # If the bracket missed, search all the scores above it, or else all those below.
        if need <= 0:
            lane[_PHASE], lane[_LOW], lane[_SPAN] = _COUNT, low + span + one, ~(low + span + one)
            continue
        if need > inside or (phase == _GATHER and inside > _FEW):
            lane[_PHASE], lane[_LOW], lane[_SPAN] = _COUNT, 0, low - one
            continue

        if phase == _GATHER:
            count = 0
            for number in range(2 * parts):
                head, _, gathered = _chunk(address, number)
                for i in range(head[_INSIDE]):
                    values[count + i] = gathered[i]
                count += head[_INSIDE]
            threshold, ties = threshold_of(values, count, need, values, totals)
        else:
            for i in range(BINS):
                totals[i] = 0
            for number in range(2 * parts):
                bins = _chunk(address, number)[1]
                for i in range(BINS):
                    totals[i] += bins[i]
            top, ties = pick(totals, BINS - 1, need)
            threshold = low + (np.uint64(top) << _shift(span))
            if _shift(span):
                lane[_PHASE], lane[_LOW] = _GATHER if totals[top] <= _FEW else _COUNT, threshold
                lane[_SPAN] = min((one << _shift(span)) - one, low + span - threshold)
                continue

        lane[_PHASE], lane[_LOW], found = _LIST, threshold, 0
        for number in range(2 * parts):
            head, bins, gathered = _chunk(address, number)
            kept, tied = head[_ABOVE], 0
            if phase == _GATHER:
                for i in range(head[_INSIDE]):
                    kept, tied = kept + (gathered[i] > threshold), tied + (gathered[i] == threshold)
            else:
                tied = bins[threshold - low]
                for i in range(np.int64(threshold - low) + 1, BINS):
                    kept += bins[i]
            tied, part = min(tied, ties), number % parts
            head[_TIES], head[_FIRST] = tied, found if part else 0
            size = keep * (part + 1) // parts - keep * part // parts
            found = head[_FIRST] + (size - kept - tied if number < parts else kept + tied)
            ties -= tied
        at(counts, np.int32)[env] = found
