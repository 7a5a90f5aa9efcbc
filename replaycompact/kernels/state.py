"""What the store's kernels see: its memory, and the constants that they share.

A row's *position* is `slot * envs + env`, so one step of all envs is contiguous. Its *key* is
`serial * envs + env`, where `serial` counts the rows that its lane took before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import devices
from ..base.devices import zeros
from .journal import Journal
from .workspace import Workspace

# `errors` holds the bits of a float32 |error|, with the sign bit set if it is not measured.
# As integers, measured errors keep their order and lie above all the rest.
UNMEASURED = -(2**31)
MAGNITUDE = 2**31 - 1
INFINITY = 0x7F800000
ONE = 0x3F800000
EMPTY = -1
# A row whose last error was NaN or inf: unmeasured, and with the least float above 0. It is drawn
# as before, so that a finite error can still come, but a compaction evicts it first.
POISONED = UNMEASURED + 1

# A row of zero mass gets TINY instead. It vanishes from any sum with a real mass, and if all
# rows have it, draws are uniform with no second tree to count them.
TINY = 2.0**-126
HUGE = (2 - 2.0**-23) * 2.0**127
# On Numba and torch, a draw stays this share of a node's sum away from both ends. That is more
# than rounding can move it, so it never reaches a child with no mass.
MARGIN = 2.0**-48

SEED, SALT, DRAWS, DROPPED, NONFINITE, OVERFLOWS = range(6)  # entries of `counters`
ALPHA, EPS, FLOOR, BETA = range(4)  # entries of `params`
BY_ERROR, BY_RANDOM, BY_GIVEN = range(3)  # what a compaction ranks rows by

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_A = 0xBF58476D1CE4E5B9 - 2**64
MIX_B = 0x94D049BB133111EB - 2**64
SHUFFLE_ROUNDS = 6
# A prime above any capacity. It offsets the keys' hash by a new amount every `capacity` keys, so
# that kept rows with a period, such as episode ends, do not collide.
LAP_TURN = 2654435761


# A contiguous tensor for each column of a row, or None to leave that one out.
Columns = Sequence[Tensor | None]


class State:
    """One store's memory. Per-row arrays have a spare entry at `capacity`, for "no row".

    Its key is -1. On Numba and Triton, its bytes in `rows` are zeros between calls.
    """

    def __init__(
        self,
        envs: int,
        slots: int,
        fans: tuple[int, ...],
        device: torch.device,
        *,
        ring: bool,
        by_buffer: bool,
        journal: Journal | None = None,
    ) -> None:
        self.envs, self.slots, self.capacity = envs, slots, envs * slots
        self.fans, self.device, self.ring, self.by_buffer = fans, device, ring, by_buffer

        # `fans` is the children of a node at each level of the sum tree, from the bottom up.
        sizes, count = [], self.capacity + 1
        for fan in fans:
            count = math.ceil(count / fan)
            sizes.append(count * fan)
        # The levels above the leaves lie end to end. The last, of `fans[-1]` nodes, is the top.
        *self.levels, nodes = accumulate(sizes[1:], initial=0)

        self.columns: tuple[tuple[int, int], ...] = ()  # each one's offset and bytes in a row
        self.row_bytes = 0
        self.rows = zeros(0, torch.uint8, device)
        self.keys = zeros(self.capacity + 1, torch.int64, device).fill_(EMPTY)
        self.errors = zeros(sizes[0], torch.int32, device).fill_(EMPTY)
        self.masses = zeros(sizes[0], torch.float32, device)

        self.sums = zeros(nodes, torch.float64, device)
        self.peaks = zeros(nodes, torch.int32, device).fill_(EMPTY)  # the largest of `errors`
        # The least mass above TINY. A back end need not keep it up unless `by_buffer`.
        self.lows = zeros(nodes, torch.float32, device).fill_(HUGE)
        self.dirty = zeros(nodes, torch.uint8, device)  # whether a node must be recomputed

        self.counts = zeros(envs, torch.int64, device)  # rows ever written to each lane
        self.lengths = zeros(envs, torch.int64, device)
        self.taken = zeros(envs, torch.int32, device)  # by the write under way, and not yet counted
        self.settled = zeros(envs, torch.int64, device)  # `counts` when rows last moved
        # A chained hash table from key to position, as int32 heads and then links. It covers the
        # rows older than `settled`; newer ones, and a ring's, are found by arithmetic.
        self.index = zeros(0 if ring else self.capacity, torch.int64, device)

        self.counters = zeros(OVERFLOWS + 1, torch.int64, device)
        self.params = zeros(BETA + 1, torch.float64, device)  # mass = (max(e, floor) + eps)^alpha

        # Set when a policy reads `errors`. For a user's own policy, nothing else tells.
        self.ranked_by_error = False
        self.workspace, self.journal = Workspace(), journal or Journal()
        self.prepared: Any = None  # whatever the back end derives from the above

    def set_rows(self, columns: tuple[tuple[int, int], ...], row_bytes: int, rows: Tensor) -> None:
        self.rows, self.columns, self.row_bytes, self.prepared = rows, columns, row_bytes, None

    def peak(self) -> Tensor:
        """The largest of `errors`, from the top of the tree. It is negative if none is measured."""
        return self.peaks[self.levels[-1] :].amax()

    def per_row(self) -> dict[str, tuple[Tensor, int]]:
        """Everything that travels with a row, and its bytes in each."""
        return {
            "rows": (self.rows, self.row_bytes),
            "keys": (self.keys, 8),
            "errors": (self.errors, 4),
            "masses": (self.masses, 4),
        }

    def scratch(self, name: str, count: int, dtype: torch.dtype) -> Tensor:
        # One buffer for each power of two: a captured graph may hold the address of a smaller one.
        bits = (count - 1).bit_length()
        name = f"{name}{bits}"
        if not self.workspace.holds(name, self.device) and devices.capturing(self.device):
            # Only a replay would zero it, so it must stay that graph's own.
            return zeros(1 << bits, dtype, self.device)
        return self.workspace.take(name, 1 << bits, dtype, self.device, 0)

    @property
    def nbytes(self) -> int:
        held = sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))
        return held + self.workspace.nbytes


class Write(NamedTuple):
    """Rows on their way into a store."""

    # One for each column: `[envs, steps, ...]`, or `[envs, ...]` if `steps` is None.
    # The two leading axes may have any strides; the rest is contiguous.
    sources: Sequence[Tensor]
    steps: int | None = None
    # Contiguous float32 `[envs, steps]`. A row without a finite one is unmeasured.
    errors: Tensor | None = None
    # Contiguous `[envs, steps]`: 0 skips a row, and k makes it the k-th that its lane takes.
    # It is int32, or for a single step a bool mask. None takes all, in order.
    order: Tensor | None = None
    # int32 `[steps]`: the largest of `State.errors` before each step. None asks the tree.
    peaks: Tensor | None = None
    # The column, if any, whose source is the bool `terminated`. It gets 0 there, else `gamma`.
    discount_column: int = -1
    gamma: float = 0.0
    # A promise that there is one step and all its sources are contiguous, so no strides are read.
    contiguous: bool = False
    # Each source's `strides`, end to end, which saves reading them if they serve many writes.
    known_strides: Sequence[int] = ()

    def strides(self, source: Tensor) -> tuple[int, int]:
        """A source's bytes from env to env and from step to step."""
        strides, unit = source.stride(), source.itemsize
        return strides[0] * unit, 0 if self.steps is None else strides[1] * unit

    def all_strides(self) -> list[int]:
        return [stride for source in self.sources for stride in self.strides(source)]

    def part(self, start: int, stop: int) -> Write:
        """Some steps of a write whose `order` is a mask."""
        if stop - start == self.steps:
            return self
        errors, mask = (
            None if values is None else values[:, start:stop].contiguous()
            for values in (self.errors, self.order)
        )
        sources = [source[:, start:stop] for source in self.sources]
        peaks = None if self.peaks is None else self.peaks[start:stop]
        return Write(sources, stop - start, errors, mask, peaks, self.discount_column, self.gamma)

    def one_by_one(self) -> Iterator[Write]:
        """Each step of a write whose `order` is a mask."""
        for step in range(self.steps or 0):
            errors, mask = (
                None if values is None else values[:, step].contiguous()
                for values in (self.errors, self.order)
            )
            sources = [source[:, step] for source in self.sources]
            yield Write(sources, None, errors, mask, None, self.discount_column, self.gamma)


# The error of a waiting row that came without one: a NaN that no arithmetic produces, which
# `write` does not count as non-finite.
NO_ERROR = 0x7FBADBAD
