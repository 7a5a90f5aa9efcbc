"""Handles: tensors that stand for our objects in a compiled graph, which holds only tensors."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def issue(owner: object) -> Tensor:
    """A handle. It is on the host, so reading it never waits for a GPU."""
    _owners[number := next(_numbers)] = owner
    with torch.inference_mode(False):
        return torch.full((), number, device="cpu")


def owner(handle: Tensor) -> Any:
    return _owners[int(handle)]
