"""Our calls as `torch.library` operators, and the handles that stand for our objects in them.

A compiled graph holds only tensors, so an operator is given a tensor that names its buffer.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .versions import COMPILES_CALLS, NO_CUDA_GRAPH, refuse_compiled_call

Function = Callable[..., None]

_library = torch.library.Library("replaycompact", "DEF")


def operator(schema: str) -> Callable[[Function], Function]:
    """Make a function the operator `torch.ops.replaycompact.<name>`, on every device."""

    def register(function: Function) -> Function:
        if not COMPILES_CALLS:
            call = schema.partition("(")[0].replace("write", "add, extend, update or end_episodes")
            return lambda *_: refuse_compiled_call(call)
        # The graphs of mode="reduce-overhead" would replay it without its checks on the host.
        name = _library.define(schema, tags=NO_CUDA_GRAPH)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"replaycompact::{name}", lambda *_: None, lib=_library)
        return getattr(torch.ops.replaycompact, name).default

    return register


_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def issue_handle(owner: object) -> Tensor:
    """A handle. It is on the host, so reading it never waits for a GPU."""
    _owners[number := next(_numbers)] = owner
    with torch.inference_mode(False):
        return torch.full((), number, device="cpu")


def owner_of(handle: Tensor) -> Any:
    return _owners[int(handle)]
