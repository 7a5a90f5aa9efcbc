"""Peak memory, from the kernel's and the CUDA allocator's own high-water marks."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

from .timer import synchronize


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that `work` holds at once, beyond what was held before it.

    None where that cannot be measured: on a CPU, anywhere but Linux with glibc.
    """
    gc.collect()
    if device.type == "cuda":
        synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        synchronize(device)
        return torch.cuda.max_memory_allocated(device) - before
    try:
        # Freed pages that malloc still held could be used again without raising the mark.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = _status("VmRSS")
    work()
    return max(_status("VmHWM") - before, 0)


def _status(name: str) -> int:
    [kibibytes] = re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
