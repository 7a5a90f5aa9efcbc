"""`SamplerKernels` for a CPU.

A row's neighbours are first looked for in the slots beside it, where most stay through compactions.
"""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np
from torch import Tensor

from ..core.transitions import DISCOUNT, REWARD, TERMINATED, TRUNCATED
from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.header import Store, header, unpack
from ..kernels.on_numba.machine import (
    Pointer,
    address_in_kernel,
    at,
    copy_bytes,
    on_stack,
    prefetch,
    prefetch_bytes,
    words,
)
from ..kernels.on_numba.sample import random_word
from ..kernels.on_numba.threads import Parallel, parallel
from ..kernels.on_numba.translate import helper, subroutine
from ..kernels.on_numba.update import build_index, find_block, is_unbuilt
from ..kernels.state import DRAWS, SEED, Columns
from ..store import RowStore
from .forms import Arrays
from .on_torch import index_all as index_all  # once for each compaction, and mostly a sort
from .stretches import Stretches

BUNDLE = Bundle("samplers", __name__)
_BLOCK = 128
_LOOK_UP_BYTES = 1024  # reaching a row in main memory takes as long as copying this many
_AHEAD = 8  # rows, which are fetched while earlier ones are read
_FUTURE, _FINAL, _EPISODE = range(3)
_STRATEGIES = {"future": _FUTURE, "final": _FINAL, "episode": _EPISODE}


def _addresses(index: Stretches) -> int:
    if index.prepared is None:
        arrays = index.entries, index.firsts, index.lasts, index.indexed, index.numbers
        index.prepared = array("q", [values.data_ptr() for values in arrays])
    return index.prepared.buffer_info()[0]


def random_words(store: RowStore, count: int, series: int) -> Tensor:
    out = store.state.counters.new_empty(count)
    _random_words.run(header(store.state), series << 32, count, out.data_ptr())
    return out


def index_new(store: RowStore, index: Stretches, steps: int) -> None:
    _index_new.run(header(store.state), _addresses(index))


def fill_goals(
    store: RowStore, index: Stretches, keys: Tensor, strategy: str, columns: Columns
) -> None:
    size = keys.shape[0]
    _run(_goals, store, keys, size, columns, [_addresses(index), _STRATEGIES[strategy]])


def fill_slices(
    store: RowStore, weights: Tensor, keys: Tensor, across_episodes: bool, pad: bool, out: Arrays
) -> None:
    weight, key = out[-2:]
    size, length = key.shape
    job = [length, across_episodes, pad, weights.data_ptr(), weight.data_ptr(), key.data_ptr()]
    _run(_slices, store, keys, size * length, out[:-2], job)


def fold(store: RowStore, keys: Tensor, powers: Tensor, columns: Arrays) -> None:
    outs = columns[REWARD].data_ptr(), columns[DISCOUNT].data_ptr()
    job = [powers.shape[0] - 1, powers.data_ptr(), *outs]
    _run(_fold, store, keys, keys.shape[0], [*columns[:REWARD], None, None], job)


def _run(
    kernel: Parallel, store: RowStore, keys: Tensor, rows: int, columns: Columns, own: list[int]
) -> None:
    """Run a kernel over drawn keys, to fill served columns of that many rows.

    Its job is the header, the keys, its `own` words, and then what `_copy` takes.
    """
    state = store.state
    if not state.ring:
        _build_index_if_needed.run(header(state))  # which threads that share the keys cannot do

    def fill(stored: Columns) -> None:
        table, work = [], _LOOK_UP_BYTES
        for column, (offset, width) in zip(stored, state.columns, strict=True):
            if column is not None:
                table += [column.data_ptr(), offset, width]
                work += width
        job = [header(state), keys.data_ptr(), *own, len(table) // 3, *table]
        kernel(keys.shape[0], rows * work, job)

    if store.codec is None:
        fill(columns)
    else:
        store.codec.decode(store, columns, rows, fill, often=False)


@helper
def _copy(s: Store, table: int, positions: Pointer, first: int, count: int) -> None:
    """Fill `count` rows of a batch from its row `first` on.

    `table` is the number of columns, and then for each its address, offset and bytes. The copies
    go column by column, so that they take the same branches.
    """
    for column in range(at(table, np.int64)[0]):
        out, offset, width = words(table + 8 + 24 * column, 3)
        for i in range(count):
            source = s.rows + positions[i] * s.row_bytes + offset
            copy_bytes(out + (first + i) * width, source, width)


@BUNDLE.kernel
def _build_index_if_needed(h: int) -> None:
    if is_unbuilt(unpack(h)):
        build_index(h)


@helper
def _locate(s: Store, keys: int, start: int, count: int, positions: Pointer) -> None:
    """The positions of the drawn keys from number `start` on, which the draw has mostly noted."""
    if start + count > s.noted:
        find_block(s, keys + 8 * start, count, address_in_kernel(positions))
    else:
        for i in range(count):
            positions[i] = s.drawn[start + i]


@subroutine
def _position_of(h: int, key: int) -> int:
    keys, positions = on_stack(1, np.int64), on_stack(1, np.int64)
    keys[0] = key
    find_block(unpack(h), address_in_kernel(keys), 1, address_in_kernel(positions))
    return positions[0]


@helper
def _beside(s: Store, position: int, step: int) -> int:
    """The slot that many further along the lane, round its ends, for at most one lap."""
    position += step * s.envs
    return position + s.capacity * ((position < 0) - (position >= s.capacity))


@helper
def _neighbour(h: int, s: Store, position: int, step: int) -> int:
    """Where the env's next row is, or its last, or -1. Only a compaction parts neighbours."""
    keys, guess = at(s.keys, np.int64), _beside(s, position, step)
    wanted = keys[position] + step * s.envs
    if wanted < 0:
        return -1
    if keys[guess] == wanted:
        return guess
    return -1 if s.ring else _position_of(h, wanted)


@helper
def _address(s: Store, position: int, column: int) -> int:
    """Of a row's value in a column that is counted from the end."""
    return s.rows + position * s.row_bytes + s.columns[2 * (s.width + column)]


@helper
def _flag(s: Store, position: int, column: int) -> bool:
    return at(_address(s, position, column), np.uint8)[0] != 0


@helper
def _ends(s: Store, position: int) -> bool:
    return _flag(s, position, TERMINATED) | _flag(s, position, TRUNCATED)


@helper
def _prefetch_rows(s: Store, position: int, count: int, whole: bool) -> None:
    """The keys and flags in these slots of a lane, and with `whole` the rest of short rows."""
    for _ in range(min(count, 64)):
        prefetch(s.keys + 8 * position)
        prefetch(_address(s, position, TERMINATED))
        if whole:
            prefetch_bytes(s.rows + position * s.row_bytes, min(s.row_bytes, 256))
        position = _beside(s, position, 1)


@helper
def _walk(h: int, s: Store, position: int, step: int, most: int, across: int, out: int) -> int:
    """Go up to `most` rows along a stretch. Note each beside the address `out`, unless it is 0."""
    done = 0
    while done < most:
        other = _neighbour(h, s, position, step)
        if other < 0 or (across == 0 and _ends(s, position if step > 0 else other)):
            break
        done, position = done + 1, other
        if out:
            at(out, np.int64)[step * done] = position
    return done


@helper
def _side_by_side(s: Store, key: int, position: int, count: int, across: int, out: Pointer) -> bool:
    """Whether the slots from `position` on hold a whole slice from `key` on. `out` gets them."""
    whole = key >= 0
    for t in range(count):
        whole &= at(s.keys, np.int64)[position] == key + t * s.envs
        whole &= across != 0 or t == count - 1 or not _ends(s, position)
        out[t], position = position, _beside(s, position, 1)
    return whole


@helper
def _random_word(s: Store, number: int) -> np.uint64:
    return random_word(random_word(s.counters[SEED], s.counters[DRAWS]), -1 - number)


@helper
def _random_below(s: Store, number: int, limit: int, shift: int) -> Any:
    """From the 32 bits of a random word that lie above its lowest `shift`."""
    return (np.int64(_random_word(s, number)) >> shift & 0xFFFFFFFF) * limit >> 32


@BUNDLE.kernel
def _random_words(h: int, first: int, count: int, out: int) -> None:
    s = unpack(h)
    for i in range(count):
        at(out, np.uint64)[i] = _random_word(s, first + i)


@BUNDLE.kernel
def _index_new(h: int, index: int) -> None:
    s, arrays = unpack(h), words(index, 5)
    if is_unbuilt(s):
        build_index(h)
    entries, firsts = at(arrays[0], np.int32), at(arrays[1], np.int64)
    lasts, indexed = at(arrays[2], np.int64), at(arrays[3], np.int64)
    numbers = at(arrays[4], np.int64)
    for env in range(s.envs):
        begin = max(indexed[env], s.counts[env] - s.lengths[env])
        if begin >= s.counts[env]:
            continue
        position = _position_of(h, begin * s.envs + env)
        before = _neighbour(h, s, position, -1)
        for serial in range(begin, s.counts[env]):
            if before < 0 or _ends(s, before):
                numbers[env] = (numbers[env] + 1) % s.slots
                firsts[numbers[env] * s.envs + env] = serial
            entries[position] = entry = numbers[env] * s.envs + env
            lasts[entry] = serial
            before, position = position, _beside(s, position, 1)
        indexed[env] = s.counts[env]


@parallel(BUNDLE)
def _goals(begin: int, end: int, job: int) -> None:
    h, drawn, index, strategy = words(job, 4)
    s, arrays, keys = unpack(h), words(index, 3), at(drawn, np.int64)
    entries, firsts = at(arrays[0], np.int32), at(arrays[1], np.int64)
    found, goals = on_stack(_BLOCK, np.int64), on_stack(_BLOCK, np.int64)
    for start in range(begin, end, _BLOCK):
        count = min(_BLOCK, end - start)
        _locate(s, drawn, start, count, found)
        for i in range(count):
            prefetch(arrays[0] + 4 * found[i])
        for i in range(count):
            prefetch(arrays[2] + 8 * entries[found[i]])
        for i in range(count):
            serial, env = divmod(keys[start + i], s.envs)
            last = at(arrays[2], np.int64)[entries[found[i]]]
            first = serial if strategy == _FUTURE else last
            if strategy == _EPISODE:
                oldest = s.counts[env] - s.lengths[env] if s.ring else 0
                first = max(firsts[entries[found[i]]], oldest)
            goal = first + _random_below(s, start + i, last - first + 1, 32)
            goals[i], found[i] = goal * s.envs + env, _beside(s, found[i], goal - serial)
            _prefetch_rows(s, found[i], 1, True)
        for i in range(count):
            if at(s.keys, np.int64)[found[i]] != goals[i]:
                found[i] = _position_of(h, goals[i])
        _copy(s, job + 8 * 4, found, start, count)


@subroutine
def _slice_around(
    h: int, position: int, number: int, guess: int, length: int, across: int, pad: int, out: int
) -> int:
    """Note the positions of any slice at `out`, and count them. The drawn row is at `position`."""
    s = unpack(h)
    before = _walk(h, s, position, -1, 0 if pad else length - 1, across, 0)
    after = _walk(h, s, position, 1, length - 1, across, 0)
    back = guess
    if guess > before or length - 1 - guess > after:
        back = before - _random_below(s, number, max(before + after + 2 - length, 1), 0)
    at(out, np.int64)[back] = position
    count = _walk(h, s, position, -1, back, across, out + 8 * back) + 1
    return count + _walk(h, s, position, 1, length - 1 - back, across, out + 8 * back)


@parallel(BUNDLE)
def _slices(begin: int, end: int, job: int) -> None:
    h, drawn, length, across, pad, drawn_weights, weights, keys = words(job, 8)
    s, ahead = unpack(h), max(1, _AHEAD // length)
    found, guesses = on_stack(_BLOCK, np.int64), on_stack(_BLOCK, np.int64)
    starts = on_stack(_BLOCK, np.int64)
    for start in range(begin, end, _BLOCK):
        count = min(_BLOCK, end - start)
        _locate(s, drawn, start, count, found)
        for i in range(count):
            guesses[i] = 0 if pad else _random_below(s, start + i, length, 32)
            starts[i] = _beside(s, found[i], 0 - min(guesses[i], s.slots))
        for i in range(-ahead, count):
            if i + ahead < count:
                _prefetch_rows(s, starts[i + ahead], length, True)
            if i < 0:
                continue
            first, valid = (start + i) * length, length
            steps = at(keys + 8 * first, np.int64)  # positions, and then keys
            key = at(drawn, np.int64)[start + i] - guesses[i] * s.envs
            if not _side_by_side(s, key, starts[i], length, across, steps):
                out = keys + 8 * first
                valid = _slice_around(h, found[i], start + i, guesses[i], length, across, pad, out)
                for t in range(valid, length):
                    steps[t] = s.capacity  # the spare row, which has zeros and key -1
            _copy(s, job + 8 * 8, steps, first, length)
            weight = at(drawn_weights, np.float32)[start + i]
            for t in range(length):
                steps[t] = at(s.keys, np.int64)[steps[t]]
                at(weights, np.float32)[first + t] = weight if t < valid else 0.0


@parallel(BUNDLE)
def _fold(begin: int, end: int, job: int) -> None:
    h, drawn, n, gammas, rewards, discounts = words(job, 6)
    s, powers, found = unpack(h), at(gammas, np.float64), on_stack(_BLOCK, np.int64)
    ahead = max(1, _AHEAD // n)
    for start in range(begin, end, _BLOCK):
        count = min(_BLOCK, end - start)
        _locate(s, drawn, start, count, found)
        for i in range(count):
            if i + ahead < count:
                _prefetch_rows(s, found[i + ahead], n, False)
            total, horizon, last, position = 0.0, 0, found[i], found[i]
            while position >= 0:
                total += powers[horizon] * at(_address(s, position, REWARD), np.float32)[0]
                horizon, last = horizon + 1, position
                position = -1 if horizon == n or _ends(s, last) else _neighbour(h, s, last, 1)
            at(rewards, np.float32)[start + i], found[i] = total, last
            discount = 0.0 if _flag(s, last, TERMINATED) else powers[horizon]
            at(discounts, np.float32)[start + i] = discount
            _prefetch_rows(s, last, 1, True)
        _copy(s, job + 8 * 6, found, start, count)
