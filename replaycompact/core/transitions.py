"""A transition as a row: its fields, and the dtypes that they are stored in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..base import nest
from ..store.layout import Column, Field, Layout

# A row's fields come in this order: what it takes from its first step, what it takes from its
# last, and then reward and discount. The scalars are the last columns.
FIRST = ("obs", "action", "extras")
ARGUMENTS = (*FIRST, "next_obs", "terminated", "truncated", "reward")  # what `add` is given
TERMINATED, TRUNCATED, REWARD, DISCOUNT = -4, -3, -2, -1
_NARROWABLE = (*FIRST, "next_obs")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def layout_of(
    values: Mapping[str, Any], axes: int, storage_dtypes: Mapping[str, torch.dtype]
) -> Layout:
    """The layout of transitions like `values`, which have that many leading axes."""
    extras = values["extras"]
    if extras is not None and nest.spec_of("extras", extras) is None:
        raise TypeError(f"extras is a {type(extras).__name__}. Pass a dict of arrays.")
    fields = {
        name: Field.like(name, {} if name == "extras" and extras is None else values[name], axes)
        for name in _NARROWABLE
    }
    before, after = (
        {column.name.removeprefix(name): list(column.shape) for column in fields[name].columns}
        for name in ("obs", "next_obs")
    )
    if before != after:
        raise ValueError(
            f"next_obs has rows of shape {after.get('', after)}, but obs has "
            f"{before.get('', before)}. Pass them alike, as obs, action, reward, next_obs."
        )
    fields = _narrowed(fields, storage_dtypes)
    fields |= {name: Field.scalar(name, torch.bool) for name in ("terminated", "truncated")}
    fields |= {name: Field.scalar(name, torch.float32) for name in ("reward", "discount")}
    return Layout(fields)


def check_storage_dtypes(
    storage_dtypes: Mapping[str, torch.dtype] | None,
) -> dict[str, torch.dtype]:
    if not isinstance(storage_dtypes, Mapping | None):
        raise TypeError(
            f"storage_dtypes is {storage_dtypes!r}. Pass a dict such as {{'obs': torch.bfloat16}}."
        )
    for path, dtype in (storage_dtypes or {}).items():
        if not isinstance(path, str) or path.split(".")[0] not in _NARROWABLE:
            raise ValueError(
                f"storage_dtypes names {path!r}. Name one of {_NARROWABLE}, or an entry of one, "
                "such as 'obs.camera'."
            )
        if dtype not in _FLOATS:
            raise TypeError(f"storage_dtypes[{path!r}] is {dtype!r}. Pass one of {_FLOATS}.")
    return dict(storage_dtypes or {})


def _narrowed(fields: dict[str, Field], wanted: Mapping[str, torch.dtype]) -> dict[str, Field]:
    """The fields, with each float column stored as the most specific entry that covers it says."""
    unused, result = set(wanted), {}
    for name, (spec, columns) in fields.items():
        changed: list[Column] = []
        for column, path in zip(columns, nest.paths(spec, name, ".{}"), strict=True):
            # An observation is the same thing a step later, so "obs" covers `next_obs` too.
            names = (path.removeprefix("next_"), path)
            covering = [
                (entry.count("."), rank, entry)
                for rank, full in enumerate(names)
                for entry in wanted
                if column.dtype.is_floating_point and f"{full}.".startswith(f"{entry}.")
            ]
            unused -= {entry for _, _, entry in covering}
            changed.append(column._replace(stored=wanted[max(covering)[2]]) if covering else column)
        result[name] = Field(spec, tuple(changed))
    if unused:
        found = {c.name: c.dtype for field in fields.values() for c in field.columns}
        raise ValueError(
            f"storage_dtypes names {sorted(unused)}, which is no float field of these rows: "
            f"{found}. Name only float fields."
        )
    return result


# What a buffer that has never been written serves, with no rows.
UNKNOWN = layout_of(
    dict.fromkeys(_NARROWABLE, torch.zeros(1, device="cpu")) | {"extras": None}, 1, {}
)


def without_extras(obs: Any, action: Any, storage_dtypes: Mapping[str, torch.dtype]) -> Layout:
    """The layout for batches like `obs` and `action`, until a first write shows its extras."""
    known = {path: d for path, d in storage_dtypes.items() if path.split(".")[0] != "extras"}
    values = {"obs": obs, "action": action, "next_obs": obs, "extras": None}
    return layout_of(values, 1, known)


def examples(layout: Layout, axes: int) -> dict[str, Any]:
    """One row of each field, with that many leading axes and no data."""
    lead = (1,) * axes
    columns = [torch.empty(lead + c.shape, dtype=c.dtype, device="meta") for c in layout.columns]
    return layout.nested(columns, lead)


def check_layout(layout: Layout, storage_dtypes: Mapping[str, torch.dtype], *, fixed: bool) -> None:
    """Refuse a loaded layout that is no transition's: the kernels count on its order and sizes."""
    values = examples(layout, 1)
    if fixed:
        expected = layout_of(values, 1, storage_dtypes)
    else:
        expected = without_extras(values["obs"], values["action"], storage_dtypes)
    if list(layout.fields.items()) != list(expected.fields.items()):
        raise ValueError("its layout is not that of a transition with its storage_dtypes")
