"""The rows as a retention policy sees them: a shared array is assembled only if it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import nest
from ..kernels import Backend
from ..kernels.pool import Part, Pool
from ..store import memory
from ..store.layout import Column, Layout
from .layout import SharedLayout

Maker = Callable[[], Any]


class PolicyLayout(Layout):
    def __init__(self, layout: SharedLayout, kernels: Backend, pool: Pool) -> None:
        super().__init__(layout.fields)
        # Not itself, since a cycle would hold a discarded pool until the next collection.
        self.served = layout.served
        self._layout, self._kernels, self._pool = layout, kernels, pool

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
        self._kernels.assemble(self._pool, part, cells.contiguous().view(1, -1, stack), [out])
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
