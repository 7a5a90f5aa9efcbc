"""Writing, drawing and updating rows, and the sum tree above them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..state import (
    ALPHA,
    BETA,
    DRAWS,
    DROPPED,
    EMPTY,
    EPS,
    FLOOR,
    GOLDEN,
    HUGE,
    INFINITY,
    MAGNITUDE,
    MARGIN,
    MIX_A,
    MIX_B,
    NO_ERROR,
    NONFINITE,
    ONE,
    OVERFLOWS,
    POISONED,
    SEED,
    SHUFFLE_ROUNDS,
    TINY,
    UNMEASURED,
    Columns,
    State,
    Write,
)

_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fans(leaves: int) -> tuple[int, ...]:
    """Three wide levels, which a GPU block scans in one go each."""
    bits = max((leaves - 1).bit_length(), 4)
    top = (bits + 4) // 3
    middle = (bits - top + 1) // 2
    return 2 ** (bits - top - middle), 2**middle, 2**top


def mass_of(state: State, errors: Tensor) -> Tensor:
    """The sampling masses for entries of `State.errors`."""
    error = (errors & MAGNITUDE).view(torch.float32).double()
    mass = (error.maximum(state.params[FLOOR]) + state.params[EPS]) ** state.params[ALPHA]
    return mass.clamp(TINY, HUGE).float()


def refresh(state: State, positions: Tensor | None) -> None:
    """Recompute the ancestors of `positions`, or every node, each from its children."""
    sums, peaks, lows = state.masses, state.errors, state.masses
    ends = [*state.levels[1:], len(state.sums)]
    for fan, start, end in zip(state.fans, state.levels, ends, strict=False):
        count = len(sums) // fan
        if positions is None or len(positions) >= count:
            nodes = torch.arange(count, device=state.device)
        else:
            nodes = positions // fan
        low = lows.view(-1, fan)[nodes]
        state.sums[start + nodes] = sums.view(-1, fan)[nodes].sum(1, dtype=torch.float64)
        state.peaks[start + nodes] = peaks.view(-1, fan)[nodes].amax(1)
        state.lows[start + nodes] = torch.where(low > TINY, low, HUGE).amin(1)
        sums, peaks, lows = state.sums[start:end], state.peaks[start:end], state.lows[start:end]
        positions = nodes


def as_bytes(rows: Tensor, count: int) -> Tensor:
    """`count` rows as uint8 `[count, bytes]`; a view, if they are contiguous."""
    flat = rows.contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(count, rows.nbytes // count)


def write(state: State, write: Write) -> None:
    envs, steps, device = state.envs, write.steps or 1, state.device
    if not state.ring:
        # Allocate them now. A CUDA graph would share their memory with its temporaries.
        sorted_keys(state)
    env = torch.arange(envs, device=device)[:, None]
    if write.order is None:
        order = torch.arange(1, steps + 1, device=device).expand(envs, steps)
    else:
        order = write.order.view(envs, steps).long()
    serial = state.counts[:, None] + order - 1
    slot = serial % state.slots if state.ring else state.lengths[:, None] + order - 1
    taken = (order > 0) & (slot < state.slots)
    state.counters[OVERFLOWS] += ((order > 0) & ~taken).sum()
    # Skipped rows land in the spare entry, which needs no boolean indexing.
    position = torch.where(taken, slot * envs + env, state.capacity).view(-1)

    peak = state.peak() if write.peaks is None else write.peaks
    errors = (torch.where(peak < 0, ONE, peak) | UNMEASURED).expand(envs, steps)
    if write.errors is not None:
        given = write.errors.view(torch.int32).view(envs, steps)
        finite = given & MAGNITUDE < INFINITY
        errors = torch.where(finite, given & MAGNITUDE, errors)
        state.counters[NONFINITE] += (taken & ~finite & (given != NO_ERROR)).sum()

    counts = state.counts + taken.sum(1)
    lengths = (state.lengths + taken.sum(1)).clamp(max=state.slots)

    sources = list(write.sources)
    if write.discount_column >= 0:
        sources[write.discount_column] = (~sources[write.discount_column]).float() * write.gamma
    # Copies, since after Ctrl-C the journal may run `store` once the caller has changed its own.
    columns = [as_bytes(source, envs * steps).clone() for source in sources]

    def store() -> None:
        rows = state.rows.view(-1, state.row_bytes)
        for column, (offset, size) in zip(columns, state.columns, strict=True):
            rows[position, offset : offset + size] = column
        state.keys[position] = torch.where(taken, serial * envs + env, EMPTY).view(-1)
        state.errors[position] = torch.where(taken, errors, EMPTY).reshape(-1)
        state.masses[position] = torch.where(taken, mass_of(state, errors), 0).reshape(-1)
        state.counts.copy_(counts)
        state.lengths.copy_(lengths)
        refresh(state, position)

    state.journal.finish(store)


def top_bits(word: Tensor, count: int) -> Tensor:
    return (word >> (64 - count)) & (2**count - 1)


def random_word(stream: Tensor, number: Tensor | int) -> Tensor:
    """Output `number` of the SplitMix64 generator seeded with `stream`."""
    word = stream + (torch.zeros_like(stream) + number) * GOLDEN
    word = (word ^ top_bits(word, 34)) * MIX_A
    word = (word ^ top_bits(word, 37)) * MIX_B
    return word ^ top_bits(word, 33)


def shuffled(stream: Tensor, size: int) -> Tensor:
    """A random permutation of `range(size)` whose entries can each be computed alone.

    Every round is three bijections: a rotation, a scramble of the largest power of two that
    fits, and a riffle that spreads the scrambled part over the whole range.
    """
    bits = size.bit_length() - 1
    window, half = 2**bits - 1, (size + 1) // 2
    x = torch.arange(size, device=stream.device)
    for number in range(SHUFFLE_ROUNDS):
        word = random_word(stream, number)
        x = (x + (top_bits(word, 32) * size >> 32)) % size
        y = (x * (word & window | 1)) & window
        x = torch.where(x <= window, y ^ (y >> (bits // 2 + 1)), x)
        x = torch.where(x < half, 2 * x, 2 * (x - half) + 1)
    return x


def sample(state: State, columns: Columns, weight: Tensor, key: Tensor, beta: float) -> None:
    size = len(key)
    position = _draw(state, size)
    _copy_out(state, position, columns)
    key.copy_(state.keys[position])
    mass = state.masses[position].double()
    low = state.lows[state.levels[-1] :].amin() if state.by_buffer else mass.amin()
    weight.copy_((low / mass).clamp(max=1) ** (state.params[BETA] if beta < 0 else beta))
    state.counters[DRAWS] += 1


def gather(state: State, positions: Tensor, columns: Columns, weight: Tensor, key: Tensor) -> None:
    _copy_out(state, positions, columns)
    for column in columns:
        if column is not None:
            as_bytes(column, len(positions)).mul_(positions[:, None] >= 0)
    key.view(-1).copy_(state.keys[positions])
    weight.view(-1).copy_(positions >= 0)


def _copy_out(state: State, positions: Tensor, columns: Columns) -> None:
    rows = state.rows.view(-1, state.row_bytes)
    for column, (offset, width) in zip(columns, state.columns, strict=True):
        if column is not None:
            as_bytes(column, len(positions)).copy_(rows[:, offset : offset + width][positions])


def put(state: State, keys: Tensor, positions: Tensor, columns: Columns) -> None:
    """Overwrite columns of the rows at `positions`, and count those that are gone.

    Every back end uses this one.
    """
    # A repeated row is given the last of its values each time, so the order of writes is moot.
    ordered, order = positions.sort(stable=True)
    last = order[torch.searchsorted(ordered, positions, right=True) - 1]
    rows, changes = state.rows.view(-1, state.row_bytes), []
    for column, (offset, width) in zip(columns, state.columns, strict=True):
        if column is not None:
            unit = _UNITS[math.gcd(8, offset, width, state.row_bytes)]
            target = rows[:, offset : offset + width].view(unit)
            changes.append((target, as_bytes(column, len(keys))[last].view(unit)))
    dropped = state.counters[DROPPED] + ((positions < 0) & (keys != EMPTY)).sum()

    def store() -> None:
        for target, values in changes:
            target[positions] = values
        rows[-1].zero_()  # where the rows that are gone were written
        state.counters[DROPPED].copy_(dropped)

    state.journal.finish(store)


def _draw(state: State, size: int) -> Tensor:
    """Positions, one from each of `size` equal shares of the total mass, in random order."""
    stream = random_word(state.counters[SEED], state.counters[DRAWS])
    words = random_word(stream, SHUFFLE_ROUNDS + torch.arange(size, device=state.device))
    share = (shuffled(stream, size) + top_bits(words, 53).double() * 2.0**-53) / size
    target = share[:, None] * state.sums[state.levels[-1] :].sum()
    node = torch.zeros(size, dtype=torch.int64, device=state.device)
    levels = [state.masses, *(state.sums[start:] for start in state.levels)]
    for fan, level in zip(reversed(state.fans), reversed(levels), strict=True):
        child = torch.arange(fan, device=state.device)
        masses = level[node[:, None] * fan + child].double()
        upto = masses.cumsum(1)
        margin = upto[:, -1:] * MARGIN
        # A GPU's scan need not be monotone, so the child is the last real one that starts at
        # or below the target, and the first real one if none does.
        real = masses > margin
        before = upto - masses
        chosen = torch.where(real & (before <= target), child, -1).amax(1, keepdim=True)
        first = torch.where(real, child, fan - 1).amin(1, keepdim=True)
        chosen = chosen.maximum(first)
        target = target - before.gather(1, chosen)
        node = node * fan + chosen[:, 0]
    return node.clamp(max=state.capacity)


def sorted_keys(state: State) -> Tensor:
    """The keys as of the last rebuild, in order. Their positions are in `state.index`.

    They stand in for the hash table, whose chains need a loop. A CUDA graph may hold a search of
    them, so they stay at one address, and are searched even before there is anything to find.
    """
    return state.workspace.take("sorted keys", state.capacity, torch.int64, state.device)


def find(state: State, keys: Tensor) -> Tensor:
    if state.ring:
        position = keys % state.capacity
    else:
        env, serial = keys % state.envs, keys // state.envs
        position = (state.lengths[env] - state.counts[env] + serial) * state.envs + env
        at = torch.searchsorted(sorted_keys(state), keys).clamp(max=state.capacity - 1)
        position = torch.where(serial < state.settled[env], state.index[at], position)
        position = position.clamp(0, state.capacity)
    return torch.where((state.keys[position] == keys) & (keys >= 0), position, -1)


def update(state: State, keys: Tensor, errors: Tensor) -> None:
    position = find(state, keys)
    bits = errors.view(torch.int32) & MAGNITUDE
    finite = bits < INFINITY
    state.counters[NONFINITE] += (~finite & (keys != EMPTY)).sum()
    state.counters[DROPPED] += (finite & (position < 0) & (keys != EMPTY)).sum()
    lands = position >= 0
    position = torch.where(lands, position, state.capacity)
    bits = torch.where(lands, torch.where(finite, bits, POISONED), EMPTY)

    def store() -> None:
        state.errors.scatter_reduce_(0, position, bits, "amax", include_self=False)
        new, old = state.errors[position], state.masses[position]
        state.masses[position] = torch.where(new >= 0, mass_of(state, new), old)
        refresh(state, position)

    state.journal.finish(store)
