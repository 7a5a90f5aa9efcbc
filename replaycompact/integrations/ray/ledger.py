"""The little that must outlive any shard and any handle, kept in Ray's own key-value store."""

# ruff: noqa: SLF001, since every function of Ray's key-value store has a private name
from __future__ import annotations

import pickle
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray.experimental import internal_kv as kv

from ...store.layout import Layout

_SPACE = "replaycompact"
# A shard works in order, so only its last few requests can have been done and not answered.
_RECENT, _ORPHANS = 64, 4096
# The serials of a shard's keys are cut into eras of this many. Each load starts an unused era,
# since it cannot know how far the saved buffer went on counting.
ERA = 2**44


@dataclass
class Tally:
    """What a shard has been sent, over all its restarts. It is recorded before the work is done.

    What the shard's store lacks of it after a restart was lost. Checkpoints name these fields.
    """

    rows: int = 0
    updates: int = 0
    serial: int = 0  # the next to give to a row; see `shard.Keys`
    restarts: int = 0
    unreadable: int = 0  # restarts at which its checkpoint would not load
    started: bool = False
    recent: list[int] = field(default_factory=list)  # the numbers of its last requests


class SavedShard(NamedTuple):
    """A shard's part of a checkpoint."""

    file: str
    added: int  # the rows that its store had taken
    applied: int  # and the priority updates
    runs: list[tuple[int, int]]  # as `shard.Keys` takes them
    tally: Tally


class Ledger:
    """One buffer's entries in that store: its layout, its checkpoint and each shard's tally."""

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

    def tally(self, shard: int) -> Tally:
        if (tally := self._get(f"tally/{shard}")) is None:
            raise closed_error()
        return tally

    def record(self, shard: int, tally: Tally) -> None:
        del tally.recent[:-_RECENT]
        self._put(f"tally/{shard}", tally)

    def keep_orphans(self, shard: int, tally: Tally) -> None:
        """At a restart, set the dead process's last requests aside, so new ones leave them be."""
        orphans = (self._get(f"orphans/{shard}") or []) + tally.recent
        self._put(f"orphans/{shard}", orphans[-_ORPHANS:])
        tally.recent = []

    def taken(self, shard: int) -> set[int]:
        """Which of the requests that a shard failed to answer it had taken."""
        # In this order, since a restart moves numbers from the first to the second.
        return {*self.tally(shard).recent, *(self._get(f"orphans/{shard}") or ())}

    def saved(self, shard: int) -> SavedShard | None:
        parts = self._get("checkpoint")
        return None if parts is None else parts[shard]

    def set_checkpoint(self, parts: list[SavedShard]) -> None:
        self._put("checkpoint", parts)

    def clear(self) -> None:
        kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_SPACE)


def eras(num_shards: int) -> int:
    return 2**63 // num_shards // ERA


def claim_era(lineage: str, era: int) -> int:
    """The first era from this one on that no other load in this cluster has had."""
    while kv._internal_kv_put(f"era/{lineage}/{era}", b"1", False, namespace=_SPACE):
        era += 1
    return era


def closed_error() -> RuntimeError:
    return RuntimeError(
        "This ShardedReplayBuffer was closed, or Ray was shut down. Make or load another."
    )
