"""`Form`: room for a sampler's batches, with everything but the allocation done beforehand."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from ..base import nest
from ..base.devices import moved, zeros
from ..batch import Batch
from ..core.serving import ADDED_FIELDS
from ..store.layout import Layout

Arrays = list[Any]  # a tensor for each column, or None if it is left out; then a weight and a key


class Form:
    """Batches of one layout, with the fields in `names` and the leading shape `lead`."""

    def __init__(
        self, layout: Layout, names: Collection[str], lead: tuple[int, ...], device: torch.device
    ) -> None:
        self.layout, self.lead, self._device = layout, lead, device
        self._like: Arrays = []  # with one element of memory each
        self._dtypes: list[torch.dtype] = []
        places: dict[str, tuple[nest.Spec, int]] = {}
        for name, (spec, columns) in (layout.fields | ADDED_FIELDS).items():
            wanted = name in names or name in ADDED_FIELDS
            places[name] = (spec, len(self._like)) if wanted else (None, -1)
            for c in columns:
                one = torch.empty((), dtype=c.stored, device=device)
                self._like.append(one.expand(*lead, *c.shape) if wanted else None)
                self._dtypes.append(c.dtype)
        self._places = [places[field.name] for field in fields(Batch)]
        self._scratch: tuple[Arrays, Tensor, Tensor] | None = None

    def keys_only(self) -> tuple[Arrays, Tensor, Tensor]:
        """Scratch for drawing `lead[0]` rows: no columns, a weight and a key. Hold the lock."""
        if self._scratch is not None:
            return self._scratch
        weight, key = (zeros(self.lead[0], like.dtype, self._device) for like in self._like[-2:])
        scratch = [None] * len(self.layout.columns), weight, key
        if key.is_cpu:  # a CUDA graph could outlive this form, and write to freed memory
            self._scratch = scratch
        return scratch

    def empty(self) -> Arrays:
        return [None if like is None else torch.empty_like(like) for like in self._like]

    def served(self, arrays: Arrays, device: torch.device) -> Arrays:
        """Filled arrays on `device`, in the dtypes that they came in."""
        if device != self._device:
            arrays = [None if array is None else moved(array, device) for array in arrays]
        if self.layout.narrowed:
            pairs = zip(arrays, self._dtypes, strict=True)
            arrays = [None if array is None else array.to(dtype) for array, dtype in pairs]
        return arrays

    def batch(self, arrays: Arrays) -> Batch:
        padded: Arrays = [*arrays, None]
        values: Arrays = [
            padded[at]
            if spec is None
            else nest.unflatten(spec, iter(arrays[at:]), arrays[-1].shape)
            for spec, at in self._places
        ]
        return Batch(*values)
