"""Batches of whole stacks, in memory that is used again once no tensor refers to it.

The C allocator hands large freed blocks back to the system, and faulting them in again takes
several times as long as filling them.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from ..store.layout import Column, Field, Layout

_LEAST, _MOST = 1 << 17, 1 << 27  # bytes of an array that is worth keeping


class ServedLayout(Layout):
    def __init__(self, fields: Mapping[str, Field], *, strided: Collection[str]) -> None:
        super().__init__(fields, strided=strided)
        self.served = weakref.proxy(self)  # a cycle would hold the memory past the buffer's end
        self._unused: dict[str, deque[np.ndarray]] = {c.name: deque(maxlen=1) for c in self.columns}

    def empty(self, count: int, device: torch.device) -> list[Tensor]:
        if device.type != "cpu":
            return super().empty(count, device)
        return [
            self._large(c, count)
            if c.name in self.strided and count * c.nbytes >= _LEAST
            else torch.empty(count, *c.shape, dtype=c.stored, device=device)
            for c in self.columns
        ]

    def _large(self, column: Column, count: int) -> Tensor:
        size, unused = count * column.nbytes, self._unused[column.name]
        try:
            block = unused.pop()
        except IndexError:
            block = None
        if block is None or len(block) != size:
            block = np.empty(size, np.uint8)  # NumPy asks for huge pages
        # The tensor's storage holds this view, so it lives as long as anything made from either.
        lent = block.view()
        if size <= _MOST:
            # At exit it would hand back the memory of batches that are still held.
            weakref.finalize(lent, unused.append, block).atexit = False
        # Detached, so that it is no view to autograd, as a small batch's is not.
        return torch.from_numpy(lent).view(column.stored).view(count, *column.shape).detach()
