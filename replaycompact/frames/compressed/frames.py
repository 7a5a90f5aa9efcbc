"""`CompressedFrames`: a step through the staging pool into the heap, and when to make room."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from ...base.devices import CPU
from ...checkpoint.snapshot import Snapshot
from ...kernels import load_feature
from ...store.protocols import Allocator
from ..contents import Contents
from ..pool import FrameKernels, Part, Pool, Stacks
from ..room import RoomEstimate
from . import saving
from .heap import ALLOWED, QUEUED, Heap
from .records import Format
from .slabs import Extent, Slabs
from .staging import Staging

PACKAGE = __name__.rpartition(".")[0]
CELL_BYTES = 20  # of its entry in the heap
# The host counts each step as taking the most that it could. So a GPU gets room for this many such
# steps, unless that passes a share of the pool, and can then lag behind without being waited for.
_STEPS_AHEAD, _MOST_AHEAD = 16, 1 / 128


class Kernels(Protocol):
    """`on_torch` says what each does."""

    def compress(self, pool: Pool, staging: Staging, heap: Heap, mask: Tensor | None) -> None: ...

    def assemble(
        self, pool: Pool, heap: Heap, part: Part, cells: Tensor, outs: Sequence[Tensor]
    ) -> None: ...

    def copy(
        self, source: Slabs, places: Tensor, to: Slabs, targets: Tensor, sizes: Tensor
    ) -> None: ...


def require_room(max_bytes: int, frame_bytes: int, cells: int) -> None:
    """Refuse a limit that the cells of steps which are not yet rows could fill by themselves."""
    size, enough = Format.of(frame_bytes).size, max_bytes
    if Extent.of(size, cells, max_bytes).limit is not None:
        # With a margin, since the room in a limit rises and falls a little with its slabs' size.
        while Extent.of(size, cells * 5 // 4, enough).limit is not None:
            enough += max(enough // 16, size)
        raise ValueError(
            f"max_bytes is {max_bytes:,}, which leaves no room for rows beside the last steps of "
            f"each env, with frames of {frame_bytes:,} bytes. Pass at least {enough:,}, or None."
        )


class CompressedFrames:
    """The `Contents` of a pool, as records. Frames take the same cells as raw ones would."""

    def __init__(
        self, pool: Pool, raw: FrameKernels, backend: str, allocator: Allocator, limit: int | None
    ) -> None:
        """`limit` is the user's `max_bytes`."""
        self._pool, self._raw, self._allocator = pool, raw, allocator
        self._kernels = cast(Kernels, load_feature(PACKAGE, backend))
        form = Format.of(pool.frame_bytes)
        extent = Extent.of(form.size, pool.envs * pool.cells, limit)
        self.heap = Heap(form, pool.envs, pool.cells, extent, pool.device, self._kernels.copy)
        self._staging, self._staged = Staging(pool, form.size), True
        self._per_step = 2 * pool.stack * pool.envs * form.size  # the most that a step can take
        self._estimate = RoomEstimate(self._per_step)
        # On a CPU the true room is free to read.
        self._room = self.heap.room.numpy().data if pool.device == CPU else None
        most = int(_MOST_AHEAD * extent.usual * extent.span)
        self._ahead = 0 if self._room else min(_STEPS_AHEAD * self._per_step, most)

    @property
    def nbytes(self) -> int:
        return self.heap.nbytes + self._staging.nbytes

    def has_room(self) -> bool:
        """Whether a step surely fits. It never waits."""
        if self._room is None:
            return self._estimate.covers(self._per_step)
        return min(self._room) >= self._per_step

    def make_room(
        self, in_use: Callable[[], Tensor], evict: Callable[[int], None], headroom: float
    ) -> None:
        """Make a step fit. A GPU waits.

        Args:
            in_use: Gives the cells that must stay.
            evict: Cuts the rows until their records fit that many bytes.
            headroom: The share of the limit that must be free, whenever the limit is checked.
        """
        heap = self.heap
        self._estimate.reset(0)
        queued, allowed = heap.room.tolist()
        if (limit := heap.extent.limit) is not None and allowed < self._per_step:
            budget = limit - self._per_step - int(headroom * limit)
            if (live := heap.live_bytes(in_use())) > budget:
                evict(budget)
                live = heap.live_bytes(in_use())
            heap.room[ALLOWED].fill_(allowed := limit - live)
        if queued < self._per_step + self._ahead // 2:
            heap.collect(in_use(), self._per_step, self._ahead, self._allocate)
            queued = int(heap.room[QUEUED])
        self._estimate.reset(min(queued, allowed))

    def share(self, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
        if not self._staged:
            self._stage_latest()
        self._staged = False  # and so it stays, if Ctrl-C parts the two kernels
        self._estimate.spend(1)
        self._raw.share(self._staging, sources, mask)
        self._kernels.compress(self._pool, self._staging, self.heap, mask)
        self._staged = True
        if self._room is None:
            self._estimate.report_if_due(self.heap.room)

    def latest_changed(self) -> None:
        self._staged = False

    def _stage_latest(self) -> None:
        pool, size = self._pool, self.heap.form.size
        cells = pool.sides[1].contiguous()
        frames = torch.empty(*cells.shape, size, dtype=torch.uint8, device=pool.device)
        self.assemble(Part(0, size, size), cells[None], [frames])
        self._staging.fill(cells, frames)

    def assemble(self, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
        self._kernels.assemble(self._pool, self.heap, part, cells, outs)

    def take_from(self, old: Contents, used: Tensor, targets: Tensor) -> None:
        assert isinstance(old, CompressedFrames)
        heap, entries = self.heap, old.heap.entries(used)
        found = old.heap.records(entries)
        whole = torch.full_like(found.bases, heap.form.size)
        bases = heap.append(old.heap.slabs, found.bases, whole, self._allocate)
        deltas = heap.append(old.heap.slabs, found.deltas, found.sizes, self._allocate)
        cells = targets[entries[: -heap.envs]]
        heap.assign(cells, found._replace(bases=bases, deltas=deltas))
        heap.drift.copy_(old.heap.drift)
        self.latest_changed()

    def capture(self, snapshot: Snapshot, used: Tensor) -> None:
        saving.capture(snapshot, self.heap, used)

    def restore(self, snapshot: Snapshot, used: Tensor) -> None:
        saving.restore(snapshot, self.heap, used, self._allocate)
        self.latest_changed()

    def _allocate(self, nbytes: int) -> Tensor:
        device = self._pool.device
        try:
            self._allocator.require(1, nbytes, device)
        except (MemoryError, OSError) as error:
            message = (
                f"The compressed frames take {self.heap.slab_bytes:,} bytes, and there is no room "
                f"for the {nbytes:,} more that they need. No row is lost. Free some, or make the "
                "buffer with a smaller capacity or with SharedFrames(max_bytes=)."
            )
            if isinstance(error, OSError):
                raise OSError(error.errno, message) from error
            raise MemoryError(message) from None
        return self._allocator.allocate(nbytes, device)
