"""Finding the arrays to compact, and refusing those that cannot be changed in place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import CPU
from ..kernels.spans import Array, Span
from ..nest import is_tensordict


def arrays_in(tree: Any, name: str) -> dict[str, Array]:
    """Every array in a nested structure, under the expression that reaches it."""
    if isinstance(tree, Tensor | np.ndarray):
        return {name: tree}
    if isinstance(tree, tuple | list):
        items: Any = enumerate(tree)
    elif is_tensordict(tree):
        if not isinstance(tree, sys.modules["tensordict"].TensorDict):
            raise TypeError(
                f"{name} is a {type(tree).__name__}, which may hand out copies of its entries, so "
                f"it cannot be changed in place. Compact and keep {name}.to_tensordict() instead."
            )
        items = tree.items()
    elif isinstance(tree, Mapping):
        items = tree.items()
    else:
        raise TypeError(
            f"{name} is a {type(tree).__name__}. Pass torch tensors or NumPy arrays, alone or in "
            "tuples, lists, dicts and TensorDicts."
        )
    found: dict[str, Array] = {}
    for key, value in items:
        found.update(arrays_in(value, f"{name}[{key!r}]"))
    return found


def map_arrays(tree: Any, change: Callable[[Any], Any], keep: int) -> Any:
    """The same structure around changed arrays, which have `keep` slots."""
    if isinstance(tree, Tensor | np.ndarray):
        return change(tree)
    if isinstance(tree, tuple | list):
        values = [map_arrays(value, change, keep) for value in tree]
        return getattr(type(tree), "_make", type(tree))(values)
    entries = {key: map_arrays(value, change, keep) for key, value in tree.items()}
    if not is_tensordict(tree):
        return entries
    shape = [keep if axis == 1 else size for axis, size in enumerate(tree.batch_size)]
    names = tree.names if any(tree.names) else None
    return type(tree)(entries, batch_size=shape, device=tree.device, names=names)


def device_of(array: Array) -> torch.device:
    return array.device if isinstance(array, Tensor) else CPU


def check_target(name: str, array: Array, envs: int, slots: int, device: torch.device) -> None:
    if isinstance(array, Tensor):
        if array.requires_grad:
            raise ValueError(
                f"{name} requires grad, and moving its rows would corrupt the graph. Pass "
                f"{name}.detach(), which shares its memory."
            )
        if array.layout != torch.strided or array.is_nested or array.is_quantized:
            raise TypeError(f"{name} is a sparse, nested or quantized tensor. Pass a dense one.")
    elif not array.flags.writeable:
        raise ValueError(f"{name} is read-only. Pass a writable array, such as {name}.copy().")
    elif array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a {type(array).__name__} of dtype {array.dtype}, whose rows are more than "
            "their bytes. Pass a plain array of numbers."
        )
    shape = array.shape
    if len(shape) < 2 or shape[0] != envs or shape[1] != slots:
        swapped = " If it is time-major, pass it transposed." * (shape[:2] == (slots, envs))
        raise ValueError(
            f"{name} has shape {list(shape)}, but the scores are [envs, slots] = {[envs, slots]}. "
            f"Every array must begin with those two axes.{swapped}"
        )
    if device_of(array) != device:
        raise ValueError(
            f"{name} is on '{device_of(array)}', but the scores are on '{device}'. "
            "Put them all on one device."
        )


def distinct_spans(arrays: Mapping[str, Array], envs: int, slots: int) -> dict[str, Span]:
    """The memory to move, each piece once and under its first name. Overlaps are refused."""
    spans, names = {}, {}
    for name, array in arrays.items():
        if array.nbytes and (span := Span.of(array))[:5] not in names:
            spans[name], names[span[:5]] = span, name
    _refuse_overlaps(tuple(names.items()), envs, slots)
    return spans


@lru_cache(maxsize=64)
def _refuse_overlaps(places: tuple[tuple[Any, str], ...], envs: int, slots: int) -> None:
    spans, extents = {name: Span._make((*place, None)) for place, name in places}, []
    for name, span in spans.items():
        reach = span.run
        for stride, size in sorted((abs(s), n) for n, s in span.axes(envs, slots) if n > 1):
            if stride < reach:
                raise ValueError(
                    f"{name} overlaps itself, as after `expand` or `unfold`, so its rows cannot "
                    "move apart. Give it memory of its own with .clone() or .copy()."
                )
            reach += (size - 1) * stride
        extents.append((*span.bounds(envs, slots), name))

    extents.sort()
    for i, (_, end, name) in enumerate(extents):
        for start, _, other in extents[i + 1 :]:
            if start >= end:
                break
            a, b = _outline(spans[name], envs, slots), _outline(spans[other], envs, slots)
            if np.shares_memory(a, b):
                raise ValueError(
                    f"{name} and {other} overlap in memory, so moving one would corrupt the other. "
                    "Give one of them memory of its own with .clone() or .copy()."
                )


def _outline(span: Span, envs: int, slots: int) -> np.ndarray:
    """An array at the span's addresses, for NumPy's exact overlap test. It must not be read."""
    shape, strides = zip(*span.axes(envs, slots), (span.run, 1), strict=True)
    interface = {"shape": shape, "strides": strides, "typestr": "|u1", "data": (span.address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
