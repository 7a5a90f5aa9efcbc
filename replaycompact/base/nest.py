"""The structure of a nested field, as plain data that a checkpoint can hold."""

from __future__ import annotations

import re
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

# None for an array, else (kind, keys, children), where kind is "dict", "tuple" or "tensordict".
# A namedtuple's kind is "tuple", and then its module, name and fields, with spaces between.
# A list is an array's values, as NumPy reads it, and never a structure.
Spec = tuple[str, tuple[Any, ...], tuple["Spec", ...]] | None
_NAMED_TUPLES: dict[str, Any] = {}  # the classes that have been seen, by kind


def is_tensordict(value: Any) -> bool:
    module = sys.modules.get("tensordict")
    return module is not None and isinstance(value, module.TensorDictBase)


def _keys(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, tuple):
        return tuple(range(len(value)))
    return tuple(value.keys()) if isinstance(value, Mapping) or is_tensordict(value) else None


def _kind_of(value: tuple[Any, ...]) -> str:
    if not hasattr(value, "_fields"):
        return "tuple"
    named = type(value)
    kind = " ".join(["tuple", named.__module__, named.__name__, *value._fields])
    if not is_dynamo_compiling():
        _NAMED_TUPLES[kind] = named
    return kind


def is_kind(kind: Any) -> bool:
    """Whether a checkpoint's text is one that `spec_of` gives."""
    named = isinstance(kind, str) and re.fullmatch(r"tuple \S+( \w+)+", kind)
    return kind in ("dict", "tuple", "tensordict") or bool(named)


def has_named_tuple(spec: Spec) -> bool:
    return spec is not None and (" " in spec[0] or any(map(has_named_tuple, spec[2])))


def _named_tuple(kind: str) -> Any:
    """The class of that name if the program has one, and else one like it. Nothing is imported."""
    if kind not in _NAMED_TUPLES:
        _, module, name, *fields = kind.split()
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        same = isinstance(found, type) and issubclass(found, tuple)
        if not (same and list(getattr(found, "_fields", ())) == fields):
            make: Any = namedtuple  # mypy takes a direct call for a class definition
            found = make(name, fields, module=module, rename=True)
        _NAMED_TUPLES[kind] = found
    return _NAMED_TUPLES[kind]


def _plain(key: Any) -> Any:
    """An enum or a NumPy string as the plain value that a checkpoint would give back."""
    if type(key) in (str, int, bool):
        return key
    return str.__str__(key) if isinstance(key, str) else int(key)


def spec_of(name: str, value: Any) -> Spec:
    if (keys := _keys(value)) is None:
        return None
    for key in keys:
        if not isinstance(key, (str, int)):  # torch 2.7 cannot trace a union
            raise TypeError(f"{name} has the key {key!r}. Use strings or integers as keys.")
    if isinstance(value, tuple):
        kind = _kind_of(value)
    else:
        kind = "tensordict" if is_tensordict(value) else "dict"
    return kind, keys, tuple(spec_of(f"{name}[{key!r}]", value[key]) for key in keys)


def paths(spec: Spec, name: str, form: str = "[{!r}]") -> list[str]:
    if spec is None:
        return [name]
    children = zip(spec[1], spec[2], strict=True)
    return [
        path
        for key, child in children
        for path in paths(child, name + form.format(_plain(key)), form)
    ]


def _check_order(kind: str, name: str, fields: list[str]) -> None:
    if fields != kind.split()[3:]:
        raise ValueError(
            f"{name} has the fields {fields}. The first rows fix the fields, so pass {name} with "
            f"exactly {kind.split()[3:]}, in that order."
        )


def check_names(spec: Spec, name: str, part: Spec) -> None:
    """Refuse a namedtuple in `part`, which has some of the entries of `spec`, with other fields."""
    if spec is not None and part is not None:
        if " " in spec[0] and " " in part[0]:
            _check_order(spec[0], name, part[0].split()[3:])
        known = dict(zip(spec[1], spec[2], strict=True))
        for key, child in zip(part[1], part[2], strict=True):
            check_names(known.get(key), f"{name}[{key!r}]", child)


def flatten(spec: Spec, name: str, value: Any) -> list[Any]:
    """The arrays of `value`, in the order of `spec`, which it must match."""
    if spec is None:
        return [value]
    _, keys, children = spec
    found = () if value is None else _keys(value)
    if found is None:
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a {spec[0].split()[0]} with the entries "
            f"{list(keys)}."
        )
    if " " in spec[0] and hasattr(value, "_fields"):
        _check_order(spec[0], name, list(value._fields))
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
    if kind.startswith("tuple "):
        return _named_tuple(kind)._make(values)
    entries = dict(zip(keys, values, strict=True))
    if kind == "dict":
        return entries
    from tensordict import TensorDict

    return TensorDict(entries, batch_size=lead)
