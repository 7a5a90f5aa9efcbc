"""Compiling a kernel without launching it, and telling whether that took a compiler."""

import os
import time
from typing import Any

from triton.runtime.cache import get_cache_manager

from .. import announce

announced = False  # during the warm-up under way


def compile_ahead(jit: Any, grid: tuple[int, ...], args: tuple[Any, ...], warps: int) -> None:
    """Leave Triton ready to launch with such arguments on the current device."""
    global announced
    start = time.time()
    kernel = jit.warmup(*args, grid=grid, num_warps=warps)
    # Not every Triton tells a hit in its disk cache from a miss, but the file's age does.
    record = get_cache_manager(kernel.hash).get_file(f"{kernel.name}.json")
    if not announced and record and os.path.getmtime(record) > start:
        announced = True
        announce("GPU")
    kernel[1, 1, 1]  # loads it, and builds its launcher
