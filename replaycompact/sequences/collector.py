"""`WindowCollector`: where each lane's steps gather into a window."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from ..base.devices import zeros
from ..checkpoint.snapshot import Snapshot
from ..core.collector import release
from ..kernels import load_feature
from ..kernels.state import NO_ERROR, Write
from ..store import RowStore
from ..store.layout import Layout
from ..store.protocols import RowSink
from .on_torch import close
from .open_windows import OpenWindows, Step, Track, WindowKernels
from .windows import GIVEN, step_layout, window_errors

_PACKAGE = __name__.rpartition(".")[0]


class WindowCollector:
    """A `Collector` that holds each lane's window until it is full or its episode ends."""

    def __init__(
        self, store: RowStore, layout: Layout, length: int, overlap: int, gamma: float, eta: float
    ) -> None:
        store.warm_up(layout, _PACKAGE)
        self._kernels = cast(WindowKernels, load_feature(_PACKAGE, store.backend))
        envs, self.eta = store.envs, eta

        def make(dtype: torch.dtype, *shape: int) -> Tensor:
            return zeros(math.prod(shape), dtype, store.device).view(shape)

        places = iter(layout.places)
        spans = {name: [next(places) for _ in f.columns] for name, f in layout.fields.items()}
        # Each step's first error lies after the row, and is never stored.
        row_end = _aligned(layout.row_bytes)
        entries = [span for name in (*GIVEN, "discount", "valid") for span in spans[name]]
        entries.append((row_end, 4 * length))
        *saved, state_bytes = accumulate((_aligned(n) for _, n in spans["state"]), initial=0)
        self.open = s = OpenWindows(
            envs,
            length,
            overlap,
            gamma,
            obs=[Track(place, size // (length + 1)) for place, size in spans["obs"]],
            entries=[Track(place, size // length) for place, size in entries],
            state=[Track(*span, at) for span, at in zip(spans["state"], saved, strict=True)],
            truncated_place=spans["truncated"][0][0],
            start_place=spans["start"][0][0],
            windows=make(torch.uint8, envs, 2, row_end + _aligned(4 * length)),
            states=make(torch.uint8, envs, overlap // (length - overlap) + 1, state_bytes),
            **{name: make(torch.int64, envs) for name in ("sides", "fills", "starts", "breaks")},
            discounts=make(torch.float32, envs),
            order=make(torch.int32, envs, 2),
            cells=make(torch.int64, envs, 2),
            journal=store.journal,
            calls=0,
        )
        self._steps = step_layout(layout)
        self.measured = self.warned = False  # whether any step came with an error, or broke
        self._finished = Write(layout.views(s.windows), 2, None, s.order)
        self._valid = layout.nested(self._finished.sources, (envs, 2))["valid"]
        self._errors = s.windows[..., row_end : row_end + 4 * length].view(torch.int32)
        self._true = make(torch.bool, envs).fill_(True)
        self._no_error = make(torch.int32, envs).fill_(NO_ERROR)
        self._host = (s.order.numpy(), s.breaks.numpy()) if s.order.is_cpu else None

    def sources(self, values: Mapping[str, Any], lead: tuple[int, ...]) -> list[Tensor]:
        """The arguments of `add` or `extend`, checked, in the order that `add` below takes."""
        if values["state"] is not None and not self.open.state:
            raise ValueError(
                "state is given, but the first step had none, and it fixes the fields. Pass "
                "state from the first step on, as zeros where an episode starts."
            )
        if values["state"] is None and self.open.state:
            raise ValueError(
                "state is None, but the first step had one. Pass it with every step, as zeros "
                "where an episode starts."
            )
        return self._steps.sources(values, lead, self._true.device)

    def add(self, sink: RowSink, step: Write) -> None:
        """The step's sources are `obs`, `next_obs`, `state`, and then those of `GIVEN`."""
        sources, error = step.sources, step.errors
        s, images = self.open, len(self.open.obs)
        given = 2 * images + len(s.state)
        made = s.discounts, self._true, self._no_error if error is None else error
        parts = Step(
            obs=sources[:images],
            next_obs=sources[images : 2 * images],
            entries=(*sources[given:], *made),
            state=sources[2 * images : given],
            terminated=sources[-3].contiguous(),
            truncated=sources[-2].contiguous(),
            mask=step.order,
        )
        sink.begin_write()
        self.measured |= error is not None
        self._kernels.append(s, parts)
        self._release(sink, 1)
        if self._host is not None and not self.warned and self._host[1].any():
            self.breaks()

    def extend(self, sink: RowSink, steps: Write) -> None:
        for step in steps.one_by_one():
            self.add(sink, step)

    def end_episodes(self, sink: RowSink, mask: Tensor | None) -> None:
        sink.begin_write()
        close(self.open, self._true if mask is None else mask)
        self._release(sink, 0)

    def _release(self, sink: RowSink, steps: int) -> None:
        # Most steps finish no window. Only a CPU can see that without waiting.
        idle = self._host is not None and not self._host[0].any()
        release(sink, None if idle else self.finished(), steps, masked=True)

    def finished(self) -> Write:
        """The windows that `open.order` marks, with their errors."""
        if not self.measured:
            return self._finished
        mixed = window_errors(self._errors.view(torch.float32), self._valid, self.eta)
        mixed.view(torch.int32).masked_fill_((self._errors == NO_ERROR).any(-1), NO_ERROR)
        return self._finished._replace(errors=mixed)

    def breaks(self) -> int:
        """The episodes that were found to be abandoned, with one warning. On a GPU, this waits."""
        count = int(self.open.breaks.sum())
        if count and not self.warned:
            self.warned = True
            warnings.warn(
                "obs was not the next_obs of the env's step before, although its episode had not "
                "ended, so the window was closed there and a new episode begun. Call "
                "end_episodes() before a reset, and copy observations that the env overwrites. "
                "stats()['broken_episodes'] counts any more.",
                RuntimeWarning,
                stacklevel=5,
            )
        return count

    def arrays(self) -> dict[str, Tensor]:
        s, names = self.open, ("windows", "states", "sides", "fills", "starts", "breaks")
        others = {
            "deferred.order": s.order,
            "scratch.discounts": s.discounts,
            "scratch.cells": s.cells,
        }
        return {f"open.{name}": getattr(s, name) for name in names} | others

    def loaded(self, snapshot: Snapshot) -> None:
        s = self.open
        inside = (s.sides >> 1 == 0) & (s.fills >= 0) & (s.fills <= s.length) & (s.starts >= 0)
        aligned = s.starts % (s.length - s.overlap) == 0
        snapshot.require(inside & aligned, "a lane's cursor lies outside its window")
        self.warned = bool(s.breaks.any())


def _aligned(size: int) -> int:
    return size + -size % 16
