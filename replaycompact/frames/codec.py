"""`FrameCodec`: stacks into cells of a pool and back, and when to make room in that pool."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NoReturn, cast

import torch
from torch import Tensor

from ..kernels import load_feature
from ..kernels.state import Columns, State, Write
from ..retention import run_of
from ..store import RowStore
from ..store.keep_all import FullError
from ..store.layout import Layout
from .cells import Users, first_places, free_all_but, in_use, move_frames, rows_that_fit
from .compressed import frames as compressed
from .compressed.frames import CompressedFrames
from .contents import Contents, RawFrames
from .layout import SharedLayout
from .options import SharedFrames
from .pool import FrameKernels, Pool, Stacks, frame_bytes
from .room import RoomEstimate
from .served import PolicyLayout

# The share of a ring's pool that a sweep must free, so that sweeps stay rare.
_RING_HEADROOM = 1 / 32
# A pool that is full while its lane is emptier than this holds stacks that do not overlap.
_POOR_FILL = 0.6
# Neighbouring rows share all frames but one, so a compaction keeps rows in runs. The first row of a
# run, and of an episode, needs a whole stack. The pool's margin over one frame a row pays for that,
# and this share of the margin goes to the runs.
_MARGIN_FOR_RUNS = 0.75
_LEAST_MARGIN = 0.05
_LEAST_RUNS = 8  # in a lane, so that a policy has something to choose from


class FrameCodec:
    """A `Codec`. In a stored row, each shared array is the cell numbers of its frames."""

    package = __name__.rpartition(".")[0]
    # These come with the first layout.
    pool: Pool
    contents: Contents
    _kernels: FrameKernels

    def __init__(self, frames: SharedFrames, n_step: int) -> None:
        if not isinstance(frames, SharedFrames):
            raise TypeError(f"frames is {frames!r}. Pass rc.SharedFrames(stack=4, dim=0), or None.")
        self.frames, self._n_step = frames, n_step
        self.evictions = 0  # of rows, for want of room in the pool
        self._waiting: Sequence[Tensor] = ()  # the columns of steps that await their n-step return
        # The cells that were pinned when each open trial began, with `pool.latest` first. A
        # dataset's trial contains one for each of its pieces.
        self._trials: list[list[Tensor]] = []
        self._per_step = 2 * frames.stack  # the most cells that one step can take
        # Cells beyond the rows' own: for the last step, the next, and those in `_waiting`.
        self._spare = 2 * self._per_step + (n_step + 1) * frames.stack * (n_step > 1)
        self._room = RoomEstimate(self._per_step)  # of free cells
        self._unused = RoomEstimate(self._per_step)  # of those that a sweep would leave free
        self._warned_of_overlap = self._warned_of_ring = False
        self._drawn: tuple[Tensor, Sequence[Tensor]] | None = None  # the last batch's cells

    @property
    def nbytes(self) -> int:
        return self.pool.nbytes + self.contents.nbytes if hasattr(self, "pool") else 0

    def stored_layout(self, served: Layout) -> SharedLayout:
        return SharedLayout(served, self.frames)

    def define(self, store: RowStore, layout: Layout) -> None:
        assert isinstance(layout, SharedLayout)
        self._kernels = cast(FrameKernels, load_feature(self.package, store.backend))
        if store.layout is None:  # a second layout only adds extras
            self.check_max_bytes(store.envs, layout)
            if self.frames.compress:
                store.warm_up(layout, compressed.PACKAGE)
            self.contents, self.pool = self._new_pool(store, store.state, layout)

    def check_max_bytes(self, envs: int, layout: SharedLayout) -> None:
        if (most := self.frames.max_bytes) is not None:
            size = frame_bytes([shared.part for shared in layout.shared])
            compressed.require_room(most, size, envs * self._spare)

    def _cells_per_lane(self, slots: int) -> int:
        return math.ceil(round(self.frames.frames_per_row * slots, 6)) + self._spare

    def _new_pool(
        self, store: RowStore, state: State, layout: SharedLayout
    ) -> tuple[Contents, Pool]:
        cells, parts = self._cells_per_lane(state.slots), [shared.part for shared in layout.shared]
        frames, size = self.frames, frame_bytes(parts)
        each = math.ceil(
            cells * ((compressed.CELL_BYTES if frames.compress else size) + 4) / state.slots
        )
        store.allocator.require(state.capacity, layout.row_bytes + each, state.device)
        if state.envs * cells >= 2**31:
            raise ValueError(
                f"capacity is {state.capacity:,}, which makes a pool of {state.envs * cells:,} "
                "frames. Pass a capacity and a frames_per_row that keep it under 2**31."
            )
        nbytes = 0 if frames.compress else (1 + state.envs * cells) * size
        memory = store.allocator.allocate(nbytes, state.device)
        pool = Pool(state.envs, cells, frames.stack, parts, memory)
        free_all_but(pool, torch.zeros_like(pool.free, dtype=torch.bool))
        if not frames.compress:
            return RawFrames(pool, self._kernels), pool
        return CompressedFrames(
            pool, self._kernels, store.backend, store.allocator, frames.max_bytes
        ), pool

    def pin(self, columns: Sequence[Tensor]) -> None:
        self._waiting = columns

    def users(self, store: RowStore, state: State | None = None) -> Users:
        layout, pinned = _layout(store), [self.pool.latest]
        if self._waiting:
            columns = [i for shared in layout.shared for i in shared.columns]
            pinned += [self._waiting[i].view(torch.int32) for i in columns]
        return Users(state or store.state, layout, pinned)

    def encode(self, store: RowStore, step: Write) -> Write:
        store.refuse_capture("With shared frames, add makes room in their pool on the host", "Add")
        store.recover()
        if not self._room.covers(self._per_step):
            self._find_room(store, step.order)
        if isinstance(contents := self.contents, CompressedFrames) and not contents.has_room():
            self._find_bytes(store, contents)
        sources, stacks = self._swap_stacks(store, step, self.pool.sides)
        self._spend(1)
        contents.share(stacks, step.order)
        self._room.report_if_due(self.pool.room)
        return Write(sources, *step[1:])

    def encode_run(self, store: RowStore, steps: Write, start: int, stop: int) -> Write | None:
        """As many of the steps from `start` to `stop` as surely fit the pool, as they are stored.

        Store them before the next compaction, which would free their frames. If fewer than two
        fit, it gives None and takes none: `encode` then makes room for the next. So it does for
        compressed frames, which may need room made at any step.
        """
        store.refuse_capture("With shared frames, add makes room in their pool on the host", "Add")
        store.recover()
        pool, stack = self.pool, self.frames.stack
        if self.frames.compress or (count := self._room.steps_that_fit(stop - start)) < 2:
            return None
        run = steps.part(start, start + count)
        cells = pool.latest.new_empty(pool.envs, count, 2 * stack)
        sources, stacks = self._swap_stacks(store, run, cells.split(stack, 2))
        self._spend(count)
        self._kernels.share_steps(pool, stacks, run.order, cells)
        self._room.report_if_due(self.pool.room)
        return Write(sources, *run[1:])

    def _swap_stacks(
        self, store: RowStore, write: Write, sides: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[tuple[Stacks, Stacks]]]:
        """The write's sources with these cells in place of its shared arrays, and those arrays."""
        sources, stacks, lead = list(write.sources), [], 1 if write.steps is None else 2
        for shared in _layout(store).shared:
            obs, after = shared.columns
            stacks.append((shared.stacks(sources[obs], lead), shared.stacks(sources[after], lead)))
            sources[obs], sources[after] = sides
        return sources, stacks

    def _spend(self, steps: int) -> None:
        self._room.spend(steps)
        self._unused.spend(steps)

    def decode(
        self,
        store: RowStore,
        columns: Columns,
        count: int,
        gather: Callable[[Columns], None],
        *,
        often: bool,
    ) -> None:
        shape, shared = (2, count, self.frames.stack), _layout(store).shared
        if not often:
            cells = torch.empty(shape, dtype=torch.int32, device=store.device)
            sides: Sequence[Tensor] = cells.unbind()
        elif self._drawn is not None and self._drawn[0].shape == shape:
            cells, sides = self._drawn
        else:
            with torch.inference_mode(False):
                flat = store.state.scratch("cells", math.prod(shape), torch.int32)
                cells = flat[: math.prod(shape)].view(shape)
                self._drawn = cells, (sides := cells.unbind())
        stored = list(columns)
        for pair, _, _ in shared:
            for number, side in zip(pair, sides, strict=True):
                stored[number] = None if columns[number] is None else side
        gather(stored)
        for (first, second), part, _ in shared:
            obs, after = columns[first], columns[second]
            if outs := [out for out in (obs, after) if out is not None]:
                wanted = cells if len(outs) == 2 else cells[1:] if obs is None else cells[:1]
                if outs[0].shape[0] != count:  # the keys had several axes
                    outs = [out.view(count, -1) for out in outs]
                self.contents.assemble(part, wanted, outs)

    def _find_room(self, store: RowStore, mask: Tensor | None) -> None:
        """Free more cells if a lane of this step may run out. A GPU waits once, and to evict."""
        pool, ring = self.pool, store.state.ring
        wanted = self._per_step + int(_headroom(store) * (pool.cells - self._spare))
        short = pool.room < self._per_step
        short = (short if mask is None else short & mask).any()
        # Only a ring has cells to gain without evicting. Its sweep may be due or only near, and a
        # GPU prepares it either way, so that one wait answers every question.
        if short.is_cpu or not ring:
            least, due = torch.stack([pool.room.min(), short.int()]).tolist()
            self._room.reset(least)
            if not due:
                return
            if store.keeps_all:
                return self._sweep_or_refuse(store, mask)
        with store.stopwatch.running():
            used = self._kernels.in_use(pool, self.users(store))
            unused = pool.cells - used.sum(1)
            if ring and not short.is_cpu and self._unused.covers(wanted):
                # No row has to go, so the GPU can decide alone whether to sweep now.
                self._kernels.free_all_but(pool, used, short)
                self._room.report(pool.room)
                return self._unused.report(unused)
            fewest, lane = unused.min(0)
            rows = store.state.lengths.gather(0, lane[None])[0]
            numbers = pool.room.min().long(), short.long(), fewest, rows
            least, due, spare, held = torch.stack(numbers).tolist()
            if due and spare < wanted:
                self._warn_of_overlap(store.state, pool.cells - spare, held)
                users = self.users(store)
                self.evictions += store.trim(
                    partial(rows_that_fit, pool, users, pool.cells - wanted)
                )
                used, spare = self._kernels.in_use(pool, users), wanted
            if due:
                self._kernels.free_all_but(pool, used)
        self._unused.reset(spare)
        self._room.reset(spare if due else least)

    def _find_bytes(self, store: RowStore, contents: CompressedFrames) -> None:
        pool, users = self.pool, self._users_with_trials(store)

        def fitting(budget: int, places: Tensor) -> Tensor:
            first, state = first_places(pool, users, places), store.state
            return state.lengths.minimum(contents.heap.rows_that_fit(first, state.slots, budget))

        def evict(budget: int) -> None:
            if store.keeps_all:
                raise FullError(
                    f"This does not fit: max_bytes is {self.frames.max_bytes:,}, which the "
                    "compressed frames have reached, and KeepAll() evicts no row to free any. Make "
                    "the buffer with a larger max_bytes, or with none."
                )
            self.evictions += store.trim(partial(fitting, budget))
            self.sweep(store)
            self._warn_of_ring(store)

        with store.stopwatch.running():
            used = partial(self._kernels.in_use, pool, users)
            contents.make_room(used, evict, 0 if store.keeps_all else _headroom(store))

    def _sweep_or_refuse(self, store: RowStore, mask: Tensor | None) -> None:
        self._room.reset(0)
        free_all_but(self.pool, in_use(self.pool, self._users_with_trials(store)))
        short = self.pool.room < self._per_step
        if (short if mask is None else short & mask).any():
            raise FullError(
                f"This does not fit: an env's {self.pool.cells:,} shared frames are taken, and "
                "KeepAll() evicts no row to free any. Call resize with a larger capacity than "
                f"{store.state.capacity:,} first, or make the buffer with more frames_per_row."
            )

    def _users_with_trials(self, store: RowStore) -> Users:
        users = self.users(store)
        return users._replace(pinned=[*users.pinned, *chain.from_iterable(self._trials)])

    def begin_trial(self, store: RowStore) -> None:
        self._trials.append([cells.clone() for cells in self.users(store).pinned])

    def undo_trial(self) -> None:
        self.contents.latest_changed()
        self.pool.latest.copy_(self._trials[-1][0])

    def end_trial(self) -> None:
        del self._trials[-1:]

    def _warn_of_overlap(self, state: State, frames: int, rows: int) -> None:
        if 0 < rows < _POOR_FILL * state.slots and not self._warned_of_overlap:
            self._warned_of_overlap = True
            warnings.warn(
                f"An env's {frames:,} frames are taken by only {rows:,} rows of its "
                f"{state.slots:,}, so rows are being evicted early. Observations overlap less "
                f"than {self.frames} expects: check stack, dim and keys, add each env's steps in "
                "order, or raise frames_per_row.",
                RuntimeWarning,
                stacklevel=7,
            )

    def _warn_of_ring(self, store: RowStore) -> None:
        state, recent = store.state, store.retention.recent
        if self._warned_of_ring or state.ring or not recent:
            return
        if (rows := int(state.lengths.max())) <= recent * state.slots:
            self._warned_of_ring = True
            warnings.warn(
                f"max_bytes is {self.frames.max_bytes:,}, which holds about {rows * state.envs:,} "
                f"rows. That is within the newest {recent:.0%} of the capacity, which always stay, "
                f"so {store.retention} now keeps only the newest rows, as a ring would. Call "
                "resize with a capacity near the rows that fit, or pass retention=rc.KeepNewest().",
                RuntimeWarning,
                stacklevel=9,
            )

    def policy_layout(self, store: RowStore) -> Layout:
        return PolicyLayout(_layout(store), self.contents)

    def run_length(self, store: RowStore) -> int:
        """The shortest runs whose frames fit the pool, even if no two kept runs are neighbours."""
        frames, policy = self.frames, store.retention
        if frames.frames_per_row >= 2 * frames.stack:
            return 1
        extra = (frames.stack + self._n_step - 1) * (policy.fraction - policy.recent)
        margin = max(frames.frames_per_row - 1, _LEAST_MARGIN) * _MARGIN_FOR_RUNS
        return max(1, min(math.ceil(extra / margin), store.state.slots // _LEAST_RUNS))

    def sweep(self, store: RowStore) -> None:
        pool = self.pool
        self._kernels.free_all_but(pool, self._kernels.in_use(pool, self.users(store)))
        self._room.report(pool.room)

    def resize(self, store: RowStore, new: State) -> tuple[Callable[[], None], int]:
        (contents, pool), users = self._new_pool(store, new, _layout(store)), self.users(store, new)
        lost, budget = 0, pool.cells - self._per_step
        if not store.keeps_all:
            lost = store.trim(partial(rows_that_fit, self.pool, users, budget), new)
        elif (used := int(in_use(self.pool, users).sum(1).max())) > pool.cells:
            raise FullError(
                f"capacity is {new.capacity:,}, which has room for {pool.cells:,} shared frames in "
                f"each env, but one has {used:,}, and KeepAll() evicts none. Pass a larger one."
            )
        pinned = move_frames(self.pool, pool, users, partial(contents.take_from, self.contents))
        evictions = self.evictions + lost

        def switch() -> None:
            for cells, renumbered in pinned:
                cells.copy_(renumbered)
            self._room.reset(0)
            self._unused.reset(0)
            self._trials.clear()
            self.pool, self.contents, self.evictions, self._drawn = pool, contents, evictions, None

        return switch, lost

    def refuse_reserve(self) -> NoReturn:
        raise RuntimeError(
            "reserve is for adding inside a CUDA graph, which a buffer with shared frames cannot "
            f"do: a step takes from 0 to {self._per_step} frames, so booking the most would evict "
            "rows for nothing. Add outside the graph, and capture sample and update_priorities."
        )

    def stats(self, store: RowStore) -> dict[str, float]:
        cells = self._kernels.in_use(self.pool, self.users(store)) if store.layout else None
        used, live, held = 0 if cells is None else int(cells.sum()), 0, 0
        if cells is not None and isinstance(self.contents, CompressedFrames):
            live, held = self.contents.heap.live_bytes(cells), self.contents.heap.slab_bytes
        sizes = {"compressed_bytes": live, "compressed_pool_bytes": held}
        capacity = store.envs * self._cells_per_lane(store.state.slots)
        asked = run_of(store.retention)
        run = max(self.run_length(store), asked if isinstance(asked, int) else 1)
        return {
            "frames": used,
            "frame_capacity": capacity,
            "frame_fill": used / capacity,
            "frame_evictions": self.evictions,
            "run_length": 1 if store.state.ring or store.keeps_all else run,
            **(sizes if self.frames.compress else {}),
        }


def _headroom(store: RowStore) -> float:
    """The share of a full pool that is freed, even if rows must go for it."""
    return _RING_HEADROOM if store.state.ring else (1 - store.retention.fraction) / 2


def _layout(store: RowStore) -> SharedLayout:
    assert isinstance(store.layout, SharedLayout)
    return store.layout
