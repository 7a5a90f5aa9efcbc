"""Saving, loading, pickling and copying, for every kind of buffer."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch

from ..retention import Retention
from ..store.rows import RowStore
from ..versions import Self
from . import archive, dicts, settings, stores
from .atomic import PathLike, replacing
from .settings import Choices
from .snapshot import Snapshot

Parts = TypeVar("Parts")


class Persistent(ABC, Generic[Parts]):
    _saving: ModuleType  # has `capture`, `restore` and `restore_into` for the parts
    _own: tuple[str, ...]  # the subclass's attributes that `_install` sets
    _store: RowStore
    _sample_device: torch.device

    @abstractmethod
    def _parts(self) -> Parts: ...

    @abstractmethod
    def _install(self, parts: Parts) -> None: ...

    def _capture(self) -> Snapshot:
        self._store.recover()
        return self._saving.capture(self._parts())

    def save(self, path: PathLike) -> None:
        """Write everything to one file. It replaces `path` only once it is whole and on disk.

        Other threads' calls wait while the rows are written. Missing folders are made.
        """
        with replacing(path) as file, self._store.lock:
            archive.write(file, self._capture())

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str | None = None,
        sample_device: torch.device | str | None = None,
        retention: Retention | None = None,
        backend: str | None = None,
    ) -> Self:
        """The buffer that `save` wrote, which goes on exactly as that one would have.

        Args:
            device: Where to keep the rows, in place of the saved device. `sample_device` and
                `backend` then follow it, unless you pass them too.
            retention: A policy in place of the saved one. Your own must be passed again, since
                the file holds no code.
        """
        buffer, choices = cls.__new__(cls), Choices(device, sample_device, backend, retention)
        with archive.read(path) as snapshot:
            buffer._install(cls._saving.restore(snapshot, choices))
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything, as plain data and CPU tensors, for `torch.save`."""
        with self._store.lock:
            return dicts.to_dict(self._capture())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Become the saved buffer, settings and capacity included. A failure changes nothing.

        This buffer keeps its devices, its back end, and a retention policy of your own.
        """
        with self._store.lock:
            self._store.warn_of_graphs("load_state_dict")
            self._store.journal.refuse_reentry()
            saved, parts = self._saving.restore_into(self._parts(), dicts.from_dict(state_dict))
            # The saved store's journal becomes this one's, with whatever it still owes.
            saved.journal.finish(
                lambda: stores.take_over(self._store, saved), lambda: self._install(parts)
            )

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        served = None if self._sample_device == self._store.device else self._sample_device
        held = {
            "state": Persistent.state_dict(self),
            "retention": self._store.retention,
            "backend": settings.chosen_backend(self._store.backend, self._store.device),
            # Tensors stand for the devices, so that torch.load's map_location moves the buffer.
            "device": torch.empty(0, device=self._store.device),
            "sample_device": None if served is None else torch.empty(0, device=served),
        }
        return held, self._attached()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        held, attached = state
        snapshot, device = dicts.from_dict(held["state"]), held["device"].device
        moved = torch.device(snapshot.settings["store"]["device"]).type != device.type
        served = None if held["sample_device"] is None else held["sample_device"].device
        choices = Choices(device, served, None if moved else held["backend"], held["retention"])
        self._install(self._saving.restore(snapshot, choices))
        vars(self).update(attached)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Straight from store to store, where the pickling protocol would make two more copies.
        memo[id(self)] = twin = type(self).__new__(type(self))
        with self._store.lock:
            policy = copy.deepcopy(self._store.retention, memo)
            choices = Choices(self._store.device, self._sample_device, self._store.backend, policy)
            twin._install(self._saving.restore(self._capture(), choices))
        vars(twin).update(copy.deepcopy(self._attached(), memo))
        return twin

    def _attached(self) -> dict[str, Any]:
        """The attributes that a subclass or a user has added."""
        own = {"_store", "_sample_device", "_untruncated", "_handle", *self._own}
        return {name: value for name, value in vars(self).items() if name not in own}
