"""The structure of a nested field, as plain data that a checkpoint can hold."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

# None for an array, else (kind, keys, children), where kind is "dict", "tuple" or "tensordict".
# A list is an array's values, as NumPy reads it, and never a structure.
Spec = tuple[str, tuple[Any, ...], tuple["Spec", ...]] | None


def is_tensordict(value: Any) -> bool:
    module = sys.modules.get("tensordict")
    return module is not None and isinstance(value, module.TensorDictBase)


def _keys(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, tuple):
        return tuple(range(len(value)))
    return tuple(value.keys()) if isinstance(value, Mapping) or is_tensordict(value) else None


def spec_of(name: str, value: Any) -> Spec:
    if (keys := _keys(value)) is None:
        return None
    for key in keys:
        if not isinstance(key, (str, int)):  # torch 2.7 cannot trace a union
            raise TypeError(f"{name} has the key {key!r}. Use strings or integers as keys.")
    kind = "tuple" if isinstance(value, tuple) else "tensordict" if is_tensordict(value) else "dict"
    return kind, keys, tuple(spec_of(f"{name}[{key!r}]", value[key]) for key in keys)


def paths(spec: Spec, name: str, form: str = "[{!r}]") -> list[str]:
    if spec is None:
        return [name]
    children = zip(spec[1], spec[2], strict=True)
    return [path for key, child in children for path in paths(child, name + form.format(key), form)]


def flatten(spec: Spec, name: str, value: Any) -> list[Any]:
    """The arrays of `value`, in the order of `spec`, which it must match."""
    if spec is None:
        return [value]
    _, keys, children = spec
    found = () if value is None else _keys(value)
    if found is None:
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a {spec[0]} with the entries {list(keys)}."
        )
    if found != keys:
        for key in (*keys, *found):
            if key not in found or key not in keys:
                raise ValueError(
                    f"{name}[{key!r}] is {'missing' if key in keys else 'new'}. The first rows "
                    f"fix the fields, so pass {name} with exactly {list(keys)}."
                )
    leaves = []
    for key, child in zip(keys, children, strict=True):
        leaves += [value[key]] if child is None else flatten(child, f"{name}[{key!r}]", value[key])
    return leaves


def unflatten(spec: Spec, leaves: Iterator[Any], lead: tuple[int, ...]) -> Any:
    """Arrays whose shapes begin with `lead`, in the structure of `spec`."""
    if spec is None:
        return next(leaves)
    kind, keys, children = spec
    values = [unflatten(child, leaves, lead) for child in children]
    if kind == "tuple":
        return tuple(values)
    entries = dict(zip(keys, values, strict=True))
    if kind == "dict":
        return entries
    from tensordict import TensorDict

    return TensorDict(entries, batch_size=lead)
