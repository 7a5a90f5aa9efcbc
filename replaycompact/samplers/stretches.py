"""`Stretches`: the first and last row of the stretch around any row, however long it is."""

from __future__ import annotations

import weakref
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from ..base import devices
from ..base.devices import zeros
from ..kernels import load_feature
from ..kernels.state import Columns
from ..store import RowStore
from .forms import Arrays

PACKAGE = __name__.rpartition(".")[0]


class SamplerKernels(Protocol):
    """Hold the store's lock. Keys are the first of a draw made just now, under the same hold."""

    def random_words(self, store: RowStore, count: int, series: int) -> Tensor:
        """Random int64 that change with each draw from the store, and that no draw itself uses.

        The other kernels use series 0.
        """

    def index_all(self, store: RowStore, index: Stretches) -> None:
        """Index every row afresh."""

    def index_new(self, store: RowStore, index: Stretches, steps: int) -> None:
        """Index each lane's new rows, or at least the first `steps` of them."""

    def fill_goals(
        self, store: RowStore, index: Stretches, keys: Tensor, strategy: str, columns: Columns
    ) -> None:
        """For each key, read a random row from the part of its stretch that `strategy` names."""

    def fill_slices(
        self,
        store: RowStore,
        weights: Tensor,
        keys: Tensor,
        across_episodes: bool,
        pad: bool,
        out: Arrays,
    ) -> None:
        """Fill `[batch, length, ...]` arrays with a slice around each key, and its weight.

        The key's place in its slice is first guessed uniformly. Only if that slice is not whole is
        it chosen among those that are. So most draws need not look outside their own slice.
        """

    def fold(self, store: RowStore, keys: Tensor, powers: Tensor, columns: Arrays) -> None:
        """Fill the reward and discount of each key's return, and other columns from its last step.

        Args:
            powers: float64 gamma^k, for k from 0 to n.
        """


def kernels_for(store: RowStore) -> SamplerKernels:
    backend = "numba" if store.backend == "numba" else "torch"
    return cast(SamplerKernels, load_feature(PACKAGE, backend))


class Stretches:
    """An index that is derived from a store's rows, and catches up with them when it is used.

    Each lane numbers its stretches in order, modulo its slots, since no more can be stored. Rows
    are named by their serials. A row's flags are read only when the next row is indexed, because
    until then `end_episodes` may still change them.
    """

    def __init__(self, store: RowStore) -> None:
        state, device = store.state, store.device
        size = state.capacity + 1  # the spare entries take skipped writes
        # For each position, its stretch's entry in the next two: `number * envs + env`.
        self.entries = zeros(size, torch.int32, device)
        self.firsts = zeros(size, torch.int64, device)  # a ring may have overwritten it since
        self.lasts = zeros(size, torch.int64, device)
        self.indexed = zeros(state.envs, torch.int64, device)  # each lane's first serial not seen
        self.numbers = zeros(state.envs, torch.int64, device)  # of each lane's latest stretch
        self.prepared: Any = None  # whatever the back end derives from the above

        self._state = weakref.ref(state)
        self._seen: tuple[int, int] | None = None  # the store's generation and steps
        # Replays of a CUDA graph add rows that the host cannot count. The device reports them
        # here, a little late, and from then on every row is indexed each time.
        self._fell_behind: Tensor | None = None
        self._counts_steps = True
        if device.type == "cuda":
            with torch.inference_mode(False):
                self._fell_behind = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)

    def belongs_to(self, store: RowStore) -> bool:
        """False once the store has moved to new memory."""
        return self._state() is store.state

    def catch_up(self, store: RowStore, kernels: SamplerKernels) -> None:
        seen, self._seen = self._seen, None  # so that an interrupt leads to a fresh start
        generation, steps, behind = store.generation, store.steps_written, self._fell_behind
        if behind is not None and (devices.capturing(store.device) or behind.item()):
            self._counts_steps = False
        if seen is None or seen[0] != generation or not self._counts_steps:
            kernels.index_all(store, self)
        elif steps != seen[1]:
            kernels.index_new(store, self, steps - seen[1])
        if behind is not None and self._counts_steps:
            behind.copy_((self.indexed < store.state.counts).any(), non_blocking=True)
        self._seen = generation, steps
