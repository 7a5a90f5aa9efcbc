"""Memory that grows a slab at a time, so that nothing is ever copied to make it larger.

A record's *place* is its slab's number, shifted left by `SLAB_SHIFT`, plus its offset there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.devices import zeros

SLAB_SHIFT = 40
OFFSET_MASK = (1 << SLAB_SHIFT) - 1
OVERREAD = 64  # bytes that a kernel may load past a record's end

# More slabs would waste less, but with `folder=` each is an open file.
_SLABS = 256
_LEAST_SPAN = 1 << 16
# Of a limit's slabs, one is kept for moving records, one is being filled, and one may hold garbage.
_RESERVED = 3


class Slabs:
    """Tensors by number, and their addresses, which a CUDA graph reads afresh at each replay."""

    def __init__(self, tensors: Sequence[Tensor], most: int = 0) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.addresses = zeros(max(most, len(tensors)), torch.int64, tensors[0].device)
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> int:
        number = min(set(range(len(self.addresses))) - self.tensors.keys())
        self.addresses[number].fill_(tensor.data_ptr())
        self.tensors[number] = tensor
        return number

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Extent(NamedTuple):
    """How large slabs are, and how many there may be."""

    span: int  # records start in this many bytes of a slab. The last may hang over their end.
    slab_bytes: int
    usual: int  # slabs, beyond which one is added only if packing the others leaves no room
    most: int
    limit: int | None  # bytes of records that surely fit, if rows may have to go for want of more

    @classmethod
    def of(cls, record: int, cells: int, max_bytes: int | None) -> Extent:
        """For that many cells, whose bases take `record` bytes."""
        # Each cell could keep a base alive as well as its delta.
        raw, worst = cells * record, 2 * cells * record
        if max_bytes is not None:
            span = _span(record, max_bytes)
            most = max_bytes // (each := span + record + OVERREAD)
            if (limit := (most - _RESERVED) * (span - record)) < worst:
                return cls(span, each, most - 1, most, limit)
        span = _span(record, raw)
        if max_bytes is None:
            span = max(span, min(raw, _LEAST_SPAN) // record * record)
        most = -(-worst // (span - record)) + _RESERVED
        each = span + record + OVERREAD
        return cls(span, each, max(raw // each, 2), most, None)


def _span(record: int, total: int) -> int:
    # The overhang wastes more in a small slab, and the part that is not yet filled in a large one.
    count = total // record
    return record * max(count // _SLABS, math.isqrt(count) // 2, 2)
