"""The three places where a feature meets the store. None of them needs a subclass of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from ..kernels.state import Columns, State, Write
from .layout import Layout

if TYPE_CHECKING:
    from .rows import RowStore


class Run(NamedTuple):
    """The rows that a collector finishes in several steps, which it has yet to count as taken."""

    rows: Write  # `[envs, columns]`, oldest first, with a mask for its `order`
    first_column: Tensor  # for each column, the first that the same step finished
    steps: int
    masked: bool  # whether some lanes may have skipped some of the steps
    commit: Callable[[], None]  # moves the collector past the steps, and is safe to repeat


class RowSink(Protocol):
    """Where finished rows go: a `RowStore`, or something that sends them to another process."""

    def write(self, write: Write) -> None:
        """Take at most one row for each lane."""

    def extend(self, write: Write) -> None:
        """Take `[envs, steps]` rows, as if step by step. Its `order` is a mask."""

    def begin_write(self) -> None:
        """A collector calls this before it takes a step, and `release` afterwards."""

    def release(self, rows: Write | None, steps: int, *, masked: bool) -> None:
        """Take the rows, if any, that a collector has finished after `steps` more steps.

        Args:
            masked: Whether some lanes may have skipped those steps.
        """

    def longest_run(self) -> int:
        """The most steps that `release_run` can take now. With 0, use `release` for the next."""

    def release_run(self, run: Run) -> None:
        """Take the rows as `release` would step by step, and commit the run: both or neither."""


class Advice(Protocol):
    """Hears what a store is about to do, for an allocator whose memory can be got ready."""

    def before_draw(self, row_bytes: int) -> None:
        """Rows that are served with this many bytes will be read at random, until `after_draw`."""

    def after_draw(self) -> None: ...

    def before_write(self, state: State, steps: int) -> None: ...

    def before_compaction(self, state: State, keep: int) -> None:
        """Rows will move into some of each lane's first `keep` slots."""


class Allocator(Protocol):
    """Where rows live. The default is the module `memory`, which uses the device's own."""

    @property
    def advice(self) -> Advice | None: ...

    def attach(self, store: RowStore) -> None:
        """Called by each new store that will use it, which it may refuse."""

    def require(self, capacity: int, row_bytes: int, device: torch.device) -> None:
        """Raise `MemoryError`, or for a disk `OSError`, unless that many rows fit."""

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        """Flat uint8 zeros, which start on a cache line."""


class Codec(Protocol):
    """Turns rows as they are added and served into rows as they are stored, and back.

    It may keep data of its own that stored rows refer to, as shared frames keep their pool.
    It is given the store in each call, since keeping it would make a reference cycle.
    """

    package: str  # where its kernels are, for `kernels.warm_up`

    @property
    def nbytes(self) -> int: ...

    def stored_layout(self, served: Layout) -> Layout:
        """A layout with a column for each of `served`, which is its `served`."""

    def define(self, store: RowStore, layout: Layout) -> None:
        """Allocate for rows of a `stored_layout`, which the store is about to take."""

    def pin(self, columns: Sequence[Tensor]) -> None:
        """Keep what these refer to as well: the encoded steps that a collector holds."""

    def encode(self, store: RowStore, step: Write) -> Write:
        """One step as it is stored. To make room, this may call `store.trim`.

        If `store.keeps_all`, it raises `keep_all.FullError` instead, here and in `resize`.
        """

    def decode(
        self,
        store: RowStore,
        columns: Columns,
        count: int,
        gather: Callable[[Columns], None],
        *,
        often: bool,
    ) -> None:
        """Fill served `columns` of `count` rows. `gather` fills the stored ones it is given.

        Args:
            often: Whether batches of this size will recur, so that scratch is worth keeping.
        """

    def policy_layout(self, store: RowStore) -> Layout:
        """Shows stored rows to a retention policy as they are served."""

    def run_length(self, store: RowStore) -> int:
        """How many consecutive rows a compaction should keep or evict together."""

    def sweep(self, store: RowStore) -> None:
        """Free what no row refers to any more, after a compaction."""

    def resize(self, store: RowStore, new: State) -> tuple[Callable[[], None], int]:
        """Prepare for the rows in `new`, without yet changing anything of its own.

        Returns the step that makes the change, and how many rows it had to trim from `new`.
        """

    def begin_trial(self, store: RowStore) -> None:
        """Until `end_trial`, keep what is needed to undo the steps that are encoded."""

    def undo_trial(self) -> None:
        """Go back to where `begin_trial` was called. It is safe to repeat."""

    def end_trial(self) -> None: ...

    def refuse_reserve(self) -> NoReturn:
        """Say why steps that need encoding cannot be added inside a CUDA graph."""

    def stats(self, store: RowStore) -> dict[str, float]: ...
