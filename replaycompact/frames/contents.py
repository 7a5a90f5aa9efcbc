"""What a pool's cells hold: frames as they came, or else those of `compressed`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..checkpoint.snapshot import Array, Snapshot
from .pool import FrameKernels, Part, Pool, Stacks

_CHUNK_BYTES = 1 << 22
_CHUNK_CELLS = 1 << 18


class Contents(Protocol):
    """`used` is bool `[envs, cells]`, and says which cells to keep."""

    @property
    def nbytes(self) -> int:
        """What it holds besides the pool's own arrays."""

    def share(self, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
        """`FrameKernels.share`."""

    def assemble(self, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
        """`FrameKernels.assemble`."""

    def latest_changed(self) -> None:
        """Called before anything but `share` writes `pool.latest`."""

    def take_from(self, old: Contents, used: Tensor, targets: Tensor) -> None:
        """Fill a new pool with the `used` frames of another. `targets` has their new cells."""

    def capture(self, snapshot: Snapshot, used: Tensor) -> None: ...

    def restore(self, snapshot: Snapshot, used: Tensor) -> None:
        """Fill a new pool, and refuse whatever would lead a kernel astray."""


class RawFrames:
    """Each cell is a row of `pool.frames`."""

    nbytes = 0

    def __init__(self, pool: Pool, kernels: FrameKernels) -> None:
        self.pool, self._kernels = pool, kernels

    def share(self, sources: Sequence[Sequence[Stacks]], mask: Tensor | None) -> None:
        self._kernels.share(self.pool, sources, mask)

    def assemble(self, part: Part, cells: Tensor, outs: Sequence[Tensor]) -> None:
        self._kernels.assemble(self.pool, part, cells, outs)

    def latest_changed(self) -> None:
        """Nothing is derived from it."""

    def take_from(self, old: Contents, used: Tensor, targets: Tensor) -> None:
        assert isinstance(old, RawFrames)
        for cells in self._chunks(used):
            self.pool.frames.index_copy_(0, targets[cells], old.pool.frames.index_select(0, cells))

    def capture(self, snapshot: Snapshot, used: Tensor) -> None:
        frames, size = self.pool.frames, self.pool.frame_bytes

        def parts() -> Iterator[Tensor]:
            scratch = None
            for cells in self._chunks(used):
                if scratch is None or len(scratch) < len(cells):
                    scratch = frames.new_empty(len(cells), size)
                yield torch.index_select(frames, 0, cells, out=scratch[: len(cells)]).view(-1)

        snapshot.arrays["frames"] = Array(torch.uint8, (int(used.sum()), size), parts())

    def restore(self, snapshot: Snapshot, used: Tensor) -> None:
        frames, size = self.pool.frames, self.pool.frame_bytes
        stream = snapshot.stream("frames", torch.uint8, (int(used.sum()), size))
        for cells in self._chunks(used):
            frames.index_copy_(0, cells, stream.fill(frames.new_empty(len(cells), size)))

    def _chunks(self, used: Tensor) -> Iterator[Tensor]:
        """The cells in use, rising, with a few megabytes of frames to a chunk."""
        for number, block in enumerate(used.view(-1).split(_CHUNK_CELLS)):
            if len(cells := block.nonzero().view(-1) + (1 + number * _CHUNK_CELLS)):
                yield from cells.split(max(1, _CHUNK_BYTES // self.pool.frame_bytes))
