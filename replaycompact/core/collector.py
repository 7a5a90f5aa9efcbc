"""`Collector`: steps in, rows out. Its arrays are all that saving needs to know of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ..base.versions import add_note
from ..checkpoint.snapshot import DEFERRED_VERSION, Array, Snapshot
from ..store import RowStore, Write, keep_all
from ..store.protocols import RowSink


class Collector(Protocol):
    """Holds each env's steps until they make a row, as n-step returns and windows do."""

    def add(self, sink: RowSink, step: Write) -> None:
        """Take one step of every env, and release the rows that it finishes."""

    def extend(self, sink: RowSink, steps: Write) -> None:
        """Take `[envs, steps]`, with the result of `add` for each step in turn."""

    def end_episodes(self, sink: RowSink, mask: Tensor | None) -> None:
        """Release what these envs have begun, as if their last step had been truncated."""

    def finished(self) -> Write:
        """The rows that the last call finished."""

    def arrays(self) -> dict[str, Tensor]:
        """All of its memory, by name in a checkpoint.

        Those under `scratch.` are never saved. Those under `deferred.` describe the `finished`
        rows, and are saved only if the store has yet to take them. One is `deferred.order`.
        """

    def loaded(self, snapshot: Snapshot) -> None:
        """Refuse loaded arrays that would lead a kernel out of bounds."""


def release(sink: RowSink, rows: Write | None, steps: int, *, masked: bool) -> None:
    """`sink.release`, for a step that the collector has already taken."""
    try:
        sink.release(rows, steps, masked=masked)
    except Exception as error:
        add_note(error, "The step itself was taken, so do not add it again.")
        raise


def write_whole(
    store: RowStore,
    collector: Collector | None,
    steps: int,
    write: Callable[..., None],
    *args: object,
) -> None:
    """`write(*args)`. If `KeepAll` refuses any of its steps, none of them is taken."""
    if not store.keeps_all:
        return write(*args)

    def held() -> list[Tensor]:
        return [*_saved(collector, True).values()] if collector else []

    keep_all.all_or_nothing(store, lambda: write(*args), steps, held)


def capture(snapshot: Snapshot, store: RowStore, collector: Collector) -> None:
    # Storing deferred rows first would run the retention policy, and a save must work even when
    # that raises. So they are saved as they are.
    if deferred := store.deferred is not None:
        snapshot.version = max(snapshot.version, DEFERRED_VERSION)
    snapshot.arrays |= {name: Array.of(t) for name, t in _saved(collector, deferred).items()}


def restore(snapshot: Snapshot, store: RowStore, collector: Collector) -> None:
    deferred = "deferred.order" in snapshot.arrays
    for name, tensor in _saved(collector, deferred).items():
        tensor.copy_(snapshot.fill(name, tensor.contiguous()))
    collector.loaded(snapshot)
    if deferred:
        places = collector.arrays()["deferred.order"].sort().values
        distinct = (places[:, 1:] != places[:, :-1]) | (places[:, 1:] == 0)
        within = (places >= 0) & (places <= places.shape[1])
        snapshot.require(distinct.all() & within.all(), "its deferred rows are not in an order")
        store.defer(collector.finished())


def _saved(collector: Collector, deferred: bool) -> dict[str, Tensor]:
    skipped = ("scratch.",) if deferred else ("scratch.", "deferred.")
    arrays = collector.arrays().items()
    return {name: t for name, t in arrays if t.numel() and not name.startswith(skipped)}
