"""Reading arguments in calls that `torch.compile` traces through, and that must not wait."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import devices, inputs


def as_tensor(name: str, value: Any) -> Tensor:
    if is_dynamo_compiling():
        return torch.as_tensor(value).detach()
    return inputs.as_tensor(name, value)


def on_host(tensor: Tensor) -> bool:
    """Whether the values can be checked with no wait and no break in a compiled graph."""
    return tensor.is_cpu and not is_dynamo_compiling()


def copy_(to: Tensor, source: Tensor) -> Tensor:
    early = on_host(source) and devices.may_not_wait(source, to.device)
    return to.copy_(source, non_blocking=early)


def flags_(to: Tensor, name: str, value: Any) -> Tensor:
    """Fill bool `to[envs]` from flags of any dtype."""
    flags = inputs.shaped(name, as_tensor(name, value), (len(to),), None)
    return copy_(to, inputs.cast(name, flags, torch.bool) if on_host(flags) else flags)
