"""Whole stacks, as batches and retention policies see them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..base import nest
from ..base.devices import CPU
from ..store import memory
from ..store.layout import Column, Field, Layout
from .contents import Contents
from .pool import Part

if TYPE_CHECKING:
    from .layout import SharedLayout

_LEAST, _MOST = 1 << 17, 1 << 27  # bytes, between which a batch's array is worth reusing


class ServedLayout(Layout):
    """Batches whose stacks are in memory that is used again once no tensor refers to it.

    The C allocator hands large freed blocks back to the system, and faulting them in again takes
    several times as long as filling them.
    """

    def __init__(self, fields: Mapping[str, Field], *, encoded: Collection[str]) -> None:
        super().__init__(fields, encoded=encoded)
        self.served = weakref.proxy(self)  # a cycle would hold the memory past the buffer's end
        self._unused: dict[str, deque[np.ndarray]] = {c.name: deque(maxlen=1) for c in self.columns}
        self._makers: tuple[int, list[Callable[[], Tensor]]] = -1, []  # for the last batch's size

    def empty(self, count: int, device: torch.device) -> list[Tensor]:
        if device != CPU:
            return super().empty(count, device)
        known, makers = self._makers
        if known != count:
            self._makers = count, (makers := [self._maker_of(c, count) for c in self.columns])
        return [make() for make in makers]

    def _maker_of(self, column: Column, count: int) -> Callable[[], Tensor]:
        shape, dtype = (count, *column.shape), column.stored
        if column.name in self.encoded and count * column.nbytes >= _LEAST:
            return partial(_lent, self._unused[column.name], shape, dtype)
        if count < 2:  # `empty_like` would keep the template's strides of 0
            return partial(column.empty, count, CPU)
        return partial(torch.empty_like, torch.empty((), dtype=dtype, device=CPU).expand(shape))


def _lent(unused: deque[np.ndarray], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor in an `unused` block, or in a new one, which joins them once it is dropped."""
    size = dtype.itemsize
    own = shape if size == 1 else (*shape[:-1], shape[-1] * size)
    try:
        block = unused.pop()
    except IndexError:
        block = None
    if block is None or block.shape != own:
        block = np.empty(own, np.uint8)  # NumPy asks for huge pages
    # The tensor's storage holds this view, so it lives as long as anything made from either.
    lent = block.view()
    if block.nbytes <= _MOST:
        # At exit it would hand back the memory of batches that are still held.
        weakref.finalize(lent, unused.append, block).atexit = False
    tensor = torch.from_numpy(lent)
    # Detached, so that it is no view to autograd, as a small batch's is not.
    return tensor if dtype == torch.uint8 else tensor.view(dtype).detach()


Maker = Callable[[], Any]  # gives a field's value when the policy asks for it


class PolicyLayout(Layout):
    """The rows for a retention policy. A shared array is assembled only if the policy reads it."""

    def __init__(self, layout: SharedLayout, contents: Contents) -> None:
        super().__init__(layout.fields)
        # By default this is `self`, a cycle that would keep a discarded pool in memory.
        self.served = layout.served
        self._layout, self._contents = layout, contents

    def nested(self, columns: Sequence[Tensor], lead: tuple[int, ...]) -> Any:
        makers: list[Maker] = [column.detach for column in columns]
        for shared in self._layout.shared:
            for i in shared.columns:
                column = self._layout.served.columns[i]
                makers[i] = cache(partial(self._assembled, column, shared.part, columns[i]))
        leaves = iter(makers)
        return _Lazy(
            {name: _maker(field.spec, leaves, lead) for name, field in self.fields.items()}
        )

    def _assembled(self, column: Column, part: Part, cells: Tensor) -> Tensor:
        envs, slots, stack = cells.shape
        needed, free = envs * slots * column.nbytes, memory.free_bytes(cells.device)
        if needed > free:
            raise MemoryError(
                f"The retention policy reads rows.{column.name}, whose frames are shared. Whole "
                f"stacks for every row need {needed:,} bytes, but {free:,} are free. Put what the "
                "policy ranks by in extras."
            )
        out = torch.empty(envs, slots, *column.shape, dtype=column.stored, device=cells.device)
        self._contents.assemble(part, cells.contiguous().view(1, -1, stack), [out])
        return out


def _maker(spec: nest.Spec, leaves: Iterator[Maker], lead: tuple[int, ...]) -> Maker:
    if spec is None:
        return next(leaves)
    if spec[0] == "dict":
        makers = [_maker(child, leaves, lead) for child in spec[2]]
        return partial(_Lazy, dict(zip(spec[1], makers, strict=True)))
    own = [next(leaves) for _ in nest.paths(spec, "")]
    return lambda: nest.unflatten(spec, (make() for make in own), lead)


class _Lazy(Mapping[Any, Any]):
    def __init__(self, makers: Mapping[Any, Maker]) -> None:
        self._makers = makers

    def __getitem__(self, key: Any) -> Any:
        return self._makers[key]()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)
