"""`WindowIntake`: the way from the arguments of a `SequenceBuffer`'s `add` to its collector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..base import checks, inputs
from ..base.devices import zeros
from ..checkpoint import stores
from ..checkpoint.settings import Choices, layout_from
from ..checkpoint.snapshot import Snapshot, dtype_name, dtype_named, parsing
from ..core import collector as collectors
from ..core import transitions
from ..store import RowStore, Write
from ..store.layout import Layout
from ..store.protocols import Allocator
from . import windows
from .collector import WindowCollector

_ARGUMENTS = ("obs", "next_obs", "state", *windows.GIVEN)
ROWS_HELD = 1  # a lane's open window, for which the store keeps a slot


class Settings(NamedTuple):
    length: int
    overlap: int
    gamma: float
    eta: float
    storage_dtypes: dict[str, torch.dtype]


def checked_settings(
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


class WindowIntake:
    """An `Intake`. Hold the store's lock during each call."""

    def __init__(self, store: RowStore, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self.collector: WindowCollector | None = None
        self._untruncated = zeros(store.envs, torch.bool, store.device)
        store.when_stored = (
            f"a window is stored once it has {settings.length} steps, or its episode ends"
        )

    @property
    def fixed(self) -> bool:
        return self.collector is not None

    def take(self, values: Sequence[Any], td_error: Any, mask: Any, steps: int | None) -> None:
        """Take one step, or `[envs, steps]`. The first arguments that pass fix the fields."""
        store, named = self.store, dict(zip(_ARGUMENTS, values, strict=True))
        if store.journal.owed:
            store.recover()
        lead = (store.envs,) if steps is None else (store.envs, steps)
        store.refuse_capture("A SequenceBuffer may compact at any step", "Add steps")
        if named["truncated"] is None:
            never = self._untruncated
            named["truncated"] = never if steps is None else never[:, None].expand(-1, steps)
        td_error, mask = inputs.errors_and_mask(td_error, mask, lead, store.device)
        if self.collector is None:
            self._fix_fields(named, lead)
        assert self.collector is not None
        write = Write(self.collector.sources(named, lead), steps, td_error, mask)
        take = self.collector.add if steps is None else self.collector.extend
        collectors.write_whole(store, self.collector, steps or 1, take, store, write)

    def _fix_fields(self, values: dict[str, Any], lead: tuple[int, ...]) -> None:
        store, settings = self.store, self.settings
        if values["state"] is not None:
            windows.check_first_state(values["state"], lead)
        layout = windows.layout_of(values, len(lead), settings.length, settings.storage_dtypes)
        collector = WindowCollector(store, layout, *settings[:4])
        collector.sources(values, lead)  # so that a step which is refused fixes nothing

        def install() -> None:
            if store.layout is layout:
                self.collector = collector

        store.journal.attempt(lambda: store.define(layout), install)

    def unknown_layout(self) -> Layout:
        return windows.unknown_layout(self.settings.length)

    def describe(self) -> dict[str, Any]:
        return self.settings._asdict() | {
            "storage_dtypes": {
                path: dtype_name(d) for path, d in self.settings.storage_dtypes.items()
            },
            "measured": self.collector is not None and self.collector.measured,
        }

    @classmethod
    def restore(cls, snapshot: Snapshot, choices: Choices, allocator: Allocator) -> WindowIntake:
        with parsing(snapshot.origin):
            saved = snapshot.settings["sequences"]
            dtypes = {path: dtype_named(name) for path, name in saved["storage_dtypes"].items()}
            settings = checked_settings(
                saved["length"], saved["overlap"], saved["gamma"], saved["eta"], dtypes
            )
            measured = bool(saved["measured"])
            if (entry := snapshot.settings["store"]["layout"]) is not None:
                _check_layout(layout_from(entry), settings)
        store = stores.restore(snapshot, choices, allocator, rows_held=ROWS_HELD)
        intake = cls(store, settings)
        store.release(None, ROWS_HELD, masked=True)
        if store.layout is not None:
            intake.collector = WindowCollector(store, store.layout, *settings[:4])
            intake.collector.measured = measured
            collectors.restore(snapshot, store, intake.collector)
        return intake


def _check_layout(layout: Layout, settings: Settings) -> None:
    """The kernels count on a window's columns, in order and in size."""
    values = transitions.examples(windows.step_layout(layout), 1)
    expected = windows.layout_of(values, 1, settings.length, settings.storage_dtypes)
    if list(layout.fields.items()) != list(expected.fields.items()):
        raise ValueError(f"its layout is not that of windows of length {settings.length}")
