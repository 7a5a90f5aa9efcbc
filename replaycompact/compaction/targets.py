"""Finding the arrays to compact, and refusing those that cannot be changed in place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base import checks
from ..base.devices import CPU
from ..base.inputs import is_memory, not_memory
from ..base.nest import is_tensordict
from ..kernels.spans import Array, Span

_ARRAYS = Tensor, np.ndarray


def arrays_in(tree: Any, name: str) -> dict[str, Array]:
    """Every array in a nested structure, under the expression that reaches it."""
    if isinstance(tree, _ARRAYS):
        return {name: tree}
    if isinstance(tree, (tuple, list)):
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
    if isinstance(tree, _ARRAYS):
        return change(tree)
    if isinstance(tree, (tuple, list)):
        values = [map_arrays(value, change, keep) for value in tree]
        return getattr(type(tree), "_make", type(tree))(values)
    entries = {key: map_arrays(value, change, keep) for key, value in tree.items()}
    if not is_tensordict(tree):
        return entries
    shape = [keep if axis == 1 else size for axis, size in enumerate(tree.batch_size)]
    names = tree.names if any(tree.names) else None
    return type(tree)(entries, batch_size=shape, device=tree.device, names=names)


# Whether each dtype of score is signed, and the bits of its infinity.
_FORMATS = {
    **{f"int{bits}": (True, 0) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (False, 0) for bits in (8, 16, 32, 64)},
    "bool": (False, 0),
    "float16": (True, 0x7C00),
    "bfloat16": (True, 0x7F80),
    "float32": (True, 0x7F800000),
    "float64": (True, 0x7FF0000000000000),
}


class Targets(NamedTuple):
    """What is known of arrays that have passed the checks. It keeps none of them alive."""

    envs: int
    slots: int
    device: torch.device
    score_format: tuple[bool, int]
    # Each distinct piece of memory: its first array's number, and its `Span` without `owner`.
    places: tuple[tuple[int, tuple[Any, ...]], ...]


_passed: dict[tuple[Any, ...], Targets] = {}
_REMEMBERED = 64


def checked(arrays: Mapping[str, Array]) -> Targets:
    """Check the arrays, of which the first is the scores, unless the very same have passed."""
    try:
        key = tuple([_signature(array) for array in arrays.values()])
        if (targets := _passed.get(key)) is not None:
            return targets
    except (AttributeError, RuntimeError, TypeError):
        return _check(arrays)  # one is not a dense array, and this says which
    if len(_passed) >= _REMEMBERED:
        _passed.clear()
    _passed[key] = targets = _check(arrays)
    return targets


def _signature(a: Array) -> tuple[Any, ...]:
    """All that the checks depend on."""
    if isinstance(a, Tensor):
        return a.data_ptr(), a.shape, a.stride(), a.dtype, a.device, a.requires_grad, a.is_neg()
    address, read_only = a.__array_interface__["data"]
    return type(a), address, a.shape, a.strides, a.dtype, read_only or not a.flags.writeable


def _check(arrays: Mapping[str, Array]) -> Targets:
    name, scores = next(iter(arrays.items()))
    form = score_format(name, scores)
    (envs, slots), device = scores.shape[:2], device_of(scores)
    checks.integer(f"{name}.shape[1]", slots, 0, 2**31 - 1, ", or split the rows")
    spans: dict[str, Span] = {}
    firsts: dict[tuple[Any, ...], int] = {}
    for number, (label, array) in enumerate(arrays.items()):
        _check_target(label, array, envs, slots, device)
        if array.nbytes and (span := Span.of(array))[:5] not in firsts:
            spans[label], firsts[span[:5]] = span, number
    _refuse_overlaps(spans, envs, slots)
    return Targets(envs, slots, device, form, tuple([(n, place) for place, n in firsts.items()]))


def score_format(name: str, scores: Any) -> tuple[bool, int]:
    if not isinstance(scores, Tensor | np.ndarray):
        raise TypeError(
            f"{name} is a {type(scores).__name__}. Pass a tensor or NumPy array: it is reordered "
            "in place along with the rows."
        )
    if scores.ndim < 2 or scores.shape[2:] not in ((), (1,)):
        raise ValueError(
            f"{name} has shape {list(scores.shape)}. Pass one number for each row, as "
            "[envs, slots]; for a single env, index every array with [None]."
        )
    found = _FORMATS.get(str(scores.dtype).removeprefix("torch."))
    if found is None or (isinstance(scores, Tensor) and scores.is_neg()):
        raise TypeError(
            f"{name} has dtype {scores.dtype}. Pass plain integers or floats of 16 to 64 bits, "
            "in the machine's byte order."
        )
    return found


def device_of(array: Array) -> torch.device:
    return array.device if isinstance(array, Tensor) else CPU


def _check_target(name: str, array: Array, envs: int, slots: int, device: torch.device) -> None:
    if isinstance(array, Tensor):
        if array.requires_grad:
            raise ValueError(
                f"{name} requires grad, and moving its rows would corrupt the graph. Pass "
                f"{name}.detach(), which shares its memory."
            )
        if not is_memory(array, as_bytes=True) and not array.is_meta:
            raise not_memory(name, array)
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


def _refuse_overlaps(spans: Mapping[str, Span], envs: int, slots: int) -> None:
    extents = []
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
