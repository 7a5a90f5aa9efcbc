"""The kernels: one contract, `Backend`, and three implementations of it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor

from .choice import backend_name
from .pool import Part, Pool, Stacks
from .spans import Plan, Scores, Span
from .state import Pending, State, Write
from .windows import Stage, Step
from .workspace import Workspace


class Backend(Protocol):
    """What each back end provides. Arguments are trusted: callers have validated them."""

    def select(
        self, scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace
    ) -> Plan:
        """Pair each lane's holes below `keep` with its kept rows above, for 0 < keep < slots."""

    def move(self, plan: Plan, spans: Sequence[Span], exchange: Sequence[bool]) -> None:
        """Copy each mover into its hole, or exchange the two, in every span."""

    def fans(self, leaves: int) -> tuple[int, ...]:
        """The children per node at each level of a tree over `leaves`, bottom first."""

    def write(self, state: State, write: Write) -> None:
        """Append rows to their lanes."""

    def fold(
        self, pending: Pending, step: Write | None, reward: Tensor, ends: Sequence[Tensor]
    ) -> None:
        """Queue a step, then finish the rows that have their horizon or whose episode ended.

        `ends` is the two flags, terminated and truncated. With no step, only they apply.
        """

    def sample(
        self, state: State, columns: Sequence[Tensor], weight: Tensor, key: Tensor, beta: float
    ) -> None:
        """Draw `len(key)` rows by mass into the tensors. A negative `beta` means the state's."""

    def find(self, state: State, keys: Tensor) -> Tensor:
        """The position of each key's row, or -1 where it is gone."""

    def update(self, state: State, keys: Tensor, errors: Tensor) -> None:
        """Set the rows' errors, the largest where a key repeats, and count what cannot land."""

    def rank(self, state: State, by: int | Tensor, recent: int, ranks: Tensor) -> None:
        """Fill int64 `ranks[envs, slots]` so that the rows to keep rank highest.

        The upper half is the score: `BY_ERROR`, `BY_RANDOM` or int32 `[envs, slots]`, and the
        maximum for each lane's `recent` newest rows. The lower half falls with age.
        """

    def settle(self, state: State) -> None:
        """Clear what lies outside each lane's length, then rebuild the key index and the tree."""

    def share(self, pool: Pool, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
        """Set `pool.latest` to the cells of a step, given as each part's `obs` and `next_obs`.

        A frame takes the cell of the first of its guesses with the same bytes, or else a free one.
        Every lane of the bool `mask` must have `2 * stack` free.
        """

    def assemble(self, pool: Pool, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
        """Fill one or two contiguous `outs` with stacks, from int32 `cells[outs, rows, stack]`."""

    def append(self, stage: Stage, step: Step) -> None:
        """Add a step to each lane's window, and mark the finished windows in `stage.order`."""


@cache
def load_backend(name: str | None, device: torch.device) -> Backend:
    return cast(Backend, importlib.import_module(f".on_{backend_name(name, device)}", __name__))
