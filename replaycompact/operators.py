"""Registering `torch.library` operators that work in place."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .versions import COMPILES_CALLS, NO_CUDA_GRAPH, refuse_compiled_call

Function = Callable[..., None]

_library = torch.library.Library("replaycompact", "DEF")


def operator(schema: str) -> Callable[[Function], Function]:
    """Make a function the operator `torch.ops.replaycompact.<name>`, on every device."""

    def register(function: Function) -> Function:
        if not COMPILES_CALLS:
            call = schema.partition("(")[0].replace("write", "add, extend or end_episodes")
            return lambda *_: refuse_compiled_call(call)
        # The graphs of mode="reduce-overhead" would replay it without its checks on the host.
        name = _library.define(schema, tags=NO_CUDA_GRAPH)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"replaycompact::{name}", lambda *_: None, lib=_library)
        return getattr(torch.ops.replaycompact, name).default

    return register
