"""Naming devices, copying between them, and whether the CPU's threads can be used."""

from __future__ import annotations

import os
import threading

import torch
from torch import Tensor

CPU = torch.device("cpu")  # comparing with it is three times as fast as reading a `type`

# OpenMP's threads do not survive a fork, and waiting for them would hang the child.
forked = False
# A fork waits for whoever holds this, since the child would inherit a half-done compile's locks.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(forked=True))
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )


def parse(name: str, value: torch.device | str | int) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{name} is {value!r}. Pass a device, such as 'cpu' or 'cuda'.") from error


def resolve(name: str, value: torch.device | str | int) -> torch.device:
    """The device as tensors report it, such as `cuda:0` for `"cuda"`."""
    try:
        return torch.empty(0, device=parse(name, value)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).split(". ")[0].strip()
        raise ValueError(
            f"{name} is {value!r}, which torch cannot use here ({reason}). "
            "Pass 'cpu' or a device that is present."
        ) from error


def may_not_wait(source: Tensor, device: torch.device) -> bool:
    """Whether a copy to `device` can return early with the caller still free to change `source`.

    CUDA stages pageable memory before it returns, but reads pinned memory later.
    """
    return device.type == "cuda" and source.is_cpu and not source.is_pinned()


def moved(source: Tensor, device: torch.device) -> Tensor:
    return source.to(device, non_blocking=may_not_wait(source, device))


def capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph, instead of run."""
    return device != CPU and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
