"""How named, nested fields are packed into a row."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from ..base import nest
from ..base.devices import moved
from ..base.inputs import as_tensor, cast, is_memory, shaped


class Column(NamedTuple):
    """One array of a field."""

    name: str
    dtype: torch.dtype  # as it is served
    stored: torch.dtype
    shape: tuple[int, ...]
    scalar: bool = False  # one number by definition, so `[envs, 1]` will do

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def empty(self, lead: int | tuple[int, ...], device: torch.device) -> Tensor:
        """Room for that many rows, or for rows with that leading shape."""
        # torch reads sizes twice as fast one by one as in a tuple.
        sizes: Any = ((lead + self.shape) or [()]) if type(lead) is tuple else (lead, *self.shape)
        return torch.empty(*sizes, dtype=self.stored, device=device)


class Field(NamedTuple):
    spec: nest.Spec
    columns: tuple[Column, ...]

    @classmethod
    def scalar(cls, name: str, dtype: torch.dtype) -> Field:
        return cls(None, (Column(name, dtype, dtype, (), scalar=True),))

    @classmethod
    def like(cls, name: str, value: Any, axes: int) -> Field:
        """The field that `value` is rows of, with that many leading axes."""
        spec, columns = nest.spec_of(name, value), []
        for path, leaf in zip(nest.paths(spec, name), nest.flatten(spec, name, value), strict=True):
            tensor = as_tensor(path, leaf)
            column = Column(path, tensor.dtype, tensor.dtype, tuple(tensor.shape[axes:]))
            if not column.nbytes:
                raise ValueError(f"{path} has shape {list(tensor.shape)}. Leave empty arrays out.")
            columns.append(column)
        return cls(spec, tuple(columns))


class Layout:
    """The fields of a row, in order, and where each column's bytes lie in it.

    `encoded` names the columns that a codec stores in another form. It reads them at any strides.
    """

    def __init__(self, fields: Mapping[str, Field], *, encoded: Collection[str] = ()) -> None:
        self.fields, self.encoded = dict(fields), encoded
        self.served = self  # as callers write and read the rows, if a subclass holds them otherwise
        self.columns = [column for field in fields.values() for column in field.columns]
        self.narrowed = any(column.stored != column.dtype for column in self.columns)
        # The most aligned columns go first, so that none needs padding before it.
        sizes = [column.nbytes for column in self.columns]
        offsets, end = [0] * len(sizes), 0
        for i in sorted(range(len(sizes)), key=lambda i: -math.gcd(16, sizes[i])):
            offsets[i], end = end, end + sizes[i]
        self.places = tuple(zip(offsets, sizes, strict=True))
        self.row_bytes = end + -end % max(math.gcd(16, size) for size in sizes)

    def sources(
        self, values: Mapping[str, Any], lead: tuple[int, ...], device: torch.device
    ) -> list[Tensor]:
        """The columns of the fields in `values`, checked and ready for `Write.sources`."""
        sources = []
        for name, value in values.items():
            spec, columns = self.fields[name]
            if spec is None:
                sources.append(self.conform(columns[0], value, lead, device))
            elif columns or value is not None:
                for column, leaf in zip(columns, nest.flatten(spec, name, value), strict=True):
                    sources.append(self.conform(column, leaf, lead, device))
        return sources

    def empty(self, count: int, device: torch.device) -> list[Tensor]:
        return [c.empty(count, device) for c in self.columns]

    def views(self, rows: Tensor) -> list[Tensor]:
        """The columns of uint8 `[..., row_bytes]` rows, as views."""
        return [
            rows[..., offset : offset + size].view(c.stored).view(rows.shape[:-1] + c.shape)
            for c, (offset, size) in zip(self.columns, self.places, strict=True)
        ]

    def nested(self, columns: Sequence[Tensor], lead: tuple[int, ...]) -> dict[str, Any]:
        leaves = iter(columns)
        return {
            name: next(leaves) if spec is None else nest.unflatten(spec, leaves, lead)
            for name, (spec, _) in self.fields.items()
        }

    def conform(
        self,
        column: Column,
        value: Any,
        lead: tuple[int, ...],
        device: torch.device,
        axes: str = "",
    ) -> Tensor:
        """One column, checked. `axes` names what `lead` is the shape of, if not envs and steps."""
        name, dtype, stored, shape, scalar = column
        tensor = as_tensor(name, value)
        if tensor.shape != lead + shape:
            tensor = shaped(name, tensor, lead, None if scalar else shape, axes)
        if tensor.dtype is not stored or dtype is not stored:
            tensor = cast(name, cast(name, tensor, dtype), stored)
        if tensor.device != device:
            tensor = moved(tensor, device)
        if tensor.is_contiguous() or name in self.encoded:
            return tensor
        # Kernels follow the strides of the leading axes, so only a scattered row needs a copy.
        dense_rows = tensor.numel() and tensor[(0,) * len(lead)].is_contiguous()
        return tensor if dense_rows else tensor.contiguous()


class StepChecker:
    """`Layout.sources` for one step after another, at little cost for arrays that need no change.

    Args:
        names: The fields, in the order in which their values will come.
        defaults: The columns for a field whose value is None.
    """

    def __init__(
        self,
        layout: Layout,
        names: Sequence[str],
        envs: int,
        device: torch.device,
        defaults: Mapping[str, Tensor],
    ) -> None:
        self._layout, self._lead, self._device = layout, (envs,), device
        self._forms: list[tuple[str, torch.dtype | None, torch.Size | None]] = []
        self._defaults = {name: [tensor] for name, tensor in defaults.items()}
        for name in names:
            spec, columns = layout.fields[name]
            if spec is not None and not columns:
                self._defaults[name] = []
            dtype = columns[0].dtype if spec is None else None
            if dtype is None or dtype != columns[0].stored or dtype.is_complex:
                self._forms.append((name, None, None))
            else:
                self._forms.append((name, dtype, torch.Size((envs, *columns[0].shape))))

    def __call__(self, values: Sequence[Any]) -> tuple[list[Tensor], bool]:
        """The sources, and whether they are all contiguous."""
        sources, contiguous, device = [], True, self._device
        for i, (name, dtype, shape) in enumerate(self._forms):
            value = values[i]
            if type(value) is ndarray and dtype is not None:
                value = as_tensor(name, value)
            if (
                type(value) is Tensor
                and value.dtype is dtype
                and is_memory(value, real=True)
                and value.shape == shape
                and value.device == device
                and not value.requires_grad
            ):
                if value.is_contiguous():
                    sources.append(value)
                    continue
                if name in self._layout.encoded:
                    sources.append(value)
                    contiguous = False
                    continue
            if value is None and name in self._defaults:
                sources += self._defaults[name]
            else:
                for source in self._layout.sources({name: value}, self._lead, device):
                    sources.append(source)
                    contiguous &= source.is_contiguous()
        return sources, contiguous
