"""Policies, layouts and devices as plain data, and back.

A saved name only ever picks from a fixed table, so loading a file runs none of its code.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from ..base import devices, nest
from ..kernels.choice import is_default
from ..priority import LossAdjusted, Priority, Proportional, Uniform
from ..retention import KeepAll, KeepNewest, KeepRandom, KeepTop, Retention, options_of
from ..store.layout import Column, Field, Layout
from .snapshot import dtype_name, dtype_named, whole

_PRIORITIES = {kind.__name__: kind for kind in (Proportional, LossAdjusted, Uniform)}
_RETENTIONS = {kind.__name__: kind for kind in (KeepTop, KeepRandom, KeepNewest, KeepAll)}


class Choices(NamedTuple):
    """What the caller of a load sets. None takes what was saved."""

    device: torch.device | str | None = None
    sample_device: torch.device | str | None = None
    backend: str | None = None
    retention: Retention | None = None


def describe_priority(priority: Priority) -> dict[str, Any]:
    [(name, kind)] = [item for item in _PRIORITIES.items() if isinstance(priority, item[1])]
    return {"kind": name} | {f.name: getattr(priority, f.name) for f in dataclasses.fields(kind)}


def priority_from(entry: dict[str, Any]) -> Priority:
    options = dict(entry)
    priority: Priority = _PRIORITIES[options.pop("kind")](**options)
    return priority


def is_built_in(retention: Retention) -> bool:
    return type(retention) in _RETENTIONS.values() and "score" not in vars(retention)


def describe_retention(retention: Retention) -> dict[str, Any]:
    name = type(retention).__name__
    kind = {"kind": name} if is_built_in(retention) else {"kind": "custom", "name": name}
    # Assigning can leave `recent` above `fraction`, where it acts as if they were equal.
    return kind | options_of(retention) | {"recent": min(retention.recent, retention.fraction)}


def retention_from(entry: dict[str, Any]) -> Retention | str:
    """The policy. For a user's own, which is not saved, the call that made it, as text."""
    options = {"fraction": entry["fraction"], "recent": entry["recent"]}
    options |= {name: entry[name] for name in ("run", "half_life") if name in entry}
    if entry["kind"] == "custom":
        return f"{entry['name']}({', '.join(f'{k}={v!r}' for k, v in options.items())})"
    kind: Any = _RETENTIONS[entry["kind"]]
    retention: Retention = kind() if kind in (KeepNewest, KeepAll) else kind(**options)
    return retention


def retention_needed(origin: str, policy: str) -> ValueError:
    return ValueError(
        f"{origin} was saved with a retention policy of your own, {policy}, and a "
        "checkpoint holds no code. Pass one as retention=."
    )


def chosen_backend(backend: str, device: torch.device) -> str | None:
    """None for the device's own, so that another machine can pick its own too."""
    return None if is_default(backend, device) else backend


def saved_device(origin: str, name: str, saved: str) -> torch.device:
    try:
        return devices.resolve(name, saved)
    except ValueError as error:
        raise ValueError(
            f"{origin} was saved with {name}={saved!r}, which torch cannot use here. "
            "Pass device='cpu', or a device that is present."
        ) from error


def describe_layout(layout: Layout) -> dict[str, Any]:
    places = iter(layout.places)
    fields = [
        {
            "name": name,
            "structure": spec,
            "columns": [
                {
                    "name": column.name,
                    "dtype": dtype_name(column.dtype),
                    "stored": dtype_name(column.stored),
                    "shape": column.shape,
                    "scalar": column.scalar,
                    "offset": next(places)[0],
                }
                for column in columns
            ],
        }
        for name, (spec, columns) in layout.fields.items()
    ]
    return {"row_bytes": layout.row_bytes, "fields": fields}


def layout_from(entry: dict[str, Any]) -> Layout:
    fields = {}
    for field in entry["fields"]:
        name, spec = field["name"], _spec_from(field["structure"])
        columns = tuple(_column_from(column) for column in field["columns"])
        if len(columns) != len(paths := nest.paths(spec, name)):
            raise ValueError(f"the columns of {name!r} do not match its structure")
        # Older files name a column by the repr of its key, which may have been an enum's.
        columns = tuple(c._replace(name=path) for c, path in zip(columns, paths, strict=True))
        fields[name] = Field(spec, columns)
    layout = Layout(fields)
    offsets = [column["offset"] for field in entry["fields"] for column in field["columns"]]
    if (offsets, entry["row_bytes"]) != ([at for at, _ in layout.places], layout.row_bytes):
        raise ValueError("the columns' offsets and row_bytes do not match their shapes")
    return layout


def _column_from(entry: dict[str, Any]) -> Column:
    name = str(entry["name"])
    shape = tuple(whole(f"an axis of {name}", size, 1) for size in entry["shape"])
    if entry["scalar"] and shape:
        raise ValueError(f"{name} is a scalar of shape {list(shape)}")
    dtypes = dtype_named(entry["dtype"]), dtype_named(entry["stored"])
    return Column(name, *dtypes, shape, bool(entry["scalar"]))


def _spec_from(entry: Any) -> nest.Spec:
    if entry is None:
        return None
    kind, keys, children = entry
    if (
        not nest.is_kind(kind)
        or not len(children) == len(keys) == len(set(keys))
        or not all(isinstance(key, str | int) for key in keys)
    ):
        raise ValueError(f"a field has the structure {entry!r}")
    return kind, tuple(keys), tuple(_spec_from(child) for child in children)


def served_on(origin: str, choices: Choices, saved: Any) -> torch.device | None:
    """Where a loaded buffer serves its batches. None is its own device."""
    if choices.sample_device is not None:
        return devices.resolve("sample_device", choices.sample_device)
    if choices.device is None and saved is not None:
        return saved_device(origin, "sample_device", str(saved))
    return None
