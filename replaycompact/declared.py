"""Layouts that are known before any row is: from spaces, or from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from . import transitions
from .store.layout import Layout


def without_extras(obs: Any, action: Any, storage_dtypes: Mapping[str, torch.dtype]) -> Layout:
    """The layout for batches like `obs` and `action`, until a first write shows its extras."""
    known = {path: d for path, d in storage_dtypes.items() if path.split(".")[0] != "extras"}
    values = {"obs": obs, "action": action, "next_obs": obs, "extras": None}
    return transitions.layout_of(values, 1, known)


def with_extras(
    layout: Layout, extras: Any, axes: int, storage_dtypes: Mapping[str, torch.dtype]
) -> Layout:
    return transitions.layout_of(examples(layout, axes) | {"extras": extras}, axes, storage_dtypes)


def examples(layout: Layout, axes: int) -> dict[str, Any]:
    """One row of each field, with that many leading axes and no data."""
    lead = (1,) * axes
    columns = [torch.empty(lead + c.shape, dtype=c.dtype, device="meta") for c in layout.columns]
    return layout.nested(columns, lead)
