"""`SamplerKernels` for a CPU. They run on one thread, since any look-up may build the key index."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.transitions import REWARD, TERMINATED, TRUNCATED
from ..kernels.on_numba.bundles import Bundle
from ..kernels.on_numba.header import Store, header, unpack
from ..kernels.on_numba.machine import address_in_kernel, at, on_stack, prefetch, words
from ..kernels.on_numba.sample import random_word
from ..kernels.on_numba.translate import helper, subroutine
from ..kernels.on_numba.update import _as_drawn, _build_index, _find, _is_unbuilt
from ..kernels.state import DRAWS, SEED
from ..store import RowStore
from .on_torch import index_all as index_all  # once for each compaction, and mostly a sort
from .stretches import Stretches

BUNDLE = Bundle("samplers", __name__)
_BLOCK = 128
_AHEAD = 4  # drawn rows, whose neighbours are fetched while the present one's are read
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


def goal_keys(store: RowStore, index: Stretches, keys: Tensor, strategy: str) -> Tensor:
    goals, state = torch.empty_like(keys), header(store.state)
    size, rule = keys.shape[0], _STRATEGIES[strategy]
    _goal_keys.run(state, _addresses(index), keys.data_ptr(), size, rule, goals.data_ptr())
    return goals


def slice_keys(
    store: RowStore, keys: Tensor, length: int, across_episodes: bool, pad: bool
) -> Tensor:
    slices = keys.new_empty((size := keys.shape[0], length))
    _slice_keys.run(
        header(store.state), keys.data_ptr(), size, length, across_episodes, pad, slices.data_ptr()
    )
    return slices


def fold(store: RowStore, keys: Tensor, powers: Tensor, scalars: Sequence[Tensor]) -> Tensor:
    lasts = torch.empty_like(keys)
    outs = [tensor.data_ptr() for tensor in (*scalars, lasts)]
    size, n = keys.shape[0], powers.shape[0] - 1
    _fold.run(header(store.state), keys.data_ptr(), size, n, powers.data_ptr(), *outs)
    return lasts


@subroutine
def _locate(h: int, keys: int, size: int, positions: int) -> None:
    s = unpack(h)
    for start in range(0, size, _BLOCK):
        stop = min(start + _BLOCK, size)
        if not _as_drawn(s, keys, start, stop, positions):
            if _is_unbuilt(s):
                _build_index(h)
            _find(s, keys + 8 * start, stop - start, positions + 8 * start)


@subroutine
def _position_of(h: int, key: int) -> int:
    pair = on_stack(2, np.int64)
    pair[0] = key
    _locate(h, address_in_kernel(pair), 1, address_in_kernel(pair) + 8)
    return pair[1]


@helper
def _beside(s: Store, position: int, step: int) -> int:
    """The next slot of the lane, or with a `step` of -1 the one before, round its ends."""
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
def _prefetch_neighbours(s: Store, position: int, step: int, count: int) -> None:
    for _ in range(min(count, 16)):
        position = _beside(s, position, step)
        prefetch(s.keys + 8 * position)
        prefetch(_address(s, position, TERMINATED))


@helper
def _random_word(s: Store, number: int) -> np.uint64:
    return random_word(random_word(s.counters[SEED], s.counters[DRAWS]), -1 - number)


@helper
def _random_below(s: Store, number: int, limit: int) -> np.int64:
    return np.int64(_random_word(s, number) >> np.uint64(32)) * limit >> 32


@BUNDLE.kernel
def _random_words(h: int, first: int, count: int, out: int) -> None:
    s = unpack(h)
    for i in range(count):
        at(out, np.uint64)[i] = _random_word(s, first + i)


@BUNDLE.kernel
def _index_new(h: int, index: int) -> None:
    s, arrays = unpack(h), words(index, 5)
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


@BUNDLE.kernel
def _goal_keys(h: int, index: int, drawn: int, size: int, strategy: int, out: int) -> None:
    s, arrays = unpack(h), words(index, 3)
    firsts, lasts = at(arrays[1], np.int64), at(arrays[2], np.int64)
    keys, found = at(drawn, np.int64), at(out, np.int64)  # positions, then entries, then goals
    _locate(h, drawn, size, out)
    for i in range(size):
        found[i] = at(arrays[0], np.int32)[found[i]]
        prefetch(arrays[2] + 8 * found[i])
    for i in range(size):
        serial, env = divmod(keys[i], s.envs)
        last = lasts[found[i]]
        first = serial if strategy == _FUTURE else last
        if strategy == _EPISODE:
            first = max(firsts[found[i]], s.counts[env] - s.lengths[env] if s.ring else 0)
        found[i] = (first + _random_below(s, i, last - first + 1)) * s.envs + env


@BUNDLE.kernel
def _slice_keys(
    h: int, drawn: int, size: int, length: int, across: int, pad: int, out: int
) -> None:
    s, keys, slices = unpack(h), at(drawn, np.int64), at(out, np.int64)
    reach = 0 if pad else length - 1
    _locate(h, drawn, size, out)  # so the slices are filled from the last, which spares these
    for i in range(size - 1, -1, -1):
        if i >= _AHEAD:
            _prefetch_neighbours(s, slices[i - _AHEAD], -1, reach)
            _prefetch_neighbours(s, slices[i - _AHEAD], 1, length - 1)
        before, position = 0, slices[i]
        while before < reach:
            position = _neighbour(h, s, position, -1)
            if position < 0 or (not across and _ends(s, position)):
                break
            before += 1
        after, position = 0, slices[i]
        while after < length - 1 and (across != 0 or not _ends(s, position)):
            position = _neighbour(h, s, position, 1)
            if position < 0:
                break
            after += 1
        back = before - _random_below(s, i, max(before + after + 2 - length, 1))
        for t in range(length):
            slices[i * length + t] = keys[i] + (t - back) * s.envs if t - back <= after else -1


@BUNDLE.kernel
def _fold(
    h: int,
    drawn: int,
    size: int,
    n: int,
    gammas: int,
    terminated: int,
    truncated: int,
    rewards: int,
    discounts: int,
    out: int,
) -> None:
    s, powers, found = unpack(h), at(gammas, np.float64), at(out, np.int64)
    _locate(h, drawn, size, out)
    for i in range(size):
        if i + _AHEAD < size:
            _prefetch_neighbours(s, found[i + _AHEAD], 1, n - 1)
        total, horizon, last, position = 0.0, 0, found[i], found[i]
        while position >= 0:
            total += powers[horizon] * at(_address(s, position, REWARD), np.float32)[0]
            horizon, last = horizon + 1, position
            position = -1 if horizon == n or _ends(s, last) else _neighbour(h, s, last, 1)
        at(terminated, np.uint8)[i] = _flag(s, last, TERMINATED)
        at(truncated, np.uint8)[i] = _flag(s, last, TRUNCATED)
        at(rewards, np.float32)[i] = total
        at(discounts, np.float32)[i] = 0.0 if _flag(s, last, TERMINATED) else powers[horizon]
        found[i] = at(s.keys, np.int64)[last]
