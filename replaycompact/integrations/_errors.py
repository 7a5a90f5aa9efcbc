"""Whether an adapter should warn that no TD errors are being reported."""

from __future__ import annotations

from ..retention import reads_errors
from ..store import RowStore


def needs_errors(store: RowStore) -> bool:
    """Whether errors decide what is drawn or kept. It may become true at a later compaction."""
    return store.params.alpha != 0 or reads_errors(store.retention, store.state)
