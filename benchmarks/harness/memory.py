"""Peak memory, from the kernel's and the CUDA allocator's own high-water marks."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from .timer import synchronize

_T = TypeVar("_T")


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that `work` holds at once, beyond what was held before it.

    None where that cannot be measured: on a CPU, anywhere but Linux with glibc.
    """
    if (before := _reset(device)) is None:
        return None
    work()
    return max(_mark(device) - before, 0)


def footprint(
    build: Callable[[], _T], use: Callable[[_T], object], device: torch.device
) -> int | None:
    """The most memory that something holds while in use, without what building it took and freed.

    None where `peak_bytes` is.
    """
    if (before := _reset(device)) is None:
        return None
    built = build()
    _reset(device)
    use(built)
    return max(_mark(device) - before, 0)


def _reset(device: torch.device) -> int | None:
    """Lower the high-water mark to what is held now, and return that."""
    gc.collect()
    if device.type == "cuda":
        synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    try:
        # Freed pages that malloc still held could be used again without raising the mark.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _status("VmRSS")


def _mark(device: torch.device) -> int:
    synchronize(device)
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _status("VmHWM")


def _status(name: str) -> int:
    [kibibytes] = re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
