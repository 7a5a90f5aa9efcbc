"""Registering `torch.library` operators that work in place."""

from __future__ import annotations

from collections.abc import Callable

import torch

Function = Callable[..., None]

_library = torch.library.Library("replaycompact", "DEF")


def operator(schema: str, *, replayable: bool = False) -> Callable[[Function], Function]:
    """Make a function the operator `torch.ops.replaycompact.<name>`, on every device.

    Args:
        replayable: It keeps no count on the host, so `mode="reduce-overhead"` may replay it.
    """

    def register(function: Function) -> Function:
        name = _library.define(schema, tags=() if replayable else (torch.Tag.cudagraph_unsafe,))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"replaycompact::{name}", lambda *_: None, lib=_library)
        return getattr(torch.ops.replaycompact, name).default

    return register
