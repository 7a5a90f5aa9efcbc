"""The way from stored columns to a batch, whether a `Batch` or a `SequenceBatch`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from operator import itemgetter
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from ..base import nest
from ..base.devices import may_not_wait, moved
from ..base.inputs import is_memory, not_memory
from ..store.layout import Field, Layout

Kind = TypeVar("Kind")


def empty(layout: Layout, size: int, device: torch.device) -> list[Tensor]:
    """Room for stored columns, a weight and a key."""
    return [*layout.empty(size, device), *(c.empty(size, device) for c in _ADDED)]


def batch_of(
    kind: Callable[..., Kind], layout: Layout, tensors: Sequence[Tensor], device: torch.device
) -> Kind:
    """Stored columns, a weight and a key as a batch on `device`, in the dtypes they came in."""
    *columns, weight, key = _as_served(layout, tensors, device)
    return kind(**layout.nested(columns, key.shape), weight=weight, key=key)


def _as_served(layout: Layout, tensors: Sequence[Any], device: torch.device) -> Sequence[Any]:
    """Move, and only then widen, so that fewer bytes travel. A column left out stays None."""
    if tensors[-1].device != device:
        tensors = [None if t is None else moved(t, device) for t in tensors]
    if layout.narrowed:
        pairs = zip(tensors, layout.columns + _ADDED, strict=True)
        tensors = [None if t is None else t.to(column.dtype) for t, column in pairs]
    return tensors


def targets_in(
    kind: type[Any], out: Any, layout: Layout, size: int, device: torch.device
) -> list[Tensor]:
    """The columns of `out`, then its weight and key, once they are known to be safe to fill."""
    remedy = f"Pass a {kind.__name__} that sample({size}) returned."
    if not isinstance(out, kind):
        raise TypeError(f"out is a {type(out).__name__}. {remedy}")
    tensors = []
    for name, (spec, _) in layout.fields.items():
        tensors += nest.flatten(spec, f"out.{name}", getattr(out, name))
    tensors += (out.weight, out.key)
    for tensor, (name, dtype, _, shape, _) in zip(tensors, layout.columns + _ADDED, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"out.{name} is a {type(tensor).__name__}. {remedy}")
        if not is_memory(tensor):
            raise not_memory(f"out.{name}", tensor)
        if tensor.shape != (size, *shape) or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"out.{name} is {tensor.dtype} {list(tensor.shape)} on '{tensor.device}', not "
                f"{dtype} {[size, *shape]} on '{device}'. {remedy}"
            )
        if tensor.requires_grad or not tensor.is_contiguous():
            raise ValueError(f"out.{name} is strided or requires grad. {remedy}")
    if len({tensor.data_ptr() for tensor in tensors}) < len(tensors):
        raise ValueError(f"out has two fields in the same memory. {remedy}")
    return tensors


ADDED_FIELDS = {
    "weight": Field.scalar("weight", torch.float32),
    "key": Field.scalar("key", torch.int64),
}
_ADDED = [field.columns[0] for field in ADDED_FIELDS.values()]


def copy_into(targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Fill what `targets_in` gave from stored columns, a weight and a key."""
    for target, tensor in zip(targets, tensors, strict=True):
        target.copy_(tensor, non_blocking=may_not_wait(tensor, target.device))


class BatchTemplate(Generic[Kind]):
    """`empty` and `batch_of` for one layout and size, with the rest worked out beforehand."""

    def __init__(self, kind: type[Kind], layout: Layout, size: int, device: torch.device) -> None:
        self._kind = kind
        # `empty_like` is torch's fastest way to allocate. These have one element of memory each.
        self._like = [
            torch.empty((), dtype=c.stored, device=device).expand(size, *c.shape)
            for c in layout.columns + _ADDED
        ]
        # Where each of the batch's fields lies among the tensors. An empty dict comes after them.
        places, count = {}, 0
        for name, (spec, columns) in layout.fields.items():
            places[name], count = count if spec is None else -1, count + len(columns)
        places |= {"weight": count, "key": count + 1}
        self._in_order = itemgetter(*[places[field.name] for field in fields(cast(Any, kind))])

    @staticmethod
    def suits(layout: Layout, size: int) -> bool:
        """Whether the layout is flat, but for one empty dict, and is served as it is stored."""
        nested = [spec for spec, _ in layout.fields.values() if spec is not None]
        # For one row, `empty_like` would keep the templates' strides of 0.
        return (
            size > 1
            and type(layout) is Layout
            and not layout.narrowed
            and nested == [("dict", (), ())]
        )

    def empty(self) -> list[Tensor]:
        return list(map(torch.empty_like, self._like))

    def batch_of(self, tensors: list[Tensor]) -> Kind:
        return self._kind(*self._in_order([*tensors, {}]))


def chosen(layout: Layout, fields: Any) -> tuple[str, ...]:
    """The names in a `fields=` argument, checked. A weight and a key are always served."""
    if fields is None:
        return tuple(layout.fields)
    names = (fields,) if isinstance(fields, str) or not isinstance(fields, Iterable) else fields
    names = tuple(names)
    for name in names:
        if not isinstance(name, str) or not (name in layout.fields or name in ("weight", "key")):
            raise ValueError(f"fields names {name!r}. Pass some of {tuple(layout.fields)}.")
    return names


class PartialBatch(Generic[Kind]):
    """Room for some fields of a batch, whose rows may have any leading shape."""

    def __init__(
        self, layout: Layout, fields: Any, lead: Sequence[int], device: torch.device
    ) -> None:
        self._layout, self._lead, self._names = layout, tuple(lead), chosen(layout, fields)
        self.columns: list[Tensor | None] = []
        for name, (_, columns) in layout.fields.items():
            for c in columns:
                wanted = name in self._names
                self.columns.append(c.empty(self._lead, device) if wanted else None)
        self.weight, self.key = (column.empty(self._lead, device) for column in _ADDED)

    def batch(self, kind: Callable[..., Kind], device: torch.device) -> Kind:
        """The filled tensors on `device`, in the dtypes that they came in. The rest are None."""
        tensors = _as_served(self._layout, [*self.columns, self.weight, self.key], device)
        values, start = {"weight": tensors[-2], "key": tensors[-1]}, 0
        for name, (spec, columns) in self._layout.fields.items():
            if name not in self._names:
                values[name] = None
            else:
                leaves = iter(tensors[start : start + len(columns)])
                values[name] = nest.unflatten(spec, leaves, self._lead)
            start += len(columns)
        return kind(**values)
