"""Refusing a forked child, which would share its parent's files but have its own keys."""

from __future__ import annotations

import os
from typing import Any, NoReturn
from weakref import WeakSet

from ..store import RowStore

_guarded: WeakSet[Any] = WeakSet()


def guard(store: RowStore) -> None:
    _guarded.add(store)


class _Refusal:
    """Stands in for a store's lock. Every call takes that, so the parent pays for no check."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "This buffer has folder=, and this process was forked from the one that made it. The "
            "two would share the rows but not their keys, and so corrupt each other's. Use the "
            "buffer in the parent only (for a DataLoader, num_workers=0), or make or load one here."
        )

    def __exit__(self, *_: object) -> None:
        """`with` looks for it before it enters."""


def _refuse_all() -> None:
    for store in _guarded:
        store.lock = _Refusal()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refuse_all)
