"""The upper layer: what a `ReplayBuffer` holds besides its store."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checks, declared, transitions
from ..frames.store import FrameStore
from ..kernels.state import Pending
from ..nstep import Folder
from ..store.rows import RowStore
from . import audit, deferred, frames, settings, stores
from .settings import Choices
from .snapshot import Array, Snapshot, dtype_name, dtype_named, parsing, whole


class Parts(NamedTuple):
    """All that makes up a `ReplayBuffer`."""

    store: RowStore
    folder: Folder | None
    n_step: int
    gamma: float
    storage_dtypes: dict[str, torch.dtype]
    sample_device: torch.device | str | None
    fixed: bool  # whether a write has settled the fields, `extras` included


def capture(parts: Parts) -> Snapshot:
    """Hold the store's lock from now until the snapshot has been read."""
    snapshot = stores.capture(parts.store)
    snapshot.settings["buffer"] = {
        "n_step": parts.n_step,
        "gamma": parts.gamma,
        "storage_dtypes": {path: dtype_name(dtype) for path, dtype in parts.storage_dtypes.items()},
        "sample_device": str(parts.sample_device) if _serves_elsewhere(parts) else None,
        "fixed": parts.fixed,
        "fill_bound": [parts.store.fill.most, parts.store.fill.exact],
    }
    if parts.folder is not None:
        snapshot.arrays |= {n: Array.of(t) for n, t in _waiting(parts.folder.pending).items()}
        deferred.capture(snapshot, parts.store, _finished(parts.folder.pending))
    if isinstance(parts.store, FrameStore):
        frames.capture(parts.store, snapshot)
    return snapshot


def restore(snapshot: Snapshot, choices: Choices) -> Parts:
    origin = snapshot.origin
    if "buffer" not in snapshot.settings:
        held = "a SequenceBuffer" if "sequences" in snapshot.settings else "an adapter's rows"
        raise ValueError(
            f"{origin} holds {held}, not a ReplayBuffer. Load it with the class that saved it."
        )
    with parsing(origin):
        saved = snapshot.settings["buffer"]
        n, gamma = whole("n_step", saved["n_step"], 1), checks.real("gamma", saved["gamma"], 0, 1)
        narrowed = transitions.check_storage_dtypes(
            {path: dtype_named(name) for path, name in saved["storage_dtypes"].items()}
        )
        elsewhere, fixed = saved["sample_device"], bool(saved["fixed"])
        bound, exact = saved.get("fill_bound", (0, False))
        bound = whole("fill_bound", bound, 0)
        shared = "frames" in snapshot.settings
        layout = snapshot.settings["frames" if shared else "store"]["layout"]
        _check_fields(layout, narrowed, fixed)
        envs = whole("num_envs", snapshot.settings["store"]["num_envs"], 1)
    served = settings.served_on(origin, choices, elsewhere)

    if n > 1 and layout is not None:
        # The arrays bear out n_step before anything is allocated by it.
        snapshot.stream("pending.rewards", torch.float32, (envs, n))
    store = (
        frames.restore_rows(snapshot, choices, n) if shared else stores.restore(snapshot, choices)
    )
    store.fill.hold_back(n - 1)
    folder = None
    snapshot.require(fixed or not store.state.counts.any(), "it has rows, but no fixed fields")
    if store.layout is not None and n > 1:
        folder = Folder(store, store.layout, n, gamma)
        for name, tensor in _waiting(folder.pending).items():
            tensor.copy_(snapshot.fill(name, tensor.contiguous()))
        audit.cursors(snapshot, folder.pending)
        filled = int((store.state.lengths + folder.pending.counts).max())
        store.fill.restart(store.state.slots, max(bound, filled), exact=bool(exact))
        finished = folder.finished
        deferred.restore(snapshot, store, _finished(folder.pending), lambda: finished)
    if isinstance(store, FrameStore):
        store.pending = folder.pending if folder else None
        frames.restore_pool(snapshot, store)
    return Parts(store, folder, n, gamma, narrowed, served, fixed)


def restore_into(parts: Parts, snapshot: Snapshot) -> tuple[RowStore, Parts]:
    """The saved store, and the saved parts around the store object that is to take it over."""
    choices = stores.choices_of(parts.store)._replace(sample_device=parts.sample_device)
    if (shared := "frames" in snapshot.settings) != isinstance(parts.store, FrameStore):
        raise ValueError(
            f"The state dict was saved with{'' if shared else 'out'} shared frames, and this "
            f"buffer was made with{'out' if shared else ''} them. Load it into a buffer that was "
            "made as the saved one was."
        )
    fresh = restore(snapshot, choices)
    unsettled = () if parts.fixed and fresh.fixed else ("extras",)
    stores.check_alike(parts.store, fresh.store, ignore=unsettled)
    if fresh.folder is not None:
        fresh.folder.store = parts.store
    return fresh.store, fresh._replace(store=parts.store)


def _serves_elsewhere(parts: Parts) -> bool:
    return parts.sample_device != parts.store.device


def _waiting(pending: Pending) -> dict[str, Tensor]:
    arrays = {name: getattr(pending, name) for name in ("heads", "counts", "rewards", "errors")}
    arrays |= {f"column{i}": held for i, held in enumerate(pending.held)}
    return {f"pending.{name}": tensor for name, tensor in arrays.items()}


def _finished(pending: Pending) -> dict[str, Tensor]:
    return {name: getattr(pending, name) for name in ("order", "returns", "discounts")}


def _check_fields(entry: Any, narrowed: dict[str, torch.dtype], fixed: bool) -> None:
    """The write and fold kernels count on a transition's columns, in order and in size."""
    if entry is None:
        if fixed:
            raise ValueError("its fields are fixed, but it has no layout")
        return
    layout = settings.layout_from(entry)
    values = declared.examples(layout, 1)
    if fixed:
        expected = transitions.layout_of(values, 1, narrowed)
    else:
        expected = declared.without_extras(values["obs"], values["action"], narrowed)
    if list(layout.fields.items()) != list(expected.fields.items()):
        raise ValueError("its layout is not that of a transition with its storage_dtypes")
