"""The stage in front of the row store, where each lane's steps gather into a window."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.on_torch.windows import close
from ..kernels.state import NO_ERROR, Write, zeros
from ..kernels.windows import Stage, Step, Track
from ..store.layout import Layout
from ..store.rows import RowStore
from ..versions import add_note
from .windows import GIVEN, step_layout, window_errors


class Settings(NamedTuple):
    length: int
    overlap: int
    gamma: float
    eta: float
    storage_dtypes: dict[str, torch.dtype]


class Cutter:
    """Holds each lane's unfinished window, and hands it to the store once it is finished."""

    def __init__(self, store: RowStore, layout: Layout, settings: Settings) -> None:
        store.warm_up(layout, "append")
        envs, (length, overlap, gamma, self.eta, _) = store.envs, settings

        def make(dtype: torch.dtype, *shape: int) -> Tensor:
            return zeros(math.prod(shape), dtype, store.device).view(shape)

        places = iter(layout.places)
        spans = {name: [next(places) for _ in f.columns] for name, f in layout.fields.items()}
        # Each step's first error lies after the row, and is never stored.
        row_end = _aligned(layout.row_bytes)
        entries = [span for name in (*GIVEN, "discount", "valid") for span in spans[name]]
        entries.append((row_end, 4 * length))
        *saved, state_bytes = accumulate((_aligned(n) for _, n in spans["state"]), initial=0)
        self.stage = s = Stage(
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
        self.store, self.steps = store, step_layout(layout)
        self.measured = self.warned = False  # whether any step came with an error, or broke
        self._finished = Write(layout.views(s.windows), 2, None, s.order)
        self._valid = layout.nested(self._finished.sources, (envs, 2))["valid"]
        self._errors = s.windows[..., row_end : row_end + 4 * length].view(torch.int32)
        self._true = make(torch.bool, envs).fill_(True)
        self._no_error = make(torch.int32, envs).fill_(NO_ERROR)
        self._host = (s.order.numpy(), s.breaks.numpy()) if s.order.is_cpu else None

    def sources(self, values: Mapping[str, Any], lead: tuple[int, ...]) -> list[Tensor]:
        """The arguments of `add` or `extend`, checked, in the order that `add` below takes."""
        if values["state"] is not None and not self.stage.state:
            raise ValueError(
                "state is given, but the first step had none, and it fixes the fields. Pass "
                "state from the first step on, as zeros where an episode starts."
            )
        if values["state"] is None and self.stage.state:
            raise ValueError(
                "state is None, but the first step had one. Pass it with every step, as zeros "
                "where an episode starts."
            )
        return self.steps.sources(values, lead, self.store.device)

    def add(self, sources: list[Tensor], error: Tensor | None, mask: Tensor | None) -> None:
        """Take one step. Its sources are `obs`, `next_obs`, `state`, and then those of `GIVEN`."""
        s, images = self.stage, len(self.stage.obs)
        given = 2 * images + len(s.state)
        made = s.discounts, self._true, self._no_error if error is None else error
        step = Step(
            obs=sources[:images],
            next_obs=sources[images : 2 * images],
            entries=(*sources[given:], *made),
            state=sources[2 * images : given],
            terminated=sources[-3].contiguous(),
            truncated=sources[-2].contiguous(),
            mask=mask,
        )
        self.store.begin_write()
        self.measured |= error is not None
        self.store.kernels.append(s, step)
        self._release(1)
        if self._host is not None and not self.warned and self._host[1].any():
            self.breaks()

    def end_episodes(self, mask: Tensor | None) -> None:
        self.store.begin_write()
        close(self.stage, self._true if mask is None else mask)
        self._release(0)

    def _release(self, steps: int) -> None:
        if self._host is not None and not self._host[0].any():
            return self.store.release_none(steps)
        write = self.finished()
        try:
            self.store.release(write, steps, masked=True)
        except Exception as error:
            add_note(error, "The step itself was taken, so do not add it again.")
            raise

    def finished(self) -> Write:
        """The windows that `stage.order` marks, with their errors."""
        if not self.measured:
            return self._finished
        mixed = window_errors(self._errors.view(torch.float32), self._valid, self.eta)
        mixed.view(torch.int32).masked_fill_((self._errors == NO_ERROR).any(-1), NO_ERROR)
        return self._finished._replace(errors=mixed)

    def valid_steps(self, keys: Tensor) -> Tensor:
        """The `valid` of these stored windows, and all False for those that are gone."""
        positions = self.store.find(keys)
        state, place = self.store.state, self.stage.entries[-2].place
        rows = state.rows.view(-1, state.row_bytes).view(torch.bool)
        return rows[:, place : place + self.stage.length][positions] & (positions >= 0)[:, None]

    def breaks(self) -> int:
        """The episodes that were found to be abandoned, with one warning. On a GPU, this waits."""
        count = int(self.stage.breaks.sum())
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

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in vars(self.stage).values() if isinstance(a, Tensor))


def _aligned(size: int) -> int:
    return size + -size % 16
