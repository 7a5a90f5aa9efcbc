"""A snapshot as a state dict: plain data and CPU tensors, which `weights_only=True` accepts."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kernels.state import zeros
from .snapshot import Array, Snapshot, Stream, check_header, parsing


def to_dict(snapshot: Snapshot) -> dict[str, Any]:
    # JSON turns subclasses of str and int, such as NumPy's among a field's keys, into plain ones.
    settings = json.loads(json.dumps(snapshot.settings))
    arrays = {name: _gathered(array) for name, array in snapshot.arrays.items()}
    return snapshot.header() | {"settings": settings, "arrays": arrays}


def _gathered(array: Array) -> Tensor:
    flat = zeros(array.nbytes // array.dtype.itemsize, array.dtype, torch.device("cpu"))
    return Stream(array).fill(flat).view(array.shape)


def from_dict(state: Mapping[str, Any]) -> Snapshot:
    origin = "The state dict"
    found = dict(state) if isinstance(state, Mapping) else state
    check_header(origin, found, "Pass what state_dict() returned, or give a file's path to load.")
    with parsing(origin):
        arrays = {}
        for name, tensor in state["arrays"].items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"the array {name!r} is a {type(tensor).__name__}")
            arrays[name] = Array.of(tensor.detach())
        return Snapshot(dict(state["settings"]), arrays, origin)
