"""The stage in front of all others, where a step's stacks become cells of the pool."""

from __future__ import annotations

from ..kernels.state import Write
from ..nstep import Folder
from ..store.rows import RowStore
from .store import FrameStore


class Sharer:
    """It passes each step on to the `Folder`, if there is one, or else to the store."""

    def __init__(self, store: FrameStore, folder: Folder | None) -> None:
        self._store, self._folder = store, folder
        self._next = store.write if folder is None else folder.add
        store.pending = None if folder is None else folder.pending

    def add(self, step: Write) -> None:
        self._next(self._store.share(step))

    def extend(self, write: Write) -> None:
        for step in write.one_by_one():
            self.add(step)

    @property
    def nbytes(self) -> int:
        pool = self._store.pool.nbytes if self._store.layout else 0
        return pool + (self._folder.nbytes if self._folder else 0)


def first_stage(store: RowStore, folder: Folder | None) -> Sharer | Folder | None:
    """Where a buffer's steps go, if not straight to its store."""
    return Sharer(store, folder) if isinstance(store, FrameStore) else folder
