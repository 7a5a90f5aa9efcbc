"""The little that must outlive any shard and any handle, kept in Ray's own key-value store."""

from __future__ import annotations

import pickle
import secrets
from typing import Any

from ray.experimental import internal_kv as kv

from ...store.layout import Layout
from .messages import Journal, Mark

_SPACE = "replaycompact"
# A shard works in order, so only its last few requests can have been done and not answered.
_RECENT, _ORPHANS = 64, 4096


class Ledger:
    def __init__(self) -> None:
        self._prefix = f"{secrets.token_hex(8)}/"

    def _get(self, name: str) -> Any:
        value = kv._internal_kv_get(self._prefix + name, namespace=_SPACE)
        return None if value is None else pickle.loads(value)

    def _put(self, name: str, value: object, *, overwrite: bool = True) -> None:
        kv._internal_kv_put(self._prefix + name, pickle.dumps(value), overwrite, namespace=_SPACE)

    def layout(self) -> Layout | None:
        return self._get("layout")

    def agree(self, layout: Layout) -> Layout:
        """The first layout that any handle has proposed."""
        self._put("layout", layout, overwrite=False)
        return self._get("layout")

    def journal(self, shard: int) -> Journal:
        if (journal := self._get(f"journal/{shard}")) is None:
            raise closed()
        return journal

    def record(self, shard: int, journal: Journal) -> None:
        del journal.recent[:-_RECENT]
        self._put(f"journal/{shard}", journal)

    def bury(self, shard: int, journal: Journal) -> None:
        """Keep a dead life's last requests where the next life's will not push them out."""
        orphans = (self._get(f"orphans/{shard}") or []) + journal.recent
        self._put(f"orphans/{shard}", orphans[-_ORPHANS:])
        journal.recent = []

    def taken(self, shard: int) -> set[int]:
        """Which of the requests that a shard failed to answer it had taken."""
        # In this order, since a restart moves numbers from the first to the second.
        return {*self.journal(shard).recent, *(self._get(f"orphans/{shard}") or ())}

    def mark(self, shard: int) -> Mark | None:
        marks = self._get("checkpoint")
        return None if marks is None else marks[shard]

    def set_checkpoint(self, marks: list[Mark]) -> None:
        self._put("checkpoint", marks)

    def clear(self) -> None:
        kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_SPACE)


def claim_era(lineage: str, era: int) -> int:
    """The first era from this one on that no other load in this cluster has had."""
    while kv._internal_kv_put(f"era/{lineage}/{era}", b"1", False, namespace=_SPACE):
        era += 1
    return era


def closed() -> RuntimeError:
    return RuntimeError(
        "This ShardedReplayBuffer was closed, or Ray was shut down. Make or load another."
    )
