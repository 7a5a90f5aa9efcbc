"""Finished rows that still lie in their collector, because a compaction for them has raised.

Storing them first would run the retention policy again, and a save must work when that is broken.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from ..kernels.state import Write
from ..store.rows import RowStore
from .snapshot import DEFERRED_VERSION, Array, Snapshot


def capture(snapshot: Snapshot, store: RowStore, arrays: Mapping[str, Tensor]) -> None:
    """`arrays` describe those rows beyond what the collector always saves. One is their `order`."""
    if store.deferred is not None:
        snapshot.version = max(snapshot.version, DEFERRED_VERSION)
        snapshot.arrays |= {f"deferred.{name}": Array.of(array) for name, array in arrays.items()}


def restore(
    snapshot: Snapshot, store: RowStore, arrays: Mapping[str, Tensor], rows: Callable[[], Write]
) -> None:
    if "deferred.order" not in snapshot.arrays:
        return
    for name, array in arrays.items():
        snapshot.fill(f"deferred.{name}", array)
    places = arrays["order"].sort().values
    distinct = (places[:, 1:] != places[:, :-1]) | (places[:, 1:] == 0)
    within = (places >= 0) & (places <= places.shape[1])
    snapshot.require(distinct.all() & within.all(), "its deferred rows are not in an order")
    store.defer(rows())
