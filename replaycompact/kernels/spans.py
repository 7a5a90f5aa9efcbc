"""What the compaction kernels see: raw memory, described without its dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .workspace import Workspace

Array = Tensor | np.ndarray
Axes = tuple[tuple[int, int], ...]


class Span(NamedTuple):
    """The bytes of an `[envs, slots, ...]` array. All strides are in bytes.

    A row is `run` contiguous bytes, repeated along the `(size, stride)` axes of `inner`,
    smallest stride first. A move does not care in what order it visits a row's bytes, so
    those axes are sorted, merged and made positive; most arrays are left with none.
    """

    address: int
    env_stride: int
    slot_stride: int
    run: int
    inner: Axes
    owner: Array

    @classmethod
    def of(cls, array: Array) -> Span:
        if isinstance(array, Tensor):
            address, strides, unit = array.data_ptr(), array.stride(), array.itemsize
        else:
            address, strides, unit = array.__array_interface__["data"][0], array.strides, 1
        shift, *geometry = _geometry(array.shape, strides, unit, array.itemsize)
        return cls._make((address + shift, *geometry, array))

    def axes(self, envs: int, slots: int) -> Axes:
        return ((envs, self.env_stride), (slots, self.slot_stride), *self.inner)

    def bounds(self, envs: int, slots: int) -> tuple[int, int]:
        """The lowest address, and the one past the highest."""
        low, high = self.address, self.address + self.run
        for size, stride in self.axes(envs, slots):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high

    @property
    def row_bytes(self) -> int:
        return self.run * math.prod([size for size, _ in self.inner])

    @property
    def alignment(self) -> int:
        """The widest access, up to 16 bytes, that suits every run."""
        return math.gcd(16, *self[:4], *[stride for _, stride in self.inner])


@lru_cache(maxsize=1024)
def _geometry(
    shape: Sequence[int], strides: Sequence[int], unit: int, run: int
) -> tuple[int, int, int, int, Axes]:
    steps = [stride * unit if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    trailing = [axis for axis in zip(shape[2:], steps[2:], strict=True) if axis[0] > 1]
    shift = sum((size - 1) * step for size, step in trailing if step < 0)
    inner: list[tuple[int, int]] = []
    for step, size in sorted((abs(step), size) for size, step in trailing):
        if not inner and step == run:
            run *= size
        elif inner and step == inner[-1][0] * inner[-1][1]:
            inner[-1] = (inner[-1][0] * size, inner[-1][1])
        else:
            inner.append((size, step))
    return shift, steps[0], steps[1], run, tuple(inner)


class Scores(NamedTuple):
    """Scores, and how to turn their bits into an unsigned integer of the same order.

    With w bits, a signed x becomes x + 2^(w-1), or |x| by magnitude. A float is read as sign
    and magnitude and treated alike, which makes -0.0 equal 0.0; NaN becomes 0.
    """

    span: Span
    envs: int
    slots: int
    device: torch.device
    signed: bool
    infinity: int  # the bits of +inf, or 0 for integers
    magnitude: bool = False


class Plan(NamedTuple):
    """For i < counts[env], slot `pairs[env, 0, i]` takes the row in slot `pairs[env, 1, i]`."""

    pairs: Tensor  # flat int32, laid out as [envs, 2, pitch]
    counts: Tensor
    envs: int
    slots: int
    pitch: int  # the room for each lane's holes, and for its movers
    most: int  # no count is larger

    @classmethod
    def empty(cls, scores: Scores, keep: int, workspace: Workspace) -> Plan:
        # The pitch suits every `keep`, so that a change of it allocates nothing.
        envs, slots, pitch = scores.envs, scores.slots, scores.slots // 2
        pairs = workspace.take("pairs", envs * 2 * pitch, torch.int32, scores.device)
        counts = workspace.take("counts", envs, torch.int32, scores.device)
        return cls(pairs, counts, envs, slots, pitch, min(keep, slots - keep))

    def padded(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """A stretch of holes and movers, `[envs, stop - start]`, filled up with harmless pairs.

        A lane repeats its first pair, or pairs slot 0 with itself if it has none.
        """
        pairs = self.pairs[: self.envs * 2 * self.pitch].view(self.envs, 2, self.pitch)
        counts = self.counts[: self.envs, None, None]
        real = torch.arange(start, stop, device=pairs.device) < counts
        filler = torch.where(counts > 0, pairs[..., :1], 0)
        holes, movers = torch.where(real, pairs[..., start:stop], filler).long().unbind(1)
        return holes, movers
