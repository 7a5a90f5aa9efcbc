"""`SamplerKernels` in torch operations. With the store's own `find`, they serve Triton too."""

from __future__ import annotations

import torch
from torch import Tensor

from ..core.transitions import DISCOUNT, REWARD, TERMINATED, TRUNCATED
from ..kernels.on_torch.rows import random_word, top_bits
from ..kernels.state import DRAWS, SEED, Columns
from ..store import RowStore
from .forms import Arrays
from .stretches import Stretches


def random_words(store: RowStore, count: int, series: int) -> Tensor:
    counters = store.state.counters
    numbers = -1 - (series << 32) - torch.arange(count, device=store.device)
    return random_word(random_word(counters[SEED], counters[DRAWS]), numbers)


def _below(bits: Tensor, limits: Tensor | int) -> Tensor:
    """From 32 random bits, a number under each limit."""
    return bits * limits >> 32


def _get(store: RowStore, keys: Tensor, columns: Columns) -> None:
    store.get(keys, columns, torch.empty_like(keys, dtype=torch.float32), torch.empty_like(keys))


def _find(store: RowStore, keys: Tensor) -> Tensor:
    return store.find(keys.reshape(-1)).view(keys.shape)


def _read(store: RowStore, column: int, positions: Tensor) -> Tensor:
    """A column at these positions. Position -1 reads the spare row."""
    assert store.layout is not None
    offset, size = store.layout.places[column]
    values = store.packed_rows[:, offset : offset + size]
    return values.view(store.layout.columns[column].stored)[:, 0][positions]


def _goes_on(store: RowStore, positions: Tensor) -> Tensor:
    """Whether each row is stored and leaves its episode open."""
    ended = _read(store, TERMINATED, positions) | _read(store, TRUNCATED, positions)
    return (positions >= 0) & ~ended


def index_all(store: RowStore, index: Stretches) -> None:
    _index(store, index, store.by_lane(store.state.keys).sort().values, anew=True)
    index.indexed.copy_(store.state.counts)


def index_new(store: RowStore, index: Stretches, steps: int) -> None:
    state = store.state
    begin = index.indexed.maximum(state.counts - state.lengths)
    serials = begin[:, None] + torch.arange(min(steps, state.slots), device=state.device)
    keys = serials * state.envs + torch.arange(state.envs, device=state.device)[:, None]
    _index(store, index, torch.where(serials < state.counts[:, None], keys, -1), anew=False)
    index.indexed.copy_(state.counts.minimum(begin + serials.shape[1]))


def _index(store: RowStore, index: Stretches, keys: Tensor, *, anew: bool) -> None:
    """Index `[envs, rows]` keys that rise along each lane, apart from any that are -1."""
    state, stored = store.state, keys >= 0
    envs, spare = state.envs, state.capacity
    starts = stored & ~_goes_on(store, _find(store, keys - envs))
    numbers = (index.numbers[:, None] + starts.cumsum(1)) % state.slots
    entries = numbers * envs + torch.arange(envs, device=state.device)[:, None]
    index.entries[_find(store, keys)] = entries.int()
    index.firsts[torch.where(starts, entries, spare)] = keys // envs
    # An entry that is used again holds an older stretch's last row, which is lower.
    if anew:
        index.lasts.zero_()
    ends = torch.where(stored, entries, spare).reshape(-1)
    index.lasts.scatter_reduce_(0, ends, (keys // envs).reshape(-1), "amax")
    index.numbers.copy_(numbers[:, -1])


def bounds(store: RowStore, index: Stretches, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The serials at both ends of each stored key's stretch. A row not indexed stands alone."""
    state = store.state
    serial, env = keys // state.envs, keys % state.envs
    entry, known = index.entries[store.find(keys)], serial < index.indexed[env]
    first = index.firsts[entry]
    if state.ring:
        first = first.maximum((state.counts - state.lengths)[env])
    return torch.where(known, first, serial), torch.where(known, index.lasts[entry], serial)


def fill_goals(
    store: RowStore, index: Stretches, keys: Tensor, strategy: str, columns: Columns
) -> None:
    first, last = bounds(store, index, keys)
    serial, bits = keys // store.envs, top_bits(random_words(store, len(keys), 0), 32)
    first = {"future": serial, "final": last, "episode": first}[strategy]
    _get(store, keys + (first + _below(bits, last - first + 1) - serial) * store.envs, columns)


def _window(store: RowStore, keys: Tensor, start: int, stop: int) -> Tensor:
    """`[batch, stop - start]`: the keys that many steps after each key, stored or not."""
    return keys[:, None] + store.envs * torch.arange(start, stop, device=keys.device)


def _leading(flags: Tensor) -> Tensor:
    """How many of each row's flags are set before the first that is not."""
    return ((~flags).cumsum(1) == 0).sum(1)


def fill_slices(
    store: RowStore, weights: Tensor, keys: Tensor, across_episodes: bool, pad: bool, out: Arrays
) -> None:
    *columns, weight, key = out
    length, words = key.shape[1], random_words(store, len(keys), 0)
    reach = 0 if pad else length - 1
    positions = _find(store, _window(store, keys, -reach, length))
    earlier, later = positions[:, :-1], positions[:, 1:]
    joined = (earlier >= 0 if across_episodes else _goes_on(store, earlier)) & (later >= 0)
    before, after = _leading(joined[:, :reach].flip(1)), _leading(joined[:, reach:])
    # Steps back from the drawn row: as far as the stretch goes, and far enough to fit the slice.
    fitted = before - _below(words & 0xFFFFFFFF, (before + after + 2 - length).clamp(min=1))
    guess = _below(top_bits(words, 32), reach + 1)
    back = torch.where((guess <= before) & (length - 1 - guess <= after), guess, fitted)
    steps = torch.arange(length, device=keys.device) - back[:, None]
    slices = torch.where(steps <= after[:, None], keys[:, None] + steps * store.envs, -1)
    store.get(slices.view(-1), columns, weight, key)
    weight.mul_(weights[:, None])


def fold(store: RowStore, keys: Tensor, powers: Tensor, columns: Arrays) -> None:
    n = len(powers) - 1
    positions = _find(store, _window(store, keys, 0, n))
    horizon = 1 + _leading(_goes_on(store, positions[:, :-1]) & (positions[:, 1:] >= 0))
    terms = powers[:n] * _read(store, REWARD, positions).double()
    terms = torch.where(torch.arange(n, device=keys.device) < horizon[:, None], terms, 0)
    _get(store, keys + (horizon - 1) * store.envs, [*columns[:REWARD], None, None])
    columns[REWARD].copy_(terms.cumsum(1)[:, -1])  # in the steps' order, as `n_step=` sums them
    columns[DISCOUNT].copy_(torch.where(columns[TERMINATED], 0, powers[horizon]))
