"""What a `SequenceBuffer` holds besides its store, to a snapshot and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checks, declared, transitions
from ..checkpoint import deferred, settings, stores
from ..checkpoint.settings import Choices
from ..checkpoint.snapshot import Array, Snapshot, dtype_name, dtype_named, parsing
from ..store.layout import Layout
from ..store.rows import RowStore
from . import windows
from .cutter import Cutter, Settings


class Parts(NamedTuple):
    store: RowStore
    cutter: Cutter | None
    settings: Settings
    sample_device: torch.device | str | None


def checked(
    length: int, overlap: int, gamma: float, eta: float, dtypes: Mapping[str, torch.dtype] | None
) -> Settings:
    length = checks.integer("length", length, 1, 2**24)
    why = f", since each window of length={length} must bring a new step"
    overlap = checks.integer("overlap", overlap, 0, length - 1, why)
    narrowed = transitions.check_storage_dtypes(dtypes)
    for path in narrowed:
        if path.startswith("next_"):
            raise ValueError(
                f"storage_dtypes names {path!r}, but a window holds each observation once. "
                f"Name {path.removeprefix('next_')!r}."
            )
    gamma, eta = checks.real("gamma", gamma, 0, 1), checks.real("eta", eta, 0, 1)
    return Settings(length, overlap, gamma, eta, narrowed)


def capture(parts: Parts) -> Snapshot:
    """Hold the store's lock from now until the snapshot has been read."""
    store, cutter, chosen, served = parts
    snapshot = stores.capture(store)
    snapshot.settings["sequences"] = chosen._asdict() | {
        "storage_dtypes": {path: dtype_name(d) for path, d in chosen.storage_dtypes.items()},
        "sample_device": None if served == store.device else str(served),
        "measured": cutter is not None and cutter.measured,
    }
    if cutter is not None:
        snapshot.arrays |= {name: Array.of(tensor) for name, tensor in _open(cutter).items()}
        deferred.capture(snapshot, store, {"order": cutter.stage.order})
    return snapshot


def restore(snapshot: Snapshot, choices: Choices) -> Parts:
    origin = snapshot.origin
    if "sequences" not in snapshot.settings:
        raise ValueError(
            f"{origin} does not hold a SequenceBuffer. Load it with the class that saved it."
        )
    with parsing(origin):
        saved = snapshot.settings["sequences"]
        dtypes = {path: dtype_named(name) for path, name in saved["storage_dtypes"].items()}
        chosen = checked(saved["length"], saved["overlap"], saved["gamma"], saved["eta"], dtypes)
        elsewhere, measured = saved["sample_device"], bool(saved["measured"])
        if (entry := snapshot.settings["store"]["layout"]) is not None:
            _check_fields(settings.layout_from(entry), chosen)
    served = settings.served_on(origin, choices, elsewhere)

    store, cutter = stores.restore(snapshot, choices), None
    store.fill.hold_back(1)
    store.fill.count_held(1)
    if store.layout is not None:
        cutter = Cutter(store, store.layout, chosen)
        for name, tensor in _open(cutter).items():
            snapshot.fill(name, tensor)
        s = cutter.stage
        inside = (s.sides >> 1 == 0) & (s.fills >= 0) & (s.fills <= s.length) & (s.starts >= 0)
        aligned = s.starts % (s.length - s.overlap) == 0
        snapshot.require(inside & aligned, "a lane's cursor lies outside its window")
        cutter.measured, cutter.warned = measured, bool(s.breaks.any())
        deferred.restore(snapshot, store, {"order": s.order}, cutter.finished)
    return Parts(store, cutter, chosen, served)


def restore_into(parts: Parts, snapshot: Snapshot) -> tuple[RowStore, Parts]:
    """The saved store, and the saved parts around the store object that is to take it over."""
    choices = stores.choices_of(parts.store)._replace(sample_device=parts.sample_device)
    store, cutter, chosen, served = restore(snapshot, choices)
    stores.check_alike(parts.store, store)
    if cutter is not None:
        cutter.store = parts.store
    return store, Parts(parts.store, cutter, chosen, served)


def _open(cutter: Cutter) -> dict[str, Tensor]:
    names = "windows", "states", "sides", "fills", "starts", "breaks"
    arrays = {f"open.{name}": getattr(cutter.stage, name) for name in names}
    return {name: tensor for name, tensor in arrays.items() if tensor.numel()}


def _check_fields(layout: Layout, chosen: Settings) -> None:
    """The kernels count on a window's columns, in order and in size."""
    values: dict[str, Any] = declared.examples(windows.step_layout(layout), 1)
    expected = windows.layout_of(values, 1, chosen.length, chosen.storage_dtypes)
    if list(layout.fields.items()) != list(expected.fields.items()):
        raise ValueError(f"its layout is not that of windows of length {chosen.length}")
