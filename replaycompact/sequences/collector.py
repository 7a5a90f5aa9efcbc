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
        envs, self._eta = store.envs, eta

        def make(dtype: torch.dtype, *shape: int) -> Tensor:
            return zeros(math.prod(shape), dtype, store.device).view(shape)

        places = iter(layout.places)
        spans = {name: [next(places) for _ in f.columns] for name, f in layout.fields.items()}
        # The `td_error` that each step came with lies after the row, and is not stored with it.
        row_end = _aligned(layout.row_bytes)
        entries = [span for name in (*GIVEN, "discount", "valid") for span in spans[name]]
        entries.append((row_end, 4 * length))
        *ring_offsets, state_bytes = accumulate((_aligned(n) for _, n in spans["state"]), initial=0)
        self._windows = w = OpenWindows(
            envs,
            length,
            overlap,
            gamma,
            obs=[Track(place, size // (length + 1)) for place, size in spans["obs"]],
            entries=[Track(place, size // length) for place, size in entries],
            state=[Track(*span, at) for span, at in zip(spans["state"], ring_offsets, strict=True)],
            truncated_offset=spans["truncated"][0][0],
            start_offset=spans["start"][0][0],
            rows=make(torch.uint8, envs, 2, row_end + _aligned(4 * length)),
            states=make(torch.uint8, envs, overlap // (length - overlap) + 1, state_bytes),
            **{name: make(torch.int64, envs) for name in ("sides", "fills", "starts", "breaks")},
            discounts=make(torch.float32, envs),
            order=make(torch.int32, envs, 2),
            cursors=make(torch.int64, envs, 2),
            journal=store.journal,
            calls=0,
        )
        self._steps = step_layout(layout)
        self.measured = False  # whether any step has come with a `td_error`
        self._warned = False  # of an abandoned episode
        self._finished = Write(layout.views(w.rows), 2, None, w.order)
        self._valid = layout.nested(self._finished.sources, (envs, 2))["valid"]
        self._errors = w.rows[..., row_end : row_end + 4 * length].view(torch.int32)
        self._true = make(torch.bool, envs).fill_(True)
        self._no_error = make(torch.int32, envs).fill_(NO_ERROR)
        # On a CPU, `order` and `breaks` are free to read after each step.
        self._host = (w.order.numpy(), w.breaks.numpy()) if w.order.is_cpu else None

    def sources(self, values: Mapping[str, Any], lead: tuple[int, ...]) -> list[Tensor]:
        """The arguments of `add` or `extend`, checked, in the order that `add` below takes."""
        if values["state"] is not None and not self._windows.state:
            raise ValueError(
                "state is given, but the first step had none, and it fixes the fields. Pass "
                "state from the first step on, as zeros where an episode starts."
            )
        if values["state"] is None and self._windows.state:
            raise ValueError(
                "state is None, but the first step had one. Pass it with every step, as zeros "
                "where an episode starts."
            )
        return self._steps.sources(values, lead, self._true.device)

    def add(self, sink: RowSink, step: Write) -> None:
        """The step's sources are `obs`, `next_obs`, `state`, and then those of `GIVEN`."""
        sources, error = step.sources, step.errors
        w, n_obs = self._windows, len(self._windows.obs)
        given = 2 * n_obs + len(w.state)
        made = w.discounts, self._true, self._no_error if error is None else error
        parts = Step(
            obs=sources[:n_obs],
            next_obs=sources[n_obs : 2 * n_obs],
            entries=(*sources[given:], *made),
            state=sources[2 * n_obs : given],
            terminated=sources[-3].contiguous(),
            truncated=sources[-2].contiguous(),
            mask=step.order,
        )
        sink.begin_write()
        self.measured |= error is not None
        self._kernels.append(w, parts)
        self._release(sink, 1)
        if self._host is not None and not self._warned and self._host[1].any():
            self.breaks()

    def extend(self, sink: RowSink, steps: Write) -> None:
        for step in steps.one_by_one():
            self.add(sink, step)

    def end_episodes(self, sink: RowSink, mask: Tensor | None) -> None:
        sink.begin_write()
        close(self._windows, self._true if mask is None else mask)
        self._release(sink, 0)

    def _release(self, sink: RowSink, steps: int) -> None:
        # Most steps finish no window. Only a CPU can see that without waiting.
        idle = self._host is not None and not self._host[0].any()
        release(sink, None if idle else self.finished(), steps, masked=True)

    def finished(self) -> Write:
        """The windows that `OpenWindows.order` marks, with their errors."""
        if not self.measured:
            return self._finished
        mixed = window_errors(self._errors.view(torch.float32), self._valid, self._eta)
        mixed.view(torch.int32).masked_fill_((self._errors == NO_ERROR).any(-1), NO_ERROR)
        return self._finished._replace(errors=mixed)

    def breaks(self) -> int:
        """The episodes that were found to be abandoned, with one warning. On a GPU, this waits."""
        count = int(self._windows.breaks.sum())
        if count and not self._warned:
            self._warned = True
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
        w, names = self._windows, ("states", "sides", "fills", "starts", "breaks")
        others = {
            "deferred.order": w.order,
            "scratch.discounts": w.discounts,
            "scratch.cursors": w.cursors,
        }
        saved = {f"open.{name}": getattr(w, name) for name in names}
        return {"open.windows": w.rows} | saved | others

    def loaded(self, snapshot: Snapshot) -> None:
        w = self._windows
        inside = (w.sides >> 1 == 0) & (w.fills >= 0) & (w.fills <= w.length) & (w.starts >= 0)
        aligned = w.starts % (w.length - w.overlap) == 0
        snapshot.require(inside & aligned, "an env's cursor lies outside its window")
        self._warned = bool(w.breaks.any())


def _aligned(size: int) -> int:
    return size + -size % 16
