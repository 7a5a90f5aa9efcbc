"""`FrameStore`: a row store with a pool of frames, and when to make room in that."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..kernels.pool import Pool, frame_bytes
from ..kernels.state import Pending, State, Write
from ..store import memory
from ..store.evict import scores_of, slots_for
from ..store.layout import Layout
from ..store.rows import RowStore
from . import evict, moving
from .cells import Users, free_all_but, in_use, rows_that_fit
from .gauge import Gauge
from .layout import SharedLayout
from .options import SharedFrames
from .views import PolicyLayout

# The share of a ring's pool that a sweep must free, so that sweeps stay rare.
_RING_HEADROOM = 1 / 32
# A pool that is full while its lane is emptier than this holds stacks that do not overlap.
_POOR_FILL = 0.6


class FrameStore(RowStore):
    """Its rows hold cells. It is written through `share`, and serves whole stacks."""

    layout: SharedLayout | None
    extra_kernels = ("share",)

    def __init__(self, *arguments: Any, frames: SharedFrames, n_step: int) -> None:
        if not isinstance(frames, SharedFrames):
            raise TypeError(f"frames is {frames!r}. Pass rc.SharedFrames(stack=4, dim=0), or None.")
        super().__init__(*arguments)
        self.frames = frames
        self.fill.hold_back(n_step - 1)
        self.pending: Pending | None = None  # the steps that wait for their n-step return
        self.pool = cast(Pool, None)  # until there is a layout
        self.frame_evictions = 0
        self._most = 2 * frames.stack  # cells that one step can take
        # The cells of the last step, of the next, and of those that wait, beyond any row's.
        self._spare = 2 * self._most + (n_step + 1) * frames.stack * (n_step > 1)
        self._gauge = Gauge(self._most)
        self._warned_of_overlap = False
        self._drawn: tuple[Tensor, Sequence[Tensor]] | None = None

    def packed(self, layout: Layout) -> SharedLayout:
        return SharedLayout(layout, self.frames)

    def define(self, layout: Layout) -> None:
        assert isinstance(layout, SharedLayout)
        if self.layout is None:  # a second layout only adds extras
            self.pool = self._new_pool(self.state, layout)
        super().define(layout)

    def _cells(self, slots: int) -> int:
        return math.ceil(round(self.frames.frames_per_row * slots, 6)) + self._spare

    def _new_pool(self, state: State, layout: SharedLayout) -> Pool:
        cells, parts = self._cells(state.slots), [shared.part for shared in layout.shared]
        each = math.ceil(cells * (frame_bytes(parts) + 4) / state.slots)
        memory.require(state.capacity, layout.row_bytes + each, self.device)
        if self.envs * cells >= 2**31:
            raise ValueError(
                f"capacity is {state.capacity:,}, which makes a pool of {self.envs * cells:,} "
                "frames. Pass a capacity and a frames_per_row that keep it under 2**31."
            )
        pool = Pool(self.envs, cells, self.frames.stack, parts, self.device)
        free_all_but(pool, torch.zeros_like(pool.free, dtype=torch.bool))
        return pool

    def users(self, state: State | None = None) -> Users:
        assert self.layout is not None
        pinned = [self.pool.latest]
        if self.pending is not None:
            columns = [i for shared in self.layout.shared for i in shared.columns]
            pinned += [self.pending.held[i].view(torch.int32) for i in columns]
        return Users(state or self.state, self.layout, pinned)

    def share(self, step: Write) -> Write:
        """Keep a step's new frames, and give back the step with cells in place of its stacks."""
        assert self.layout is not None
        self.refuse_capture("With shared frames, add makes room in their pool on the host", "Add")
        self.recover()
        if not self._gauge.has_room():
            self._find_room(step.order)
        self._gauge.book(self.pool.room)
        sources, stacks = list(step.sources), []
        for shared in self.layout.shared:
            obs, after = shared.columns
            stacks.append((shared.stacks(sources[obs]), shared.stacks(sources[after])))
            sources[obs], sources[after] = self.pool.sides
        self.kernels.share(self.pool, stacks, step.order)
        return Write(sources, *step[1:])

    def reserve(self, steps: int) -> None:
        raise RuntimeError(
            "reserve is for adding inside a CUDA graph, which a buffer with shared frames cannot "
            f"do: a step takes from 0 to {self._most} frames, so booking the most would evict "
            "rows for nothing. Add outside the graph, and capture sample and update_priorities."
        )

    def _find_room(self, mask: Tensor | None) -> None:
        """Read the true room, and free more if a lane of this step may run out. A GPU waits."""
        pool = self.pool
        self._gauge.reset(int(pool.room.min()))
        if self._gauge.has_room():
            return
        if mask is not None and not (mask & (pool.room < self._most)).any():
            return
        share = _RING_HEADROOM if self.state.ring else (1 - self.retention.fraction) / 2
        wanted = self._most + int(share * (pool.cells - self._spare))
        with self.stopwatch.running():
            used = in_use(pool, self.users())
            if int((counts := used.sum(1)).max()) > pool.cells - wanted:
                self._warn_of_overlap(counts)
                self._has_rows = False
                self.fill.doubt()
                self.frame_evictions += self._trim(self.state, pool.cells - wanted)
                self.compactions += 1
                used = in_use(pool, self.users())
            free_all_but(pool, used)
        self._gauge.reset(wanted)

    def _warn_of_overlap(self, counts: Tensor) -> None:
        lane = counts.argmax()
        frames, rows = int(counts[lane]), int(self.state.lengths[lane])
        if 0 < rows < _POOR_FILL * self.state.slots and not self._warned_of_overlap:
            self._warned_of_overlap = True
            warnings.warn(
                f"A lane's {frames:,} frames are taken by only {rows:,} rows of its "
                f"{self.state.slots:,}, so rows are being evicted early. Observations overlap less "
                f"than {self.frames} expects: check stack, dim and keys, add each env's steps in "
                "order, or raise frames_per_row.",
                RuntimeWarning,
                stacklevel=6,
            )

    def _trim(self, state: State, budget: int) -> int:
        """Evict each lane's lowest-ranked rows until it uses `budget` cells. Returns how many."""
        by, recent = 0 if state.ring else self.scores(state), self.retention.recent
        places = evict.places(self.kernels, state, by, slots_for(recent, state.slots))
        keep = rows_that_fit(self.pool, self.users(state), places, budget)
        if lost := int((state.lengths - keep).sum()):
            evict.cut(self.kernels, state, places, keep)
        return lost

    def _run_length(self) -> int:
        n_step = self.fill.rows_held + 1
        return evict.run_length(self.frames, n_step, self.retention, self.state.slots)

    def scores(self, state: State) -> int | Tensor:
        assert self.layout is not None
        by = scores_of(state, PolicyLayout(self.layout, self.kernels, self.pool), self.retention)
        run = self._run_length()
        return by if run == 1 else evict.best_of_runs(self.kernels, state, by, run)

    def _compact(self, keep: int) -> None:
        super()._compact(keep)
        if self.layout is not None:
            with self.stopwatch.running():
                self._gauge.reset(0)
                free_all_but(self.pool, in_use(self.pool, self.users()))

    def move_in(self, state: State, most: int) -> None:
        if self.layout is None:
            return super().move_in(state, most)
        pool = self._new_pool(state, self.layout)
        lost = self._trim(state, pool.cells - self._most)
        pinned = moving.move_frames(self.pool, pool, self.users(state))
        evictions, exact = self.frame_evictions + lost, self.fill.exact and not lost

        def switch() -> None:
            for cells, renumbered in pinned:
                cells.copy_(renumbered)
            self._gauge.reset(0)
            self.pool, self.frame_evictions, self._drawn = pool, evictions, None
            self.adopt(state, most, exact=exact)

        self.journal.finish(switch)

    def sample(self, columns: Sequence[Tensor], weight: Tensor, key: Tensor, beta: Any) -> None:
        size, stack = key.shape[0], self.frames.stack
        with self.lock:
            self.require_rows()
            if self._drawn is None or self._drawn[0].shape[1] != size:
                with torch.inference_mode(False):
                    flat = self.state.scratch("cells", 2 * size * stack, torch.int32)
                    cells = flat[: 2 * size * stack].view(2, size, stack)
                    self._drawn = cells, cells.unbind()
            super().sample(self._with_cells(columns, self._drawn[1]), weight, key, beta)
            self._assemble(self._drawn[0], columns)

    def rows_at(self, positions: Tensor) -> list[Tensor]:
        assert self.layout is not None
        columns = super().rows_at(positions)
        cells = torch.stack([columns[i] for i in self.layout.shared[0].columns])
        for i in (i for shared in self.layout.shared for i in shared.columns):
            column = self.layout.served.columns[i]
            columns[i] = cells.new_empty(len(positions), *column.shape, dtype=column.stored)
        if len(positions):
            self._assemble(cells, columns)
        return columns

    def _with_cells(self, columns: Sequence[Tensor], sides: Sequence[Tensor]) -> list[Tensor]:
        assert self.layout is not None
        packed = list(columns)
        for (obs, after), _, _ in self.layout.shared:
            packed[obs], packed[after] = sides
        return packed

    def _assemble(self, cells: Tensor, columns: Sequence[Tensor]) -> None:
        assert self.layout is not None
        for (obs, after), part, _ in self.layout.shared:
            self.kernels.assemble(self.pool, part, cells, (columns[obs], columns[after]))

    def more_stats(self) -> dict[str, float]:
        used = int(in_use(self.pool, self.users()).sum()) if self.layout else 0
        capacity = self.envs * self._cells(self.state.slots)
        return {
            "frames": used,
            "frame_capacity": capacity,
            "frame_fill": used / capacity,
            "frame_evictions": self.frame_evictions,
            "run_length": 1 if self.state.ring else self._run_length(),
        }
