"""The kernels: one contract, `Backend`, and three implementations of it."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Collection, Sequence
from functools import cache
from types import ModuleType
from typing import Protocol, cast

import torch
from torch import Tensor

from .choice import backend_name
from .fading import Ranking
from .spans import Plan, Scores, Span
from .state import Columns, State, Write
from .workspace import Workspace


class Backend(Protocol):
    """What each back end provides. Arguments are trusted: callers have validated them."""

    def select(
        self, scores: Scores, keep: int, lengths: Tensor | None, workspace: Workspace
    ) -> Plan:
        """Plan a compaction to `keep` rows, for 0 < keep < slots.

        Each *hole*, a slot below `keep` whose row goes, is paired with a *mover*, a row from above
        that stays.
        """

    def move(self, plan: Plan, spans: Sequence[Span], exchange: Sequence[bool]) -> None:
        """Copy each mover into its hole, or exchange the two, in every span."""

    def fans(self, leaves: int) -> tuple[int, ...]:
        """The children per node at each level of a tree over `leaves`, bottom first."""

    def write(self, state: State, write: Write) -> None:
        """Append rows to their lanes."""

    def sample(
        self, state: State, columns: Columns, weight: Tensor, key: Tensor, beta: float
    ) -> None:
        """Draw `len(key)` rows by mass into the tensors. A negative `beta` means the state's."""

    def gather(
        self, state: State, positions: Tensor, columns: Columns, weight: Tensor, key: Tensor
    ) -> None:
        """Copy out the rows at `positions`, with weight 1. Position -1 gives zeros and key -1."""

    def find(self, state: State, keys: Tensor) -> Tensor:
        """The position of each key's row, or -1 where it is gone."""

    def update(self, state: State, keys: Tensor, errors: Tensor) -> None:
        """Set the rows' errors, the largest where a key repeats, and count those refused."""

    def rank(self, state: State, by: Ranking, recent: int, ranks: Tensor) -> None:
        """Fill int64 `ranks[envs, slots]` so that the rows to keep rank highest.

        The upper 32 bits are the score that `by` stands for, and the maximum for each lane's
        `recent` newest rows. The lower 32 fall with age.
        """

    def best_of_runs(self, state: State, scores: Tensor, length: int) -> Tensor:
        """For int64 `scores[envs, slots]` that fit in int32, the int32 score of each row's run.

        A lane's rows are counted off from its first ever. A run has the score of its best measured
        row, or of its best row if none is measured.
        """

    def rebuild_index_and_tree(self, state: State) -> None:
        """Clear what lies outside each lane's length, then rebuild the key index and the tree."""


@cache
def load_backend(name: str | None, device: torch.device) -> Backend:
    return cast(Backend, importlib.import_module(f".on_{backend_name(name, device)}", __name__))


@cache
def load_feature(package: str, backend: str) -> ModuleType:
    """A feature's kernels, which are in its own `on_torch.py`, `on_numba.py` and `on_triton.py`."""
    return importlib.import_module(f"{package}.on_{backend}")


Row = tuple[tuple[tuple[int, int], ...], int]  # `State.columns` and `State.row_bytes`


def warm_up(
    backend: str, state: State, row: Row, packages: Collection[str], *, runs: bool = False
) -> None:
    """Compile or load the kernels of a store with such rows, and leave the store as it is.

    Args:
        packages: The features whose kernels it will call too.
        runs: Whether it may call `best_of_runs`.
    """
    if backend != "torch":
        importlib.import_module(f".on_{backend}", __name__).warm_up(state, row, packages, runs)


def warm_up_cpu_compaction() -> None:
    """Compile or load what compacts any arrays on a CPU."""
    from .on_numba import bundles

    bundles.load(bundles.COMPACTION)


def announce(kind: str) -> None:
    """Say why the program waits. A back end calls this once it finds that it must compile."""
    logging.getLogger("replaycompact").warning(
        "replaycompact is compiling its %s kernels, which takes some seconds and is then cached.",
        kind,
    )
